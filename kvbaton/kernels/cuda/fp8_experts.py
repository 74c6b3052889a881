"""Both GEMMs of FP8 experts on Hopper in one kernel, for steps whose time is that of reading the weights.

Each SM has one program, which draws numbered tickets. The first tickets are the gated GEMM's, and the later
ones the down projection's. Those wait only for their own tile of pairs, so the memory stays busy where two
kernels would drain and fill it. A ticket never waits for a later one, so the programs cannot deadlock.

One group of warps draws the tickets and loads. Two others multiply, with the weights on the left. A job for
them is a tile of pairs and two blocks of 128 outputs: a gate and its up projection, or neighbours.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvbaton.kernels.cuda.activation import activate, constants
from kvbaton.kernels.cuda.counters import counters
from kvbaton.kernels.cuda.fp8_hopper import BLOCK, BYTE_ROWS, SHARED, thread_load
from kvbaton.kernels.cuda.quantize import block_scale
from kvbaton.kernels.cuda.routing import Routes
from kvbaton.kernels.cuda.skinny import tma_load
from kvbaton.kernels.interface import Experts, Quantized
from kvbaton.kernels.shapes import FP8_BLOCK

TILES = {4: (16, 6), 16: (32, 5), 1 << 31: (64, 5)}
"""By the most pairs that an expert gets on average: the pairs in a tile, and the stages."""
EARLY_STEPS = gl.constexpr(2)
"""A job's weights for this many steps are fetched before its tokens are known, or ready."""
TICKET_STEPS = 6
"""A ticket of the down projection has about this many, in as many jobs as that takes."""
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LEFT_SCALE, RIGHT_SCALE = gl.constexpr(64), gl.constexpr(96)
"""Where the weights' scales are among those of a stage, which begin with the tokens'."""


class Gemm(NamedTuple):
    x: gl.tensor
    x_scales: gl.tensor
    weights: tma.tensor_descriptor
    weight_scales: gl.tensor


class Work(NamedTuple):
    gated: Gemm
    down: Gemm
    """Its `x` is the gated GEMM's output, with a row for each place in each tile."""
    out: gl.tensor
    counts: gl.tensor
    pairs: gl.tensor
    tickets: gl.tensor
    """How many were drawn, and then for each tile how many of its gated jobs are done."""
    num_tokens: gl.tensor
    NUM_HELD: gl.constexpr
    TOP_K: gl.constexpr
    HIDDEN_BLOCKS: gl.constexpr
    INNER_BLOCKS: gl.constexpr
    DOWN_JOBS: gl.constexpr
    """In a ticket."""
    KIND: gl.constexpr
    LIMIT: gl.constexpr


class Job(NamedTuple):
    column: gl.tensor
    """The gated GEMM's come first, and then the down projection's. A negative one ends the work."""
    tile: gl.tensor
    first: gl.tensor
    """Where in `pairs` the tile begins."""
    size: gl.tensor


