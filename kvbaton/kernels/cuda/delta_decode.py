"""Gated DeltaNet for decodes: the convolution, the delta rule, the norm and the gate in one kernel.

A program has one head's state in its registers. It takes in the tokens that its row kept in the last step and
writes the state back, which needs nothing of this step, and so runs while the projection still does.
"""

import triton
import triton.language as tl

from kvbaton.kernels import columns
from kvbaton.kernels.cuda import pdl

PLAN_WIDTH = tl.constexpr(8)


@triton.jit(do_not_specialize=["num_decodes"])
def plan_decodes(
    decodes: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    num_decodes: int,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """One decode. A sequence's first gets their number, up to MOST, and the others zero."""
    token = tl.program_id(0)
    entry = decodes + token * columns.INPUT_WIDTH
    ahead = tl.arange(0, MOST)
    offsets = tl.load(entry + ahead * columns.INPUT_WIDTH + columns.OFFSET, token + ahead < num_decodes, -1)
    row = tl.load(entry + columns.ROW)
    state, own = table + row * WIDTH, plan + token * PLAN_WIDTH
    tl.store(own, tl.min(tl.where(offsets == ahead, MOST, ahead)))
    tl.store(own + 1, row)
    tl.store(own + 2, tl.load(state + columns.STATE))
    tl.store(own + 3, tl.load(state + columns.LENGTH))
    tl.store(own + 4, tl.load(state + columns.PENDING))
    tl.store(own + 5, tl.load(state + columns.START))
    tl.store(own + 6, num_decodes)


@triton.jit
def log_decay(dt: tl.tensor, dt_bias: tl.tensor, log_rate: tl.tensor) -> tl.tensor:
    x = dt.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would round a slow head's whole decay away.
    softplus = tl.maximum(x, 0.0) + tl.where(small < 1e-3, small, tl.log(1 + small))
    return -tl.exp(log_rate) * softplus


@triton.jit
def _convolve(
    new: tl.tensor,
    sources: tl.tuple,
    channel: tl.tensor,
    positions: tl.tuple,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
    RING_STRIDE: tl.constexpr,
    CONV: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """An input is in the page if it came before the row's first decode, else in the ring or in this step."""
    taps, ring, history = sources
    position, length, start = positions
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        at = position - (TAPS - 1) + tap
        x = tl.load(history + (at - start + TAPS - 1) * CONV + channel, (at < start) & (start > 0), 0.0)
        x += tl.load(ring + at % RING * RING_STRIDE + channel, (at >= start) & (at < length), 0.0)
        if new is not None:
            x += tl.load(new + (at - length) * STRIDE, at >= length, 0.0)
        total += x * tl.load(taps + tap * CONV + channel)
    return total * tl.sigmoid(total)


@triton.jit
def _take_in(state: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor, decay: tl.tensor) -> tl.tensor:
    k = (k * tl.rsqrt(tl.sum(k * k) + 1e-6))[:, None]
    correction = tl.sigmoid(beta.to(tl.float32)) * (v - decay * tl.sum(state * k, 0))
    return state * decay + k * correction[None, :]


@triton.jit
def decode(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gate: tl.tensor,
    beta: tl.tensor,
    dt: tl.tensor,
    conv: tl.tensor,
    log_rates: tl.tensor,
    dt_biases: tl.tensor,
    norm: tl.tensor,
    pages: tl.tensor,
    recent: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    SMALL_STRIDE: tl.constexpr,
    SMALL_HEAD_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    EPS: tl.constexpr,
    AFTER_CHUNKS: tl.constexpr,
) -> None:
    """One value head, for one sequence at a time. `AFTER_CHUNKS`: this step may have written the pages."""
    CONV: tl.constexpr = (2 + GROUP) * DIM
    MATRIX: tl.constexpr = DIM * DIM
    RING_STRIDE: tl.constexpr = KEY_HEADS * (CONV + 2 * GROUP)
    value_head = tl.program_id(0)
    head, member = value_head // GROUP, value_head % GROUP
    keys, values = tl.arange(0, DIM), tl.arange(0, DIM)
    own_values = member * DIM + values
    log_rate, dt_bias = tl.load(log_rates + value_head), tl.load(dt_biases + value_head)
    gain = tl.load(norm + values).to(tl.float32)
    if AFTER_CHUNKS:
        pdl.wait_for_inputs()
    for token in range(tl.program_id(1), tl.load(plan + 6), tl.num_programs(1)):
        own = plan + token * PLAN_WIDTH
        count, row, page = tl.load(own), tl.load(own + 1).to(tl.int64), tl.load(own + 2).to(tl.int64)
        length, num_pending, start = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)
        if count > 0:
            stored = pages + (page * KEY_HEADS + head) * (GROUP * MATRIX + (TAPS - 1) * CONV)
            matrix = stored + member * MATRIX + keys[:, None] * DIM + values[None, :]
            state = tl.load(matrix, length > num_pending, 0.0, eviction_policy="evict_first")
            ring = recent + row * RING * RING_STRIDE + head * (CONV + 2 * GROUP)
            sources = (conv + head * TAPS * CONV, ring, stored + GROUP * MATRIX)
            for position in range(length - num_pending, length):
                positions = (position, length, start)
                old_k = _convolve(None, sources, DIM + keys, positions, STRIDE, RING, RING_STRIDE, CONV, TAPS)
                old_v = _convolve(
                    None, sources, 2 * DIM + own_values, positions, STRIDE, RING, RING_STRIDE, CONV, TAPS
                )
                small = ring + position % RING * RING_STRIDE + CONV + member
                decay = tl.exp(log_decay(tl.load(small + GROUP), dt_bias, log_rate))
                state = _take_in(state, old_k, old_v, tl.load(small), decay)
            tl.store(matrix, state, num_pending > 0)

            pdl.wait_for_inputs()
            at_keys = token * STRIDE + head * KEY_STRIDE + keys
            at_values = token * STRIDE + head * VALUE_STRIDE + own_values
            for offset in range(count):
                positions = (length + offset, length, start)
                new_q = _convolve(
                    q + at_keys, sources, keys, positions, STRIDE, RING, RING_STRIDE, CONV, TAPS
                )
                new_k = _convolve(
                    k + at_keys, sources, DIM + keys, positions, STRIDE, RING, RING_STRIDE, CONV, TAPS
                )
                new_v = _convolve(
                    v + at_values,
                    sources,
                    2 * DIM + own_values,
                    positions,
                    STRIDE,
                    RING,
                    RING_STRIDE,
                    CONV,
                    TAPS,
                )
                at_small = (token + offset) * SMALL_STRIDE + head * SMALL_HEAD_STRIDE + member
                new_beta, new_dt = tl.load(beta + at_small), tl.load(dt + at_small)
                opening = tl.load(gate + at_values + offset * STRIDE).to(tl.float32)
                raw_q, raw_k = tl.load(q + at_keys + offset * STRIDE), tl.load(k + at_keys + offset * STRIDE)
                raw_v = tl.load(v + at_values + offset * STRIDE)

                state = _take_in(state, new_k, new_v, new_beta, tl.exp(log_decay(new_dt, dt_bias, log_rate)))
                y = tl.sum(state * new_q[:, None], 0) * tl.rsqrt((tl.sum(new_q * new_q) + 1e-6) * DIM)
                y *= tl.rsqrt(tl.sum(y * y) / DIM + EPS) * gain * opening * tl.sigmoid(opening)
                tl.store(out + ((token + offset) * KEY_HEADS * GROUP + value_head) * DIM + values, y)

                kept = ring + (length + offset) % RING * RING_STRIDE
                tl.store(kept + keys, raw_q, member == 0)
                tl.store(kept + DIM + keys, raw_k, member == 0)
                tl.store(kept + 2 * DIM + own_values, raw_v)
                tl.store(kept + CONV + member, new_beta)
                tl.store(kept + CONV + GROUP + member, new_dt)
