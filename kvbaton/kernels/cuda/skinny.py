"""The GEMMs of a decode step on Hopper, whose time is that of reading the weights.

A program fills its shared memory with weights *before* it waits for the kernels ahead of it, so the memory
stays busy while a norm or a short attention runs. Triton's own pipelining cannot order loads that way, hence
Gluon. `skinny_plan.py` says how a GEMM is cut up.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvbaton.kernels.cuda import skinny_plan
from kvbaton.kernels.cuda.activation import activate, constants
from kvbaton.kernels.cuda.counters import counters
from kvbaton.kernels.cuda.skinny_plan import Plan
from kvbaton.kernels.interface import Activations, Matrix
from kvbaton.kernels.shapes import FP8_BLOCK, Activation

BLOCK_N, QUANT_BLOCK = gl.constexpr(skinny_plan.BLOCK_N), gl.constexpr(FP8_BLOCK)
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Its name in Triton 3.6.


@gluon.jit
def _fetch_weights(
    weights: tma.tensor_descriptor,
    rows: gl.tuple,
    column: int,
    tiles: gl.shared_memory_descriptor,
    stage: int,
    landed: gl.shared_memory_descriptor,
    BYTES: gl.constexpr,
) -> None:
    mbarrier.expect(landed, BYTES)
    for i in gl.static_range(len(rows)):
        tma_load(weights, [rows[i], column], landed, tiles.index(stage * len(rows) + i))


@gluon.jit
def prefetch_scales(scales: gl.tensor, count: gl.tensor) -> None:
    """Into the L2 cache, up to 1,024 of them. From memory, each would hold up a step."""
    at = gl.minimum(8 * gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), count - 1)
    CODE: gl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(CODE, "=r,l", [(scales + at).to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def _multiply(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, acc: gl.tensor, FRESH: gl.constexpr
) -> gl.tensor:
    return hopper.warpgroup_mma(left, right, gl.zeros_like(acc) if FRESH else acc, is_async=True)


@gluon.jit
def _unfold(product: gl.tensor, FOLD: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """[output and piece, token and piece] -> [output, token]"""
    if FOLD > 1:
        BLOCK_M: gl.constexpr = product.shape[1]
        row = gl.arange(0, BLOCK_N, gl.SliceLayout(1, product.type.layout))[:, None]
        lane = gl.arange(0, BLOCK_M, gl.SliceLayout(0, product.type.layout))[None, :]
        matching = gl.where(row % FOLD == lane % FOLD, product, 0.0)
        product = gl.sum(gl.sum(matching.reshape([BLOCK_N // FOLD, FOLD, BLOCK_M // FOLD, FOLD]), 3), 1)
    return gl.convert_layout(product, LAYOUT)


@gluon.jit(do_not_specialize=["m", "steps", "token_stride", "block_stride"])
def _skinny_gemm(
    x: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    row_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    partial: gl.tensor,
    arrivals: gl.tensor,
    m: int,
    n: int,
    steps: int,
    token_stride: int,
    block_stride: int,
    FOLD: gl.constexpr,
    SPLIT: gl.constexpr,
    STAGES: gl.constexpr,
    KIND: gl.constexpr,
    LIMIT: gl.constexpr,
) -> None:
    GATED: gl.constexpr = KIND is not None
    BLOCK_M: gl.constexpr = x.block_shape[0]
    BLOCK_K: gl.constexpr = x.block_shape[1]
    OUTPUTS: gl.constexpr = BLOCK_N // FOLD
    FP8: gl.constexpr = x_scales is not None
    MATRICES: gl.constexpr = 2 if GATED else 1
    BYTES: gl.constexpr = (MATRICES * BLOCK_N + BLOCK_M) * BLOCK_K * x.dtype.primitive_bitwidth // 8
    MMA_K: gl.constexpr = 256 // x.dtype.primitive_bitwidth
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, MMA_K])
    part, tile = gl.program_id(0), gl.program_id(1)
    first = part * steps * BLOCK_K
    rows = (tile * BLOCK_N, n * FOLD + tile * BLOCK_N) if GATED else (tile * BLOCK_N,)
    tiles = gl.allocate_shared_memory(x.dtype, [STAGES * MATRICES, BLOCK_N, BLOCK_K], weights.layout)
    x_tiles = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_M, BLOCK_K], x.layout)
    landed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(landed.index(i), count=1)
    hopper.fence_async_shared()
    tl.debug_barrier()

    if FP8:
        k_blocks = FOLD * SPLIT * steps
        own_scales = weight_scales + tile * OUTPUTS // QUANT_BLOCK * k_blocks
        prefetch_scales(own_scales, k_blocks)
        if GATED:
            prefetch_scales(own_scales + n // QUANT_BLOCK * k_blocks, k_blocks)
    for i in range(STAGES):
        _fetch_weights(weights, rows, first + i * BLOCK_K, tiles, i, landed.index(i), BYTES)
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    for i in range(STAGES):
        tma_load(x, [0, first + i * BLOCK_K], landed.index(i), x_tiles.index(i))

    acc, up = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA), gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA)
    for step in range(steps):
        stage = step % STAGES
        if FP8:  # A step is one block of inputs, whose scales go by the token alone.
            lane = gl.arange(0, BLOCK_M, gl.SliceLayout(0, MMA))
            block = (lane % FOLD * SPLIT + part) * steps + step
            source = gl.minimum(lane // FOLD, m - 1)
            by_token = gl.load(x_scales + source * token_stride + block * block_stride)
            own = own_scales + block
            scale = gl.load(own)
            up_scale = gl.load(own + n // QUANT_BLOCK * k_blocks) if GATED else scale
        mbarrier.wait(landed.index(stage), step // STAGES & 1)
        right = x_tiles.index(stage).permute((1, 0))
        product = _multiply(tiles.index(stage * MATRICES), right, acc, FP8)
        if GATED:
            other = _multiply(tiles.index(stage * 2 + 1), right, up, FP8)
            product, other = hopper.warpgroup_mma_wait(0, deps=[product, other])
            up = up + other * (by_token * up_scale)[None, :] if FP8 else other
        else:
            product = hopper.warpgroup_mma_wait(0, deps=[product])
        acc = acc + product * (by_token * scale)[None, :] if FP8 else product
        if step + STAGES < steps:
            tl.debug_barrier()
            ahead = first + (step + STAGES) * BLOCK_K
            _fetch_weights(weights, rows, ahead, tiles, stage, landed.index(stage), BYTES)
            tma_load(x, [0, ahead], landed.index(stage), x_tiles.index(stage))
    tl.debug_barrier()
    for i in gl.static_range(STAGES):
        mbarrier.invalidate(landed.index(i))

    PLAIN: gl.constexpr = gl.BlockedLayout([4, 1], [OUTPUTS // 4, 128 // OUTPUTS], [1, 4], [0, 1])
    output = tile * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(1, PLAIN))[:, None]
    token = gl.arange(0, BLOCK_M // FOLD, gl.SliceLayout(0, PLAIN))[None, :]
    at = token * n + output
    valid = (token < m) & (output < n)
    y = _unfold(acc, FOLD, PLAIN)
    if row_scales is not None:
        y *= gl.load(row_scales + output, output < n, 0.0)
    if bias is not None:
        y += gl.load(bias + output, (output < n) & (part == 0), 0.0)
    if GATED:
        other_y = _unfold(up, FOLD, PLAIN)
        if row_scales is not None:
            other_y *= gl.load(row_scales + n + output, output < n, 0.0)
        y = activate(y, other_y, KIND, LIMIT)
    if SPLIT == 1:
        gl.store(out + at, y, valid)
    else:
        gl.store(partial + part * m * n + at, y, valid)
        tl.debug_barrier()
        if gl.atomic_add(arrivals + tile, 1, sem="acq_rel") == SPLIT - 1:
            y = gl.zeros_like(y)
            for i in gl.static_range(SPLIT):  # In order, so that the sum is the same whoever is last.
                y += gl.load(partial + i * m * n + at, valid, 0.0, cache_modifier=".cg")
            gl.store(out + at, y, valid)
            gl.store(arrivals + tile, 0)


def _folded(matrix: Tensor, rows: int, plan: Plan) -> TensorDescriptor:
    shape = [len(matrix) * plan.fold, matrix.shape[1] // plan.fold]
    layout = gl.NVMMASharedLayout(128, 8 * matrix.itemsize, rank=2)
    return TensorDescriptor(matrix, shape, [shape[1], 1], [rows, plan.block_k], layout)


def gemm(
    x: Activations,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    gated: Activation | None = None,
) -> None:
    """If `gated`, `weight` is the gate and the up projection, with no bias."""
    m, n = out.shape
    values, scales = (x, None) if isinstance(x, Tensor) else (x.values, x.scales)
    partial = out.new_empty(plan.split, m, n, dtype=torch.float32) if plan.split > 1 else None
    descriptors = (_folded(values, plan.block_m, plan), _folded(weight.values, skinny_plan.BLOCK_N, plan))
    tensors = (scales, weight.scales, weight.row_scales, bias, out, partial, counters(out.device, "splits"))
    steps = values.shape[1] // (plan.fold * plan.split * plan.block_k)
    strides = (0, 0) if scales is None else scales.stride()
    shape = (m, n, steps, *strides, plan.fold, plan.split, plan.num_stages, *constants(gated))
    _skinny_gemm[plan.split, triton.cdiv(n * plan.fold, skinny_plan.BLOCK_N)](
        *descriptors, *tensors, *shape, launch_pdl=True
    )
