"""Shares one host's GPUs or cores among the nodes of `kvbaton serve`, without importing torch."""

import ctypes
import importlib.metadata
import math
import os
from dataclasses import replace
from pathlib import Path

from kvbaton.config import NodeConfig


def place(config: NodeConfig, nodes: int, gpus: int) -> list[NodeConfig]:
    """Deals the nodes out over the GPUs. Those on one GPU divide its memory share."""
    if config.device == "cpu" or (config.device in ("auto", "cuda") and not gpus):
        return [config] * nodes
    spread = config.device in ("auto", "cuda")
    devices = [f"cuda:{i % gpus}" if spread else config.device for i in range(nodes)]
    share = config.gpu_memory_utilization
    return [
        replace(config, device=name, gpu_memory_utilization=share / devices.count(name)) for name in devices
    ]


def count_gpus() -> int:
    """As the nodes' torch will count them: the driver applies CUDA_VISIBLE_DEVICES."""
    if importlib.metadata.version("torch").endswith("+cpu"):
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    try:  # A container sees all of the host's cores, whatever its quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))
