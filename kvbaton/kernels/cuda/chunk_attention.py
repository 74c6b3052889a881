"""Attention for chunks of prompts, whose lengths the host knows: FlashInfer's kernels.

`plan` stages through the wrapper's own pinned memory, so each buffer needs its own instance.
"""

import itertools
import math
from collections.abc import Iterator

import flashinfer
import torch
from flashinfer import jit
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels.cuda import gates
from kvbaton.kernels.cuda.sms import hopper_sms
from kvbaton.kernels.kv_interface import Span, num_tokens
from kvbaton.kernels.shapes import AttentionShape

MLA_TILE = 128
"""Queries, counting each head, in a work item of FlashInfer's MLA kernel."""
MLA_ITEMS = 12288
"""In one plan. It has room for 16,384 and does not check; splitting long sequences adds a few hundred."""
MAX_REPLAYED_QUERIES, MAX_REPLAYED_PAIRS = 1 << 15, 1 << 27
"""Counting each head; a pair is a query and a key. A larger pass is no longer bound by its launches."""
MAX_REPLAYED_PAGES = 1 << 16


def gqa_module(backend: str, dtype: torch.dtype, kv_dtype: torch.dtype, dim: int) -> jit.JitSpec:
    return jit.gen_batch_prefill_module(
        backend, dtype, kv_dtype, dtype, torch.int32, dim, dim, 0, False, False, False
    )


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """The keys keep their share of the softmax. FlashInfer's logarithm has base 2."""
    gates.sigmoid_gate(out, torch.add(-sinks, lse, alpha=math.log(2))[..., None])


class GqaChunks:
    def __init__(self, shape: AttentionShape, layout: Layout, dtype: torch.dtype, workspace: Tensor) -> None:
        kv_dtype = getattr(torch, layout.dtype)
        dim = layout.head_dim
        self._page_size = layout.page_size
        self._shape = (shape.num_heads // layout.tp, layout.heads, dim, layout.page_size)
        self._settings = {"sm_scale": shape.softmax_scale, "q_data_type": dtype, "kv_data_type": kv_dtype}
        backend = _backend(workspace) if kv_dtype == dtype else "fa2"  # fa3's FP8 pages need FP8 queries.
        self.module = gqa_module(backend, dtype, kv_dtype, dim)
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)

    def plan(self, spans: list[Span]) -> None:
        tables = _tables(spans, [(span.end - 1) % self._page_size + 1 for span in spans])
        self._wrapper.plan(*tables, *self._shape, causal=True, **self._settings)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        result = self._wrapper.run(queries, (kv[:, :, 0], kv[:, :, 1]), out=out, return_lse=sinks is not None)
        if sinks is not None:
            add_sinks(out, result[1], sinks)


class _Mla:
    def __init__(self, shape: AttentionShape, layout: Layout, dtype: torch.dtype, workspace: Tensor) -> None:
        assert shape.mla
        kv_dtype = getattr(torch, layout.dtype)
        dims = (shape.mla.kv_lora_rank, shape.mla.qk_rope_head_dim)
        backend = _backend(workspace)
        self._layout = layout
        self._num_heads = shape.num_heads // layout.tp
        self._rank = shape.mla.kv_lora_rank
        self._shape = (self._num_heads, *dims, layout.page_size)
        self._settings = {"sm_scale": shape.softmax_scale, "q_data_type": dtype, "kv_data_type": kv_dtype}
        self._scales = {} if kv_dtype == dtype else {"ckv_scale": 1.0, "kpe_scale": 1.0}
        self.module = jit.gen_batch_mla_module(backend, dtype, kv_dtype, dtype, torch.int32, *dims, False)
        self._new_wrapper = lambda: flashinfer.BatchMLAPagedAttentionWrapper(workspace, backend=backend)

    def _run(
        self, wrapper: flashinfer.BatchMLAPagedAttentionWrapper, q: Tensor, kv: Tensor, out: Tensor
    ) -> None:
        pages = kv[:, 0, 0].tensor_split([self._rank], 2)
        wrapper.run(*q.tensor_split([self._rank], 2), *pages, out=out, **self._scales)


