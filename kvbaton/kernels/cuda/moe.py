"""A mixture of experts as two grouped GEMMs and a sum, with nothing read back by the host.

Each expert's pairs are cut into tiles. The grid has room for the most tiles that any routing could give, and
a program works out from the experts' counts which tile is its own, if any.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import fp8_experts, fp8_hopper, packed_gemm, packed_plan, pdl, quantize
from kvbaton.kernels.cuda.activation import activate, constants
from kvbaton.kernels.cuda.counters import counters
from kvbaton.kernels.cuda.gemm import Tile, find_pairs, gemm_tile
from kvbaton.kernels.cuda.quantize import QUANT_BLOCK
from kvbaton.kernels.cuda.routing import Routes, route
from kvbaton.kernels.cuda.sms import hopper_sms
from kvbaton.kernels.interface import Activations, Choices, Experts, Matrix, Packed, Quantized
from kvbaton.kernels.shapes import SILU, Activation

TILES = {10: Tile(16, 64, 128, 4, 3), 64: Tile(64, 128, 64, 4, 4), 1 << 31: Tile(128, 256, 64, 8, 4)}
FP8_TILES = {
    0.1: Tile(16, 64, 128, 4, 8),
    10: Tile(16, 128, 128, 4, 4),
    20: Tile(32, 128, 128, 4, 3),
    64: Tile(64, 128, 128, 4, 3),
    1 << 31: Tile(128, 128, 128, 8, 4),
}
"""By the most pairs that an expert gets on average."""
MAX_FUSED_LOAD = 160
"""On Hopper, FP8 is fastest in `fp8_experts.py` up to this many pairs an expert, then in `fp8_hopper.py`."""
SUM_WIDTH = tl.constexpr(512)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    NUM_HELD: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A tile of one expert's pairs, and of its outputs or of their activations."""
    GATED: tl.constexpr = KIND is not None
    n_tile, m_tile = tl.program_id(0), tl.program_id(1)
    pdl.wait_for_inputs()
    expert, first = find_pairs(counts, m_tile, NUM_HELD, BLOCK_M)
    if expert < NUM_HELD:
        index = first + tl.arange(0, BLOCK_M)
        valid = index < tl.load(counts + expert)
        pair = tl.load(pairs + expert * num_tokens + index, valid, 0).to(tl.int64)
        source = pair // PAIRS_PER_INPUT
        output = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        row = tl.minimum(output, N - 1)
        if GATED:  # Each gate's row is next to that of its up.
            row = row // 2 + row % 2 * (N // 2)
        block_scales, token_scales = None, None
        if weight_scales is not None:
            block = n_tile * (BLOCK_N // 2 if GATED else BLOCK_N) // QUANT_BLOCK
            block_scales = weight_scales + (expert * tl.cdiv(N, QUANT_BLOCK) + block) * (K // QUANT_BLOCK)
            token_scales = x_scales + source * (K // QUANT_BLOCK)
        rows, tokens = weights + (expert * N + row) * K, x + source * K
        UP_AT: tl.constexpr = N // 2 // QUANT_BLOCK * (K // QUANT_BLOCK) if GATED else 0
        RAGGED: tl.constexpr = K % BLOCK_K != 0
        y = gemm_tile(rows, block_scales, tokens, token_scales, 1, valid, K, BLOCK_K, STAGES, RAGGED, UP_AT)
        if row_scales is not None:
            y *= tl.load(row_scales + expert * N + row)[None, :]
        if bias is not None:
            y += tl.load(bias + expert * N + row)[None, :]
        if GATED:
            gate, up = tl.split(tl.reshape(y, BLOCK_M, BLOCK_N // 2, 2))
            inner = n_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
            inside = valid[:, None] & (inner < N // 2)
            tl.store(out + pair[:, None] * (N // 2) + inner, activate(gate, up, KIND, LIMIT), inside)
        else:
            inside = valid[:, None] & (output[None, :] < N)
            tl.store(out + pair[:, None] * N + output[None, :], y, inside)


@triton.jit
def _sum(
    y: tl.tensor,
    weights: tl.tensor,
    base: tl.tensor,
    counts: tl.tensor,
    load: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_HELD: tl.constexpr,
    NUM_LOADS: tl.constexpr,
) -> None:
    """A stretch of one token. Nothing was written for pairs of other ranks, so those must not be read."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SUM_WIDTH + tl.arange(0, SUM_WIDTH)
    choice = tl.arange(0, triton.next_power_of_2(TOP_K))
    pair = token * TOP_K + choice
    pdl.wait_for_inputs()
    weight = tl.load(weights + pair, choice < TOP_K, 0.0)[:, None]
    written = (weight != 0) & (column[None, :] < HIDDEN)
    terms = tl.load(y + pair[:, None] * HIDDEN + column[None, :], written, 0.0)
    total = tl.sum(terms.to(tl.float32) * weight, 0)
    if base is not None:
        total += tl.load(base + token * HIDDEN + column, column < HIDDEN)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
    if tl.program_id(0) + tl.program_id(1) == 0:
        expert = tl.arange(0, triton.next_power_of_2(NUM_HELD))
        count = tl.load(counts + expert, expert < NUM_HELD).to(tl.int64)
        tl.atomic_add(load + expert, count, expert < NUM_LOADS, sem="relaxed")
        tl.debug_barrier()
        tl.store(counts + expert, 0, expert < NUM_HELD)


def quantize_tokens(x: Tensor) -> Quantized:
    return quantize.quantize(x, for_experts=True)


def moe(
    x: Activations, experts: Experts, choices: Choices | None = None, base: Tensor | None = None
) -> Tensor:
    top_k, device = experts.num_choices, experts.load.device
    num_held, hidden, size = experts.down.shape
    fp8 = None
    if experts.gate_up.is_fp8 and not choices:
        fp8 = quantize.empty(len(x), hidden, x.dtype, device, for_experts=True)
    routes = route(x, experts, counters(device, "experts", num_held), choices, fp8)
    x = fp8 or x
    load = len(x) * experts.config.top_k / experts.config.num_experts
    num_sms = hopper_sms(device)
    suits_hopper = fp8_hopper.takes(experts.gate_up) and fp8_hopper.takes(experts.down)
    suits_hopper = suits_hopper and num_sms > 0 and experts.gate_up_bias is None
    # With few pairs of narrow experts, a handful of SMs would each read long rows by themselves.
    if suits_hopper and load <= MAX_FUSED_LOAD and len(x) * top_k * size >= 2 * hidden:
        y = fp8_experts.run(_quantized(x), experts, routes, load, num_sms)
    elif suits_hopper and load > MAX_FUSED_LOAD and experts.activation == SILU:
        inner = quantize.empty(len(x) * top_k, size, x.dtype, device, for_experts=True)
        y = torch.empty(len(inner), hidden, dtype=x.dtype, device=device)
        fp8_hopper.gemm(_quantized(x), experts.gate_up, inner, num_sms, routes)
        fp8_hopper.gemm(inner, experts.down, y, num_sms, routes)
    else:
        y = _multiply(x, experts.gate_up, experts.gate_up_bias, routes, load, experts.activation)
        y = _multiply(y, experts.down, experts.down_bias, routes, load, None)
    out = y.new_empty(len(x), hidden)
    grid = (len(x), triton.cdiv(hidden, SUM_WIDTH.value))
    tensors = (y, routes.weights, base, routes.counts, experts.load, out)
    _sum[grid](*tensors, hidden, top_k, num_held, len(experts.load), num_warps=2, launch_pdl=pdl.supported())
    return out


def _quantized(x: Activations) -> Quantized:
    return x if isinstance(x, Quantized) else quantize_tokens(x)


def _multiply(
    x: Activations, matrix: Matrix, bias: Tensor | None, routes: Routes, load: float, gated: Activation | None
) -> Tensor:
    """An output for each pair. The gated GEMM has an input for each token, the other one for each pair."""
    num_held, n, k = matrix.shape
    num_tokens, top_k = routes.weights.shape
    out = matrix.values.new_empty(num_tokens * top_k, n // 2 if gated else n, dtype=x.dtype)
    if isinstance(matrix, Packed):
        plan = packed_plan.choose(packed_plan.EXPERTS, load)
        assert plan and isinstance(x, Tensor)
        packed_gemm.gemm(x, matrix, bias, out, plan, gated, routes)
        return out
    tiles = TILES if matrix.scales is None else FP8_TILES
    tile = next(tile for most, tile in tiles.items() if load <= most).fitted(matrix.values)
    values, scales = x, None
    if matrix.scales is not None:
        # Stages beyond the last step only keep other programs off the SM.
        tile = tile._replace(num_stages=min(tile.num_stages, max(2, k // tile.k)))
        quantized = _quantized(x)
        values, scales = quantized.values, quantized.scales
    tensors = (
        values,
        scales,
        matrix.values,
        matrix.scales,
        matrix.row_scales,
        bias,
        routes.counts,
        routes.pairs,
        out,
    )
    shape = (num_tokens, num_held, n, k, top_k if gated else 1, *constants(gated))
    _grouped_gemm[triton.cdiv(n, tile.n), routes.max_tiles(tile.m)](*tensors, *shape, **tile.options())
    return out
