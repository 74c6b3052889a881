"""Picks the kernels and the streams for a device."""

import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from kv_messenger import Layout
from kvbaton.core.errors import StartupError
from kvbaton.kernels.cpu.attention import CpuAttention
from kvbaton.kernels.cpu.delta_net import CpuDeltaNet
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import Kernels
from kvbaton.kernels.kv_interface import Attention, Recurrence
from kvbaton.kernels.shapes import AttentionShape, DeltaNetConfig
from kvbaton.kernels.stream import CpuStream, Stream


def choose_kernels(device: torch.device) -> Kernels:
    return CpuKernels() if device.type == "cpu" else _cuda("kernels").CudaKernels()


def choose_attention(
    shape: AttentionShape,
    layout: Layout,
    max_decodes: int,
    dtype: torch.dtype,
    device: torch.device,
    max_drafts: int = 0,
) -> Attention:
    if device.type == "cpu":
        return CpuAttention(shape, layout)
    return _cuda("attention").CudaAttention(shape, layout, max_decodes, dtype, device, max_drafts)


def choose_recurrence(config: DeltaNetConfig, max_decodes: int, device: torch.device) -> Recurrence:
    if device.type == "cpu":
        return CpuDeltaNet(config)
    return _cuda("delta_net").CudaDeltaNet(config, max_decodes, device)


def choose_page_loader(device: torch.device) -> Callable[[Tensor, Tensor, Tensor], object]:
    """See `cuda/page_copy.py`."""
    if device.type == "cpu":
        return lambda host, pool, pairs: pool.index_copy_(0, pairs[:, 1], host.index_select(0, pairs[:, 0]))
    return _cuda("page_copy").load_pages


def split_device(device: torch.device, has_mla: bool, first_sms: int) -> tuple[Stream, Stream, float]:
    """Two lanes, and the first one's share of the device. On a CPU each is a thread."""
    if device.type == "cpu":
        return CpuStream(), CpuStream(), 0.5
    if has_mla:  # FlashInfer's MLA kernel needs a block on every SM of the GPU at once.
        raise StartupError("--decode-sms does not work with MLA on a GPU; leave it out")
    return _cuda("partition").split_gpu(device, first_sms)


def _cuda(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"kvbaton.kernels.cuda.{name}")
    except ImportError as error:
        raise StartupError(f"a GPU needs kvbaton's `cuda` extra ({error}), or use --device cpu") from error
