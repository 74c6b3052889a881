"""Attention for decodes, planned on the GPU from lengths that only the GPU knows.

Once a step, the batch's KV is cut into enough splits to fill the GPU however uneven the sequences are. In
each layer one kernel attends to the splits, the longest first, and a second merges each sequence's.

A sequence that verifies drafts has several decodes. They go in packs, and a pack reads the KV once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels import columns
from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.sms import count_sms
from kvbaton.kernels.kv_interface import first_page_column
from kvbaton.kernels.shapes import AttentionShape

TILE = 64
PROGRAMS_PER_SM = 3
STAGES = 3
FP8_STAGES = 7
"""Its tiles are half as large, so more must be on their way."""
WARPS = 2
WIDE_TILE, WIDE_WARPS = 8192, 4
"""For heads beyond 128: the numbers in a tile of keys."""
CROWD, CROWD_HEADS = 1024, 8
"""With this many latent heads to merge, each has few splits or none, and a program takes several heads."""
PACK_LANES = 32
"""The most queries in a pack, counting each head of a group."""
SPLIT_WIDTH = tl.constexpr(6)
UNSPLIT_WINDOW = tl.constexpr(256)
"""A window up to this long is one split, which saves the merge."""
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _position(entry: tl.tensor, table: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    state = table + tl.load(entry + columns.ROW) * WIDTH
    wanted = tl.load(state + columns.LENGTH) + tl.load(entry + columns.OFFSET)
    return tl.minimum(tl.maximum(wanted, 0), tl.load(state + columns.LAST))


@triton.jit
def complete_inputs(
    decodes: tl.tensor,
    table: tl.tensor,
    num_decodes: int,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGES: tl.constexpr = columns.PAGES,
    PAGE: tl.constexpr = columns.PAGE,
    SLOT_MAPPING: tl.constexpr = columns.SLOT_MAPPING,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fills in one decode's inputs from its row. Returns the row, the position, and all decodes' lengths."""
    entry = decodes + tl.program_id(0) * columns.INPUT_WIDTH
    row = tl.load(entry + columns.ROW)
    index, page = tl.load(entry + columns.PAGE_INDEX), tl.load(entry + PAGE)
    state = table + row * WIDTH
    position = _position(entry, table, WIDTH)
    ring = state + columns.TOKENS
    known = tl.load(state + PAGES + position // PAGE_SIZE)
    written = tl.where(position // PAGE_SIZE == index, page, known)
    tl.store(state + PAGES + index, page)
    tl.store(entry + columns.TOKEN, tl.maximum(tl.load(ring + position % columns.RING), 0))
    tl.store(entry + columns.NEXT_TOKEN, tl.maximum(tl.load(ring + (position + 1) % columns.RING), 0))
    tl.store(entry + columns.POSITION, position + tl.load(state + columns.ROPE_SHIFT))
    tl.store(entry + SLOT_MAPPING, written * PAGE_SIZE + position % PAGE_SIZE)

    every = tl.arange(0, LANES)
    entries = decodes + tl.minimum(every, num_decodes - 1) * columns.INPUT_WIDTH
    return row, position, tl.where(every < num_decodes, _position(entries, table, WIDTH) + 1, 0)


@triton.jit
def _find_packs(
    decodes: tl.tensor,
    table: tl.tensor,
    num_decodes: int,
    lengths: tl.tensor,
    WIDTH: tl.constexpr,
    PACK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each decode: its pack's longest length, and the pack's size if it is the first, or else zero."""
    every = tl.arange(0, lengths.shape[0])
    exists = every < num_decodes
    entries = decodes + every * columns.INPUT_WIDTH
    rows = tl.load(entries + columns.ROW, exists, -1)
    sizes = exists.to(tl.int32)
    for ahead in tl.static_range(1, PACK):
        other = decodes + tl.minimum(every + ahead, num_decodes - 1) * columns.INPUT_WIDTH
        joins = (tl.load(other + columns.ROW) == rows) & (every + ahead < num_decodes)
        joins &= every % PACK + ahead < PACK
        lengths = tl.where(joins, tl.maximum(lengths, _position(other, table, WIDTH) + 1), lengths)
        sizes += joins.to(tl.int32)
    before = tl.load(entries - columns.INPUT_WIDTH + columns.ROW, exists & (every % PACK > 0), -1)
    return lengths, tl.where(before == rows, 0, sizes)


@triton.jit(do_not_specialize=["num_decodes", "long_split"])
def _begin(
    decodes: tl.tensor,
    table: tl.tensor,
    splits: tl.tensor,
    num_splits: tl.tensor,
    bounds: tl.tensor,
    positions: tl.tensor,
    num_decodes: int,
    long_split: int,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TARGET: tl.constexpr,
    TILE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE: tl.constexpr,
    SLOT_MAPPING: tl.constexpr,
) -> None:
    """One decode: completes its inputs, and gets room for a partial result from each split of its pack.
    A pack's first decode lists those splits."""
    token = tl.program_id(0)
    every = tl.arange(0, LANES)
    row, position, lengths = complete_inputs(
        decodes, table, num_decodes, WIDTH, LANES, PAGE_SIZE, PAGES, PAGE, SLOT_MAPPING
    )
    lengths, sizes = _find_packs(decodes, table, num_decodes, lengths, WIDTH, PACK)
    length, size = tl.sum(tl.where(every == token, lengths, 0)), tl.sum(tl.where(every == token, sizes, 0))
    first = 0
    if WINDOW:
        lengths = tl.minimum(lengths, WINDOW + PACK - 1)
        first = tl.maximum(length - (WINDOW + PACK - 1), 0)
    total = tl.sum(tl.where(sizes > 0, lengths, 0))
    longest = tl.minimum(tl.cdiv(total, TARGET), tl.maximum(tl.cdiv(total, TARGET + num_decodes), long_split))
    longest = tl.cdiv(longest, TILE) * TILE
    if WINDOW and WINDOW <= UNSPLIT_WINDOW:
        longest = tl.maximum(longest, tl.cdiv(WINDOW + PACK - 1, TILE) * TILE)
    counts = tl.cdiv(lengths, longest)
    spans = tl.cdiv(tl.cdiv(lengths, tl.maximum(counts, 1)), TILE) * TILE
    num_own, span = tl.sum(tl.where(every == token, counts, 0)), tl.sum(tl.where(every == token, spans, 0))
    earlier = (spans > span) | ((spans == span) & (every < token))
    split = tl.arange(0, triton.next_power_of_2(TARGET + LANES))
    item = splits + (tl.sum(tl.where(earlier & (sizes > 0), counts, 0)) + split) * SPLIT_WIDTH
    listed = split < tl.where(size > 0, num_own, 0)
    tl.store(item, token, listed)
    tl.store(item + 1, row, listed)
    tl.store(item + 2, first + split * span, listed)
    tl.store(item + 3, tl.minimum(first + (split + 1) * span, length), listed)
    tl.store(item + 4, split, listed)
    tl.store(item + 5, size, listed)
    tl.store(num_splits, tl.sum(tl.where(sizes > 0, counts, 0)), token == 0)
    tl.store(positions + token, position)
    # Tokens after the last decode get no splits, so a graph can run for more tokens than there are.
    ends_here = (every == token) | ((every > token) & (token == num_decodes - 1))
    tl.store(bounds + every + 1, tl.sum(tl.where(every <= token, counts, 0)), ends_here)


@triton.jit
def _widen(pairs: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """The first or the second FP8 number of each pair, in float16."""
    PICK: tl.constexpr = "0x31" if BYTE else "0x20"
    CODE: tl.constexpr = (
        "{.reg .b32 w; .reg .b16 h; prmt.b32 w, $1, 0, "
        + PICK
        + "; cvt.u16.u32 h, w; cvt.rn.f16x2.e4m3x2 $0, h;}"
    )
    return tl.inline_asm_elementwise(CODE, "=r,r", [pairs], tl.float16, True, 2)


@triton.jit
def _attend(
    queries: tl.tensor,
    kv: tl.tensor,
    table: tl.tensor,
    splits: tl.tensor,
    num_splits: tl.tensor,
    bounds: tl.tensor,
    positions: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGES: tl.constexpr,
    BESIDE_CHUNKS: tl.constexpr,
) -> None:
    """One split and KV head, for all decodes of the pack and all query heads of the group."""
    LANES: tl.constexpr = triton.next_power_of_2(PACK * GROUP if PACK * GROUP > 16 else 16)
    FP8: tl.constexpr = kv.dtype.element_ty.is_fp8()
    head, split = tl.program_id(0), tl.program_id(1)
    item = splits + split * SPLIT_WIDTH
    token, row, start, end = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    index, size = tl.load(item + 4), tl.load(item + 5)
    busy = split < tl.load(num_splits)
    first_result = tl.load(bounds + token)
    num_own = tl.load(bounds + token + 1) - first_result
    # Some program must wait, or the next kernel's wait would mean nothing.
    if not BESIDE_CHUNKS and (busy | (split == 0)):
        pdl.wait_for_inputs()
    if busy:
        lane, dim = tl.arange(0, LANES), tl.arange(0, DIM)[None, :]
        member, query_head = lane // GROUP, head * GROUP + lane % GROUP
        used = member < size
        own = ((token + member) * KV_HEADS * GROUP + query_head)[:, None] * DIM + dim
        q = tl.load(queries + own, used[:, None], 0.0, cache_modifier=".cg")
        own_position = tl.load(positions + token + member, used, 0)[:, None]
        last = tl.minimum(own_position, end - 1)
        if WINDOW:  # What lies before the pack's first window may have been freed.
            start = tl.maximum(start, tl.load(positions + token) - WINDOW + 1)
        if FP8:  # One instruction widens FP8 to float16, but several to bfloat16.
            q = q.to(tl.float16)
        peak = tl.full([LANES], -1e30, tl.float32)  # Finite, since a split may hold only later drafts.
        total = tl.zeros([LANES], tl.float32)
        if sinks is not None:
            peak = tl.where(index == 0, tl.load(sinks + query_head) * LOG2_E, peak)
            total = tl.where(index == 0, 1.0, total)
        mixed = tl.zeros([LANES, DIM // 2 if FP8 else DIM], tl.float32)
        odd = tl.zeros_like(mixed)
        for tile in range(start, end, TILE):
            position = tile + tl.arange(0, TILE)
            valid = position < end
            page = tl.load(table + row * WIDTH + PAGES + position // PAGE_SIZE, valid, 0).to(tl.int64)
            key = ((page * KV_HEADS + head) * 2 * PAGE_SIZE + position % PAGE_SIZE)[:, None]
            keys = kv + key * DIM + dim
            k = tl.load(keys, valid[:, None], 0.0).to(q.dtype)
            if FP8:  # Shared memory can be read transposed only in units of 16 bits.
                pair = (key + PAGE_SIZE) * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
                v = tl.load(kv.to(tl.pointer_type(tl.int16)) + pair, valid[:, None], 0)
            else:
                v = tl.load(keys + PAGE_SIZE * DIM, valid[:, None], 0.0)
            visible = position[None, :] <= last if PACK > 1 else valid[None, :]
            if WINDOW and PACK > 1:
                visible &= position[None, :] > own_position - WINDOW
            scores = tl.where(visible, tl.dot(q, tl.trans(k)) * SCALE, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            decay, p = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            total = total * decay + tl.sum(p, 1)
            mixed = tl.dot(p.to(q.dtype), _widen(v, 0) if FP8 else v, mixed * decay[:, None])
            if FP8:
                odd = tl.dot(p.to(q.dtype), _widen(v, 1), odd * decay[:, None])
            peak = higher
        if FP8:
            mixed = tl.interleave(mixed, odd)
        mixed /= tl.where(total == 0, 1.0, total)[:, None]
        if num_own == 1:
            tl.store(out + own, mixed, used[:, None])
        else:
            at = (first_result + member * num_own + index) * KV_HEADS * GROUP + query_head
            tl.store(partial + at[:, None] * DIM + dim, mixed, used[:, None])
            tl.store(lse + at, peak + tl.log2(total), used)
    if BESIDE_CHUNKS and split == 0:
        pdl.wait_for_inputs()


@triton.jit
def _merge(
    partial: tl.tensor,
    lse: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    OURS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    OWN_HEADS: tl.constexpr,
) -> None:
    """Some query heads of one token, unless its result is in `out` already."""
    head, token = tl.program_id(0) * OWN_HEADS + tl.arange(0, OWN_HEADS), tl.program_id(1)
    dim = tl.arange(0, DIM)
    first, last = tl.load(bounds + token), tl.load(bounds + token + 1)
    busy = last - first >= 2
    # Some program must wait, since the next kernel waits for the splits only through this one.
    if OURS and (busy | (token == 0)):
        pdl.wait_for_inputs()
    if busy:
        peak = tl.full([OWN_HEADS], -float("inf"), tl.float32)
        total = tl.zeros([OWN_HEADS], tl.float32)
        mixed = tl.zeros([OWN_HEADS, DIM], tl.float32)
        for start in range(first, last, AT_ONCE):
            split = start + tl.arange(0, AT_ONCE)[None, :]
            result = split * HEADS + head[:, None]
            own_lse = tl.load(lse + result, split < last, -float("inf"))
            at = result[:, :, None] * DIM + dim[None, None, :]
            values = tl.load(partial + at, split[:, :, None] < last, 0.0)
            higher = tl.maximum(peak, tl.max(own_lse, 1))
            decay, p = tl.exp2(peak - higher), tl.exp2(own_lse - higher[:, None])
            total = total * decay + tl.sum(p, 1)
            mixed = mixed * decay[:, None] + tl.sum(values * p[:, :, None], 1)
            peak = higher
        tl.store(out + (token * HEADS + head[:, None]) * DIM + dim[None, :], mixed / total[:, None])


def merge(partial: Tensor, lse: Tensor, bounds: Tensor, num_tokens: int, out: Tensor, *, ours: bool) -> None:
    """`partial` is [split, head, dim], and `lse` has the base-2 logarithm of each one's softmax sum.
    Lone splits are in `out` already. If they are `ours`, their kernel lets this one start early."""
    _, num_heads, dim = partial.shape
    at_once, own_heads, num_warps = 16, 1, triton.cdiv(dim, 128)
    if not ours and num_tokens * num_heads >= CROWD:
        at_once, own_heads, num_warps = 2, math.gcd(num_heads, CROWD_HEADS), 4
    options = {"num_warps": num_warps, "launch_pdl": ours and pdl.supported()}
    shape = (num_heads, dim, ours, at_once, own_heads)
    _merge[num_heads // own_heads, num_tokens](partial, lse, bounds, out, *shape, **options)


class GqaDecode:
    def __init__(
        self,
        shape: AttentionShape,
        layout: Layout,
        max_decodes: int,
        device: torch.device,
        max_drafts: int = 0,
    ) -> None:
        num_sms, num_heads = count_sms(device), shape.num_heads // layout.tp
        self._scale = shape.softmax_scale * LOG2_E.value
        self._window = shape.window
        self._layout = layout
        self._lanes = triton.next_power_of_2(max_decodes)
        self._target = max(1, PROGRAMS_PER_SM * num_sms // layout.heads)
        self._group = num_heads // layout.heads
        self._pack = min(1 + max_drafts, max(1, PACK_LANES // self._group))
        max_splits = self._target + 2 * max_decodes  # Each sequence rounds up by less than one split.
        self._splits = torch.zeros(max_splits, SPLIT_WIDTH.value, dtype=torch.int32, device=device)
        self._num_splits = self._splits.new_zeros(1)
        self._bounds = self._splits.new_zeros(self._lanes + 1)
        self._plan = (self._splits, self._num_splits, self._bounds, self._splits.new_zeros(max_decodes))
        max_results = self._pack * (self._target + max_decodes) + max_decodes
        self._partial = torch.empty(max_results, num_heads, layout.head_dim, device=device)
        self._lse = torch.empty(max_results, num_heads, device=device)

    def begin(self, decodes: Tensor, table: Tensor, padded: bool = False) -> None:
        """If `padded`, `run` may get more queries than there are decodes, and leaves their outputs alone."""
        if not len(decodes):
            self._num_splits.zero_()
            self._bounds.zero_()
            return
        # A longer split would still be running when the others have ended. Tuned on a chat trace's lengths.
        long_split = min(max(512, 8 * len(decodes)), 1536) if self._is_small(len(decodes), padded) else 1024
        shape = (table.shape[1], self._lanes, self._target, TILE, self._layout.page_size, self._pack)
        kind = self._layout.kind
        places = (first_page_column(table, kind), columns.PAGE_OF[kind], columns.SLOT_MAPPING_OF[kind])
        _begin[(len(decodes),)](
            decodes, table, *self._plan, len(decodes), long_split, *shape, self._window, *places
        )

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
        """`beside_chunks`: the kernels before this one are those of `TiledChunks`, on the same queries."""
        num_decodes, _, dim = queries.shape
        num_kv_heads, small = self._layout.heads, self._is_small(num_decodes, padded)
        tile, num_warps = (TILE // 2, 1) if small else (TILE, WARPS)
        if dim > 128:
            tile, num_warps = WIDE_TILE // dim, WIDE_WARPS
        tensors = (queries, kv, table, *self._plan, self._partial, self._lse, out, sinks)
        shape = (table.shape[1], num_kv_heads, self._group, dim, tile, self._layout.page_size, self._pack)
        first_page = first_page_column(table, self._layout.kind)
        num_stages = STAGES if kv.itemsize > 1 or dim > 128 else FP8_STAGES - 2 * small
        options = {"num_warps": num_warps, "num_stages": num_stages, "launch_pdl": pdl.supported()}
        grid = (num_kv_heads, self._target + 2 * num_decodes)
        _attend[grid](*tensors, self._scale, *shape, self._window, first_page, beside_chunks, **options)
        if not 0 < self._window <= UNSPLIT_WINDOW.value:
            merge(self._partial, self._lse, self._bounds, num_decodes, out, ours=True)

    def _is_small(self, num_decodes: int, padded: bool) -> bool:
        """Where there are programs to spare, smaller ones keep more loads in flight. They also fit beside
        those of the chunks."""
        fits = self._pack * self._group <= 16 and self._layout.head_dim <= 128
        return fits and (padded or num_decodes >= self._pack * self._target)
