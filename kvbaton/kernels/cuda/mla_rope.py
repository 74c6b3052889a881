"""Latent attention's norm, RoPE and write into the pages, in one kernel. A stored vector is a latent, which
is both key and value, followed by a rotary key."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels import columns
from kvbaton.kernels.cuda import overlap
from kvbaton.kernels.cuda.overlap import wait_for_inputs
from kvbaton.kernels.interface import LATENT_NORM_EPS
from kvbaton.models.config import Latent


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
        stored = kv + tl.load(line + columns.SLOT_MAPPING).to(tl.int64) * (RANK + ROTARY)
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
