"""Picks the kernel for a projection, by the GPU, the number of tokens and the type of the weights."""

import functools

import torch
from torch import Tensor

from kvbaton.kernels.cuda import gated, gemm, pointwise, skinny, skinny_plan
from kvbaton.kernels.interface import Matrix


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), len(weight.values)) if out is None else out
    if _try_skinny(x, weight, bias, out):
        return out
    if weight.scales is not None:
        gemm.fp8_gemm(x, weight, out)
        return out if bias is None else out.add_(bias)
    if bias is None:
        return torch.mm(x, weight.values.T, out=out)
    return torch.addmm(bias, x, weight.values.T, out=out)


def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    n = len(weight.values) // 2
    if bias is None and not n % 128:
        out = x.new_empty(len(x), n)
        if _try_skinny(x, weight, None, out):
            return out
        num_sms = _usable_sms(x, weight, out)
        if weight.scales is None and len(x) >= gated.MIN_TOKENS and num_sms:
            gated.gemm(x, weight.values, out, num_sms)
            return out
    return pointwise.silu_mul(linear(x, weight, bias))


def _try_skinny(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> bool:
    fp8 = weight.scales is not None
    is_gated = len(weight.values) > out.shape[1]
    num_sms = _usable_sms(x, weight, out) if len(x) <= skinny_plan.MAX_TOKENS else 0
    plan = skinny_plan.plan(*out.shape, x.shape[1], is_gated, fp8, num_sms) if num_sms else None
    if plan:
        skinny.gemm(Matrix(*gemm.quantize(x)) if fp8 else Matrix(x), weight, bias, out, plan)
    return plan is not None


def _usable_sms(x: Tensor, weight: Matrix, out: Tensor) -> int:
    """Zero unless the GPU is a Hopper, and its copy engine can take these operands."""
    dense = all(each.is_contiguous() and not each.data_ptr() % 16 for each in (x, weight.values, out))
    return _hopper_sms(x.device) if dense and not x.shape[1] % 8 else 0


@functools.cache
def _hopper_sms(device: torch.device) -> int:
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count if properties.major == 9 else 0
