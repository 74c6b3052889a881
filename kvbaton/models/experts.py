"""Loads a layer's router, and a rank's part of its experts, in whichever way the checkpoint stores them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.core.shard import Piece
from kvbaton.kernels.interface import Experts, Matrix
from kvbaton.models.config import ModelConfig
from kvbaton.models.weights import INPUTS, OUTPUTS, Weights, join


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """What a family's tensors are called within a layer, and which of them it has."""

    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """Of one expert, unless they are stacked in `gate_up_proj` and `down_proj`."""
    shared: str = "mlp.shared_experts"
    shared_gate: str = ""
    score_bias: bool = False
    """Whether scores are sigmoids, with a bias that counts only for the choice."""
    biases: bool = False
    """As in gpt-oss: the router and the experts have biases, and an expert's gate and up alternate."""


def load_experts(config: ModelConfig, weights: Weights, prefix: str, names: ExpertNames) -> Experts:
    moe, hidden = config.moe, config.hidden_size
    assert moe
    if weights.shard.expert_parallel:
        held, piece = weights.shard.in_node.of(moe.num_experts), Piece(0, 1, first_copy=True)
    else:
        held, piece = range(moe.num_experts), weights.shard.in_node
    experts, router = f"{prefix}.{names.experts}", f"{prefix}.{names.router}"
    size, own = moe.expert_size, piece.of(moe.expert_size)

    def stack(projections: tuple[str, ...], size: int, input_size: int, axis: int) -> Matrix:
        each = [f"{experts}.{expert}.{name}.weight" for expert in held for name in projections]
        joined = join([weights.matrix(name, size, input_size, piece, axis) for name in each], weights.dtype)
        scales = None if joined.scales is None else joined.scales.unflatten(0, (len(held), -1))
        return Matrix(joined.values.unflatten(0, (len(held), -1)), scales)

    def stacked(name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        return weights.take_stacked(f"{experts}.{name}", (moe.num_experts, *shape), (held, *part))

    def in_float32(name: str) -> Tensor:
        """In 16 bits a bias would be coarser than the differences that it decides."""
        return weights.take(f"{router}.{name}", moe.num_experts, dtype=torch.float32)

    gate_up_bias = down_bias = None
    if names.biases:
        pairs = range(2 * own.start, 2 * own.stop)
        alternating = stacked("gate_up_proj", (hidden, 2 * size), range(hidden), pairs).mT
        gate_up = Matrix(torch.cat([alternating[:, ::2], alternating[:, 1::2]], 1).contiguous())
        down = Matrix(stacked("down_proj", (size, hidden), own, range(hidden)).mT.contiguous())
        alternating = stacked("gate_up_proj_bias", (2 * size,), pairs)
        gate_up_bias = torch.cat([alternating[:, ::2], alternating[:, 1::2]], 1)
        down_bias = None if piece.index else stacked("down_proj_bias", (hidden,), range(hidden))
    elif f"{experts}.gate_up_proj" in weights:
        halves = own, range(size + own.start, size + own.stop)
        gate_up = Matrix(
            torch.cat(
                [stacked("gate_up_proj", (2 * size, hidden), half, range(hidden)) for half in halves], 1
            )
        )
        down = Matrix(stacked("down_proj", (hidden, size), range(hidden), own))
    else:
        gate_up = stack(names.projections[:2], size, hidden, OUTPUTS)
        down = stack(names.projections[2:], hidden, size, INPUTS)
    return Experts(
        config=moe,
        router=weights.take(f"{router}.weight", moe.num_experts, hidden),
        bias=in_float32("e_score_correction_bias") if names.score_bias else None,
        first=held.start,
        gate_up=gate_up,
        down=down,
        load=down.values.new_zeros(len(held), dtype=torch.int64),
        activation=config.activation,
        logit_bias=in_float32("bias") if names.biases else None,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    )
