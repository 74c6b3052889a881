"""Tensor-parallel projections: one is split by its outputs, and the next by its inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.core.shard import Piece
from kvbaton.kernels.interface import Activations, LoraB, Matrix
from kvbaton.kernels.shapes import Activation
from kvbaton.models.model import ForwardBatch
from kvbaton.models.weights import INPUTS, OUTPUTS, Weights, piece_slice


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
    lora_b: LoraB | None = None
    lora_a: Matrix | None = None
    """Only beside quantized weights. Otherwise the adapters' A are further rows of `weight`."""

    @property
    def takes_fp8(self) -> bool:
        """Whether its input may be quantized already. Adapters need theirs in 16 bits."""
        return self.weight.is_fp8 and not self.lora_b

    def __call__(self, batch: ForwardBatch, x: Activations) -> Tensor:
        y = batch.kernels.linear(x, self.weight, self.bias)
        return self._add_lora(batch, x, y, None) if self.lora_b else y

    def gated(
        self, batch: ForwardBatch, x: Activations, into: "Linear", activation: Activation
    ) -> Activations:
        """The activation of its two parts, as the input of `into`."""
        if self.lora_b:
            return self._add_lora(batch, x, batch.kernels.linear(x, self.weight, self.bias), activation)
        return batch.kernels.gated_linear(x, self.weight, self.bias, into.takes_fp8, activation)

    def _add_lora(self, batch: ForwardBatch, x: Activations, y: Tensor, gated: Activation | None) -> Tensor:
        assert self.lora_b
        shrunk = batch.kernels.linear(x, self.lora_a) if self.lora_a else y[:, sum(self.lora_b.sizes) :]
        return batch.kernels.lora_expand(y, shrunk, self.lora_b, batch.inputs, gated)

    def make_room(self, num_slots: int, rank: int, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """For adapters: returns each part's A [LoRA slot x rank, input] and B [output, LoRA slot x rank].
        The A ride along in the projection's GEMM, which saves a kernel."""
        values, (n, k) = self.weight.values, self.weight.shape
        sizes = [part.outputs.stop - part.outputs.start for part in self.parts]
        width = -(-num_slots * rank // 16) * 16
        num_rows = len(sizes) * width
        if self.weight.scales is None:
            self.weight = Matrix(functional.pad(values, (0, 0, 0, num_rows)))
            self.bias = None if self.bias is None else functional.pad(self.bias, (0, num_rows))
        else:
            self.lora_a = Matrix(values.new_zeros(num_rows, k, dtype=dtype))
        self.lora_b = LoraB(values.new_zeros(n, width, dtype=dtype), sizes, rank)
        a = (self.lora_a or self.weight).values[-num_rows:]
        return list(zip(a.split(width), self.lora_b.values.split(sizes), strict=True))


def column_parallel(
    weights: Weights, prefix: str, input_size: int, outputs: dict[str, tuple[int, Piece]], bias: bool = False
) -> Linear:
    """Several projections of one input as one GEMM. `outputs` has each one's size, and this rank's piece."""
    listed = [(name, size, piece) for name, (size, piece) in outputs.items()]
    return fused_projections(weights, prefix, input_size, listed, bias)


def fused_projections(
    weights: Weights, prefix: str, input_size: int, outputs: list[tuple[str, int, Piece]], bias: bool = False
) -> Linear:
    """The same, where a projection may come in several pieces."""
    named = [(f"{prefix}.{name}", size, piece) for name, size, piece in outputs]
    stored = [weights.find(f"{name}.weight", size, input_size, piece, OUTPUTS) for name, size, piece in named]
    biases = [weights.take(f"{name}.bias", size, piece=piece) for name, size, piece in named if bias]
    parts = [Part(name, piece_slice(piece, size), slice(0, input_size)) for name, size, piece in named]
    weight = weights.join([weights.read(each) for each in stored])
    return Linear(weight, torch.cat(biases) if bias else None, parts)


def row_parallel(weights: Weights, name: str, input_size: int, size: int, bias: bool = False) -> Linear:
    """An all-reduce follows, so only the first TP rank adds the bias."""
    piece = weights.shard.in_group()
    weight = weights.matrix(f"{name}.weight", size, input_size, piece, INPUTS)
    own_bias = weights.take(f"{name}.bias", size) if bias and weights.shard.tp_rank == 0 else None
    return Linear(weight, own_bias, [Part(name, slice(0, size), piece_slice(piece, input_size))])


def linears(part: object) -> Iterator[Linear]:
    """All that a part of a model holds, however deep."""
    if isinstance(part, Linear):
        yield part
    elif not isinstance(part, Tensor | Enum):
        for each in part if isinstance(part, list) else getattr(part, "__dict__", {}).values():
            yield from linears(each)
