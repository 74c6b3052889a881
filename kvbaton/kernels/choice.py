"""Picks the kernels and the streams for a device."""

import torch

from kv_messenger import Layout
from kvbaton.core.errors import StartupError
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import Kernels, ModelShape
from kvbaton.kernels.stream import CpuStream, Stream


def choose_kernels(
    model: ModelShape,
    layout: Layout,
    max_decodes: int,
    dtype: torch.dtype,
    device: torch.device,
    max_drafts: int = 0,
) -> Kernels:
    if device.type == "cpu":
        return CpuKernels(layout, model.softmax_scale, model.mla)
    try:
        from kvbaton.kernels.cuda.kernels import CudaKernels
    except ImportError as error:
        raise StartupError(f"a GPU needs kvbaton's `cuda` extra ({error}), or use --device cpu") from error
    return CudaKernels(model, layout, max_decodes, dtype, device, max_drafts)


def split_device(device: torch.device, model: ModelShape, first_sms: int) -> tuple[Stream, Stream, float]:
    """Two lanes, and the first one's share of the device. On a CPU each is a thread."""
    if device.type == "cpu":
        return CpuStream(), CpuStream(), 0.5
    if model.mla:  # FlashInfer's MLA kernel needs a block on every SM of the GPU at once.
        raise StartupError("--decode-sms does not work with MLA on a GPU; leave it out")
    from kvbaton.kernels.cuda.partition import split_gpu

    return split_gpu(device, first_sms)
