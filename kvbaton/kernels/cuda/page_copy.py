"""Loads scattered pages straight from pinned host memory. A copy engine would need a call for each run."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK, PROGRAMS, WARPS = 4096, 32, 8
"""Enough words are on their way to fill PCIe, and most SMs are left to the steps."""


@triton.jit(do_not_specialize=["count"])
def _load_pages(
    host: tl.tensor,
    device: tl.tensor,
    pairs: tl.tensor,
    count: int,
    HOST_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = triton.cdiv(PAGE, BLOCK)
    for index in range(tl.program_id(0), count * PARTS, tl.num_programs(0)):
        pair, word = pairs + index // PARTS * 2, index % PARTS * BLOCK + tl.arange(0, BLOCK)
        words = tl.load(host + tl.load(pair) * HOST_STRIDE + word, word < PAGE, cache_modifier=".cv")
        tl.store(device + tl.load(pair + 1) * PAGE + word, words, word < PAGE)


def load_pages(host: Tensor, device: Tensor, pairs: Tensor) -> None:
    """Both are [page, word], of one layer. `pairs` is [count, 2] on the device: a host page and its goal."""
    _load_pages[(PROGRAMS,)](
        host, device, pairs, len(pairs), host.stride(0), host.shape[1], BLOCK, num_warps=WARPS
    )