class Ring(NamedTuple):
    """The stages in shared memory, and for each a barrier that says it is full and one that it is free."""

    x: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    jobs: gl.shared_memory_descriptor
    """The fields of the job that begins with the stage, if one does."""
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def _await_free(ring: Ring, turn: gl.tensor) -> gl.tensor:
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.free.index(turn % STAGES), (turn // STAGES & 1) ^ 1)
    return turn % STAGES


@gluon.jit
def _await_full(ring: Ring, turn: gl.tensor) -> gl.tensor:
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(turn % STAGES), turn // STAGES & 1)
    return turn % STAGES


@gluon.jit
def _post(ring: Ring, turn: gl.tensor, job: Job) -> None:
    stage = _await_free(ring, turn)
    field = gl.arange(0, 4, LANES)
    fields = gl.zeros_like(field)
    for index in gl.static_range(4):
        fields = gl.where(field == index, job[index], fields)
    ring.jobs.index(stage).store(fields)
    tl.debug_barrier()


@gluon.jit
def _collect(ring: Ring, turn: gl.tensor) -> Job:
    WHOLE: gl.constexpr = gl.BlockedLayout([4], [32], [8], [0])
    fields, field = ring.jobs.index(_await_full(ring, turn)).load(WHOLE), gl.arange(0, 4, WHOLE)
    return Job(
        gl.sum(gl.where(field == 0, fields, 0), 0),
        gl.sum(gl.where(field == 1, fields, 0), 0),
        gl.sum(gl.where(field == 2, fields, 0), 0),
        gl.sum(gl.where(field == 3, fields, 0), 0),
    )


@gluon.jit
def _fetch_weights(ring: Ring, gemm: Gemm, blocks: gl.tuple, turn: gl.tensor, step: gl.tensor) -> None:
    stage = _await_free(ring, turn + step)
    full = ring.full.index(stage)
    mbarrier.expect(full, 2 * BLOCK * BLOCK)
    for side in gl.static_range(2):
        at = [blocks[side] * BLOCK, step * BLOCK]
        tma_load(gemm.weights, at, full, ring.weights.index(2 * stage + side))


@gluon.jit
def _sources(work: Work, job: Job, place: gl.tensor, TILE: gl.constexpr, GATED: gl.constexpr) -> gl.tensor:
    """The rows of `x` for these places in a tile."""
    if GATED:
        rows = gl.load(work.pairs + job.first + place, place < job.size, 0) // work.TOP_K
    else:
        rows = job.tile * TILE + place
    return rows


@gluon.jit
def _feed(
    work: Work, ring: Ring, job: Job, blocks: gl.tuple, turn: gl.tensor, waits: gl.tensor, GATED: gl.constexpr
) -> gl.tensor:
    """Loads all steps of a job, and returns the turn after them."""
    TILE: gl.constexpr = ring.x.shape[1]
    STEPS: gl.constexpr = work.HIDDEN_BLOCKS if GATED else work.INNER_BLOCKS
    EARLY: gl.constexpr = EARLY_STEPS if EARLY_STEPS < STEPS else STEPS
    gemm = work.gated if GATED else work.down
    place, lane = gl.arange(0, TILE, gl.SliceLayout(1, BYTE_ROWS)), gl.arange(0, 128, LANES)
    rows, lane_rows = _sources(work, job, place, TILE, GATED), _sources(work, job, lane, TILE, GATED)
    _post(ring, turn, job)
    for step in range(EARLY):
        _fetch_weights(ring, gemm, blocks, turn, step)
    while waits:
        waits = gl.atomic_add(work.tickets + 1 + job.tile, 0, sem="acquire") < work.INNER_BLOCKS

    x = gemm.x + rows[:, None] * (STEPS * BLOCK) + gl.arange(0, BLOCK, gl.SliceLayout(0, BYTE_ROWS))[None, :]
    of_weights = gemm.weight_scales + gl.where(lane < RIGHT_SCALE, blocks[0], blocks[1]) * STEPS
    scales = gl.where(lane < LEFT_SCALE, gemm.x_scales + lane_rows * STEPS, of_weights)
    has_scale = (lane < job.size) | (lane == LEFT_SCALE) | (lane == RIGHT_SCALE)
    for step in range(STEPS):
        if step >= EARLY:
            _fetch_weights(ring, gemm, blocks, turn, step)
        stage = (turn + step) % ring.full.shape[0]
        thread_load(ring.x.index(stage), x + step * BLOCK, (place < job.size)[:, None])
        thread_load(ring.scales.index(stage), scales + step, has_scale)
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
    return turn + STEPS


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def _load(work: Work, ring: Ring) -> None:
    TILE: gl.constexpr = ring.x.shape[1]
    EXPERTS: gl.constexpr = 32 if work.NUM_HELD < 32 else triton.next_power_of_2(work.NUM_HELD)
    DOWN_TICKETS: gl.constexpr = work.HIDDEN_BLOCKS // 2 // work.DOWN_JOBS
    # Each warp has all experts, so that it finds a tile's without the others.
    every = gl.arange(0, EXPERTS, gl.BlockedLayout([EXPERTS // 32], [32], [4], [0]))
    tl.extra.cuda.gdc_wait()  # The other groups touch no memory before this one gives them a job.
    counts = gl.load(work.counts + every, every < work.NUM_HELD, 0)
    ticket = gl.atomic_add(work.tickets, 1, sem="relaxed")
    through = gl.associative_scan(gl.cdiv(counts, TILE), 0, _add)
    num_tiles = gl.max(through, 0)
    num_gated = num_tiles * work.INNER_BLOCKS
    num_tickets = num_gated + num_tiles * DOWN_TICKETS
    turn = gl.to_tensor(0)
    while ticket < num_tickets:
        tile = ticket // work.INNER_BLOCKS if ticket < num_gated else (ticket - num_gated) // DOWN_TICKETS
        expert = gl.sum((through <= tile).to(gl.int32), 0)
        skipped = (tile - gl.max(gl.where(through <= tile, through, 0), 0)) * TILE
        size = gl.minimum(gl.sum(gl.where(every == expert, counts, 0), 0) - skipped, TILE)
        first = expert * work.num_tokens + skipped
        if ticket < num_gated:
            column = ticket % work.INNER_BLOCKS
            gate = 2 * expert * work.INNER_BLOCKS + column
            job = Job(column, tile, first, size)
            turn = _feed(work, ring, job, (gate, gate + work.INNER_BLOCKS), turn, gl.to_tensor(False), True)
        else:
            for index in range(work.DOWN_JOBS):
                column = (ticket - num_gated) % DOWN_TICKETS * work.DOWN_JOBS + index
                left = expert * work.HIDDEN_BLOCKS + 2 * column
                job = Job(work.INNER_BLOCKS + column, tile, first, size)
                turn = _feed(work, ring, job, (left, left + 1), turn, index == 0, False)
        ticket = gl.atomic_add(work.tickets, 1, sem="relaxed")

    _post(ring, turn, Job(gl.to_tensor(-1), turn, turn, turn))
    last = ring.full.index(turn % ring.full.shape[0])
    mbarrier.arrive(last)
    async_copy.mbarrier_arrive(last, increment_count=False)
    if ticket == num_tickets + gl.num_programs(0) - 1:  # No program will look at the counters again.
        for start in range(0, 1 + num_tiles, 128):
            at = start + gl.arange(0, 128, LANES)
            gl.store(work.tickets + at, 0, at <= num_tiles)


@gluon.jit
def _multiply(ring: Ring, turn: gl.tensor, num_steps: gl.tensor) -> tuple[gl.tensor, ...]:
    """A job's two blocks, as [output, place]."""
    TILE: gl.constexpr = ring.x.shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, TILE, 32])
    PLACES: gl.constexpr = gl.SliceLayout(0, MMA)
    zeros = gl.zeros([BLOCK, TILE], gl.float32, MMA)
    left_sum, right_sum = zeros, zeros
    for step in range(num_steps):
        stage = _await_full(ring, turn + step)
        x, scales = ring.x.index(stage).permute((1, 0)), ring.scales.index(stage)
        by_token = scales.slice(0, TILE).load(PLACES)
        left_scale = by_token * scales.slice(LEFT_SCALE, 1).load(PLACES)
        right_scale = by_token * scales.slice(RIGHT_SCALE, 1).load(PLACES)
        left = hopper.warpgroup_mma(ring.weights.index(2 * stage), x, zeros, use_acc=False, is_async=True)
        right = hopper.warpgroup_mma(
            ring.weights.index(2 * stage + 1), x, zeros, use_acc=False, is_async=True
        )
        left_sum += hopper.warpgroup_mma_wait(1, deps=[left]) * left_scale[None, :]
        right = hopper.warpgroup_mma_wait(0, deps=[right])
        tl.debug_barrier()
        mbarrier.arrive(ring.free.index(stage))
        right_sum += right * right_scale[None, :]
    return left_sum, right_sum


@gluon.jit
def _compute(work: Work, ring: Ring) -> None:
    TILE: gl.constexpr = ring.x.shape[1]
    COLUMNS: gl.constexpr = gl.BlockedLayout([8, 1], [16, 2], [1, 8], [0, 1])
    output = gl.arange(0, BLOCK, gl.SliceLayout(1, COLUMNS))[:, None]
    place = gl.arange(0, TILE, gl.SliceLayout(0, COLUMNS))
    turn = gl.to_tensor(0)
    job = _collect(ring, turn)
    while job.column >= 0:
        exists = place < job.size
        pair = gl.load(work.pairs + job.first + place, exists, 0)
        is_gated = job.column < work.INNER_BLOCKS
        num_steps = gl.where(is_gated, work.HIDDEN_BLOCKS, work.INNER_BLOCKS)
        left, right = _multiply(ring, turn, num_steps)
        if is_gated:
            y = activate(left, right, work.KIND, work.LIMIT)
            scale = block_scale(gl.max(gl.abs(y), 0))
            narrow = gl.convert_layout((y * (1 / scale)[None, :]).to(gl.float8e4nv), COLUMNS)
            block = (job.tile * TILE + place) * work.INNER_BLOCKS + job.column
            gl.store(work.down.x + block[None, :] * BLOCK + output, narrow, exists[None, :])
            gl.store(work.down.x_scales + block, gl.convert_layout(scale, place.type.layout), exists)
            tl.debug_barrier()
            gl.atomic_add(work.tickets + 1 + job.tile, 1, sem="release")
        else:
            block = pair * work.HIDDEN_BLOCKS + 2 * (job.column - work.INNER_BLOCKS)
            at = work.out + block[None, :] * BLOCK + output
            gl.store(at, gl.convert_layout(left.to(at.dtype.element_ty), COLUMNS), exists[None, :])
            gl.store(at + BLOCK, gl.convert_layout(right.to(at.dtype.element_ty), COLUMNS), exists[None, :])
        turn += num_steps
        job = _collect(ring, turn)


@gluon.jit
def _fork(work: Work, TILE: gl.constexpr, STAGES: gl.constexpr) -> None:
    ring = Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, TILE, BLOCK], SHARED),
        gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, BLOCK, BLOCK], SHARED),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4], FLAT),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):  # Each of the 128 threads that gather arrives by itself.
        mbarrier.init(ring.full.index(stage), count=1 + 128)
        mbarrier.init(ring.free.index(stage), count=1)
    hopper.fence_async_shared()
    tl.extra.cuda.gdc_launch_dependents()
    # The last two lists have the warps and the registers of the group that loads.
    gl.warp_specialize([(_compute, (work, ring)), (_load, (work, ring))], [4], [104])


