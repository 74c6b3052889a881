"""Norms. Unlike a library's, they let the next kernel start while they run."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl, quantize
from kvbaton.kernels.cuda.quantize import QUANT_BLOCK
from kvbaton.kernels.interface import Quantized


@triton.jit(do_not_specialize=["token_stride", "block_stride"])
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    stride: int,
    token_stride: int,
    block_stride: int,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    LANES: tl.constexpr = triton.next_power_of_2(WIDTH)
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, LANES)
    valid = column < WIDTH
    gain = tl.load(weight + column, valid).to(tl.float32)
    pdl.wait_for_inputs()
    wide = tl.load(x + token * stride + column, valid, 0.0).to(tl.float32)
    if residual is not None:
        wide += tl.load(residual + token * WIDTH + column, valid, 0.0).to(tl.float32)
        tl.store(residual + token * WIDTH + column, wide, valid)
    y = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS) * gain
    if scales is not None:
        scaled, scale = quantize.scale_blocks(y.reshape(LANES // QUANT_BLOCK, QUANT_BLOCK))
        y = scaled.reshape(LANES)
        block = tl.arange(0, LANES // QUANT_BLOCK)
        tl.store(scales + token * token_stride + block * block_stride, scale, block < WIDTH // QUANT_BLOCK)
    tl.store(out + token * WIDTH + column, y, valid)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape)
    _launch_norm(x, weight, eps, residual, out, None)
    return out


def rms_norm_fp8(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Quantized:
    out = quantize.empty(len(x), x.shape[1], x.dtype, x.device)
    _launch_norm(x, weight, eps, residual, out.values, out.scales)
    return out


def _launch_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out: Tensor, scales: Tensor | None
) -> None:
    strides = (x.stride(0), 0, 0) if scales is None else (x.stride(0), *scales.stride())
    num_warps = min(max(triton.next_power_of_2(x.shape[1]) // 512, 1), 16)
    options = {"num_warps": num_warps, "launch_pdl": pdl.supported()}
    _norm[(len(x),)](x, residual, weight, out, scales, *strides, eps, x.shape[1], **options)
