"""FP8 projections on Hopper that have too few outputs to give each SM a large tile.

An SM then gets one tile of 64 tokens, as narrow as it takes to use all SMs, and walks through all inputs.
That walk is bound by latency, so two groups of warps take its steps in turn, while a further warp loads. A
step has two blocks of inputs. As in `skinny.py`, the first weights are fetched before the kernel waits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvbaton.kernels.cuda import quantize
from kvbaton.kernels.cuda.skinny import prefetch_scales, tma_load
from kvbaton.kernels.interface import Matrix, Quantized
from kvbaton.kernels.shapes import FP8_BLOCK

MIN_TOKENS = 17
"""With fewer, `skinny.py` is faster."""
STAGES = {32: 8, 64: 6, 128: 4}
"""By a tile's width. They are even, since a group must see every phase of its stages' barriers."""
BLOCK, TOKENS = gl.constexpr(FP8_BLOCK), gl.constexpr(quantize.TILE_TOKENS)


class Operand(NamedTuple):
    source: tma.tensor_descriptor
    first_row: gl.tensor
    tiles: gl.shared_memory_descriptor
    """Two for each stage."""


class Ring(NamedTuple):
    """For each stage, a barrier that says it is full and one that it is free."""

    x: Operand
    weights: Operand
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor
    steps: gl.tensor


class Scales(NamedTuple):
    of_tokens: gl.tensor
    of_weights: gl.tensor
    """From the tile's own."""
    num_tokens: gl.tensor
    token_stride: gl.tensor
    block_stride: gl.tensor


@gluon.jit
def _fetch(ring: Ring, operand: Operand, step: gl.tensor) -> None:
    stage = step % ring.full.shape[0]
    for i in gl.static_range(2):
        at = [operand.first_row, (2 * step + i) * BLOCK]
        tma_load(operand.source, at, ring.full.index(stage), operand.tiles.index(2 * stage + i))


@gluon.jit
def _begin_stage(ring: Ring, step: gl.tensor) -> None:
    BYTES: gl.constexpr = 2 * (TOKENS + ring.weights.tiles.shape[1]) * BLOCK
    mbarrier.expect(ring.full.index(step % ring.full.shape[0]), BYTES)
    _fetch(ring, ring.weights, step)


