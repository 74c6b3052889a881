"""Attention for chunks of prompts that a CUDA graph can replay: the kernel reads its work from a table.

It is as fast as FlashAttention 3 up to about 2,000 tokens of context, and up to a half slower beyond. A short
step has too few tiles to fill the GPU, so there a long context is cut into splits and merged, as for decodes.
"""

import itertools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.decode_attention import LOG2_E, merge
from kvbaton.kernels.cuda.sms import count_sms
from kvbaton.kernels.kv_interface import Span, num_tokens
from kvbaton.kernels.shapes import AttentionShape

LANES = tl.constexpr(64)
"""The queries in a tile, counting each head."""
TILINGS = {128: (64, 4, 3), 256: (32, 4, 2), 512: (16, 4, 1)}
"""By the size of a head: the keys in a tile, the warps and the stages."""
MAX_VALUES = tl.constexpr(256)
"""Of a head's dimensions, a program has registers for the outputs of this many."""
MAX_SPANS = 16
MAX_QUERIES, MAX_PAIRS = 1 << 16, 1 << 28
"""Counting each head; a pair is a query and a key. A larger pass takes longer than the host needs to launch
it, so it can have the better kernel."""
MIN_QUERIES = 64
"""A shorter chunk counts as this long, which bounds the context and with it the table."""
MAX_SPLIT_TOKENS = 256
"""Of a step. The kernel that can split is a quarter slower."""
MAX_PACK = 4
"""In that kernel, up to this many heads that share their KV also share a tile, which has fewer tokens."""
PROGRAMS_PER_SM, SHORTEST_SPLIT = 2, 256


class Item(NamedTuple):
    """A tile of a chunk's positions, and which split of their keys a program takes."""

    token: int
    start: int
    end: int
    pages: int
    """Where in the table its sequence's pages are."""
    split: int = 0
    num_splits: int = 1
    first_result: int = 0
    """Each of its tokens has a result from each split."""


ITEM_WIDTH = tl.constexpr(len(Item._fields))


