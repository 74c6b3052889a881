"""Puts parts of matrices one under another, in the form in which a device multiplies them."""

import functools
import logging
from dataclasses import replace

import torch
from torch import Tensor

from kvbaton.core.errors import StartupError
from kvbaton.kernels import packing
from kvbaton.kernels.interface import Matrix
from kvbaton.kernels.shapes import FP8_BLOCK, PACKED_BLOCK
from kvbaton.models.quant.coded import Coded
from kvbaton.models.quant.scheme import PER_BLOCK, PER_CHANNEL

log = logging.getLogger(__name__)


def join(parts: list[Coded], dtype: torch.dtype, on_cpu: bool, num_stacked: int = 0) -> Matrix:
    """With `num_stacked`, they are that many experts. What a device cannot take as it is, is widened."""
    kinds = {each.kind for each in parts}
    matrix = None
    if not on_cpu and kinds != {"plain"}:
        if len(kinds) == 1:
            matrix = _in_fp8(parts, num_stacked or 1) if kinds == {"fp8"} else _in_four_bits(parts, dtype)
        if not matrix:
            _warn_of_widening(*parts[0].codes.shape)
    matrix = matrix or Matrix(_cat([each.widened(dtype) for each in parts]))
    if not num_stacked:
        return matrix
    tensors = {name: each for name, each in vars(matrix).items() if isinstance(each, Tensor)}
    return replace(matrix, **{name: each.unflatten(0, (num_stacked, -1)) for name, each in tensors.items()})


def _in_fp8(parts: list[Coded], num_stacked: int) -> Matrix | None:
    """A scale for a whole tensor is one for each of its blocks too, if they line up."""
    k = parts[0].codes.shape[1]
    if k % FP8_BLOCK:
        return None
    per_matrix = len(parts) // num_stacked
    # Only a matrix's last part may end within a block. An expert's gate and up are of one size.
    inner = parts[: per_matrix - 1]
    values = _cat([each.codes for each in parts])
    if all(each.fits(PER_BLOCK) for each in parts) and not any(len(each.codes) % FP8_BLOCK for each in inner):
        return Matrix(values, _cat([each.by(each.scales, PER_BLOCK) for each in parts]))
    if not all(each.fits(PER_CHANNEL) for each in parts):
        return None
    row_scales = _cat([each.by(each.scales, PER_CHANNEL)[:, 0] for each in parts])
    num_blocks = num_stacked * -(-len(values) // num_stacked // FP8_BLOCK)
    # Some kernels apply the rows' scales to outputs in 16 bits, which must not have overflowed by then.
    usual = row_scales.mean().clamp(min=1e-20)
    return Matrix(values, usual.repeat(num_blocks, k // FP8_BLOCK), row_scales / usual)


def _in_four_bits(parts: list[Coded], dtype: torch.dtype) -> Matrix | None:
    """Where a split cuts through groups, they are taken as several smaller ones with the same scale."""
    first = parts[0]
    group = next((size for size in packing.GROUPS if all(each.fits((1, size)) for each in parts)), None)
    if (
        not group
        or first.codes.shape[1] % PACKED_BLOCK
        or any(len(each.codes) % packing.STRIP for each in parts)
    ):
        return None
    codes = _cat([each.codes for each in parts])
    scales = _cat([each.by(each.scales, (1, group)) for each in parts])
    if first.kind == "mxfp4":
        if dtype != torch.bfloat16:
            raise StartupError("on a GPU, MXFP4 weights need --dtype bfloat16")
        return packing.pack_mxfp4(codes, scales)
    zeros = None if first.zeros is None else _cat([each.by(each.zeros, (1, group)) for each in parts])
    return packing.pack_int4(codes, scales.to(dtype), zeros, group)


def _cat(tensors: list[Tensor]) -> Tensor:
    return (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).contiguous()


@functools.cache
def _warn_of_widening(n: int, k: int) -> None:
    log.warning("quantized matrices of %d x %d do not suit the GPU's kernels, and are held in 16 bits", n, k)