class MlaChunks(_Mla):
    def __init__(self, shape: AttentionShape, layout: Layout, dtype: torch.dtype, workspace: Tensor) -> None:
        super().__init__(shape, layout, dtype, workspace)
        self._wrappers: list[flashinfer.BatchMLAPagedAttentionWrapper] = []
        self._sizes: list[int] = []

    def plan(self, spans: list[Span]) -> None:
        batches = list(self._batches(spans))
        self._sizes = [num_tokens(batch) for batch in batches]
        self._wrappers += [self._new_wrapper() for _ in batches[len(self._wrappers) :]]
        for wrapper, batch in zip(self._wrappers, batches, strict=False):
            tables = _tables(batch, [span.end for span in batch])
            wrapper.plan(*tables, *self._shape, causal=True, **self._settings)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        batches = zip(self._wrappers, queries.split(self._sizes), out.split(self._sizes), strict=False)
        for wrapper, q, part in batches:
            self._run(wrapper, q, kv, part)

    def _batches(self, spans: list[Span]) -> Iterator[list[Span]]:
        batch: list[Span] = []
        num_items = 0
        longest = MLA_ITEMS * MLA_TILE // self._num_heads
        for span in spans:
            for start in range(span.start, span.end, longest):
                end = min(start + longest, span.end)
                more = -(-(end - start) * self._num_heads // MLA_TILE)
                if num_items + more > MLA_ITEMS:
                    yield batch
                    batch = []
                    num_items = 0
                batch.append(Span(start, end, span.pages[: self._layout.pages_for(end)]))
                num_items += more
        yield batch


class ReplayedMlaChunks(_Mla):
    """One wrapper, whose tables stay at their addresses, so that a graph of its kernel serves any plan."""

    def __init__(self, shape: AttentionShape, layout: Layout, dtype: torch.dtype, workspace: Tensor) -> None:
        super().__init__(shape, layout, dtype, workspace)
        self._wrapper = self._new_wrapper()
        self._pages = workspace.new_zeros(MAX_REPLAYED_PAGES, dtype=torch.int32)
        self._staged = torch.cuda.Event()

    def takes(self, spans: list[Span]) -> bool:
        queries = num_tokens(spans) * self._num_heads
        pairs = sum((span.end - span.start) * span.end for span in spans) * self._num_heads
        # With half a tile of queries a span or fewer, FlashInfer plans for another grid than the graph's.
        same_grid = queries >= len(spans) * (MLA_TILE // 2 + 1)
        fits = sum(len(span.pages) for span in spans) <= MAX_REPLAYED_PAGES
        return same_grid and fits and queries <= MAX_REPLAYED_QUERIES and pairs <= MAX_REPLAYED_PAIRS

    def plan(self, token: int, spans: list[Span]) -> None:
        """The spans' tokens begin at `token`."""
        tokens, page_bounds, pages, lengths = _tables(spans, [span.end for span in spans])
        self._pages[: len(pages)].copy_(pages, non_blocking=True)
        self._staged.synchronize()  # The last plan has left the wrapper's pinned memory.
        tables = (tokens.add_(token), page_bounds, self._pages, lengths)
        self._wrapper.plan(*tables, *self._shape, causal=True, **self._settings)
        self._staged.record()

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        """On all tokens of the step."""
        self._run(self._wrapper, queries, kv, out)


def _backend(workspace: Tensor) -> str:
    return "fa3" if hopper_sms(workspace.device) else "fa2"


def _tables(spans: list[Span], lengths: list[int]) -> list[Tensor]:
    lists = (
        [0, *itertools.accumulate(span.end - span.start for span in spans)],
        [0, *itertools.accumulate(len(span.pages) for span in spans)],
        [page for span in spans for page in span.pages],
        lengths,
    )
    return [torch.tensor(values, dtype=torch.int32, pin_memory=True) for values in lists]
