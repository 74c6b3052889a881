"""Latent attention for decodes: FlashInfer's MLA kernel, on a plan that the GPU makes.

FlashInfer plans on the host, which does not know the decodes' lengths. But its kernel only reads a few arrays
of work items, so a small kernel here writes those. Their format is that of `MLAPlanInfo` in the release of
FlashInfer that kvbaton pins.

All decodes' tiles of KV are laid end to end, and each worker gets an equal stretch. Where a stretch meets a
sequence is a part. FlashInfer leaves a result for each part, and the merge is that of other decodes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels import columns
from kvbaton.kernels.cuda.decode_attention import complete_inputs, merge
from kvbaton.models.config import Latent

TILE = 64
"""The kernel's tile, of positions and of heads."""
# The plan's arrays. The first four describe parts, and STARTS has each worker's first part.
LINE, PAGES, START, END, STARTS, RESULT, ONES, ZEROS = range(8)


@triton.jit(do_not_specialize=["count"])
def _plan(
    decodes: tl.tensor,
    table: tl.tensor,
    lines: tl.tensor,
    pages: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    first_parts: tl.tensor,
    bounds: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    WORKERS: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """One decode: completes its line of inputs, and lists its parts."""
    me, every, worker = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, LANES)
    row, position, lengths = complete_inputs(decodes, table, count, WIDTH, ROWS, PAGE_SIZE)
    tiles = tl.cdiv(lengths, TILE)
    quota, through = tl.cdiv(tl.sum(tiles), WORKERS), tl.cumsum(tiles, 0)
    parts = (through - 1) // quota - (through - tiles) // quota + 1
    first, offset = tl.sum(tl.where(every < me, parts, 0)), tl.sum(tl.where(every < me, tiles, 0))

    start = (worker * quota - offset) * TILE
    end = tl.minimum(start + quota * TILE, position + 1)
    mine, part = (end > 0) & (start <= position), first + worker - offset // quota
    last = first + tl.sum(mine.to(tl.int32))
    tl.store(lines + part, me, mine)
    tl.store(pages + part, row * WIDTH + columns.PAGES, mine)
    tl.store(starts + part, tl.maximum(start, 0), mine)
    tl.store(ends + part, end, mine)
    tl.store(first_parts + worker, part, mine & (start >= 0))
    tl.store(first_parts + worker, last, (me == count - 1) & (start > position) & (worker <= WORKERS))
    tl.store(bounds + me + 1, last)


class LatentDecodeAttention:
    def __init__(
        self,
        layout: Layout,
        sizes: Latent,
        scale: float,
        heads: int,
        dtype: torch.dtype,
        module: Any,
        rows: int,
        device: torch.device,
    ) -> None:
        """`module` is FlashInfer's MLA module for these sizes and dtypes."""
        self._page_size, self._rank, self._scale = layout.page_size, sizes.rank, scale
        self._run, self._rows = module.run, rows
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        blocks = triton.cdiv(heads, TILE)
        self._workers = processors // blocks
        most = processors + rows  # A part begins with a worker or with a sequence.
        self._bounds = torch.zeros(rows + 1, dtype=torch.int32, device=device)
        self._arrays = torch.zeros(ZEROS + 1, most, dtype=torch.int32, device=device)
        self._arrays[RESULT], self._arrays[ONES] = torch.arange(most) * heads, 1

        split = most * heads * sizes.rank * dtype.itemsize
        self._results = torch.empty(split + most * heads * 4, dtype=torch.uint8, device=device)
        self._partial = self._results[:split].view(dtype).view(most, heads, sizes.rank)
        self._weights = self._results[split:].view(torch.float32)
        fields = [
            *(LINE, PAGES, RESULT),  # q_indptr, kv_indptr, partial_indptr
            *[ZEROS] * 5,  # Nothing for its own merge to do.
            *(ONES, END, ZEROS, START, END, STARTS),  # q_len, kv_len, q_start, kv_start, kv_end, work_indptr
        ]
        self._info = [blocks, self._workers, *(field * most * 4 for field in fields), 0, split]

    def begin(self, decodes: Tensor, table: Tensor) -> None:
        buffers = (decodes, table, *self._arrays[: STARTS + 1], self._bounds)
        sizes = (triton.next_power_of_2(self._rows), self._workers, triton.next_power_of_2(self._workers + 1))
        _plan[(len(decodes),)](*buffers, len(decodes), table.shape[1], *sizes, TILE, self._page_size)

    def run(self, queries: Tensor, kv: Tensor, table: Tensor, out: Tensor) -> None:
        vectors = (*queries.tensor_split([self._rank], 2), *kv[:, 0, 0].tensor_split([self._rank], 2))
        # No log-sums and no causal mask; after the sizes, log-sums in base 2 and FP8 scales of one.
        settings = (None, 0, queries.shape[1], self._page_size, self._scale, False, 1.0, 1.0, None)
        self._run(self._results, self._arrays, self._info, *vectors, table, out, *settings)
        merge(self._partial, self._weights, self._bounds, len(queries), out, ours=False)
