"""The kinds of MLP: a dense one, and a mixture of experts."""

import torch
from torch import Tensor

from kvbaton.kernels.interface import Activations, Choices, Matrix
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.dispatch import start_dispatch
from kvbaton.models.experts import ExpertNames, load_experts
from kvbaton.models.linear import column_parallel, row_parallel
from kvbaton.models.model import ForwardBatch
from kvbaton.models.weights import Weights


class Mlp:
    """down(activation(gate(x), up(x)))"""

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str, size: int) -> None:
        self._activation = config.activation
        outputs = dict.fromkeys(("gate_proj", "up_proj"), (size, weights.shard.in_group()))
        self.gate_up = column_parallel(weights, prefix, config.hidden_size, outputs, config.mlp_bias)
        self.down = row_parallel(weights, f"{prefix}.down_proj", size, config.hidden_size, config.mlp_bias)

    def __call__(self, batch: ForwardBatch, collectives: Collectives, x: Activations) -> Tensor:
        return collectives.all_reduce(self.own_term(batch, x))

    def own_term(self, batch: ForwardBatch, x: Activations) -> Tensor:
        return self.down(batch, self.gate_up.gated(batch, x, self.down, self._activation))


class Moe:
    """The experts span the node: a rank gets tokens from all DP ranks, and adds what its experts say."""

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str, names: ExpertNames) -> None:
        self.experts = load_experts(config, weights, prefix, names)
        shared_size = 0 if self.experts.has_shared else self.experts.config.shared_size
        self.shared = Mlp(config, weights, f"{prefix}.{names.shared}", shared_size) if shared_size else None
        self.shared_gate = None
        if self.shared and names.shared_gate:
            self.shared_gate = Matrix(
                weights.take(f"{prefix}.{names.shared_gate}.weight", 1, config.hidden_size)
            )

    def __call__(
        self, batch: ForwardBatch, collectives: Collectives, x: Activations, choices: Choices | None = None
    ) -> Tensor:
        """Without `choices`, the router makes them from `x`."""
        assert isinstance(x, Tensor)  # The router needs it in 16 bits.
        if collectives.shard.dp == 1:  # Every rank has all tokens already.
            return collectives.all_reduce(
                batch.kernels.moe(x, self.experts, choices, self._shared_term(batch, x))
            )
        dispatch = start_dispatch(batch, collectives, x, self.experts, choices)
        shared = self._shared_term(batch, x)  # While the tokens travel.
        results = [batch.kernels.moe(slab, self.experts, choices) for slab, choices in dispatch.receive()]
        y = results.pop() if len(results) == 1 else torch.cat([x[:0], *results])
        results.clear()
        y = dispatch.combine(y)
        return collectives.all_reduce(y if shared is None else y.add_(shared))

    def _shared_term(self, batch: ForwardBatch, x: Tensor) -> Tensor | None:
        if not self.shared:
            return None
        y = self.shared.own_term(batch, x)
        if self.shared_gate:
            batch.kernels.sigmoid_gate(y[:, None], batch.kernels.linear(x, self.shared_gate)[:, None])
        return y
