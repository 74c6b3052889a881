"""A CPU's GEMMs. For a batch of decodes BLAS spends as long repacking the weights as multiplying them,
and for a single one it may use one core. So those go to a few lines of C where there is a compiler."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kvbaton.kernels.cpu.compiler import compile_library

TOKENS = range(1, 129)
FEWEST_OUTPUTS, FEWEST_WEIGHTS = 6, 1 << 17
PADDING = 16


def gemm(x: Tensor, weight: Tensor, out: Tensor | None) -> Tensor:
    m, k = x.shape
    n = len(weight)
    out = x.new_empty(m, n) if out is None else out
    worth = m in TOKENS and n >= FEWEST_OUTPUTS and n * k >= FEWEST_WEIGHTS
    if worth and weight.shape[1] == k and out.shape == (m, n):
        operands = (x, weight, out, x.new_empty(m + PADDING, k))
        plain = all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in operands)
        kernel = _kernel() if plain else None
        if kernel:
            kernel(*(each.data_ptr() for each in operands), m, n, k, torch.get_num_threads())
            return out
    return torch.mm(x, weight.T, out=out)


@functools.cache
def _kernel() -> Callable[..., None] | None:
    slower = "batches decode more slowly, for want of a C compiler with OpenMP"
    if not (library := compile_library("gemm.c", "-fopenmp", warning=slower)):
        return None
    kernel = library.gemm
    kernel.restype = None
    kernel.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3, ctypes.c_int]
    return kernel
