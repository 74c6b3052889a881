"""Gated DeltaNet for chunks of prompts, in blocks of tokens as `cpu/delta_net.py` has it.

`convolve` and `prepare` do for all blocks at once what needs no state. `scan` goes through a span's blocks in
order, with the state in registers. `finish` norms and gates. All read their work from tables, so a graph can
replay them. A segment is the part of a span up to a snapshot or to its end.
"""

import triton
import triton.language as tl

from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.delta_decode import log_decay

BLOCK = tl.constexpr(64)
WIDTH = tl.constexpr(4)
"""Of each table.
A block: its first token, its tokens, its span's tokens before it, and the span's page or -1 at position 0.
A segment: its first and its end block, its end token, and the page that gets the state there.
A span: its first and its end segment, its first token, and that page again."""


@triton.jit
def convolve(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    conv: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One query, key or value head, and some rows of a block. Those beyond its tokens come out zero."""
    CONV: tl.constexpr = (2 + GROUP) * DIM
    MATRICES: tl.constexpr = GROUP * DIM * DIM
    head, part = tl.program_id(0) // (2 + GROUP), tl.program_id(0) % (2 + GROUP)
    block, first = tl.program_id(2).to(tl.int64), tl.program_id(1) * ROWS
    entry = blocks + block * WIDTH
    token, count = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    behind, page = tl.load(entry + 2), tl.load(entry + 3).to(tl.int64)
    pdl.wait_for_inputs()
    if count > 0:
        row = first + tl.arange(0, ROWS)[:, None]
        channel = tl.broadcast_to(tl.arange(0, DIM)[None, :], ROWS, DIM)
        if part < 2:
            x = tl.where(part == 0, q, k) + head * KEY_STRIDE
            out = tl.where(part == 0, queries, keys) + (block * KEY_HEADS + head) * BLOCK * DIM
        else:
            x = v + head * VALUE_STRIDE + (part - 2) * DIM
            out = values + ((block * KEY_HEADS + head) * GROUP + part - 2) * BLOCK * DIM
        taps = conv + head * TAPS * CONV + part * DIM + channel
        total = tl.zeros([ROWS, DIM], tl.float32)
        for tap in tl.static_range(TAPS):
            at = row - (TAPS - 1) + tap
            inputs = tl.load(x + (token + at) * STRIDE + channel, (at >= -behind) & (row < count), 0.0)
            total += inputs.to(tl.float32) * tl.load(taps + tap * CONV).to(tl.float32)
        if behind + first < TAPS - 1 and page >= 0:
            history = (
                pages + (page * KEY_HEADS + head) * (MATRICES + (TAPS - 1) * CONV) + MATRICES + part * DIM
            )
            for early_tap in range(TAPS - 1):
                index = behind + row + early_tap
                earlier = tl.load(history + index * CONV + channel, (index < TAPS - 1) & (row < count), 0.0)
                total += earlier * tl.load(taps + early_tap * CONV).to(tl.float32)
        y = total * tl.sigmoid(total)
        if part < 2:
            y *= tl.rsqrt((tl.sum(y * y, 1) + 1e-6) * tl.where(part == 0, DIM, 1))[:, None]
        tl.store(out + row * DIM + channel, y)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Of the identity plus a strictly lower triangle. Each round doubles the blocks that are right."""
    row, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    narrow = (-lower).to(tl.float16)
    for level in tl.static_range(1, 6):
        corners = tl.where((row ^ column) >> level == 1, narrow, 0.0).to(tl.float16)
        known = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(known, corners).to(tl.float16), known, inverse)
    return inverse


