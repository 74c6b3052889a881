"""MLA for decodes: FlashInfer's kernel, on a plan that the GPU makes.

FlashInfer plans on the host, which does not know the decodes' lengths. But its kernel only reads a few arrays
of work items, so a small kernel here writes those. Their format is that of `MLAPlanInfo` in the release of
FlashInfer that kvbaton pins.

All decodes' tiles of KV are laid end to end, and each worker gets an equal stretch. Where a stretch meets a
sequence is a split. Where a sequence has several, their merge is that of other decodes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels import columns
from kvbaton.kernels.cuda.decode_attention import complete_inputs, merge
from kvbaton.kernels.cuda.sms import count_sms
from kvbaton.kernels.shapes import AttentionShape

TILE = 64
"""The kernel's tile, of positions and of heads."""
# The plan's arrays. The first four describe splits, and STARTS has each worker's first split.
TOKEN, PAGES, START, END, STARTS, RESULT, ONES, ZEROS = range(8)


@triton.jit(do_not_specialize=["num_decodes"])
def _plan(
    decodes: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    first_splits: tl.tensor,
    results: tl.tensor,
    bounds: tl.tensor,
    num_decodes: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    WORKERS: tl.constexpr,
    TILE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """One decode: completes its inputs, and lists its splits."""
    token = tl.program_id(0)
    every, worker = tl.arange(0, LANES), tl.arange(0, triton.next_power_of_2(WORKERS + 1))
    row, position, lengths = complete_inputs(decodes, table, num_decodes, WIDTH, LANES, PAGE_SIZE)
    tiles = tl.cdiv(lengths, TILE)
    quota = tl.cdiv(tl.sum(tiles), WORKERS)
    through = tl.cumsum(tiles, 0)
    splits = (through - 1) // quota - (through - tiles) // quota + 1
    first, offset = tl.sum(tl.where(every < token, splits, 0)), tl.sum(tl.where(every < token, tiles, 0))

    start = (worker * quota - offset) * TILE
    end = tl.minimum(start + quota * TILE, position + 1)
    mine = (end > 0) & (start <= position)
    split = first + worker - offset // quota
    last = first + tl.sum(mine.to(tl.int32))
    tl.store(tokens + split, token, mine)
    tl.store(pages + split, row * WIDTH + columns.PAGES, mine)
    tl.store(starts + split, tl.maximum(start, 0), mine)
    tl.store(ends + split, end, mine)
    tl.store(results + split, tl.where(last - first == 1, -1, split * HEADS), mine)  # -1: the output
    tl.store(first_splits + worker, split, mine & (start >= 0))
    idle = (token == num_decodes - 1) & (start > position) & (worker <= WORKERS)
    tl.store(first_splits + worker, last, idle)
    # Tokens after the last decode get no splits, so a graph can run for more tokens than there are.
    tl.store(bounds + every + 1, last, (every == token) | ((every > token) & (token == num_decodes - 1)))


class MlaDecode:
    def __init__(
        self,
        shape: AttentionShape,
        layout: Layout,
        module: Any,
        max_decodes: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`module` is FlashInfer's MLA module for these sizes and dtypes."""
        assert shape.mla
        self._page_size = layout.page_size
        self._rank = shape.mla.kv_lora_rank
        self._scale = shape.softmax_scale
        self._run = module.run
        self._lanes = triton.next_power_of_2(max_decodes)
        num_heads = shape.num_heads // layout.tp
        num_sms = count_sms(device)
        num_blocks = triton.cdiv(num_heads, TILE)
        self._num_workers = num_sms // num_blocks
        max_splits = num_sms + max_decodes  # A split begins with a worker or with a sequence.
        self._bounds = torch.zeros(self._lanes + 1, dtype=torch.int32, device=device)
        self._arrays = torch.zeros(ZEROS + 1, max_splits, dtype=torch.int32, device=device)
        self._arrays[ONES] = 1

        lse_at = max_splits * num_heads * self._rank * dtype.itemsize
        self._results = torch.empty(lse_at + max_splits * num_heads * 4, dtype=torch.uint8, device=device)
        self._partial = self._results[:lse_at].view(dtype).view(max_splits, num_heads, self._rank)
        self._lse = self._results[lse_at:].view(torch.float32)
        fields = [
            *(TOKEN, PAGES, RESULT),  # q_indptr, kv_indptr, partial_indptr
            *[ZEROS] * 5,  # Nothing for its own merge to do.
            *(ONES, END, ZEROS, START, END, STARTS),  # q_len, kv_len, q_start, kv_start, kv_end, work_indptr
        ]
        self._info = [num_blocks, self._num_workers, *(field * max_splits * 4 for field in fields), 0, lse_at]

    def begin(self, decodes: Tensor, table: Tensor, padded: bool = False) -> None:
        if not len(decodes):
            self._arrays[STARTS].zero_()
            self._bounds.zero_()
            return
        shape = (
            self._partial.shape[1],
            table.shape[1],
            self._lanes,
            self._num_workers,
            TILE,
            self._page_size,
        )
        arrays = self._arrays[: RESULT + 1]
        _plan[(len(decodes),)](decodes, table, *arrays, self._bounds, len(decodes), *shape)

    def run(
        self,
        queries: Tensor,
        kv: Tensor,
        table: Tensor,
        out: Tensor,
        sinks: Tensor | None = None,
        padded: bool = False,
        beside_chunks: bool = False,
    ) -> None:
        """As `GqaDecode.run`, but with no sinks, always with padding, and never beside the chunks."""
        vectors = (*queries.tensor_split([self._rank], 2), *kv[:, 0, 0].tensor_split([self._rank], 2))
        # No log-sums and no causal mask; after the sizes, log-sums in base 2 and FP8 scales of one.
        settings = (None, 0, queries.shape[1], self._page_size, self._scale, False, 1.0, 1.0, None)
        self._run(self._results, self._arrays, self._info, *vectors, table, out, *settings)
        merge(self._partial, self._lse, self._bounds, len(queries), out, ours=False)
