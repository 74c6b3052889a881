"""Picks the kernels for a device."""

import torch

from kv_messenger import Layout
from kvbaton.core.errors import StartupError
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import Kernels
from kvbaton.models.config import ModelConfig


def choose_kernels(
    model: ModelConfig, layout: Layout, rows: int, dtype: torch.dtype, device: torch.device
) -> Kernels:
    if device.type == "cpu":
        return CpuKernels(layout, model.softmax_scale, model.latent)
    try:
        from kvbaton.kernels.cuda.kernels import CudaKernels
    except ImportError as error:
        raise StartupError(f"a GPU needs kvbaton's `cuda` extra ({error}), or use --device cpu") from error
    return CudaKernels(model, layout, rows, dtype, device)
