"""Picks the kernels for a device."""

import torch

from kv_messenger import Layout
from kvbaton.core.errors import StartupError
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import Kernels, ModelShape


def choose_kernels(
    model: ModelShape, layout: Layout, max_decodes: int, dtype: torch.dtype, device: torch.device
) -> Kernels:
    if device.type == "cpu":
        return CpuKernels(layout, model.softmax_scale, model.mla)
    try:
        from kvbaton.kernels.cuda.kernels import CudaKernels
    except ImportError as error:
        raise StartupError(f"a GPU needs kvbaton's `cuda` extra ({error}), or use --device cpu") from error
    return CudaKernels(model, layout, max_decodes, dtype, device)
