"""The kinds of MLP: a dense one, and a mixture of experts."""

import torch
from torch import Tensor

from kvbaton.core.shard import Piece
from kvbaton.kernels.interface import Activations, Experts, Matrix
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.linear import column_parallel, row_parallel
from kvbaton.models.model import ForwardBatch
from kvbaton.models.weights import INPUTS, OUTPUTS, Weights, join

SMALLEST_SLAB = 2048
"""Tokens. The experts' weights are read again for each slab, so a decode step should be one."""


class Mlp:
    """down(silu(gate(x)) * up(x))"""

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str, size: int) -> None:
        outputs = dict.fromkeys(("gate_proj", "up_proj"), (size, weights.shard.in_group()))
        self.gate_up = column_parallel(weights, prefix, config.hidden_size, outputs, config.mlp_bias)
        self.down = row_parallel(weights, f"{prefix}.down_proj", size, config.hidden_size, config.mlp_bias)

    def __call__(self, batch: ForwardBatch, collectives: Collectives, x: Activations) -> Tensor:
        return collectives.all_reduce(self.own_term(batch, x))

    def own_term(self, batch: ForwardBatch, x: Activations) -> Tensor:
        return self.down(batch, self.gate_up.gated(batch, x, into=self.down))


class Moe:
    """The experts span the node: a rank sees the tokens of all DP ranks, and adds what its experts say."""

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str, score_bias: bool) -> None:
        moe = config.moe
        assert moe
        if weights.shard.expert_parallel:
            held = weights.shard.in_node.of(moe.num_experts)
            piece = Piece(0, 1, first_copy=True)
        else:
            held = range(moe.num_experts)
            piece = weights.shard.in_node

        def stack(projections: list[str], size: int, input_size: int, axis: int) -> Matrix:
            names = [f"{prefix}.experts.{expert}.{each}.weight" for expert in held for each in projections]
            matrices = [weights.matrix(name, size, input_size, piece, axis) for name in names]
            joined = join(matrices, weights.dtype)
            scales = None if joined.scales is None else joined.scales.unflatten(0, (len(held), -1))
            return Matrix(joined.values.unflatten(0, (len(held), -1)), scales)

        router = weights.take(f"{prefix}.gate.weight", moe.num_experts, config.hidden_size)
        bias = None
        if score_bias:  # In 16 bits it would be coarser than the differences that it decides.
            bias = weights.take(f"{prefix}.gate.e_score_correction_bias", len(router), dtype=torch.float32)
        gate_up = stack(["gate_proj", "up_proj"], moe.expert_size, config.hidden_size, OUTPUTS)
        down = stack(["down_proj"], config.hidden_size, moe.expert_size, INPUTS)
        self.experts = Experts(moe, router, bias, first=held.start, gate_up=gate_up, down=down)
        shared_size = moe.shared_size
        self.shared = Mlp(config, weights, f"{prefix}.shared_experts", shared_size) if shared_size else None

    def __call__(self, batch: ForwardBatch, collectives: Collectives, x: Activations) -> Tensor:
        assert isinstance(x, Tensor)  # The router needs it in 16 bits.
        padded = batch.dp_max_tokens
        # In slabs, so that the experts' scratch memory does not grow with the number of DP ranks.
        slabs = collectives.all_gather_tokens(x, padded).split(max(padded, SMALLEST_SLAB))
        results = [batch.kernels.moe(slab, self.experts) for slab in slabs]
        y = results[0] if len(results) == 1 else torch.cat(results)
        if self.shared:
            y[collectives.shard.dp_rank * padded :][: len(x)].add_(self.shared.own_term(batch, x))
        return collectives.reduce_scatter_tokens(y, len(x))
