"""Picks the kernel for a projection, by the GPU, the number of tokens and the type of the weights."""

import torch
import triton
from torch import Tensor

from kvbaton.kernels.cuda import (
    fp8_hopper,
    fp8_narrow,
    gated,
    gemm,
    packed_gemm,
    packed_plan,
    quantize,
    skinny,
    skinny_plan,
    unpack,
)
from kvbaton.kernels.cuda.activation import activate_halves
from kvbaton.kernels.cuda.sms import hopper_sms
from kvbaton.kernels.interface import Activations, Matrix, Packed, Quantized
from kvbaton.kernels.shapes import FP8_BLOCK, SILU, Activation

CUBLAS_SCALES_BLOCKS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def linear(x: Activations, weight: Matrix, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if isinstance(weight, Packed):
        y = _packed(x, weight, bias, None)
        return y if out is None else out.copy_(y)
    x = _as_input(x, weight)
    if isinstance(x, Quantized) and (out is None or _is_dense(out)):
        n, k = weight.values.shape
        if width := fp8_narrow.tile_width(len(x), n, k, _usable_sms(x, weight)):
            out = _empty(x, n) if out is None else out
            fp8_narrow.gemm(x, weight, bias, out, width)
            return out
    plan = _skinny_plan(x, weight, gated=False)
    if not plan and isinstance(x, Quantized) and weight.scales is not None and _suits_cublas(x, weight):
        y = torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales.T, out_dtype=x.dtype)
        out = y[: len(x)] if out is None else out.copy_(y[: len(x)])
        return _finish(out, weight, bias)
    out = _empty(x, len(weight.values)) if out is None else out
    if plan and _is_dense(out):
        skinny.gemm(x, weight, bias, out, plan)
        return out
    if isinstance(x, Quantized):
        num_sms = _usable_sms(x, weight) if fp8_hopper.takes(weight) and _is_dense(out) else 0
        if 0 < num_sms < _num_tiles(x, len(weight.values) // 2):
            fp8_hopper.gemm(x, weight, out, num_sms)
        else:
            gemm.fp8_gemm(x, weight, out)
        return _finish(out, weight, bias)
    if bias is None:
        return torch.mm(x, weight.values.T, out=out)
    return torch.addmm(bias, x, weight.values.T, out=out)


def linear_in_float32(x: Tensor, weight: Tensor) -> Tensor:
    if not (plan := _skinny_plan(x, Matrix(weight), gated=False)):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    skinny.gemm(x, Matrix(weight), None, out, plan)
    return out


def gated_linear(
    x: Activations, weight: Matrix, bias: Tensor | None, fp8: bool, activation: Activation = SILU
) -> Activations:
    if isinstance(weight, Packed):
        return _packed(x, weight, bias, activation)
    x = _as_input(x, weight)
    n = len(weight.values) // 2
    if bias is None and not n % 128:
        num_sms = _usable_sms(x, weight)
        if plan := _skinny_plan(x, weight, gated=True):
            out = _empty(x, n)
            skinny.gemm(x, weight, None, out, plan, activation)
            return out
        if num_sms and isinstance(x, Tensor) and len(x) >= gated.MIN_TOKENS:
            out = _empty(x, n)
            gated.gemm(x, weight.values, out, num_sms, activation)
            return out
        suits_hopper = fp8 and activation == SILU and fp8_hopper.takes(weight)
        if num_sms and isinstance(x, Quantized) and suits_hopper and _fills(_num_tiles(x, n), num_sms):
            quantized = quantize.empty(len(x), n, x.dtype, x.values.device)
            fp8_hopper.gemm(x, weight, quantized, num_sms)
            return quantized
    gate_up = linear(x, weight, bias)
    return quantize.quantize(gate_up, activation) if fp8 else activate_halves(gate_up, activation)


def _packed(x: Activations, weight: Packed, bias: Tensor | None, gated: Activation | None) -> Tensor:
    assert isinstance(x, Tensor)
    if plan := packed_plan.choose(packed_plan.PROJECTIONS, len(x)):
        out = _empty(x, weight.shape[0] // (2 if gated else 1))
        packed_gemm.gemm(x.contiguous(), weight, bias, out, plan, gated)
        return out
    wide = Matrix(unpack.widen(weight, x.dtype))
    y = gated_linear(x, wide, bias, False, gated) if gated else linear(x, wide, bias)
    assert isinstance(y, Tensor)
    return y


def _finish(y: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    """What the FP8 kernels for many tokens leave undone."""
    if weight.row_scales is not None:
        y.mul_(weight.row_scales)
    return y if bias is None else y.add_(bias)


def _as_input(x: Activations, weight: Matrix) -> Activations:
    return quantize.quantize(x) if weight.scales is not None and isinstance(x, Tensor) else x


def _empty(x: Activations, width: int) -> Tensor:
    return (x if isinstance(x, Tensor) else x.values).new_empty(len(x), width, dtype=x.dtype)


def _num_tiles(x: Quantized, n: int) -> int:
    """Of 128 x 128 outputs, for kernels that have no smaller ones and need the layout of many tokens."""
    return triton.cdiv(len(x), 128) * triton.cdiv(n, 128) if len(x) >= quantize.MANY_TOKENS else 0


def _fills(num_tiles: int, num_sms: int) -> bool:
    """Whether few enough SMs idle in the last round. With several rounds, cuBLAS's smaller tiles compete."""
    num_rounds = triton.cdiv(num_tiles, num_sms)
    return num_tiles > (0.75 if num_rounds > 1 else 0.5) * num_rounds * num_sms


def _suits_cublas(x: Quantized, weight: Matrix) -> bool:
    """It reads each row of the weights' scales as if padded to a multiple of four, which ours are not."""
    n, k = weight.values.shape
    num_sms = _usable_sms(x, weight) if CUBLAS_SCALES_BLOCKS else 0
    return num_sms > 0 and not n % 16 and not k % (4 * FP8_BLOCK) and _num_tiles(x, n) > num_sms / 3


def _skinny_plan(x: Activations, weight: Matrix, gated: bool) -> skinny_plan.Plan | None:
    if len(x) > skinny_plan.MAX_TOKENS:
        return None
    n, k = weight.values.shape
    num_sms = _usable_sms(x, weight)
    fp8 = weight.scales is not None
    return skinny_plan.plan(len(x), n // 2 if gated else n, k, gated, fp8, num_sms) if num_sms else None


def _usable_sms(x: Activations, weight: Matrix) -> int:
    """Zero unless the GPU is a Hopper, and its copy engine can take these operands."""
    dense = _is_dense(weight.values) and (isinstance(x, Quantized) or _is_dense(x))
    return hopper_sms(weight.values.device) if dense and not weight.values.shape[1] % 8 else 0


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and not x.data_ptr() % 16
