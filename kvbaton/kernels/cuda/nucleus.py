"""Top-k, top-p and min-p for one row of scores, with no sort.

Gumbel noise gives each token a fixed rank, so the draw is the best of those that the filters keep. The best
of all is tried first. If the filters drop it, they drop every lower score too, and the best of the rest is
tried. A pass reads only the groups of scores whose peak can matter to it.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from kvbaton.kernels import columns

GROUP = tl.constexpr(128)
"""Scores that share a peak."""
TILE = tl.constexpr(32)
"""Groups that are read at once."""
ROUGH_BITS = tl.constexpr(16)
"""Of a bound that only saves work."""


@triton.jit
def setting(state: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(state + column).to(tl.float32, bitcast=True)


@triton.jit
def _bits(state: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(state + column).to(tl.uint32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def noise(entry: tl.tensor, state: tl.tensor, token: tl.tensor) -> tl.tensor:
    position = _bits(state, columns.LENGTH) + _bits(entry, columns.OFFSET)
    first = _mix(_bits(state, columns.SEED_LOW) ^ _mix(position))
    bits = _mix(_mix(token.to(tl.uint32) ^ first) + _mix(_bits(state, columns.SEED_HIGH) + first))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -tl.log(-libdevice.log1p(-uniform))


@triton.jit
def _to_key(x: tl.tensor) -> tl.tensor:
    """An unsigned integer that sorts as the float does."""
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(bits >> 31 == 0, bits | 0x80000000, bits ^ 0xFFFFFFFF)


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    x = tl.where(key >> 31 == 0, key ^ 0xFFFFFFFF, key ^ 0x80000000).to(tl.float32, bitcast=True)
    return tl.where(x == x, x, -float("inf"))  # The keys below that of minus infinity are NaN.


@triton.jit
def _list_groups(listed: tl.tensor, peaks: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Lists the groups that have a finite score of `floor` or more, and returns their number."""
    wanted = (peaks >= floor) & (peaks > -float("inf"))
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(wanted.to(tl.int32), 0) - 1, tl.arange(0, peaks.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(wanted.to(tl.int32))


@triton.jit
def _load_tile(
    scores: tl.tensor, listed: tl.tensor, first: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, ...]:
    index = first + tl.arange(0, TILE)[:, None]
    token = tl.load(listed + index, index < count, 0) * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(scores + token, index < count, -float("inf")), token


@triton.jit
def _above(
    scores: tl.tensor, listed: tl.tensor, peaks: tl.tensor, floor: tl.tensor, peak: tl.tensor
) -> tuple[tl.tensor, ...]:
    """How many scores are above `floor`, and their mass, of which the peak's is one."""
    num_groups = _list_groups(listed, peaks, floor)
    count, mass = tl.zeros([TILE, GROUP], tl.int32), tl.zeros([TILE, GROUP], tl.float32)
    for first in range(0, num_groups, TILE):
        x, _ = _load_tile(scores, listed, first, num_groups)
        count += (x > floor).to(tl.int32)
        mass += tl.where(x > floor, tl.exp(x - peak), 0.0)
    return tl.sum(count), tl.sum(mass)


@triton.jit
def _kth_score(scores: tl.tensor, listed: tl.tensor, peaks: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Found bit by bit. It is no lower than the k-th peak, so few groups hold all that is above it."""
    top_bit = tl.full([], 0x80000000, tl.uint32)
    bound = tl.zeros([], tl.uint32)
    for bit in range(ROUGH_BITS):
        trial = bound | (top_bit >> bit)
        bound = tl.where(tl.sum((_to_key(peaks) >= trial).to(tl.int32)) >= k, trial, bound)
    num_groups = _list_groups(listed, peaks, _from_key(bound))
    first_tile = _to_key(_load_tile(scores, listed, 0, num_groups)[0])
    key = tl.zeros([], tl.uint32)
    for bit in range(32):
        trial = key | (top_bit >> bit)
        count = (first_tile >= trial).to(tl.int32)
        for first in range(TILE, num_groups, TILE):
            count += (_to_key(_load_tile(scores, listed, first, num_groups)[0]) >= trial).to(tl.int32)
        key = tl.where(tl.sum(count) >= k, trial, key)
    return _from_key(key)


@triton.jit
def _best(
    entry: tl.tensor,
    state: tl.tensor,
    scores: tl.tensor,
    listed: tl.tensor,
    peaks: tl.tensor,
    floor: tl.tensor,
    dropped: tl.tensor,
) -> tl.tensor:
    """The draw among the scores from `floor` on that are above `dropped`."""
    num_groups = _list_groups(listed, peaks, tl.maximum(floor, dropped))
    best, tokens = tl.full([TILE, GROUP], -float("inf"), tl.float32), tl.zeros([TILE, GROUP], tl.int32)
    for first in range(0, num_groups, TILE):
        x, token = _load_tile(scores, listed, first, num_groups)
        noisy = tl.where((x >= floor) & (x > dropped), x + noise(entry, state, token), -float("inf"))
        tokens = tl.where(noisy > best, token, tokens)
        best = tl.maximum(noisy, best)
    return tl.min(tl.where(best == tl.max(best), tokens, 0x7FFFFFFF))


@triton.jit
def redraw(
    entry: tl.tensor,
    state: tl.tensor,
    scores: tl.tensor,
    listed: tl.tensor,
    peaks: tl.tensor,
    token: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """`token` is the draw without filters, and has a finite score. `listed` has room for every group."""
    top_k, top_p = tl.load(state + columns.TOP_K), setting(state, columns.TOP_P)
    peak = tl.max(peaks)
    kth = tl.full([], -float("inf"), tl.float32)
    if top_k < VOCAB:
        kth = _kth_score(scores, listed, peaks, top_k)
    floor = tl.maximum(kth, peak + tl.log(setting(state, columns.MIN_P)))
    if tl.load(scores + token) < floor:
        token = _best(entry, state, scores, listed, peaks, floor, -float("inf"))
    if top_p < 1:
        count, mass = _above(scores, listed, peaks, kth, peak)
        limit = top_p * (mass + (top_k - count) * tl.exp(kth - peak))
        score = tl.load(scores + token)
        while _above(scores, listed, peaks, score, peak)[1] >= limit:  # No mass is above the peak.
            token = _best(entry, state, scores, listed, peaks, floor, score)
            score = tl.load(scores + token)
    return token
