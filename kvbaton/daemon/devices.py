"""Shares one host's GPUs among the nodes of `kvbaton serve`, without importing torch."""

import ctypes
import importlib.metadata
from collections import Counter
from dataclasses import replace

from kvbaton.core.config import NodeConfig


def count_ranks(config: NodeConfig) -> int:
    return config.tensor_parallel_size * config.data_parallel_size


def place(nodes: list[NodeConfig], gpus: int) -> list[NodeConfig]:
    """Deals the ranks out over the GPUs; a node's ranks take its device and those after it, in a ring.

    All ranks of a node have the same memory share, so the fullest GPU that it touches decides.
    """
    device = nodes[0].device
    kind, _, number = device.partition(":")
    exists = not number or (number.isdecimal() and int(number) < gpus)
    if not (gpus and kind in ("auto", "cuda") and exists):
        return nodes  # If the device is wrong, the nodes will say so.
    spans, dealt = [], 0
    for node in nodes:
        first = int(number) if number else dealt
        spans.append([(first + rank) % gpus for rank in range(count_ranks(node))])
        dealt += count_ranks(node)
    ranks_on = Counter(gpu for span in spans for gpu in span)
    return [
        replace(
            node,
            device=f"cuda:{span[0]}",
            gpu_memory_utilization=node.gpu_memory_utilization / max(ranks_on[gpu] for gpu in span),
        )
        for node, span in zip(nodes, spans, strict=True)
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
