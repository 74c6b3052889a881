"""Attention for chunks of prompts, whose lengths the host knows: FlashInfer's kernels.

`plan` stages through a pinned buffer of the wrapper's own, so each buffer needs its own instance.
"""

import itertools
from collections.abc import Iterator

import flashinfer
import torch
from flashinfer import jit
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels.interface import Span
from kvbaton.models.config import Latent

MLA_TILE = 128
"""Queries, counting each head, in a work item of FlashInfer's MLA kernel."""
MLA_ITEMS = 12288
"""In one plan. It has room for 16,384 and does not check; splitting long sequences adds a few hundred."""


class GroupedChunks:
    def __init__(self, layout: Layout, heads: int, dtype: torch.dtype, workspace: Tensor) -> None:
        self._layout, self._heads = layout, heads
        self._dtype, self._kv_dtype = dtype, getattr(torch, layout.dtype)
        # fa3 reads FP8 pages only with FP8 queries.
        backend, dim = _backend(workspace) if self._kv_dtype == dtype else "fa2", layout.head_dim
        self.module = jit.gen_batch_prefill_module(
            backend, dtype, self._kv_dtype, dtype, torch.int32, dim, dim, 0, False, False, False
        )
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)

    def plan(self, spans: list[Span]) -> None:
        layout = self._layout
        tables = _tables(spans, [(span.end - 1) % layout.page_size + 1 for span in spans])
        shape = (self._heads, layout.heads, layout.head_dim, layout.page_size)
        self._wrapper.plan(*tables, *shape, causal=True, q_data_type=self._dtype, kv_data_type=self._kv_dtype)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor) -> None:
        self._wrapper.run(queries, (kv[:, :, 0], kv[:, :, 1]), out=out)


class LatentChunks:
    def __init__(
        self, layout: Layout, sizes: Latent, scale: float, heads: int, dtype: torch.dtype, workspace: Tensor
    ) -> None:
        kv_dtype = getattr(torch, layout.dtype)
        self._layout, self._heads, self._rank, self._workspace = layout, heads, sizes.rank, workspace
        self._settings = (heads, sizes.rank, sizes.rotary_dim, layout.page_size, True, scale, dtype, kv_dtype)
        self._scales = {} if kv_dtype == dtype else {"ckv_scale": 1.0, "kpe_scale": 1.0}
        self._backend = _backend(workspace)
        self.module = jit.gen_batch_mla_module(
            self._backend, dtype, kv_dtype, dtype, torch.int32, sizes.rank, sizes.rotary_dim, False
        )
        self._wrappers: list[flashinfer.BatchMLAPagedAttentionWrapper] = []
        self._counts: list[int] = []

    def plan(self, spans: list[Span]) -> None:
        self._counts = []
        for index, batch in enumerate(self._batches(spans)):
            if index == len(self._wrappers):
                self._wrappers.append(
                    flashinfer.BatchMLAPagedAttentionWrapper(self._workspace, backend=self._backend)
                )
            self._wrappers[index].plan(*_tables(batch, [span.end for span in batch]), *self._settings)
            self._counts.append(sum(span.end - span.start for span in batch))

    def run(self, queries: Tensor, kv: Tensor, out: Tensor) -> None:
        pages = kv[:, 0, 0].tensor_split([self._rank], 2)
        for wrapper, q, part in zip(
            self._wrappers, queries.split(self._counts), out.split(self._counts), strict=False
        ):
            wrapper.run(*q.tensor_split([self._rank], 2), *pages, out=part, **self._scales)

    def _batches(self, spans: list[Span]) -> Iterator[list[Span]]:
        batch: list[Span] = []
        items, longest = 0, MLA_ITEMS * MLA_TILE // self._heads
        for span in spans:
            for start in range(span.start, span.end, longest):
                end = min(start + longest, span.end)
                more = -(-(end - start) * self._heads // MLA_TILE)
                if items + more > MLA_ITEMS:
                    yield batch
                    batch, items = [], 0
                batch.append(Span(start, end, span.pages[: self._layout.pages_for(end)]))
                items += more
        yield batch


def _backend(workspace: Tensor) -> str:
    return "fa3" if torch.cuda.get_device_capability(workspace.device)[0] == 9 else "fa2"


def _tables(spans: list[Span], lengths: list[int]) -> list[Tensor]:
    lists = (
        [0, *itertools.accumulate(span.end - span.start for span in spans)],
        [0, *itertools.accumulate(len(span.pages) for span in spans)],
        [page for span in spans for page in span.pages],
        lengths,
    )
    return [torch.tensor(values, dtype=torch.int32, pin_memory=True) for values in lists]
