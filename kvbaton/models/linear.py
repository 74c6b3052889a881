"""Projections, split over an attention group: first by their outputs, then by their inputs, then summed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.kernels.interface import Kernels, Matrix
from kvbaton.models.shard import Piece
from kvbaton.models.weights import INPUTS, OUTPUTS, Weights, join


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None

    @classmethod
    def by_outputs(
        cls, weights: Weights, prefix: str, inputs: int, bias: bool, **outputs: tuple[int, Piece]
    ) -> "Linear":
        """A piece of each of several projections of one input, as one matrix product."""
        named = [(f"{prefix}.{name}", size, piece) for name, (size, piece) in outputs.items()]
        parts = [
            weights.matrix(f"{name}.weight", size, inputs, piece, OUTPUTS) for name, size, piece in named
        ]
        biases = [weights.take(f"{name}.bias", size, piece=piece) for name, size, piece in named if bias]
        return cls(join(parts, weights.dtype), torch.cat(biases) if bias else None)

    @classmethod
    def by_inputs(cls, weights: Weights, name: str, inputs: int, outputs: int, bias: bool) -> "Linear":
        """The group's results are still to be summed, so only its leader adds the bias."""
        weight = weights.matrix(f"{name}.weight", outputs, inputs, weights.shard.in_group(), INPUTS)
        adds = bias and weights.shard.tp_rank == 0
        return cls(weight, weights.take(f"{name}.bias", outputs) if adds else None)

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


class GatedMlp:
    """down(silu(gate(x)) * up(x)): this rank's term of the group's sum."""

    def __init__(self, weights: Weights, prefix: str, hidden: int, size: int, bias: bool = False) -> None:
        inner = (size, weights.shard.in_group())
        self.gate_up = Linear.by_outputs(weights, prefix, hidden, bias, gate_proj=inner, up_proj=inner)
        self.down = Linear.by_inputs(weights, f"{prefix}.down_proj", size, hidden, bias)

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return self.down(kernels, kernels.gated_linear(x, self.gate_up.weight, self.gate_up.bias))
