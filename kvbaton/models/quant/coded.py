"""A rank's part of a matrix in terms that all formats share: a code for each weight, and scales."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.shapes import FP8_BLOCK
from kvbaton.models.quant.scheme import PER_BLOCK, Block, Kind

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of MXFP4's codes. The fourth bit is the sign."""


@dataclass(frozen=True)
class Coded:
    codes: Tensor
    """[output, input]: floats, FP8, or four bits in each uint8."""
    kind: Kind = "plain"
    scales: Tensor | None = None
    zeros: Tensor | None = None
    """Both have an entry for each block that the part touches. MXFP4's scales are exponents."""
    block: Block = (0, 0)
    origin: tuple[int, int] = (0, 0)
    """Where the part begins within its first block."""

    def fits(self, block: Block) -> bool:
        """Whether each block of that size has one scale."""
        assert self.scales is not None
        return all(
            entries == 1 or (step and not own % step and not first % step)
            for entries, step, own, first in zip(
                self.scales.shape, block, self.block, self.origin, strict=True
            )
        )

    def by(self, table: Tensor | None, block: Block) -> Tensor:
        """Its scales or zeros, with an entry for each block of a size that `fits`."""
        assert table is not None
        for axis, (step, own, first) in enumerate(zip(block, self.block, self.origin, strict=True)):
            if step != own or first:
                size = self.codes.shape[axis]
                starts = torch.arange(first, first + size, step or size, device=table.device)
                table = table.index_select(axis, starts // own if own else starts * 0)
        return table

    def widened(self, dtype: torch.dtype) -> Tensor:
        if self.kind == "plain":
            return self.codes.to(dtype)
        scales = self.by(self.scales, (1, 1)).float()
        if self.kind == "mxfp4":
            numbers = scales.new_tensor([*E2M1, *(-each for each in E2M1)])
            return numbers[self.codes.int()].mul_(scales.sub_(127).exp2_()).to(dtype)
        numbers = self.codes.float()
        if self.kind == "int4":
            numbers -= 8 if self.zeros is None else self.by(self.zeros, (1, 1))
        return numbers.mul_(scales).to(dtype)

    def in_fp8(self) -> "Coded":
        """Of plain weights that begin with a block: each block is stretched to FP8's range."""
        n, k = self.codes.shape
        padded = functional.pad(self.codes.float(), (0, -k % FP8_BLOCK, 0, -n % FP8_BLOCK))
        blocks = padded.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
        largest = torch.finfo(torch.float8_e4m3fn).max
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=1e-10) / largest
        codes = (blocks / scales).reshape(padded.shape)[:n, :k].to(torch.float8_e4m3fn)
        return Coded(codes, "fp8", scales[:, 0, :, 0], None, PER_BLOCK)

    def every_other_row(self, first: int) -> Self:
        block = (1, self.block[1])
        own = replace(self, origin=(self.origin[0], 0))
        scales, zeros = (
            None if each is None else own.by(each, block)[first::2] for each in (self.scales, self.zeros)
        )
        return replace(
            self,
            codes=self.codes[first::2],
            scales=scales,
            zeros=zeros,
            block=block,
            origin=(0, self.origin[1]),
        )

    def padded(self, axis: int) -> Self:
        """FP8, with zeros up to whole blocks along an axis."""
        assert self.scales is not None
        size, own = self.codes.shape[axis], self.block[axis]
        if not (missing := -size % FP8_BLOCK):
            return self
        entries = -(-(self.origin[axis] + size + missing) // own) if own else 1
        last = torch.arange(entries, device=self.scales.device).clamp_(max=self.scales.shape[axis] - 1)
        codes = functional.pad(self.codes.view(torch.uint8), (0, missing) if axis else (0, 0, 0, missing))
        return replace(self, codes=codes.view(self.codes.dtype), scales=self.scales.index_select(axis, last))
