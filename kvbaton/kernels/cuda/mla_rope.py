"""MLA's norm, RoPE and write into the pages, in one kernel. A stored vector is a latent, which
is both key and value, followed by a rotary key."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels import columns
from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.shapes import MLA_NORM_EPS, MlaConfig

LANES = tl.constexpr(16)
EPS = tl.constexpr(MLA_NORM_EPS)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    valid: tl.tensor,
    angles: tl.tensor,
    DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    half = tl.arange(0, DIM // 2)[None, :]
    left = source + (2 * half if INTERLEAVED else half)
    x = tl.load(left, valid, 0.0).to(tl.float32)
    y = tl.load(left + (1 if INTERLEAVED else DIM // 2), valid, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + half), tl.load(angles + DIM // 2 + half)
    tl.store(target + half, x * cos - y * sin, valid)
    tl.store(target + DIM // 2 + half, y * cos + x * sin, valid)


@triton.jit
def _store(
    q_rope: tl.tensor,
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
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """One token, and some of its heads. The program after those of the heads stores the latent."""
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pdl.wait_for_inputs()
    entry = inputs + token * columns.INPUT_WIDTH
    angles = cos_sin + tl.load(entry + columns.POSITION) * ROPE_DIM
    if block * LANES < HEADS:
        head = block * LANES + tl.arange(0, LANES)[:, None]
        query = queries + (token * HEADS + head) * (RANK + ROPE_DIM) + RANK
        given = q_rope + token * token_stride + head * head_stride
        _rotate(given, query, head < HEADS, angles, ROPE_DIM, INTERLEAVED)
    else:
        source = latent + token * latent_stride
        dim = tl.arange(0, RANK)
        stored = kv + tl.load(entry + columns.SLOT_MAPPING).to(tl.int64) * (RANK + ROPE_DIM)
        c = tl.load(source + dim).to(tl.float32)
        tl.store(stored + dim, c * tl.rsqrt(tl.sum(c * c) / RANK + EPS) * tl.load(norm + dim))
        _rotate(source + RANK, stored + RANK, tl.full([1, 1], True, tl.int1), angles, ROPE_DIM, INTERLEAVED)


def store(
    mla: MlaConfig, q_rope: Tensor, latent: Tensor, norm: Tensor, cos_sin: Tensor, inputs: Tensor, kv: Tensor
) -> Tensor:
    num_tokens, num_heads, _ = q_rope.shape
    queries = q_rope.new_empty(num_tokens, num_heads, latent.shape[1])
    strides = (*q_rope.stride()[:2], latent.stride(0))
    shape = (num_heads, mla.kv_lora_rank, mla.qk_rope_head_dim, mla.rope_interleave)
    tensors = (q_rope, latent, norm, cos_sin, inputs, kv, queries)
    grid = (num_tokens, triton.cdiv(num_heads, LANES.value) + 1)
    _store[grid](*tensors, *strides, *shape, num_warps=2, launch_pdl=pdl.supported())
    return queries