@gluon.jit(do_not_specialize=["num_tokens"])
def _fp8_experts(
    x: gl.tensor,
    x_scales: gl.tensor,
    gate_up: tma.tensor_descriptor,
    gate_up_scales: gl.tensor,
    inner: gl.tensor,
    inner_scales: gl.tensor,
    down: tma.tensor_descriptor,
    down_scales: gl.tensor,
    out: gl.tensor,
    counts: gl.tensor,
    pairs: gl.tensor,
    tickets: gl.tensor,
    num_tokens: int,
    NUM_HELD: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN_BLOCKS: gl.constexpr,
    INNER_BLOCKS: gl.constexpr,
    DOWN_JOBS: gl.constexpr,
    KIND: gl.constexpr,
    LIMIT: gl.constexpr,
    TILE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    first, second = Gemm(x, x_scales, gate_up, gate_up_scales), Gemm(inner, inner_scales, down, down_scales)
    # Assigned to a name, the constants in `Work` would turn into tensors.
    _fork(
        Work(
            *(first, second, out, counts, pairs, tickets, num_tokens),
            *(NUM_HELD, TOP_K, HIDDEN_BLOCKS, INNER_BLOCKS, DOWN_JOBS, KIND, LIMIT),
        ),
        TILE,
        STAGES,
    )


def run(x: Quantized, experts: Experts, routes: Routes, load: float, num_sms: int) -> Tensor:
    """An output for each pair. Both matrices are ones that `fp8_hopper` takes, and have no bias."""
    num_held, hidden, size = experts.down.shape
    num_tokens, top_k = routes.weights.shape
    tile, num_stages = next(each for most, each in TILES.items() if load <= most)
    max_tiles = routes.max_tiles(tile)
    inner = x.values.new_empty(max_tiles * tile, size)
    inner_scales = x.scales.new_empty(max_tiles * tile, size // FP8_BLOCK)
    out = torch.empty(num_tokens * top_k, hidden, dtype=x.dtype, device=inner.device)
    gate_up, down = (
        TensorDescriptor.from_tensor(each.values.flatten(0, 1), [FP8_BLOCK, FP8_BLOCK], SHARED.value)
        for each in (experts.gate_up, experts.down)
    )
    num_columns = hidden // (2 * FP8_BLOCK)
    most_jobs = triton.cdiv(TICKET_STEPS * FP8_BLOCK, size)
    tickets = counters(inner.device, "tickets", triton.next_power_of_2(1 + max_tiles))
    _fp8_experts[(num_sms,)](
        *(
            x.values,
            x.scales,
            gate_up,
            experts.gate_up.scales,
            inner,
            inner_scales,
            down,
            experts.down.scales,
        ),
        *(out, routes.counts, routes.pairs, tickets, num_tokens, num_held, top_k),
        hidden // FP8_BLOCK,
        size // FP8_BLOCK,
        max(count for count in range(1, most_jobs + 1) if not num_columns % count),
        *constants(experts.activation),
        tile,
        num_stages,
        num_warps=8,
        maxnreg=168,
        launch_pdl=True,
    )
    return out