@gluon.jit
def _load(ring: Ring) -> None:
    STAGES: gl.constexpr = ring.full.shape[0]
    for step in range(ring.steps):
        if step >= STAGES:
            mbarrier.wait(ring.free.index(step % STAGES), (step // STAGES & 1) ^ 1)
            _begin_stage(ring, step)
        _fetch(ring, ring.x, step)


@gluon.jit
def _load_scales(ring: Ring, scales: Scales, token: gl.tensor, step: gl.tensor) -> tuple[gl.tensor, ...]:
    block = 2 * gl.minimum(step, ring.steps - 1)
    of_tokens = scales.of_tokens + token * scales.token_stride + block * scales.block_stride
    of_weights = scales.of_weights + block
    return (
        gl.load(of_tokens),
        gl.load(of_weights),
        gl.load(of_tokens + scales.block_stride),
        gl.load(of_weights + 1),
    )


@gluon.jit
def _multiply(ring: Ring, index: gl.tensor, zeros: gl.tensor) -> gl.tensor:
    weights = ring.weights.tiles.index(index).permute((1, 0))
    return hopper.warpgroup_mma(ring.x.tiles.index(index), weights, zeros, use_acc=False, is_async=True)


@gluon.jit
def _compute(ring: Ring, scales: Scales, FIRST_STEP: gl.constexpr) -> gl.tensor:
    STAGES: gl.constexpr = ring.full.shape[0]
    WIDTH: gl.constexpr = ring.weights.tiles.shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    token = gl.minimum(ring.x.first_row + gl.arange(0, TOKENS, gl.SliceLayout(1, MMA)), scales.num_tokens - 1)
    coming = _load_scales(ring, scales, token, FIRST_STEP)
    acc = gl.zeros([TOKENS, WIDTH], gl.float32, MMA)
    for step in range(FIRST_STEP, ring.steps, 2):
        even_scale, odd_scale = coming[0] * coming[1], coming[2] * coming[3]
        coming = _load_scales(ring, scales, token, step + 2)
        stage = step % STAGES
        mbarrier.wait(ring.full.index(stage), step // STAGES & 1)
        even = _multiply(ring, 2 * stage, gl.zeros_like(acc))
        odd = _multiply(ring, 2 * stage + 1, gl.zeros_like(acc))
        acc += hopper.warpgroup_mma_wait(1, deps=[even]) * even_scale[:, None]
        odd = hopper.warpgroup_mma_wait(0, deps=[odd])
        tl.debug_barrier()
        mbarrier.arrive(ring.free.index(stage))
        acc += odd * odd_scale[:, None]
    return acc


@gluon.jit
def _compute_odd_steps(ring: Ring, scales: Scales, result: gl.shared_memory_descriptor) -> None:
    result.store(_compute(ring, scales, 1))


@gluon.jit
def _compute_even_steps(ring: Ring, scales: Scales) -> tuple[gl.tensor]:
    return (_compute(ring, scales, 0),)


@gluon.jit(do_not_specialize=["m", "steps", "token_stride", "block_stride"])
def _fp8_narrow(
    x: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    row_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    m: int,
    n: int,
    steps: int,
    token_stride: int,
    block_stride: int,
    STAGES: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = weights.block_shape[0]
    first_token, first_output = gl.program_id(0) * TOKENS, gl.program_id(1) * WIDTH
    x_tiles = gl.allocate_shared_memory(x.dtype, [2 * STAGES, TOKENS, BLOCK], x.layout)
    tiles = gl.allocate_shared_memory(x.dtype, [2 * STAGES, WIDTH, BLOCK], weights.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    odd_sum = gl.allocate_shared_memory(gl.float32, [TOKENS, WIDTH], gl.SwizzledSharedLayout(8, 1, 2, [1, 0]))
    ring = Ring(Operand(x, first_token, x_tiles), Operand(weights, first_output, tiles), full, free, steps)
    scales = Scales(
        x_scales, weight_scales + first_output // BLOCK * 2 * steps, m, token_stride, block_stride
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=1)
    hopper.fence_async_shared()
    tl.debug_barrier()

    prefetch_scales(scales.of_weights, 2 * steps)
    for step in range(gl.minimum(STAGES, steps)):
        _begin_stage(ring, step)
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    # The last two lists have the warps and the registers of the last two groups.
    groups = gl.warp_specialize(
        [
            (_compute_even_steps, (ring, scales)),
            (_compute_odd_steps, (ring, scales, odd_sum)),
            (_load, (ring,)),
        ],
        [4, 1],
        [232, 40],
    )
    MMA: gl.constexpr = groups[0].type.layout
    y = groups[0] + odd_sum.load(MMA)
    token = first_token + gl.arange(0, TOKENS, gl.SliceLayout(1, MMA))[:, None]
    output = first_output + gl.arange(0, WIDTH, gl.SliceLayout(0, MMA))[None, :]
    if row_scales is not None:
        y *= gl.load(row_scales + output, output < n, 0.0)
    if bias is not None:
        y += gl.load(bias + output, output < n, 0.0)
    gl.store(out + token * n + output, y, (token < m) & (output < n))


def tile_width(m: int, n: int, k: int, num_sms: int) -> int | None:
    """For `m` tokens of `k` inputs and `n` outputs. None if another kernel is better."""
    if m < MIN_TOKENS or k % (2 * FP8_BLOCK):
        return None
    rows = -(-m // TOKENS.value)
    return next((width for width in STAGES if rows * -(-n // width) <= num_sms), None)


def gemm(x: Quantized, weight: Matrix, bias: Tensor | None, out: Tensor, width: int) -> None:
    m, n = out.shape
    k = x.values.shape[1]
    steps = k // (2 * FP8_BLOCK)
    layout = gl.NVMMASharedLayout(128, 8, rank=2)
    padded = x.values.as_strided((quantize.whole_tiles(m), k), (k, 1))
    tokens = TensorDescriptor.from_tensor(padded, [TOKENS.value, FP8_BLOCK], layout)
    weights = TensorDescriptor.from_tensor(weight.values, [width, FP8_BLOCK], layout)
    tensors = (tokens, weights, x.scales, weight.scales, weight.row_scales, bias, out)
    grid = (triton.cdiv(m, TOKENS.value), triton.cdiv(n, width))
    _fp8_narrow[grid](*tensors, m, n, steps, *x.scales.stride(), STAGES[width], maxnreg=168, launch_pdl=True)
