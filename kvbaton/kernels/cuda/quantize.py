"""Turns activations into FP8, with a scale that stretches each token's block of 128 to FP8's full range."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.activation import activate, constants
from kvbaton.kernels.interface import Quantized
from kvbaton.kernels.shapes import FP8_BLOCK, Activation

QUANT_BLOCK = tl.constexpr(FP8_BLOCK)
BLOCKS_PER_PROGRAM = tl.constexpr(16)
TILE_TOKENS = 64
MANY_TOKENS = 65
"""From here on scales are laid out as cuBLAS needs them: block by block, for a multiple of four tokens. The
kernels for fewer tokens, and those of experts, are faster with each token's scales side by side."""


def whole_tiles(num_tokens: int) -> int:
    """The values have memory for this many. Hopper's copy engine is much slower past the end of a tensor."""
    return num_tokens + -num_tokens % TILE_TOKENS


def empty(
    num_tokens: int, width: int, dtype: torch.dtype, device: torch.device, for_experts: bool = False
) -> Quantized:
    if for_experts or num_tokens < MANY_TOKENS:
        scales = torch.empty(num_tokens, width // FP8_BLOCK, device=device)
    else:
        scales = torch.empty(width // FP8_BLOCK, num_tokens + -num_tokens % 4, device=device).T
    values = scales.new_empty(whole_tiles(num_tokens), width, dtype=torch.float8_e4m3fn)
    return Quantized(values[: len(scales)], scales, num_tokens, dtype)


@triton.jit
def block_scale(peak: tl.tensor) -> tl.tensor:
    """From a block's largest magnitude. Gluon's kernels call it too."""
    return tl.maximum(peak, 1e-10) / 448


@triton.jit
def scale_blocks(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From [block, 128] in float32, the values to store as FP8, and each block's scale."""
    scale = block_scale(tl.max(tl.abs(blocks), 1))
    return blocks * (1 / scale)[:, None], scale


@triton.jit(do_not_specialize=["num_tokens", "token_stride", "block_stride"])
def _quantize(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    num_tokens: int,
    token_stride: int,
    block_stride: int,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)
    token, block = index // (WIDTH // QUANT_BLOCK), index % (WIDTH // QUANT_BLOCK)
    valid = token < num_tokens
    start = token.to(tl.int64)[:, None] * WIDTH
    at = start + block[:, None] * QUANT_BLOCK + tl.arange(0, QUANT_BLOCK)[None, :]
    pdl.wait_for_inputs()
    if KIND is not None:
        gate = tl.load(x + start + at, valid[:, None], 0.0).to(tl.float32)
        up = tl.load(x + start + WIDTH + at, valid[:, None], 0.0).to(tl.float32)
        wide = activate(gate, up, KIND, LIMIT)
    else:
        wide = tl.load(x + at, valid[:, None], 0.0).to(tl.float32)
    scaled, scale = scale_blocks(wide)
    tl.store(values + at, scaled, valid[:, None])
    tl.store(scales + token * token_stride + block * block_stride, scale, valid)


def quantize(x: Tensor, gated: Activation | None = None, for_experts: bool = False) -> Quantized:
    """If `gated`, what it quantizes is that activation of the two halves of `x`."""
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = empty(len(x), width, x.dtype, x.device, for_experts)
    grid = (triton.cdiv(len(x) * width // FP8_BLOCK, BLOCKS_PER_PROGRAM.value),)
    shape = (len(x), *out.scales.stride(), width, *constants(gated))
    _quantize[grid](x.contiguous(), out.values, out.scales, *shape, launch_pdl=pdl.supported())
    return out
