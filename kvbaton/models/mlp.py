"""The two kinds of MLP: one for all tokens, or a mixture of experts."""

import torch
from torch import Tensor

from kvbaton.core.shard import Piece
from kvbaton.kernels.interface import Experts, Matrix
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.linear import GatedMlp
from kvbaton.models.model import ForwardBatch
from kvbaton.models.weights import INPUTS, OUTPUTS, Weights, join

SMALLEST_SLAB = 2048
"""Tokens. The experts' weights are read again for each slab, so a decode step should be one."""


class DenseMlp:
    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        self.mlp = GatedMlp(weights, prefix, config.hidden_size, config.mlp_size, config.mlp_bias)

    def __call__(self, step: ForwardBatch, collectives: Collectives, x: Tensor) -> Tensor:
        return collectives.sum(self.mlp(step, x))


class MixtureMlp:
    """The experts span the node: every rank sees all groups' tokens, and adds what its own experts say."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        prefix: str,
        bias: Tensor | None = None,
        shared: GatedMlp | None = None,
    ) -> None:
        assert config.mixture
        mixture, shard, hidden = config.mixture, weights.shard, config.hidden_size
        held, piece = range(mixture.experts), shard.in_node
        if shard.expert_parallel:
            held, piece = piece.of(mixture.experts), Piece(0, 1, first_copy=True)

        def stack(projections: list[str], outputs: int, inputs: int, axis: int) -> Matrix:
            names = [f"{prefix}.experts.{expert}.{each}.weight" for expert in held for each in projections]
            joined = join(
                [weights.matrix(name, outputs, inputs, piece, axis) for name in names], weights.dtype
            )
            scales = None if joined.scales is None else joined.scales.unflatten(0, (len(held), -1))
            return Matrix(joined.values.unflatten(0, (len(held), -1)), scales)

        router = weights.take(f"{prefix}.gate.weight", mixture.experts, hidden)
        gate_up = stack(["gate_proj", "up_proj"], mixture.expert_size, hidden, OUTPUTS)
        down = stack(["down_proj"], hidden, mixture.expert_size, INPUTS)
        self.experts, self.shared = Experts(mixture, router, bias, held.start, gate_up, down), shared

    def __call__(self, step: ForwardBatch, collectives: Collectives, x: Tensor) -> Tensor:
        # In slabs, so that the experts' scratch memory does not grow with the number of groups.
        slabs = collectives.gather_tokens(x, step.dp_max_tokens).split(max(step.dp_max_tokens, SMALLEST_SLAB))
        mixed = [step.kernels.mix_experts(slab, self.experts) for slab in slabs]
        y = mixed[0] if len(mixed) == 1 else torch.cat(mixed)
        if self.shared:
            y[collectives.shard.dp_rank * step.dp_max_tokens :][: len(x)].add_(self.shared(step, x))
        return collectives.scatter_sum(y, len(x))
