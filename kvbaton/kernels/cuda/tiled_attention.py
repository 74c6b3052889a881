"""Attention for chunks of prompts that a CUDA graph can replay: the kernel reads its work from a table.

It is as fast as FlashAttention 3 up to about 2,000 tokens of context, and up to a half slower beyond.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.decode_attention import LOG2_E
from kvbaton.kernels.kv_interface import Span, num_tokens
from kvbaton.kernels.shapes import AttentionShape

TILE = 64
TILINGS = {128: (64, 4, 3), 256: (32, 4, 2), 512: (16, 4, 1)}
"""By the size of a head: the keys in a tile, the warps and the stages."""
MAX_VALUES = tl.constexpr(256)
"""Of a head's dimensions, a program has registers for the outputs of this many."""
MAX_SPANS = 16
MAX_QUERIES, MAX_PAIRS = 1 << 16, 1 << 28
"""Counting each head; a pair is a query and a key. A larger pass takes longer than the host needs to launch
it, so it can have the better kernel."""
MIN_QUERIES = 256
"""A shorter chunk leaves SMs idle, and takes as long."""


@triton.jit
def _attend(
    queries: tl.tensor,
    kv: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One head, and one tile: its first token, its first and its end position, and where its pages are."""
    VALUES: tl.constexpr = DIM if DIM < MAX_VALUES else MAX_VALUES
    head = tl.program_id(0)
    tile = table + tl.program_id(1) * 4
    token, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    pages = table + tl.load(tile + 3)
    if start < end:
        pdl.wait_before_next()  # The decodes' attention runs beside this.
        lane, dim = tl.arange(0, TILE)[:, None], tl.arange(0, DIM)[None, :]
        value_dim = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
        at = ((token + lane).to(tl.int64) * HEADS + head) * DIM
        q = tl.load(queries + at + dim, start + lane < end, 0.0)
        if kv.dtype.element_ty.is_fp8():  # One instruction widens FP8 to float16, but several to bfloat16.
            q = q.to(tl.float16)
        peak = tl.full([TILE], -1e30, tl.float32)  # Finite, since a query's window may begin after some keys.
        total, mixed = tl.zeros([TILE], tl.float32), tl.zeros([TILE, VALUES], tl.float32)
        if sinks is not None:
            peak = tl.maximum(peak, tl.load(sinks + head) * LOG2_E)
            total += 1.0
        past = tl.maximum(start - WINDOW + 1, 0) if WINDOW else start // KEYS * KEYS
        kv_head = head // (HEADS // KV_HEADS)
        for CAUSAL in tl.static_range(1 if WINDOW else 0, 2):
            for first in range(past if CAUSAL else 0, end if CAUSAL else past, KEYS):
                position = first + tl.arange(0, KEYS)
                # What lies beyond the end may be NaN, which no mask can cancel.
                kept = tl.minimum(position, end - 1) if CAUSAL else position
                block = tl.load(pages + kept // PAGE_SIZE).to(tl.int64) * KV_HEADS + kv_head
                keys = kv + (block * 2 * PAGE_SIZE + kept % PAGE_SIZE)[:, None] * DIM
                scores = tl.dot(q, tl.trans(tl.load(keys + dim).to(q.dtype)))
                if CAUSAL:
                    visible = position[None, :] <= start + lane
                    if WINDOW:
                        visible &= position[None, :] > start + lane - WINDOW
                    scores = tl.where(visible, scores, -float("inf"))
                higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
                decay, p = tl.exp2(peak - higher), tl.exp2(scores * SCALE - higher[:, None])
                total = total * decay + tl.sum(p, 1)
                values = tl.load(keys + PAGE_SIZE * DIM + value_dim).to(q.dtype)
                mixed = tl.dot(p.to(q.dtype), values, mixed * decay[:, None])
                peak = higher
        tl.store(out + at + value_dim, mixed / total[:, None], start + lane < end)


class _Tiled:
    _table: Tensor

    def __init__(self, shape: AttentionShape, layout: Layout, device: torch.device) -> None:
        self._shape = shape
        self._layout = layout
        self._device = device

    def _write_table(self, token: int, spans: list[Span], num_tiles: int) -> Tensor:
        """The spans' tokens begin at `token`."""
        tiles: list[tuple[int, ...]] = []
        pages: list[int] = []
        for span in spans:
            first = self._layout.first_page(span.start)
            for start in range(span.start, span.end, TILE):
                end = min(start + TILE, span.end)
                tiles.append((token, start, end, 4 * num_tiles + len(pages) - first))
                token += end - start
            pages += span.pages_of(self._layout.kind)[first:]
        tiles.sort(key=lambda tile: -tile[2])  # The longest first, so that none starts last.
        values = [each for tile in tiles for each in tile] + [0] * 4 * (num_tiles - len(tiles)) + pages
        return torch.tensor(values, dtype=torch.int32, pin_memory=self._device.type == "cuda")

    def _launch(self, num_tiles: int, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None) -> None:
        _, num_heads, dim = queries.shape
        num_keys, num_warps, num_stages = TILINGS[max(dim, 128)]
        shape = (self._shape.softmax_scale * LOG2_E.value, num_heads, kv.shape[1], dim, kv.shape[3])
        tiling = (self._shape.window, TILE, num_keys)
        options = {"num_warps": num_warps, "num_stages": num_stages, "launch_pdl": pdl.supported()}
        _attend[num_heads, num_tiles, triton.cdiv(dim, MAX_VALUES.value)](
            queries, kv, self._table, out, sinks, *shape, *tiling, **options
        )


class TiledChunks(_Tiled):
    """Its table stays at its address, and its grid depends only on the step's length."""

    def __init__(self, shape: AttentionShape, layout: Layout, device: torch.device) -> None:
        super().__init__(shape, layout, device)
        num_heads = shape.num_heads // layout.tp
        self._max_queries = MAX_QUERIES // num_heads
        self._max_pairs = MAX_PAIRS // num_heads
        # Enough for the most tiles, and for pages of one token.
        self._table = torch.zeros(2 * self._max_pairs // MIN_QUERIES, dtype=torch.int32, device=device)

    def takes(self, spans: list[Span]) -> bool:
        pairs = sum(max(span.end - span.start, MIN_QUERIES) * span.end for span in spans)
        return len(spans) <= MAX_SPANS and num_tokens(spans) <= self._max_queries and pairs <= self._max_pairs

    def plan(self, token: int, spans: list[Span]) -> None:
        """The spans' tokens begin at `token`, and are the last ones."""
        staged = self._write_table(token, spans, _max_tiles(token + num_tokens(spans)))
        self._table[: len(staged)].copy_(staged, non_blocking=True)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        """On all tokens of the step."""
        self._launch(_max_tiles(len(queries)), queries, kv, out, sinks)


class UnboundedTiledChunks(_Tiled):
    """For a step of any size, outside graphs."""

    def plan(self, spans: list[Span]) -> None:
        self._num_tiles = sum(triton.cdiv(span.end - span.start, TILE) for span in spans)
        self._table = self._write_table(0, spans, self._num_tiles).to(self._device, non_blocking=True)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        self._launch(self._num_tiles, queries, kv, out, sinks)


def _max_tiles(total: int) -> int:
    return total // TILE + MAX_SPANS
