"""Long chunks over FP8 pages on Hopper. FlashAttention 3 would need FP8 queries too, and FlashAttention 2 is
much slower, so each layer's pages are first copied into 16 bits."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels.cuda.chunk_attention import GqaChunks
from kvbaton.kernels.kv_interface import Span
from kvbaton.kernels.shapes import EXPANSION_BYTES, AttentionShape

MIN_QUERIES = 256
"""For each key, on average. With fewer, the copy takes longer than it saves."""
BLOCK = tl.constexpr(2048)


@triton.jit
def _widen_pages(kv: tl.tensor, pages: tl.tensor, out: tl.tensor, PAGE: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(kv + tl.load(pages + index) * PAGE + at, at < PAGE)
    tl.store(out + index * PAGE + at, values.to(tl.float32), at < PAGE)


def widen_pages(kv: Tensor, pages: Tensor, dtype: torch.dtype) -> Tensor:
    out = kv.new_empty(len(pages), *kv.shape[1:], dtype=dtype)
    _widen_pages[len(pages), triton.cdiv(kv.stride(0), BLOCK.value)](kv, pages, out, kv.stride(0))
    return out


class WidenedChunks:
    """As `GqaChunks`, to which it leaves the steps that the copy would not help."""

    def __init__(self, shape: AttentionShape, layout: Layout, dtype: torch.dtype, workspace: Tensor) -> None:
        wide = replace(layout, dtype=str(dtype).removeprefix("torch."), layers=1, pages=1)
        self._narrow = GqaChunks(shape, layout, dtype, workspace)
        self._wide = GqaChunks(shape, wide, dtype, workspace)
        self._max_pages = EXPANSION_BYTES // wide.bytes
        self._device = workspace.device
        self._pages: Tensor | None = None
        self.module, self.wide_module = self._narrow.module, self._wide.module

    def plan(self, spans: list[Span]) -> None:
        pages: list[int] = []
        copied = []
        for span in spans:
            copied.append(Span(span.start, span.end, list(range(len(pages), len(pages) + len(span.pages)))))
            pages += span.pages
        pays = sum((span.end - span.start - MIN_QUERIES) * span.end for span in spans) >= 0
        if pays and len(pages) <= self._max_pages:
            self._pages = torch.tensor(pages, pin_memory=True).to(self._device, non_blocking=True)
            self._wide.plan(copied)
        else:
            self._pages = None
            self._narrow.plan(spans)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        if self._pages is None:
            self._narrow.run(queries, kv, out, sinks)
        else:
            self._wide.run(queries, widen_pages(kv, self._pages, queries.dtype), out, sinks)