@triton.jit
def _attend(
    queries: tl.tensor,
    kv: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    PACK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One pack of heads, and one `Item` of the table. Without `partial`, no item is split."""
    VALUES: tl.constexpr = DIM if DIM < MAX_VALUES else MAX_VALUES
    item = table + tl.program_id(1) * ITEM_WIDTH
    token, start, end = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    pages = table + tl.load(item + 3)
    if start < end:
        # All queries see the keys before `past`. Those from there on need a mask.
        past = tl.maximum(start - WINDOW + 1, 0) if WINDOW else start // KEYS * KEYS
        if partial is None:
            split, num_splits, lowest, highest = 0, 1, 0, end
        else:
            split, num_splits = tl.load(item + 4), tl.load(item + 5)
            lowest = start // KEYS * split // num_splits * KEYS
            past = start // KEYS * (split + 1) // num_splits * KEYS
            highest = tl.where(split == num_splits - 1, end, past)
        pdl.wait_before_next()  # The decodes' attention runs beside this.
        lane, dim = tl.arange(0, LANES), tl.arange(0, DIM)[None, :]
        member = (lane // PACK)[:, None]
        head = tl.program_id(0) * PACK + (lane % PACK if PACK > 1 else 0)
        value_dim = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
        at = ((token + lane // PACK).to(tl.int64) * HEADS + head)[:, None] * DIM
        q = tl.load(queries + at + dim, start + member < end, 0.0)
        if kv.dtype.element_ty.is_fp8():  # One instruction widens FP8 to float16, but several to bfloat16.
            q = q.to(tl.float16)
        peak = tl.full([LANES], -1e30, tl.float32)  # Finite, since a window may begin after some keys.
        total, mixed = tl.zeros([LANES], tl.float32), tl.zeros([LANES, VALUES], tl.float32)
        if sinks is not None:
            peak = tl.where(split == 0, tl.maximum(peak, tl.load(sinks + head) * LOG2_E), peak)
            total += tl.where(split == 0, 1.0, 0.0)
        kv_head = tl.program_id(0) * PACK // (HEADS // KV_HEADS)
        for CAUSAL in tl.static_range(1 if WINDOW else 0, 2):
            for first in range(past if CAUSAL else lowest, highest if CAUSAL else past, KEYS):
                position = first + tl.arange(0, KEYS)
                # What lies beyond the end may be NaN, which no mask can cancel.
                kept = tl.minimum(position, end - 1) if CAUSAL else position
                if partial is not None:  # Or it would be divided as if it could be negative.
                    kept = kept.to(tl.uint32)
                block = tl.load(pages + kept // PAGE_SIZE).to(tl.int64) * KV_HEADS + kv_head
                keys = kv + (block * 2 * PAGE_SIZE + kept % PAGE_SIZE)[:, None] * DIM
                scores = tl.dot(q, tl.trans(tl.load(keys + dim).to(q.dtype)))
                if CAUSAL:
                    visible = position[None, :] <= start + member
                    if WINDOW:
                        visible &= position[None, :] > start + member - WINDOW
                    scores = tl.where(visible, scores, -float("inf"))
                higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
                decay, p = tl.exp2(peak - higher), tl.exp2(scores * SCALE - higher[:, None])
                total = total * decay + tl.sum(p, 1)
                values = tl.load(keys + PAGE_SIZE * DIM + value_dim).to(q.dtype)
                mixed = tl.dot(p.to(q.dtype), values, mixed * decay[:, None])
                peak = higher
        mixed /= total[:, None]
        if partial is None or num_splits == 1:
            tl.store(out + at + value_dim, mixed, start + member < end)
        else:
            result = (tl.load(item + 6) + lane // PACK * num_splits + split) * HEADS + head
            tl.store(partial + result[:, None] * DIM + value_dim, mixed, start + member < end)
            tl.store(lse + result, peak + tl.log2(total), start + lane // PACK < end)


class _Tiled:
    _table: Tensor

    def __init__(self, shape: AttentionShape, layout: Layout, device: torch.device) -> None:
        self._shape = shape
        self._layout = layout
        self._device = device

    def _cut(self, token: int, spans: list[Span], pack: int, num_items: int) -> tuple[list[Item], list[int]]:
        """Tiles of spans whose tokens begin at `token`, and the pages that follow that many items."""
        size = LANES.value // pack
        tiles: list[Item] = []
        pages: list[int] = []
        for span in spans:
            first = self._layout.first_page(span.start)
            for start in range(span.start, span.end, size):
                end = min(start + size, span.end)
                tiles.append(Item(token, start, end, ITEM_WIDTH.value * num_items + len(pages) - first))
                token += end - start
            pages += span.pages_of(self._layout.kind)[first:]
        return tiles, pages

    def _write_table(self, items: list[Item], num_items: int, pages: list[int]) -> Tensor:
        items.sort(
            key=lambda item: -item.end / item.num_splits
        )  # The longest first, so that none starts last.
        padding = [0] * ITEM_WIDTH.value * (num_items - len(items))
        return self._stage([*itertools.chain(*items), *padding, *pages])

    def _stage(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, pin_memory=self._device.type == "cuda")

    def _launch(
        self,
        num_items: int,
        queries: Tensor,
        kv: Tensor,
        out: Tensor,
        sinks: Tensor | None,
        pack: int = 1,
        results: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    ) -> None:
        _, num_heads, dim = queries.shape
        num_keys, num_warps, num_stages = TILINGS[max(dim, 128)]
        shape = (self._shape.softmax_scale * LOG2_E.value, num_heads, kv.shape[1], dim, kv.shape[3])
        tiling = (self._shape.window, pack, num_keys)
        options = {"num_warps": num_warps, "num_stages": num_stages, "launch_pdl": pdl.supported()}
        _attend[num_heads // pack, num_items, triton.cdiv(dim, MAX_VALUES.value)](
            queries, kv, self._table, out, sinks, *results, *shape, *tiling, **options
        )


class TiledChunks(_Tiled):
    """Its tables stay at their addresses, and its kernels depend only on the step's length."""

    def __init__(self, shape: AttentionShape, layout: Layout, device: torch.device) -> None:
        super().__init__(shape, layout, device)
        num_heads = shape.num_heads // layout.tp
        self._max_queries = MAX_QUERIES // num_heads
        self._max_pairs = MAX_PAIRS // num_heads
        # Enough for the most items, and for pages of one token.
        self._table = torch.zeros(2 * self._max_pairs // MIN_QUERIES, dtype=torch.int32, device=device)
        self._max_split_tokens = 0 if shape.window else MAX_SPLIT_TOKENS
        self._pack = math.gcd(num_heads // layout.heads, MAX_PACK)
        self._max_splits = triton.cdiv(PROGRAMS_PER_SM * count_sms(device) * self._pack, num_heads)
        max_results = 0 if shape.window else self._max_splits * LANES.value // self._pack
        self._partial = torch.empty(max_results, num_heads, layout.head_dim, device=device)
        self._lse = torch.empty(max_results, num_heads, device=device)
        self._bounds = self._table.new_zeros(MAX_SPLIT_TOKENS + 1)
        """Of each token's results."""

    def takes(self, spans: list[Span]) -> bool:
        pairs = sum(max(span.end - span.start, MIN_QUERIES) * span.end for span in spans)
        return len(spans) <= MAX_SPANS and num_tokens(spans) <= self._max_queries and pairs <= self._max_pairs

    def plan(self, token: int, spans: list[Span]) -> None:
        """The spans' tokens begin at `token`, and are the last ones."""
        total = token + num_tokens(spans)
        is_short = total <= self._max_split_tokens
        items, pages = self._cut(token, spans, self._pack if is_short else 1, self._max_items(total))
        if is_short:
            items, bounds = self._split(items)
            self._bounds[: total + 1].copy_(self._stage(bounds), non_blocking=True)
        staged = self._write_table(items, self._max_items(total), pages)
        self._table[: len(staged)].copy_(staged, non_blocking=True)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        """On all tokens of the step."""
        total = len(queries)
        if total > self._max_split_tokens:
            self._launch(self._max_items(total), queries, kv, out, sinks)
            return
        self._launch(self._max_items(total), queries, kv, out, sinks, self._pack, (self._partial, self._lse))
        merge(self._partial, self._lse, self._bounds, total, out, ours=True)

    def _max_items(self, total: int) -> int:
        if total > self._max_split_tokens:
            return total // LANES.value + MAX_SPANS
        return total * self._pack // LANES.value + MAX_SPANS + self._max_splits

    def _split(self, tiles: list[Item]) -> tuple[list[Item], list[int]]:
        """A tile gets a split for each whole share that it has of all tiles' keys. Also gives the bounds."""
        share = max(SHORTEST_SPLIT, triton.cdiv(sum(tile.start for tile in tiles), self._max_splits))
        items, bounds = [], [0] * (tiles[0].token + 1)
        for tile in tiles:
            count = max(1, tile.start // share)
            items += [Item(*tile[:4], split, count, first_result=bounds[-1]) for split in range(count)]
            for _ in range(tile.start, tile.end):
                bounds.append(bounds[-1] + (count if count > 1 else 0))
        return items, bounds


class UnboundedTiledChunks(_Tiled):
    """For a step of any size, outside graphs."""

    def plan(self, spans: list[Span]) -> None:
        self._num_tiles = sum(triton.cdiv(span.end - span.start, LANES.value) for span in spans)
        tiles, pages = self._cut(0, spans, 1, self._num_tiles)
        self._table = self._write_table(tiles, self._num_tiles, pages).to(self._device, non_blocking=True)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        self._launch(self._num_tiles, queries, kv, out, sinks)
