"""The GEMM of 4-bit weights and 16-bit tokens, for a projection or for experts.

The weights are the left operand, which may stay in registers once it is unpacked, and which has the 64 rows
that Hopper wants however few the tokens are. `packed_plan.py` says how a GEMM is cut up.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import packed_plan, pdl
from kvbaton.kernels.cuda.activation import activate, constants
from kvbaton.kernels.cuda.counters import counters
from kvbaton.kernels.cuda.gemm import find_pairs
from kvbaton.kernels.cuda.sms import count_sms
from kvbaton.kernels.cuda.unpack import MXFP4_GAIN, STRIP, group_constant, operands, unpack
from kvbaton.kernels.interface import Packed
from kvbaton.kernels.shapes import Activation

if TYPE_CHECKING:
    from kvbaton.kernels.cuda.routing import Routes

PREFETCH = tl.constexpr("""{
    .reg .pred first;
    .reg .b32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.u32 $0, 0;
}""")


@triton.jit
def _strip(
    tile: tl.tensor, index: tl.tensor, STRIPS: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """One of a tile's. If GATED, its first half is of the gate, and its second of the up projection."""
    HALVES: tl.constexpr = 2 if GATED else 1
    EACH: tl.constexpr = STRIPS // HALVES
    TOTAL: tl.constexpr = N // STRIP // HALVES
    return tl.minimum(tile * EACH + index % EACH, TOTAL - 1) + index // EACH * TOTAL


@triton.jit
def _prefetch(address: tl.tensor, num_bytes: tl.tensor) -> None:
    """Into the L2 cache, by one thread."""
    if tl.target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [address, num_bytes], tl.int32, False, 1)


@triton.jit
def _finish_products() -> None:
    """Hopper's products read their left operand's registers while the program goes on. Triton's own waits
    let the next weights be unpacked into registers that are still being read."""
    if tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _add_up(
    y: tl.tensor, valid: tl.tensor, partial: tl.tensor, arrivals: tl.tensor, SPLIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of the programs that share a tile, and whether this is the last one, which alone has it."""
    SIZE: tl.constexpr = y.shape[0] * y.shape[1]
    tile = tl.program_id(1) * (tl.num_programs(0) // SPLIT) + tl.program_id(0) // SPLIT
    at = (
        partial
        + tile * SPLIT * SIZE
        + tl.arange(0, y.shape[0])[:, None] * y.shape[1]
        + tl.arange(0, y.shape[1])[None, :]
    )
    tl.store(at + tl.program_id(0) % SPLIT * SIZE, y, valid[:, None])
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == SPLIT - 1
    total = tl.zeros(y.shape, tl.float32)
    if is_last:
        for part in tl.static_range(SPLIT):  # In order, so that the sum is the same whoever is last.
            total += tl.load(at + part * SIZE, valid[:, None], 0.0, cache_modifier=".cg")
        tl.store(arrivals + tile, 0)
    return total, is_last


@triton.jit(do_not_specialize=["num_tokens"])
def _packed_gemm(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    num_tokens: int,
    NUM_HELD: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    SPLIT: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Without experts, `counts` and `pairs` are None, and a pair is a token."""
    GATED: tl.constexpr = KIND is not None
    STRIPS: tl.constexpr = BLOCK_N // STRIP
    SHARE: tl.constexpr = triton.cdiv(K, BLOCK_K * SPLIT) * BLOCK_K
    n_tile, begin = tl.program_id(0) // SPLIT, tl.program_id(0) % SPLIT * SHARE
    end = tl.minimum(begin + SHARE, K)
    if PREFETCH_K:  # The memory then stays busy while the kernels ahead of this one finish.
        WORDS: tl.constexpr = triton.cdiv(K, GROUP if GROUP else 64) * 8
        for index in tl.static_range(STRIPS):
            own = _strip(n_tile, index, STRIPS, N, GATED)
            _prefetch(values + (own * K + begin) * 4, tl.minimum(end - begin, PREFETCH_K) * 8)
            if begin == 0:
                _prefetch(scales + own * WORDS, 4 * WORDS)
                if offsets is not None:
                    _prefetch(offsets + own * WORDS, 4 * WORDS)
    pdl.wait_for_inputs()
    if counts is None:
        expert, first = 0, tl.program_id(1) * BLOCK_M
    else:
        expert, first = find_pairs(counts, tl.program_id(1), NUM_HELD, BLOCK_M)
        if expert >= NUM_HELD:
            return
    pair = first + tl.arange(0, BLOCK_M)
    if counts is None:
        valid = pair < num_tokens
    else:
        valid = pair < tl.load(counts + expert)
        pair = tl.load(pairs + expert * num_tokens + pair, valid, 0)
    tokens = x + (pair // PAIRS_PER_INPUT).to(tl.int64)[:, None] * K
    strip = expert * (N // STRIP) + _strip(n_tile, tl.arange(0, STRIPS), STRIPS, N, GATED)
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    HALF: tl.constexpr = BLOCK_K // 2
    for step in tl.range(begin, end, BLOCK_K, num_stages=STAGES):
        for half in tl.static_range(2):  # One is unpacked while the other is multiplied.
            start = step + half * HALF
            at = start + tl.arange(0, HALF)[None, :]
            right = tl.load(tokens + at, valid[:, None] & (at < K) if K % BLOCK_K else valid[:, None], 0.0)
            left = unpack(values, scales, offsets, strip, start, K, HALF, GROUP, x.dtype.element_ty, BLOCK_K)
            _finish_products()
            acc = tl.dot(left, tl.trans(right), acc)
    y = tl.trans(acc)
    if SPLIT > 1:
        y, is_last = _add_up(y, valid, partial, arrivals, SPLIT)
        if not is_last:
            return
    if GROUP == 0:
        y *= MXFP4_GAIN
    if bias is not None:
        row = tl.arange(0, BLOCK_N)
        y += tl.load(
            bias + expert * N + _strip(n_tile, row // STRIP, STRIPS, N, GATED) * STRIP + row % STRIP
        )[None, :]
    if GATED:
        gate, up = y.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        y = activate(gate, up, KIND, LIMIT)
    WIDTH: tl.constexpr = N // 2 if GATED else N
    output = n_tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + pair.to(tl.int64)[:, None] * WIDTH + output, y, valid[:, None] & (output < WIDTH))


def gemm(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    out: Tensor,
    plan: packed_plan.Plan,
    gated: Activation | None,
    routes: "Routes | None" = None,
) -> None:
    """With `routes`, `weight` is a stack of experts, and `out` has a row for each pair."""
    n, k = weight.shape[-2:]
    tile = plan.tile.fitted(weight.values, weight_bits=5)
    n_tiles = triton.cdiv(n, tile.n)
    m_tiles = routes.max_tiles(tile.m) if routes else triton.cdiv(len(x), tile.m)
    split = plan.split(m_tiles * n_tiles, k, count_sms(x.device))
    sums: tuple[Tensor | None, ...] = (None, None)
    if split > 1:
        partial = x.new_empty(m_tiles * n_tiles * split, tile.m, tile.n, dtype=torch.float32)
        sums = (partial, counters(x.device, "splits"))
    work = (routes.counts, routes.pairs) if routes else (None, None)
    _packed_gemm[n_tiles * split, m_tiles](
        *(x, *operands(weight), bias, *work, out, *sums),
        len(routes.weights) if routes else len(x),
        *(len(weight.values) if routes else 1, n, k, group_constant(weight), len(out) // len(x)),
        *(*constants(gated), split, plan.prefetch_k),
        **tile.options(),
    )