@triton.jit
def prepare(
    queries: tl.tensor,
    keys: tl.tensor,
    beta: tl.tensor,
    dt: tl.tensor,
    log_rates: tl.tensor,
    dt_biases: tl.tensor,
    blocks: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One value head and block. A solver turns the block's errors into its corrections, and `totals` are the
    running sums of its log decays."""
    value_head, block = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token, count = tl.load(blocks + block * WIDTH).to(tl.int64), tl.load(blocks + block * WIDTH + 1)
    pdl.wait_for_inputs()
    if count > 0:
        head, row, column = value_head // GROUP, tl.arange(0, BLOCK), tl.arange(0, BLOCK)[None, :]
        at_keys = (block * KEY_HEADS + head) * BLOCK * DIM + (row[:, None] * DIM + tl.arange(0, DIM)[None, :])
        q, k = tl.load(queries + at_keys), tl.load(keys + at_keys)
        at = (token + row) * STRIDE + head * HEAD_STRIDE + value_head % GROUP
        rates = tl.sigmoid(tl.load(beta + at, row < count, 0.0).to(tl.float32))
        steps = tl.load(dt + at, row < count, 0.0)
        steps = log_decay(steps, tl.load(dt_biases + value_head), tl.load(log_rates + value_head))
        total = tl.cumsum(tl.where(row < count, steps, 0.0))
        own = (block * KEY_HEADS * GROUP + value_head) * BLOCK
        square = own * BLOCK + (row[:, None] * BLOCK + column)
        tl.store(totals + own + row, total)
        decays = tl.where(column <= row[:, None], tl.exp(total[:, None] - total[None, :]), 0.0)
        tl.store(scores + square, tl.dot(q, k.T) * decays)
        inverse = _invert(tl.where(column < row[:, None], rates[:, None] * decays * tl.dot(k, k.T), 0.0))
        tl.store(solvers + square, inverse * rates[None, :])


@triton.jit
def scan(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    pages: tl.tensor,
    spans: tl.tensor,
    segments: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile of one head's value dimensions, and one span. The outputs replace the values. Everything is
    transposed, which keeps the state on the side of each product that tensor cores take from registers."""
    value_head = tl.program_id(1)
    head, entry = value_head // GROUP, spans + tl.program_id(2) * WIDTH
    first_segment, end_segment, source = tl.load(entry), tl.load(entry + 1), tl.load(entry + 3).to(tl.int64)
    pdl.wait_for_inputs()
    if first_segment < end_segment:
        row, key = tl.arange(0, BLOCK), tl.arange(0, DIM)[None, :]
        value = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
        matrix = pages + head * STATE_SIZE + (value_head % GROUP * DIM + key) * DIM + value
        state = tl.load(matrix + source * KEY_HEADS * STATE_SIZE, source >= 0, 0.0)
        for segment in range(first_segment, end_segment):
            own = segments + segment * WIDTH
            for block in range(tl.load(own), tl.load(own + 1)):
                at_keys = (block * KEY_HEADS + head).to(tl.int64) * BLOCK * DIM
                at = (block * KEY_HEADS * GROUP + value_head).to(tl.int64) * BLOCK
                k = tl.load(keys + at_keys + (row[:, None] * DIM + key))
                q = tl.load(queries + at_keys + (row[:, None] * DIM + key))
                square = row[:, None] * BLOCK + row[None, :]
                solver, score = tl.load(solvers + at * BLOCK + square), tl.load(scores + at * BLOCK + square)
                total, last = tl.load(totals + at + row)[None, :], tl.load(totals + at + BLOCK - 1)
                own_values = values + at * DIM + (row[None, :] * DIM + value)
                narrow, decay = state.to(k.dtype), tl.exp(total)
                errors = tl.load(own_values) - decay * tl.dot(narrow, k.T)
                y = decay * tl.dot(narrow, q.T)
                corrections = tl.dot(errors.to(k.dtype), solver.T)
                state = tl.dot((corrections * tl.exp(last - total)).to(k.dtype), k, state * tl.exp(last))
                tl.store(own_values, tl.dot(corrections.to(k.dtype), score.T, y))
            tl.store(matrix + tl.load(own + 3).to(tl.int64) * KEY_HEADS * STATE_SIZE, state)


@triton.jit
def keep_inputs(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    pages: tl.tensor,
    spans: tl.tensor,
    segments: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """One key head and span: at each segment's end, the last inputs go into its page for the convolution."""
    CONV: tl.constexpr = (2 + GROUP) * DIM
    MATRICES: tl.constexpr = GROUP * DIM * DIM
    PAGE: tl.constexpr = KEY_HEADS * (MATRICES + (TAPS - 1) * CONV)
    head, entry = tl.program_id(0), spans + tl.program_id(1) * WIDTH
    first_token, source = tl.load(entry + 2), tl.load(entry + 3).to(tl.int64)
    channel = tl.arange(0, triton.next_power_of_2(CONV))
    x = tl.where(channel < DIM, q + channel, k + channel - DIM) + head * KEY_STRIDE
    x = tl.where(channel < 2 * DIM, x, v + head * VALUE_STRIDE + channel - 2 * DIM)
    history = pages + head * (PAGE // KEY_HEADS) + MATRICES + channel
    pdl.wait_for_inputs()
    for segment in range(tl.load(entry), tl.load(entry + 1)):
        end, target = tl.load(segments + segment * WIDTH + 2), tl.load(segments + segment * WIDTH + 3)
        for index in range(TAPS - 1):  # In this order, since a span of few tokens shifts its page's inputs.
            token = (end - (TAPS - 1) + index).to(tl.int64)
            is_old = (token < first_token) & (source >= 0) & (channel < CONV)
            kept = tl.load(history + source * PAGE + (token - first_token + TAPS - 1) * CONV, is_old, 0.0)
            kept += tl.load(x + token * STRIDE, (token >= first_token) & (channel < CONV), 0.0)
            tl.debug_barrier()
            tl.store(history + target.to(tl.int64) * PAGE + index * CONV, kept, channel < CONV)


@triton.jit
def finish(
    values: tl.tensor,
    gate: tl.tensor,
    norm: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """One value head and block."""
    head, block = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, dim = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    token = tl.load(blocks + block * WIDTH).to(tl.int64) + row
    exists = row < tl.load(blocks + block * WIDTH + 1)
    gain = tl.load(norm + dim).to(tl.float32)
    pdl.wait_for_inputs()
    y = tl.load(values + ((block * HEADS + head) * BLOCK + row) * DIM + dim, exists, 0.0).to(tl.float32)
    at = token * STRIDE + head // GROUP * VALUE_STRIDE + head % GROUP * DIM + dim
    opening = tl.load(gate + at, exists, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1) / DIM + EPS)[:, None] * gain * opening * tl.sigmoid(opening)
    tl.store(out + (token * HEADS + head) * DIM + dim, y, exists)
