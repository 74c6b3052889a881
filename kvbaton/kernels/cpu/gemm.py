"""A CPU's projections. For a batch of decodes BLAS spends as long repacking the weights as multiplying them,
and for a single one it may use one core. So those go to a few lines of C where there is a compiler."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

TOKENS = range(1, 129)
FEWEST_OUTPUTS, FEWEST_WEIGHTS = 6, 1 << 17
PADDING = 16
log = logging.getLogger(__name__)


def project(x: Tensor, weight: Tensor, out: Tensor | None) -> Tensor:
    (count, width), height = x.shape, len(weight)
    out = x.new_empty(count, height) if out is None else out
    worth = count in TOKENS and height >= FEWEST_OUTPUTS and height * width >= FEWEST_WEIGHTS
    if worth and weight.shape[1] == width and out.shape == (count, height):
        operands = (x, weight, out, x.new_empty(count + PADDING, width))
        plain = all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in operands)
        if plain and (kernel := _kernel()):
            kernel(*(each.data_ptr() for each in operands), count, height, width, torch.get_num_threads())
            return out
    return torch.mm(x, weight.T, out=out)


@functools.cache
def _kernel() -> Callable[..., None] | None:
    """Not cached on disk: it is for this very processor, and takes under a second."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = ("-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), f"{folder}/product.so"
            subprocess.run([*compiler, *flags, source, "-o", library], check=True, capture_output=True)
            kernel = ctypes.CDLL(library).project
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("batches decode more slowly, for want of a C compiler with OpenMP: %s", error)
        return None
    kernel.restype, kernel.argtypes = None, [*[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3, ctypes.c_int]
    return kernel
