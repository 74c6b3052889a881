"""FP8 GEMMs of many tokens on Hopper that cuBLAS does not have: gated ones, and those of experts.

Each block of 128 inputs must be scaled before it is added up, and the tensor cores would idle meanwhile. So
two groups of warps take half of a tile's tokens each, and one scales while the other multiplies. A third
group only loads. A tile has two blocks of 128 outputs: neighbours, or a gate and its up projection.
"""

from typing import TYPE_CHECKING, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvbaton.kernels.cuda.quantize import block_scale
from kvbaton.kernels.cuda.skinny import tma_load
from kvbaton.kernels.interface import Activations, Matrix, Quantized
from kvbaton.kernels.shapes import FP8_BLOCK

if TYPE_CHECKING:
    from kvbaton.kernels.cuda.routing import Routes

BLOCK, HALF = gl.constexpr(FP8_BLOCK), gl.constexpr(FP8_BLOCK // 2)
STAGES = gl.constexpr(4)
GROUP_M = gl.constexpr(16)
"""Tiles of tokens that go through all the weights together, so that they stay in the L2 cache."""
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 8, rank=2))
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, FP8_BLOCK, 32]))
BYTE_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
WORD_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
thread_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # As in 3.6.


class Work(NamedTuple):
    """Without experts, `counts` and `pairs` are None, and a pair is a token."""

    counts: gl.tensor
    pairs: gl.tensor
    num_tokens: gl.tensor
    NUM_HELD: gl.constexpr
    N_TILES: gl.constexpr
    STEPS: gl.constexpr
    PAIRS_PER_INPUT: gl.constexpr
    GATED: gl.constexpr


class Ring(NamedTuple):
    """The stages in shared memory, and for each a barrier that says it is full and one that it is free."""

    x: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Cursor(NamedTuple):
    """A tile, by its number among those of its expert. After the last one, `expert` is NUM_HELD."""

    expert: gl.tensor
    tile: gl.tensor
    num_pairs: gl.tensor


@gluon.jit
def _num_pairs(work: Work, expert: gl.tensor) -> gl.tensor:
    if work.counts is None:
        num_pairs = work.num_tokens
    else:
        num_pairs = gl.load(work.counts + gl.minimum(expert, work.NUM_HELD - 1))
    return num_pairs


@gluon.jit
def _advance(work: Work, expert: gl.tensor, tile: gl.tensor) -> Cursor:
    """To a tile that is counted from the first of `expert`, and may be a later expert's."""
    num_pairs = _num_pairs(work, expert)
    while (tile >= gl.cdiv(num_pairs, BLOCK) * work.N_TILES) & (expert < work.NUM_HELD):
        tile -= gl.cdiv(num_pairs, BLOCK) * work.N_TILES
        expert += 1
        num_pairs = _num_pairs(work, expert)
    return Cursor(expert, tile, num_pairs)


@gluon.jit
def _locate(work: Work, cursor: Cursor) -> tuple[gl.tensor, ...]:
    """Where a tile begins among its expert's pairs, its column of tiles, and its two blocks of weights."""
    top = cursor.tile // (GROUP_M * work.N_TILES) * GROUP_M
    group_m = gl.minimum(gl.cdiv(cursor.num_pairs, BLOCK) - top, GROUP_M)
    within = cursor.tile % (GROUP_M * work.N_TILES)
    column = within // group_m
    block = 2 * cursor.expert * work.N_TILES + (column if work.GATED else 2 * column)
    return (top + within % group_m) * BLOCK, column, block, block + (work.N_TILES if work.GATED else 1)


@gluon.jit
def _pairs(work: Work, cursor: Cursor, first: gl.tensor, LAYOUT: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Half a tile's pairs, and which of them exist. The others repeat the last one."""
    index = first + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))
    pair = gl.minimum(index, cursor.num_pairs - 1)
    if work.pairs is not None:
        pair = gl.load(work.pairs + cursor.expert * work.num_tokens + pair)
    return pair, index < cursor.num_pairs


@gluon.jit
def _scale_at(work: Work, row: gl.tensor, block: gl.tensor, NUM_BLOCKS: gl.constexpr) -> gl.tensor:
    """In the two layouts of `quantize.empty`."""
    return row + block * gl.cdiv(work.num_tokens, 4) * 4 if work.pairs is None else row * NUM_BLOCKS + block


