"""The matrix products of a decode step on Hopper, whose time is that of reading the weights.

A program fills its shared memory with weights *before* it waits for the kernels ahead of it, so the memory
stays busy while a norm or a short attention runs. Triton's own pipelining cannot order loads that way, hence
Gluon. `skinny_plan.py` says how a product is cut up.
"""

import functools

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
from kvbaton.kernels.cuda.skinny_plan import Plan
from kvbaton.kernels.interface import Matrix
from kvbaton.models.config_json import FP8_BLOCK

ROWS, BLOCK = gl.constexpr(skinny_plan.ROWS), gl.constexpr(FP8_BLOCK)
_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Its name in Triton 3.6.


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
        _load(weights, [rows[i], column], landed, tiles.index(stage * len(rows) + i))


@gluon.jit
def _multiply(
    left: gl.shared_memory_descriptor,
    right: gl.shared_memory_descriptor,
    total: gl.tensor,
    AFRESH: gl.constexpr,
) -> gl.tensor:
    return hopper.warpgroup_mma(left, right, gl.zeros_like(total) if AFRESH else total, is_async=True)


@gluon.jit
def _unfold(product: gl.tensor, FOLD: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """[output and piece, token and piece] -> [output, token]"""
    if FOLD > 1:
        LINES: gl.constexpr = product.shape[1]
        row = gl.arange(0, ROWS, gl.SliceLayout(1, product.type.layout))[:, None]
        line = gl.arange(0, LINES, gl.SliceLayout(0, product.type.layout))[None, :]
        matching = gl.where(row % FOLD == line % FOLD, product, 0.0)
        product = gl.sum(gl.sum(matching.reshape([ROWS // FOLD, FOLD, LINES // FOLD, FOLD]), 3), 1)
    return gl.convert_layout(product, LAYOUT)


@gluon.jit(do_not_specialize=["count", "steps"])
def _project(
    x: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    partial: gl.tensor,
    arrivals: gl.tensor,
    count: int,
    height: int,
    steps: int,
    FOLD: gl.constexpr,
    SPLIT: gl.constexpr,
    STAGES: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    LINES: gl.constexpr = x.block_shape[0]
    INPUTS: gl.constexpr = x.block_shape[1]
    OUTPUTS: gl.constexpr = ROWS // FOLD
    FP8: gl.constexpr = x_scales is not None
    MATRICES: gl.constexpr = 2 if GATED else 1
    BYTES: gl.constexpr = (MATRICES * ROWS + LINES) * INPUTS * x.dtype.primitive_bitwidth // 8
    MMA: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, LINES, 256 // x.dtype.primitive_bitwidth]
    )
    part, tile = gl.program_id(0), gl.program_id(1)
    first = part * steps * INPUTS
    rows = (tile * ROWS, height * FOLD + tile * ROWS) if GATED else (tile * ROWS,)
    tiles = gl.allocate_shared_memory(x.dtype, [STAGES * MATRICES, ROWS, INPUTS], weights.layout)
    lines = gl.allocate_shared_memory(x.dtype, [STAGES, LINES, INPUTS], x.layout)
    landed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(landed.index(i), count=1)
    hopper.fence_async_shared()
    tl.debug_barrier()

    for i in range(STAGES):
        _fetch_weights(weights, rows, first + i * INPUTS, tiles, i, landed.index(i), BYTES)
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    for i in range(STAGES):
        _load(x, [0, first + i * INPUTS], landed.index(i), lines.index(i))

    total, up = gl.zeros([ROWS, LINES], gl.float32, MMA), gl.zeros([ROWS, LINES], gl.float32, MMA)
    for step in range(steps):
        stage = step % STAGES
        if FP8:  # A step is one run of inputs, whose scales go by the line alone.
            line, runs = gl.arange(0, LINES, gl.SliceLayout(0, MMA)), FOLD * SPLIT * steps
            run = (line % FOLD * SPLIT + part) * steps + step
            by_token = gl.load(x_scales + gl.minimum(line // FOLD, count - 1) * runs + run)
            own = weight_scales + tile * OUTPUTS // BLOCK * runs + run
            scale = gl.load(own)
            up_scale = gl.load(own + height // BLOCK * runs) if GATED else scale
        mbarrier.wait(landed.index(stage), step // STAGES & 1)
        right = lines.index(stage).permute((1, 0))
        product = _multiply(tiles.index(stage * MATRICES), right, total, FP8)
        if GATED:
            other = _multiply(tiles.index(stage * 2 + 1), right, up, FP8)
            product, other = hopper.warpgroup_mma_wait(0, deps=[product, other])
            up = up + other * (by_token * up_scale)[None, :] if FP8 else other
        else:
            product = hopper.warpgroup_mma_wait(0, deps=[product])
        total = total + product * (by_token * scale)[None, :] if FP8 else product
        if step + STAGES < steps:
            tl.debug_barrier()
            ahead = first + (step + STAGES) * INPUTS
            _fetch_weights(weights, rows, ahead, tiles, stage, landed.index(stage), BYTES)
            _load(x, [0, ahead], landed.index(stage), lines.index(stage))
    tl.debug_barrier()
    for i in gl.static_range(STAGES):
        mbarrier.invalidate(landed.index(i))

    PLAIN: gl.constexpr = gl.BlockedLayout([4, 1], [OUTPUTS // 4, 128 // OUTPUTS], [1, 4], [0, 1])
    output = tile * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(1, PLAIN))[:, None]
    token = gl.arange(0, LINES // FOLD, gl.SliceLayout(0, PLAIN))[None, :]
    at, real = token * height + output, (token < count) & (output < height)
    y = _unfold(total, FOLD, PLAIN)
    if bias is not None:
        y += gl.load(bias + output, (output < height) & (part == 0), 0.0)
    if GATED:
        y = y / (1 + gl.exp(-y)) * _unfold(up, FOLD, PLAIN)
    if SPLIT == 1:
        gl.store(out + at, y, real)
    else:
        gl.store(partial + part * count * height + at, y, real)
        tl.debug_barrier()
        if gl.atomic_add(arrivals + tile, 1, sem="acq_rel") == SPLIT - 1:
            y = gl.zeros_like(y)
            for i in gl.static_range(SPLIT):  # In order, so that the sum is the same whoever is last.
                y += gl.load(partial + i * count * height + at, real, 0.0, cache_modifier=".cg")
            gl.store(out + at, y, real)
            gl.store(arrivals + tile, 0)


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """A counter for each tile of a split product. One stream uses them, and they end at zero."""
    return torch.zeros(1024, dtype=torch.int32, device=device)


def _folded(matrix: Tensor, rows: int, plan: Plan) -> TensorDescriptor:
    piece, layout = matrix.shape[1] // plan.fold, gl.NVMMASharedLayout(128, 8 * matrix.itemsize, rank=2)
    return TensorDescriptor(matrix, [len(matrix) * plan.fold, piece], [piece, 1], [rows, plan.inputs], layout)


def project(x: Matrix, weight: Matrix, bias: Tensor | None, out: Tensor, plan: Plan) -> None:
    """If `weight` has two rows for each output, they are the gate and the up projection, with no bias."""
    count, height = out.shape
    partial = out.new_empty(plan.split, count, height, dtype=torch.float32) if plan.split > 1 else None
    _project[plan.split, triton.cdiv(height * plan.fold, skinny_plan.ROWS)](
        _folded(x.values, plan.lines, plan),
        _folded(weight.values, skinny_plan.ROWS, plan),
        x.scales,
        weight.scales,
        bias,
        out,
        partial,
        _arrivals(out.device),
        count,
        height,
        x.values.shape[1] // (plan.fold * plan.split * plan.inputs),
        plan.fold,
        plan.split,
        plan.stages,
        len(weight.values) > height,
        launch_pdl=True,
    )
