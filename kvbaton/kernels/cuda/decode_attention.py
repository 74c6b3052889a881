"""Attention for decodes, planned on the GPU from lengths that only the GPU knows.

Once a step, the batch's KV is cut into parts of about equal length, enough to fill the GPU however uneven
the sequences are. In each layer one kernel attends to the parts, and a second merges each sequence's.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels import columns
from kvbaton.kernels.cuda import overlap
from kvbaton.kernels.cuda.overlap import wait_for_inputs

TILE = 64
PROGRAMS_PER_SM = 3
STAGES = 3
WARPS = 2


@triton.jit
def _position(line: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    state = table + tl.load(line + columns.ROW) * WIDTH
    wanted = tl.load(state + columns.LENGTH) + tl.load(line + columns.OFFSET)
    return tl.minimum(tl.maximum(wanted, 0), tl.load(state + columns.LAST))


@triton.jit
def complete_inputs(
    decodes: tl.tensor,
    table: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fills in this program's line from its row. Returns the row, the position, and all decodes' lengths."""
    line = decodes + tl.program_id(0) * columns.INPUT_WIDTH
    row, index, page = (
        tl.load(line + columns.ROW),
        tl.load(line + columns.PAGE_INDEX),
        tl.load(line + columns.PAGE),
    )
    state = table + row * WIDTH
    position, ring = _position(line, table, WIDTH), state + columns.TOKENS
    written = tl.where(
        position // PAGE_SIZE == index, page, tl.load(state + columns.PAGES + position // PAGE_SIZE)
    )
    tl.store(state + columns.PAGES + index, page)
    tl.store(line + columns.TOKEN, tl.maximum(tl.load(ring + position % columns.RING), 0))
    tl.store(line + columns.NEXT_TOKEN, tl.maximum(tl.load(ring + (position + 1) % columns.RING), 0))
    tl.store(line + columns.POSITION, position)
    tl.store(line + columns.SLOT_MAPPING, written * PAGE_SIZE + position % PAGE_SIZE)

    every = tl.arange(0, ROWS)
    lines = decodes + tl.minimum(every, count - 1) * columns.INPUT_WIDTH
    return row, position, tl.where(every < count, _position(lines, table, WIDTH) + 1, 0)


