"""Long chunks on Hopper. Each layer's pages are first copied into one run of 16-bit numbers, which
FlashAttention 3 reads with the copy engine. It is slower on pages, and on FP8 ones needs FP8 queries."""

import itertools

import flashinfer
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels.cuda.chunk_attention import GqaChunks, add_sinks, gqa_module
from kvbaton.kernels.kv_interface import Span
from kvbaton.kernels.shapes import EXPANSION_BYTES, AttentionShape

MIN_QUERIES = {1: 256, 2: 1024}
"""For each key, on average, by the bytes of a number in the pages. With fewer, the copy saves nothing."""
BLOCK = tl.constexpr(2048)


@triton.jit(do_not_specialize=["num_tokens"])
def _gather_pages(
    kv: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    VECTORS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    place, vector = places + 3 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    page, first, count = tl.load(place), tl.load(place + 1), tl.load(place + 2)
    source = kv + (page * VECTORS + vector) * PAGE_SIZE * DIM
    target = out + (vector * num_tokens + first) * DIM
    for start in range(0, PAGE_SIZE * DIM, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < count * DIM).to(tl.float32), at < count * DIM)


def gather_pages(kv: Tensor, places: Tensor, num_tokens: int, dtype: torch.dtype) -> Tensor:
    """[KV head, key or value, token, dim]. A place is a page, where its tokens go, and how many it has."""
    _, num_heads, _, page_size, dim = kv.shape
    out = kv.new_empty(num_heads, 2, num_tokens, dim, dtype=dtype)
    _gather_pages[len(places), 2 * num_heads](kv, places, out, num_tokens, 2 * num_heads, page_size, dim)
    return out


class GatheredChunks:
    """As `GqaChunks`, to which it leaves the steps that the copy would not help."""

    def __init__(self, shape: AttentionShape, layout: Layout, dtype: torch.dtype, workspace: Tensor) -> None:
        self._paged = GqaChunks(shape, layout, dtype, workspace)
        self._wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend="fa3")
        self._shape = (shape.num_heads // layout.tp, layout.heads, layout.head_dim)
        self._settings = {"sm_scale": shape.softmax_scale, "q_data_type": dtype, "kv_data_type": dtype}
        self._page_size = layout.page_size
        self._min_queries = MIN_QUERIES[getattr(torch, layout.dtype).itemsize]
        self._max_tokens = EXPANSION_BYTES // (2 * layout.heads * layout.head_dim * dtype.itemsize)
        self._device = workspace.device
        self._places: Tensor | None = None
        self._num_tokens = 0
        self.module, self.wide_module = self._paged.module, gqa_module("fa3", dtype, dtype, layout.head_dim)

    def plan(self, spans: list[Span]) -> None:
        key_bounds = [0, *itertools.accumulate(span.end for span in spans)]
        self._num_tokens = key_bounds[-1]
        pays = sum((span.end - span.start - self._min_queries) * span.end for span in spans) >= 0
        if not pays or self._num_tokens > self._max_tokens:
            self._places = None
            self._paged.plan(spans)
            return
        places = []
        for span, first in zip(spans, key_bounds, strict=False):
            starts = np.arange(0, span.end, self._page_size)
            counts = np.minimum(span.end - starts, self._page_size)
            places.append(np.stack([span.pages[: len(starts)], first + starts, counts], 1))
        self._places = (
            torch.from_numpy(np.concatenate(places)).pin_memory().to(self._device, non_blocking=True)
        )
        query_bounds = [0, *itertools.accumulate(span.end - span.start for span in spans)]
        bounds = (
            torch.tensor(each, dtype=torch.int32, pin_memory=True) for each in (query_bounds, key_bounds)
        )
        self._wrapper.plan(*bounds, *self._shape, causal=True, **self._settings)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        if self._places is None:
            self._paged.run(queries, kv, out, sinks)
            return
        keys, values = gather_pages(kv, self._places, self._num_tokens, queries.dtype).permute(1, 2, 0, 3)
        result = self._wrapper.run(queries, keys, values, out=out, return_lse=sinks is not None)
        if sinks is not None:
            add_sinks(out, result[1], sinks)
