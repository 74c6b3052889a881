"""Projections, split over an attention group: first by their outputs, then by their inputs, then summed."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.core.shard import Piece
from kvbaton.kernels.interface import LowRank, Matrix
from kvbaton.models.model import ForwardBatch
from kvbaton.models.weights import INPUTS, OUTPUTS, Weights, join


@dataclass(frozen=True)
class Part:
    """The piece of one of a checkpoint's projections that a rank holds."""

    name: str
    outputs: slice
    inputs: slice


@dataclass
class Linear:
    weight: Matrix
    bias: Tensor | None
    parts: list[Part]
    low_rank: LowRank | None = None
    shrink: Matrix | None = None
    """The adapters' first halves, if they cannot be further rows of `weight`."""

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
        held = [Part(name, _span(piece, size), slice(0, inputs)) for name, size, piece in named]
        return cls(join(parts, weights.dtype), torch.cat(biases) if bias else None, held)

    @classmethod
    def by_inputs(cls, weights: Weights, name: str, inputs: int, outputs: int, bias: bool) -> "Linear":
        """The group's results are still to be summed, so only its leader adds the bias."""
        weight = weights.matrix(f"{name}.weight", outputs, inputs, weights.shard.in_group(), INPUTS)
        held = Part(name, slice(0, outputs), _span(weights.shard.in_group(), inputs))
        adds = bias and weights.shard.tp_rank == 0
        return cls(weight, weights.take(f"{name}.bias", outputs) if adds else None, [held])

    def __call__(self, step: ForwardBatch, x: Tensor, gated: bool = False) -> Tensor:
        """`gated`: SiLU of the first part, times the second."""
        kernels = step.kernels
        if not self.low_rank:
            return (kernels.gated_linear if gated else kernels.linear)(x, self.weight, self.bias)
        y = kernels.linear(x, self.weight, self.bias)
        shrunk = kernels.linear(x, self.shrink) if self.shrink else y[:, sum(self.low_rank.sizes) :]
        return kernels.add_low_rank(y, shrunk, self.low_rank, step.inputs, gated)

    def make_room(self, slots: int, rank: int, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """For adapters: returns each part's A [slot x rank, input] and B [output, slot x rank]. The A ride
        along in the matrix product, which saves a step a kernel for each projection."""
        sizes, values = [part.outputs.stop - part.outputs.start for part in self.parts], self.weight.values
        width = slots * rank + -slots * rank % 16
        rows = len(sizes) * width
        if self.weight.scales is None:
            self.weight = Matrix(functional.pad(values, (0, 0, 0, rows)))
            self.bias = None if self.bias is None else functional.pad(self.bias, (0, rows))
        else:
            self.shrink = Matrix(values.new_zeros(rows, values.shape[1], dtype=dtype))
        self.low_rank = LowRank(values.new_zeros(len(values), width, dtype=dtype), sizes, rank)
        a = (self.shrink or self.weight).values[-rows:]
        return list(zip(a.split(width), self.low_rank.b.split(sizes), strict=True))


class GatedMlp:
    """down(silu(gate(x)) * up(x)): this rank's term of the group's sum."""

    def __init__(self, weights: Weights, prefix: str, hidden: int, size: int, bias: bool = False) -> None:
        inner = (size, weights.shard.in_group())
        self.gate_up = Linear.by_outputs(weights, prefix, hidden, bias, gate_proj=inner, up_proj=inner)
        self.down = Linear.by_inputs(weights, f"{prefix}.down_proj", size, hidden, bias)

    def __call__(self, step: ForwardBatch, x: Tensor) -> Tensor:
        return self.down(step, self.gate_up(step, x, gated=True))


def linears(part: object) -> Iterator[Linear]:
    """All that a part of a model holds, however deep."""
    if isinstance(part, Linear):
        yield part
    elif not isinstance(part, Tensor):
        for each in part if isinstance(part, list) else getattr(part, "__dict__", {}).values():
            yield from linears(each)


def _span(piece: Piece, size: int) -> slice:
    return slice(piece.of(size).start, piece.of(size).stop)
