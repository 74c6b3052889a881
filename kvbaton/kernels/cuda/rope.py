"""Head norms, RoPE and the write into the pages, in one kernel. A cast to FP8 saturates."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels import columns
from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.interface import HeadNorms


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    inputs: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    EPS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """One token, and some KV heads. A head's lanes: the group's queries, then the key, then the value."""
    LANES: tl.constexpr = triton.next_power_of_2(GROUP + 2)
    each, half = tl.arange(0, TOGETHER * LANES)[:, None], tl.arange(0, DIM // 2)[None, :]
    token = tl.program_id(0).to(tl.int64)
    head, lane = tl.program_id(1) * TOGETHER + each // LANES, each % LANES
    is_query, used = lane < GROUP, lane < GROUP + 2
    position = tl.load(inputs + token * columns.INPUT_WIDTH + columns.POSITION)
    slot = tl.load(inputs + token * columns.INPUT_WIDTH + columns.SLOT_MAPPING).to(tl.int64)
    cos, sin = tl.load(cos_sin + position * DIM + half), tl.load(cos_sin + position * DIM + DIM // 2 + half)
    if EPS is not None:
        other = DIM // 2 + half
        x_gain = tl.where(is_query, tl.load(query_norm + half), tl.load(key_norm + half))
        y_gain = tl.where(is_query, tl.load(query_norm + other), tl.load(key_norm + other))
    pdl.wait_for_inputs()
    index = tl.where(is_query, head * GROUP + lane, KV_HEADS * lane + head)
    source = qkv + (token * KV_HEADS * (GROUP + 2) + index) * DIM + half
    left = tl.load(source, used, 0.0).to(tl.float32)
    right = tl.load(source + DIM // 2, used, 0.0).to(tl.float32)
    x, y = left, right
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1)[:, None] / DIM + EPS)
        x, y = x * scale * x_gain, y * scale * y_gain
    left = tl.where(lane <= GROUP, x * cos - y * sin, left)
    right = tl.where(lane <= GROUP, y * cos + x * sin, right)

    query = queries + (token * KV_HEADS * GROUP + index) * DIM + half
    tl.store(query, left, is_query)
    tl.store(query + DIM // 2, right, is_query)
    block = (slot // PAGE_SIZE * KV_HEADS + head) * 2 + lane - GROUP
    stored = kv + (block * PAGE_SIZE + slot % PAGE_SIZE) * DIM + half
    tl.store(stored, left, used & ~is_query)
    tl.store(stored + DIM // 2, right, used & ~is_query)


def rope_store(qkv: Tensor, norms: HeadNorms | None, cos_sin: Tensor, inputs: Tensor, kv: Tensor) -> Tensor:
    _, num_kv_heads, _, page_size, dim = kv.shape
    group = qkv.shape[1] // (num_kv_heads * dim) - 2
    queries = qkv.new_empty(len(qkv), num_kv_heads * group, dim)
    weights = (norms.query, norms.key, norms.eps) if norms else (None, None, None)
    shape = (num_kv_heads, group, dim, page_size)
    # With many tokens, heads share a program and its angles.
    together = 1 if len(qkv) <= 256 else math.gcd(num_kv_heads, 2)
    tensors = (qkv, queries, kv, inputs, cos_sin)
    grid = (len(qkv), num_kv_heads // together)
    _rope_store[grid](*tensors, *weights, *shape, together, num_warps=1, launch_pdl=pdl.supported())
    return queries
