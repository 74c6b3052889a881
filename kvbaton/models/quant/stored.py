"""Reads a rank's part of the tensors that hold one matrix, and fingerprints it.

Each tensor is a table with an entry for every so many outputs and inputs. A rank reads the entries that touch
its part, and counts in the fingerprint those that begin there. So ranks may share a scale or a word.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kvbaton.models.fingerprint import Fingerprint
from kvbaton.models.quant.coded import Coded
from kvbaton.models.quant.scheme import Block, Quantization
from kvbaton.models.sources import Source


@dataclass(frozen=True, kw_only=True)
class StoredMatrix:
    source: Source
    fingerprint: Fingerprint | None
    """None if another rank has the same part, and counts it."""
    name: str
    stored_name: str
    """Of its plain weights: in the model, and in the source. Other tensors have a suffix after that, or, if
    the suffix begins with a dot, in place of `.weight`."""
    shape: tuple[int, int]
    part: tuple[range, range]
    """Both are of the outputs and the inputs."""
    expert: int = 0
    num_stacked: int = 0
    """Unless zero, the tensors have a first axis of that many experts."""
    transposed: bool = False
    """Whether weights of 8 bits or more, and their scales, have the inputs first."""

    def has(self, suffix: str) -> bool:
        return _suffixed(self.stored_name, suffix) in self.source

    def plain(self) -> Coded:
        return Coded(self.table("", transposed=self.transposed))

    def fp8(self, scales: str, block: Block) -> Coded:
        codes = self.table("", dtype="float8_e4m3fn", transposed=self.transposed)
        table = self.table(scales, block, transposed=self.transposed).float()
        return Coded(codes, "fp8", table, None, block, self._origin(block))

    def coded(
        self, scheme: Quantization, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> Coded:
        return Coded(codes, scheme.kind, scales, zeros, scheme.block, self._origin(scheme.block))

    def table(
        self, suffix: str, block: Block = (1, 1), dtype: str = "", transposed: bool = False, run: int = 1
    ) -> Tensor:
        """[outputs, inputs], with an entry for each block. With no `dtype`, they are floats. A `run` is of
        entries that the tensor keeps in a last axis."""
        order = (1, 0) if transposed else (0, 1)
        steps = [block[axis] or self.shape[axis] for axis in order]
        parts = [self.part[axis] for axis in order]
        sizes = [-(-self.shape[axis] // step) for axis, step in zip(order, steps, strict=True)]
        held = [
            slice(part.start // step, -(-part.stop // step)) for part, step in zip(parts, steps, strict=True)
        ]
        table = self._read(_suffixed(self.stored_name, suffix), sizes, held, run, getattr(torch, dtype, None))
        if self.fingerprint is not None and not table.is_meta:
            row, column = (-(-part.start // step) for part, step in zip(parts, steps, strict=True))
            own = table[row - held[0].start :, (column - held[1].start) * run :].contiguous()
            name = _suffixed(self.name, suffix) + (f".{self.expert}" if self.num_stacked else "")
            self.fingerprint.add(name, own, row, column * run)
        return table.T if transposed else table

    def nibbles(
        self,
        suffix: str,
        block: Block = (1, 1),
        *,
        along: Literal["outputs", "inputs"],
        order: Sequence[int] = range(8),
        transposed: bool = False,
        plus: int = 0,
    ) -> Tensor:
        """A table in uint8, of which eight entries are stored as one int32. `plus` is added to those."""
        axis = int(along == "inputs")
        words = self.table(suffix, (block[0], 8) if axis else (8, block[1]), "int32", transposed) + plus
        each = [(words >> 4 * order.index(entry)).to(torch.uint8) & 15 for entry in range(8)]
        part = self.part[axis]
        return torch.stack(each, axis + 1).flatten(axis, axis + 1).narrow(axis, part.start % 8, len(part))

    def nibbles_in_runs(self, suffix: str, length: int) -> Tensor:
        """Codes in uint8, from a tensor of [output, run of inputs, byte]. A byte's low half is first."""
        pairs, part = self.table(suffix, (1, length), "uint8", run=length // 2), self.part[1]
        return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).narrow(1, part.start % length, len(part))

    def _read(
        self, name: str, sizes: list[int], held: list[slice], run: int, dtype: torch.dtype | None
    ) -> Tensor:
        num_rows = held[0].stop - held[0].start
        if self.num_stacked:
            sizes, held = [self.num_stacked, *sizes], [slice(self.expert, self.expert + 1), *held]
        if run > 1:
            sizes, held = [*sizes, run], [*held, slice(None)]
        # Libraries differ in the axes of length one that they give scales.
        found = self.source.shape_of(name)
        if found is not None and [each for each in found if each != 1] == [
            each for each in sizes if each != 1
        ]:
            cuts = iter([cut for cut, size in zip(held, sizes, strict=True) if size != 1])
            sizes, held = list(found), [slice(None) if size == 1 else next(cuts) for size in found]
        table = self.source.read(name, tuple(sizes), tuple(held), dtype)
        return table if len(sizes) == 2 and len(table) == num_rows else table.view(num_rows, -1)

    def _origin(self, block: Block) -> tuple[int, int]:
        row, column = (part.start % step if step else 0 for part, step in zip(self.part, block, strict=True))
        return row, column


def _suffixed(name: str, suffix: str) -> str:
    return (name.removesuffix(".weight") if suffix.startswith(".") else name) + suffix