@triton.jit(do_not_specialize=["count"])
def _begin(
    decodes: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    bounds: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TARGET: tl.constexpr,
    MOST: tl.constexpr,
    TILE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """One decode: completes its line of inputs, and lists its parts as (line, row, start, end)."""
    me, every = tl.program_id(0), tl.arange(0, ROWS)
    row, position, lengths = complete_inputs(decodes, table, count, WIDTH, ROWS, PAGE_SIZE)
    longest = tl.cdiv(tl.cdiv(tl.sum(lengths), TARGET), TILE) * TILE
    first = tl.sum(tl.where(every < me, tl.cdiv(lengths, longest), 0))
    mine = tl.cdiv(position + 1, longest)
    span = tl.cdiv(tl.cdiv(position + 1, mine), TILE) * TILE
    part = tl.arange(0, MOST)
    entry = parts + (first + part) * 4
    tl.store(entry, me, part < mine)
    tl.store(entry + 1, row, part < mine)
    tl.store(entry + 2, part * span, part < mine)
    tl.store(entry + 3, tl.minimum((part + 1) * span, position + 1), part < mine)
    # Lines after the last decode get no parts, so a graph can run for more lines than there are.
    tl.store(bounds + every + 1, first + mine, (every == me) | ((every > me) & (me == count - 1)))


@triton.jit(do_not_specialize=["count"])
def _attend(
    queries: tl.tensor,
    kv: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    bounds: tl.tensor,
    partial: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: int,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One part and KV head, for all the query heads of its group."""
    head, part = tl.program_id(0), tl.program_id(1)
    line, row = tl.load(parts + part * 4), tl.load(parts + part * 4 + 1)
    start, end = tl.load(parts + part * 4 + 2), tl.load(parts + part * 4 + 3)
    busy = part < tl.load(bounds + count)
    alone = tl.load(bounds + line + 1) - tl.load(bounds + line) == 1
    if busy | (part == 0):  # Some program must wait, or the next kernel's wait would mean nothing.
        wait_for_inputs(OVERLAP)
    if busy:
        lane, dim = tl.arange(0, LANES), tl.arange(0, DIM)[None, :]
        own = ((line * KV_HEADS + head) * GROUP + lane[:, None]) * DIM + dim
        q = tl.load(queries + own, lane[:, None] < GROUP, 0.0)
        peak = tl.full([LANES], -float("inf"), tl.float32)
        total = tl.zeros([LANES], tl.float32)
        mixed = tl.zeros([LANES, DIM], tl.float32)
        for tile in range(start, end, TILE):
            position = tile + tl.arange(0, TILE)
            real = position < end
            page = tl.load(table + row * WIDTH + columns.PAGES + position // PAGE_SIZE, real, 0).to(tl.int64)
            keys = kv + ((page * KV_HEADS + head) * 2 * PAGE_SIZE + position % PAGE_SIZE)[:, None] * DIM + dim
            k = tl.load(keys, real[:, None], 0.0).to(q.dtype)
            v = tl.load(keys + PAGE_SIZE * DIM, real[:, None], 0.0).to(q.dtype)
            scores = tl.where(real[None, :], tl.dot(q, tl.trans(k)) * SCALE, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            decay, p = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            total = total * decay + tl.sum(p, 1)
            mixed = tl.dot(p.to(v.dtype), v, mixed * decay[:, None])
            peak = higher
        mixed /= total[:, None]
        if alone:
            tl.store(out + own, mixed, lane[:, None] < GROUP)
        else:
            at = (part * KV_HEADS + head) * GROUP + lane
            tl.store(partial + at[:, None] * DIM + dim, mixed, lane[:, None] < GROUP)
            tl.store(weights + at, peak + tl.log2(total), lane < GROUP)


@triton.jit
def _merge(
    partial: tl.tensor,
    weights: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FEWEST: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One decode and query head, if it has at least `FEWEST` parts."""
    head, line, dim = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    first, last = tl.load(bounds + line), tl.load(bounds + line + 1)
    busy = last - first >= FEWEST
    if busy | (line == 0):
        wait_for_inputs(OVERLAP)
    if busy:
        peak, total, mixed = -float("inf"), 0.0, tl.zeros([DIM], tl.float32)
        for start in range(first, last, 16):
            part = start + tl.arange(0, 16)
            weight = tl.load(weights + part * HEADS + head, part < last, -float("inf"))
            values = tl.load(
                partial + (part[:, None] * HEADS + head) * DIM + dim[None, :], part[:, None] < last, 0.0
            )
            higher = tl.maximum(peak, tl.max(weight))
            decay, p = tl.exp2(peak - higher), tl.exp2(weight - higher)
            total = total * decay + tl.sum(p)
            mixed = mixed * decay + tl.sum(values * p[:, None], 0)
            peak = higher
        tl.store(out + (line * HEADS + head) * DIM + dim, mixed / total)


def merge(partial: Tensor, weights: Tensor, bounds: Tensor, count: int, out: Tensor, *, ours: bool) -> None:
    """`partial` is [part, head, dim], and `weights` has the base-2 logarithm of each one's softmax sum.
    If they are `ours`, lone parts are in `out` already, and their kernel lets this one start early."""
    _, heads, dim = partial.shape
    options = overlap.options() if ours else {"OVERLAP": False}
    _merge[heads, count](
        partial, weights, bounds, out, heads, dim, 1 + ours, num_warps=triton.cdiv(dim, 128), **options
    )


class DecodeAttention:
    def __init__(self, layout: Layout, heads: int, rows: int, device: torch.device) -> None:
        self._layout, self._heads, self._rows = layout, heads, rows
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._target = max(1, PROGRAMS_PER_SM * processors // layout.heads)
        most = self._target + rows  # Each sequence rounds up by less than one part.
        self._parts = torch.zeros(most, 4, dtype=torch.int32, device=device)
        self._bounds = torch.zeros(triton.next_power_of_2(rows) + 1, dtype=torch.int32, device=device)
        self._partial = torch.empty(most, heads, layout.head_dim, device=device)
        self._weights = torch.empty(most, heads, device=device)

    def begin(self, decodes: Tensor, table: Tensor) -> None:
        if not len(decodes):
            self._bounds.zero_()
            return
        sizes = (triton.next_power_of_2(self._rows), self._target, triton.next_power_of_2(self._target), TILE)
        _begin[(len(decodes),)](
            decodes,
            table,
            self._parts,
            self._bounds,
            len(decodes),
            table.shape[1],
            *sizes,
            self._layout.page_size,
        )

    def run(self, queries: Tensor, kv: Tensor, table: Tensor, out: Tensor, padded: bool = False) -> None:
        """If `padded`, there may be more queries than decodes, and their lines are left alone."""
        count, heads, dim = queries.shape
        kv_heads = self._layout.heads
        group = heads // kv_heads
        buffers = (queries, kv, table, self._parts, self._bounds, self._partial, self._weights, out)
        # Where there are programs to spare, smaller ones keep more loads in flight.
        small = not padded and count >= 2 * self._target and group <= 16 and dim <= 128
        tile, warps = (TILE // 2, 1) if small else (TILE, WARPS)
        shape = (table.shape[1], kv_heads, group, max(16, triton.next_power_of_2(group)), dim, tile)
        _attend[kv_heads, self._target + count](
            *buffers,
            count,
            math.log2(math.e) / math.sqrt(dim),
            *shape,
            self._layout.page_size,
            num_warps=warps,
            num_stages=STAGES,
            **overlap.options(),
        )
        merge(self._partial, self._weights, self._bounds, count, out, ours=True)
