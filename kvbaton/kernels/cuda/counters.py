"""Counters that kernels take at zero and leave at zero, so that no launch is needed to clear them."""

import functools
import threading

import torch
from torch import Tensor


def counters(device: torch.device, purpose: str, count: int = 1024) -> Tensor:
    """Two streams must not share them, and each engine or lane of a process has its own stream and thread."""
    return _counters(device, threading.get_ident(), purpose, count)


@functools.cache
def _counters(device: torch.device, thread: int, purpose: str, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.int32, device=device)