@gluon.jit
def _load(work: Work, ring: Ring, x: gl.tensor, weights: tma.tensor_descriptor) -> None:
    GATHERS: gl.constexpr = work.pairs is not None
    turn = 0
    cursor = _advance(work, gl.to_tensor(0), gl.program_id(0))
    while cursor.expert < work.NUM_HELD:
        first, _, left, right = _locate(work, cursor)
        column = gl.arange(0, BLOCK, gl.SliceLayout(0, BYTE_ROWS))[None, :]
        upper = _pairs(work, cursor, first, BYTE_ROWS)[0] // work.PAIRS_PER_INPUT * work.STEPS
        lower = _pairs(work, cursor, first + HALF, BYTE_ROWS)[0] // work.PAIRS_PER_INPUT * work.STEPS
        for step in range(work.STEPS):
            stage = turn % STAGES
            full = ring.full.index(stage)
            mbarrier.wait(ring.free.index(stage), (turn // STAGES & 1) ^ 1)
            mbarrier.expect(full, (2 if GATHERS else 3) * BLOCK * BLOCK)
            tma_load(weights, [left * BLOCK, step * BLOCK], full, ring.weights.index(2 * stage))
            tma_load(weights, [right * BLOCK, step * BLOCK], full, ring.weights.index(2 * stage + 1))
            for half in gl.static_range(2):
                target = ring.x.index(2 * stage + half)
                if GATHERS:  # The copy engine cannot, so the threads copy the tokens themselves.
                    start = ((lower if half else upper) + step).to(gl.int64)[:, None] * BLOCK
                    thread_load(target, x + start + column)
                else:
                    tma_load(x, [first + half * HALF, step * BLOCK], full, target)
            if GATHERS:
                async_copy.mbarrier_arrive(full, increment_count=False)
            turn += 1
        cursor = _advance(work, cursor.expert, cursor.tile + gl.num_programs(0))


@gluon.jit
def _multiply(
    x: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor, last: gl.tensor, never: gl.tensor
) -> gl.tensor:
    """In the registers of the `last` product. If the assembler knew that nothing is added to those, it would
    take others in order to start sooner, and spill."""
    product = hopper.warpgroup_mma(x, weights.permute((1, 0)), last, use_acc=never, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[product])


@gluon.jit
def _add_scaled(acc: gl.tensor, product: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """In assembly, which the compiler cannot put off until the next product needs the registers."""
    operands = [product, scale[:, None], acc]
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)


@gluon.jit
def _begin_tile(work: Work, tensors: gl.tuple, cursor: Cursor, half: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The rows of `x` in a half of a tile, and the scales of its first step."""
    source = gl.zeros([HALF], gl.int32, gl.SliceLayout(1, MMA))
    scales = (source.to(gl.float32), 0.0, 0.0)
    if cursor.expert < work.NUM_HELD:
        first, _, left, right = _locate(work, cursor)
        source = _pairs(work, cursor, first + half * HALF, MMA)[0] // work.PAIRS_PER_INPUT
        scales = _load_scales(work, tensors, source, left, right, 0)
    return source, scales


@gluon.jit
def _load_scales(
    work: Work, tensors: gl.tuple, source: gl.tensor, left: gl.tensor, right: gl.tensor, step: gl.tensor
) -> tuple[gl.tensor, ...]:
    x_scales, weight_scales = tensors[0], tensors[1] + step
    by_token = gl.load(x_scales + _scale_at(work, source, step, work.STEPS))
    return by_token, gl.load(weight_scales + left * work.STEPS), gl.load(weight_scales + right * work.STEPS)


@gluon.jit
def _store(rows: gl.tensor, valid: gl.tensor, y: gl.tensor, LAYOUT: gl.constexpr) -> None:
    narrow = gl.convert_layout(y.to(rows.dtype.element_ty), LAYOUT)
    gl.store(rows[:, None] + gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :], narrow, valid[:, None])


@gluon.jit
def _compute(work: Work, ring: Ring, tensors: gl.tuple, half: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = BYTE_ROWS if work.GATED else WORD_ROWS
    out, out_scales = tensors[2], tensors[3]
    never = work.num_tokens < 0
    turn = 0
    cursor = _advance(work, gl.to_tensor(0), gl.program_id(0))
    source, scales = _begin_tile(work, tensors, cursor, half)
    while cursor.expert < work.NUM_HELD:
        first, column, left, right = _locate(work, cursor)
        left_acc = gl.zeros([HALF, BLOCK], gl.float32, MMA)
        right_acc = gl.zeros([HALF, BLOCK], gl.float32, MMA)
        product = gl.zeros([HALF, BLOCK], gl.float32, MMA)
        for step in range(work.STEPS):
            left_scale, right_scale = scales[0] * scales[1], scales[0] * scales[2]
            scales = _load_scales(work, tensors, source, left, right, gl.minimum(step + 1, work.STEPS - 1))
            stage = turn % STAGES
            mbarrier.wait(ring.full.index(stage), turn // STAGES & 1)
            x = ring.x.index(2 * stage + half)
            product = _multiply(x, ring.weights.index(2 * stage), product, never)
            left_acc = _add_scaled(left_acc, product, left_scale)
            product = _multiply(x, ring.weights.index(2 * stage + 1), product, never)
            tl.debug_barrier()
            mbarrier.arrive(ring.free.index(stage))
            right_acc = _add_scaled(right_acc, product, right_scale)
            turn += 1
        pair, valid = _pairs(work, cursor, first + half * HALF, LAYOUT)
        block = pair.to(gl.int64) * work.N_TILES + column
        # What the next tile needs is loaded first, or it would queue behind this one's stores.
        cursor = _advance(work, cursor.expert, cursor.tile + gl.num_programs(0))
        source, scales = _begin_tile(work, tensors, cursor, half)
        if work.GATED:
            # silu(x) = h + h tanh(h) with h = x / 2, and this tanh is one instruction.
            h = left_acc * 0.5
            y = h + h * gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [h], gl.float32, True, 1)
            y *= right_acc
            scale = block_scale(gl.max(gl.abs(y), 1))
            _store(out + block * BLOCK, valid, y * (1 / scale)[:, None], LAYOUT)
            scale = gl.convert_layout(scale, gl.SliceLayout(1, LAYOUT))
            gl.store(out_scales + _scale_at(work, pair, column, work.N_TILES), scale, valid)
        else:
            _store(out + 2 * block * BLOCK, valid, left_acc, LAYOUT)
            _store(out + (2 * block + 1) * BLOCK, valid, right_acc, LAYOUT)


@gluon.jit
def _fork(work: Work, x: gl.tensor, weights: tma.tensor_descriptor, tensors: gl.tuple) -> None:
    ring = Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, HALF, BLOCK], SHARED),
        gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, BLOCK, BLOCK], SHARED),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):  # Each of the 128 threads that gather arrives by itself.
        mbarrier.init(ring.full.index(stage), count=1 if work.pairs is None else 1 + 128)
        mbarrier.init(ring.free.index(stage), count=2)
    hopper.fence_async_shared()
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    # The second list has the registers of the last two groups. The first group gets what is left.
    gl.warp_specialize(
        [
            (_compute, (work, ring, tensors, gl.constexpr(0))),
            (_compute, (work, ring, tensors, gl.constexpr(1))),
            (_load, (work, ring, x, weights)),
        ],
        [4, 4],
        [232, 40],
    )


@gluon.jit(do_not_specialize=["num_tokens"])
def _fp8_tiles(
    x: gl.tensor,
    weights: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    out: gl.tensor,
    out_scales: gl.tensor,
    counts: gl.tensor,
    pairs: gl.tensor,
    num_tokens: int,
    NUM_HELD: gl.constexpr,
    N_TILES: gl.constexpr,
    STEPS: gl.constexpr,
    PAIRS_PER_INPUT: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    rest = (x_scales, weight_scales, out, out_scales)
    # Assigned to a name, the constants in `Work` would turn into tensors.
    _fork(Work(counts, pairs, num_tokens, NUM_HELD, N_TILES, STEPS, PAIRS_PER_INPUT, GATED), x, weights, rest)


def takes(weight: Matrix) -> bool:
    return weight.is_fp8 and weight.row_scales is None and not weight.values.shape[-2] % (2 * FP8_BLOCK)


def gemm(
    x: Quantized, weight: Matrix, out: Activations, num_sms: int, routes: "Routes | None" = None
) -> None:
    """Into a quantized `out` it is gated, with SiLU. With `routes`, `weight` is a stack of experts."""
    n, k = weight.values.shape[-2:]
    rows = weight.values.view(-1, k)
    weights = TensorDescriptor.from_tensor(rows, [FP8_BLOCK, FP8_BLOCK], SHARED.value)
    tokens = x.values
    if not routes:
        tokens = TensorDescriptor.from_tensor(x.values, [HALF.value, FP8_BLOCK], SHARED.value)
    outputs = (out.values, out.scales) if isinstance(out, Quantized) else (out, out)
    work = (routes.counts, routes.pairs, len(routes.weights)) if routes else (None, None, len(x))
    _fp8_tiles[(num_sms,)](
        *(tokens, weights, x.scales, weight.scales, *outputs, *work),
        NUM_HELD=len(rows) // n,
        N_TILES=n // (2 * FP8_BLOCK),
        STEPS=k // FP8_BLOCK,
        PAIRS_PER_INPUT=len(out) // len(x),
        GATED=isinstance(out, Quantized),
        maxnreg=168,
        launch_pdl=True,
    )
