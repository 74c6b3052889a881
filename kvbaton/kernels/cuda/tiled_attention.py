"""Attention for chunks of prompts that a CUDA graph can replay: the kernel reads its work from a table.

It is as fast as FlashAttention 3 up to about 2,000 tokens of context, and up to a half slower beyond.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.interface import Span, num_tokens

TILE = 64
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
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One head, and one tile: its first token, its first and its end position, and where its pages are."""
    head = tl.program_id(0)
    tile = table + tl.program_id(1) * 4
    token, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    pages = table + tl.load(tile + 3)
    if start < end:
        pdl.wait_before_next()  # The decodes' attention runs beside this.
        lane, dim = tl.arange(0, TILE)[:, None], tl.arange(0, DIM)[None, :]
        at = ((token + lane).to(tl.int64) * HEADS + head) * DIM + dim
        q = tl.load(queries + at, start + lane < end, 0.0)
        if kv.dtype.element_ty.is_fp8():  # One instruction widens FP8 to float16, but several to bfloat16.
            q = q.to(tl.float16)
        peak = tl.full([TILE], -float("inf"), tl.float32)
        total, mixed = tl.zeros([TILE], tl.float32), tl.zeros([TILE, DIM], tl.float32)
        past = start // TILE * TILE
        kv_head = head // (HEADS // KV_HEADS)
        for CAUSAL in tl.static_range(2):
            for first in range(past if CAUSAL else 0, end if CAUSAL else past, TILE):
                position = first + tl.arange(0, TILE)
                # What lies beyond the end may be NaN, which no mask can cancel.
                kept = tl.minimum(position, end - 1) if CAUSAL else position
                block = tl.load(pages + kept // PAGE_SIZE).to(tl.int64) * KV_HEADS + kv_head
                keys = kv + (block * 2 * PAGE_SIZE + kept % PAGE_SIZE)[:, None] * DIM + dim
                scores = tl.dot(q, tl.trans(tl.load(keys).to(q.dtype)))
                if CAUSAL:
                    scores = tl.where(position[None, :] <= start + lane, scores, -float("inf"))
                higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
                decay, p = tl.exp2(peak - higher), tl.exp2(scores * SCALE - higher[:, None])
                total = total * decay + tl.sum(p, 1)
                values = tl.load(keys + PAGE_SIZE * DIM).to(q.dtype)
                mixed = tl.dot(p.to(q.dtype), values, mixed * decay[:, None])
                peak = higher
        tl.store(out + at, mixed / total[:, None], start + lane < end)


class TiledChunks:
    def __init__(self, num_heads: int, device: torch.device) -> None:
        self._max_queries = MAX_QUERIES // num_heads
        self._max_pairs = MAX_PAIRS // num_heads
        # Enough for the most tiles, and for pages of one token.
        self._table = torch.zeros(2 * self._max_pairs // MIN_QUERIES, dtype=torch.int32, device=device)

    def takes(self, spans: list[Span]) -> bool:
        pairs = sum(max(span.end - span.start, MIN_QUERIES) * span.end for span in spans)
        return len(spans) <= MAX_SPANS and num_tokens(spans) <= self._max_queries and pairs <= self._max_pairs

    def plan(self, token: int, spans: list[Span]) -> None:
        """The spans' tokens begin at `token`, and are the last ones."""
        room = _max_tiles(token + num_tokens(spans))
        tiles: list[tuple[int, ...]] = []
        pages: list[int] = []
        for span in spans:
            for start in range(span.start, span.end, TILE):
                end = min(start + TILE, span.end)
                tiles.append((token, start, end, 4 * room + len(pages)))
                token += end - start
            pages += span.pages
        tiles.sort(key=lambda tile: -tile[2])  # The longest first, so that none starts last.
        values = [each for tile in tiles for each in tile] + [0] * 4 * (room - len(tiles)) + pages
        staged = torch.tensor(values, dtype=torch.int32, pin_memory=self._table.is_cuda)
        self._table[: len(values)].copy_(staged, non_blocking=True)

    def run(self, queries: Tensor, kv: Tensor, out: Tensor) -> None:
        """On all tokens of the step."""
        total, num_heads, dim = queries.shape
        shape = (math.log2(math.e) / math.sqrt(dim), num_heads, kv.shape[1], dim, kv.shape[3], TILE)
        options = {"num_stages": 3 if dim <= 128 else 1, "launch_pdl": pdl.supported()}
        _attend[num_heads, _max_tiles(total)](queries, kv, self._table, out, *shape, **options)


def _max_tiles(total: int) -> int:
    return total // TILE + MAX_SPANS
