"""Latent attention's own kernels: the write into the pages, and decodes. A stored vector is a latent, which
is both key and value, followed by a rotary key."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_messenger import Layout
from kvbaton.kernels import columns, overlap
from kvbaton.kernels.decode_attention import DecodeAttention
from kvbaton.kernels.interface import LATENT_NORM_EPS
from kvbaton.kernels.overlap import wait_for_inputs
from kvbaton.models.config import Latent

MOST_HEADS = 64
"""In one program, whose sums then take half of its registers."""
TILE = 32
STAGES = 5


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    real: tl.tensor,
    angles: tl.tensor,
    DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    half = tl.arange(0, DIM // 2)[None, :]
    left = source + (2 * half if INTERLEAVED else half)
    x = tl.load(left, real, 0.0).to(tl.float32)
    y = tl.load(left + (1 if INTERLEAVED else DIM // 2), real, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + half), tl.load(angles + DIM // 2 + half)
    tl.store(target + half, x * cos - y * sin, real)
    tl.store(target + DIM // 2 + half, y * cos + x * sin, real)


@triton.jit
def _store(
    rotary: tl.tensor,
    latent: tl.tensor,
    norm: tl.tensor,
    cos_sin: tl.tensor,
    inputs: tl.tensor,
    kv: tl.tensor,
    queries: tl.tensor,
    token_stride: int,
    head_stride: int,
    latent_stride: int,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One token, and some of its heads. The program after those of the heads stores the latent."""
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    wait_for_inputs(OVERLAP)
    line = inputs + token * columns.INPUT_WIDTH
    angles = cos_sin + tl.load(line + columns.POSITION) * ROTARY
    if block * LANES < HEADS:
        head = block * LANES + tl.arange(0, LANES)[:, None]
        query = queries + (token * HEADS + head) * (RANK + ROTARY) + RANK
        _rotate(
            rotary + token * token_stride + head * head_stride,
            query,
            head < HEADS,
            angles,
            ROTARY,
            INTERLEAVED,
        )
    else:
        source, dim = latent + token * latent_stride, tl.arange(0, RANK)
        stored = kv + tl.load(line + columns.PLACE).to(tl.int64) * (RANK + ROTARY)
        c = tl.load(source + dim).to(tl.float32)
        tl.store(stored + dim, c * tl.rsqrt(tl.sum(c * c) / RANK + EPS) * tl.load(norm + dim))
        _rotate(source + RANK, stored + RANK, tl.full([1, 1], True, tl.int1), angles, ROTARY, INTERLEAVED)


def store(
    sizes: Latent, rotary: Tensor, latent: Tensor, norm: Tensor, cos_sin: Tensor, inputs: Tensor, kv: Tensor
) -> Tensor:
    (count, heads, _), lanes = rotary.shape, 16
    queries = rotary.new_empty(count, heads, latent.shape[1])
    strides = (*rotary.stride()[:2], latent.stride(0))
    shape = (heads, lanes, sizes.rank, sizes.rotary_dim, sizes.interleaved, LATENT_NORM_EPS)
    _store[count, triton.cdiv(heads, lanes) + 1](
        rotary, latent, norm, cos_sin, inputs, kv, queries, *strides, *shape, num_warps=2, **overlap.options()
    )
    return queries


@triton.jit(do_not_specialize=["count"])
def _attend_to_latents(
    queries: tl.tensor,
    kv: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    bounds: tl.tensor,
    partial: tl.tensor,
    weights: tl.tensor,
    count: int,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One part, for some of the heads."""
    head, part = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.program_id(1)
    wait_for_inputs(OVERLAP)
    line, row = tl.load(parts + part * 4), tl.load(parts + part * 4 + 1)
    start, end = tl.load(parts + part * 4 + 2), tl.load(parts + part * 4 + 3)
    if part < tl.load(bounds + count):
        dim, tail = tl.arange(0, RANK)[None, :], RANK + tl.arange(0, ROTARY)[None, :]
        query, used = queries + (line * HEADS + head[:, None]) * (RANK + ROTARY), head[:, None] < HEADS
        q, q_rotary = tl.load(query + dim, used, 0.0), tl.load(query + tail, used, 0.0)
        peak = tl.full([LANES], -float("inf"), tl.float32)
        total = tl.zeros([LANES], tl.float32)
        mixed = tl.zeros([LANES, RANK], tl.float32)
        for tile in range(start, end, TILE):
            position = tile + tl.arange(0, TILE)
            real = position < end
            page = tl.load(table + row * WIDTH + columns.PAGES + position // PAGE_SIZE, real, 0).to(tl.int64)
            stored = kv + (page * PAGE_SIZE + position % PAGE_SIZE)[:, None] * (RANK + ROTARY)
            c = tl.load(stored + dim, real[:, None], 0.0).to(q.dtype)
            k = tl.load(stored + tail, real[:, None], 0.0).to(q.dtype)
            scores = tl.dot(q, tl.trans(c), tl.dot(q_rotary, tl.trans(k)))
            scores = tl.where(real[None, :], scores * SCALE, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            decay, p = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            total = total * decay + tl.sum(p, 1)
            mixed = tl.dot(p.to(c.dtype), c, mixed * decay[:, None])
            peak = higher
        out = part * HEADS + head
        tl.store(partial + out[:, None] * RANK + dim, mixed / total[:, None], used)
        tl.store(weights + out, peak + tl.log2(total), head < HEADS)


class LatentDecodeAttention(DecodeAttention):
    """The same plan and merge. FlashInfer's kernel takes its plan from the host, which lacks the lengths."""

    def __init__(
        self, layout: Layout, sizes: Latent, scale: float, heads: int, rows: int, device: torch.device
    ) -> None:
        self._sizes, self._scale = sizes, scale
        self._lanes = min(MOST_HEADS, max(16, triton.next_power_of_2(heads)))
        self._blocks = triton.cdiv(heads, self._lanes)
        super().__init__(layout, heads, rows, device)

    def _parts_and_dim(self, processors: int) -> tuple[int, int]:
        return processors // self._blocks, self._sizes.rank  # Shared memory holds one program.

    def _attend(self, count: int, table: Tensor, buffers: tuple[Tensor, ...]) -> None:
        shape = (table.shape[1], self._heads, self._lanes, self._sizes.rank, self._sizes.rotary_dim, TILE)
        _attend_to_latents[self._blocks, self._target + count](
            *buffers,
            count,
            math.log2(math.e) * self._scale,
            *shape,
            self._layout.page_size,
            num_warps=8 if self._lanes > 32 else 4,
            num_stages=STAGES,
            **overlap.options(),
        )
