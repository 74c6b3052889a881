"""Head norms, RoPE and the write into the pages, in one kernel. A cast to FP8 saturates."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels import columns
from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.kv_interface import Heads


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    inputs: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    kv_scales: tl.tensor,
    EPS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    VECTORS: tl.constexpr,
    STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SLOT_MAPPING: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """One token, and some KV heads. A head's lanes: the group's queries, then the key, then the value.

    A lane's dimensions go in pairs. Those that are not turned pair up among themselves, at an angle of zero.
    """
    LANES: tl.constexpr = triton.next_power_of_2(GROUP + VECTORS)
    each, pair = tl.arange(0, TOGETHER * LANES)[:, None], tl.arange(0, DIM // 2)[None, :]
    token = tl.program_id(0).to(tl.int64)
    head, lane = tl.program_id(1) * TOGETHER + each // LANES, each % LANES
    is_query, used = lane < GROUP, lane < GROUP + VECTORS
    position = tl.load(inputs + token * columns.INPUT_WIDTH + columns.POSITION)
    slot = tl.load(inputs + token * columns.INPUT_WIDTH + SLOT_MAPPING).to(tl.int64)
    is_turned = pair < TURNED // 2
    first, second = pair, pair + DIM // 2
    if TURNED < DIM:
        first += (pair >= TURNED // 2).to(tl.int32) * (TURNED // 2)
        second -= is_turned.to(tl.int32) * ((DIM - TURNED) // 2)
    angles = cos_sin + position * TURNED + pair
    cos, sin = tl.load(angles, is_turned, 1.0), tl.load(angles + TURNED // 2, is_turned, 0.0)
    if query_norm is not None:
        x_gain = tl.where(is_query, tl.load(query_norm + first), tl.load(key_norm + first))
        y_gain = tl.where(is_query, tl.load(query_norm + second), tl.load(key_norm + second))
    pdl.wait_for_inputs()
    query = head * GROUP + lane
    index = tl.where(is_query, query * QUERY_STRIDE, KV_HEADS * (lane + GROUP * (QUERY_STRIDE - 1)) + head)
    source = qkv + token * STRIDE + index * DIM
    left = tl.load(source + first, used, 0.0).to(tl.float32)
    right = tl.load(source + second, used, 0.0).to(tl.float32)
    x, y = left, right
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1)[:, None] / DIM + EPS)
        if NORMS_VALUES:
            left, right = x * scale, y * scale
        x, y = x * scale * x_gain, y * scale * y_gain
    left = tl.where(lane <= GROUP, x * cos - y * sin, left)
    right = tl.where(lane <= GROUP, y * cos + x * sin, right)
    if kv_scales is not None:
        kv_scale = tl.load(kv_scales + (lane > GROUP).to(tl.int32))
        kv_scale = tl.where(is_query, kv_scale, 1 / kv_scale)
        left, right = left * kv_scale, right * kv_scale

    out = queries + (token * KV_HEADS * GROUP + query) * DIM
    tl.store(out + first, left, is_query)
    tl.store(out + second, right, is_query)
    block = (slot // PAGE_SIZE * KV_HEADS + head) * 2 + lane - GROUP
    stored = kv + (block * PAGE_SIZE + slot % PAGE_SIZE) * DIM
    tl.store(stored + first, left, used & ~is_query)
    tl.store(stored + second, right, used & ~is_query)


def rope_store(
    qkv: Tensor,
    heads: Heads,
    cos_sin: Tensor,
    inputs: Tensor,
    kv: Tensor,
    slot_column: int = columns.SLOT_MAPPING,
) -> Tensor:
    _, num_kv_heads, _, page_size, dim = kv.shape
    query_stride, num_vectors = 1 + heads.has_gates, 2 * heads.has_kv
    group = (qkv.shape[1] // (num_kv_heads * dim) - num_vectors) // query_stride
    queries = qkv.new_empty(len(qkv), num_kv_heads * group, dim)
    key_norm = heads.key_norm if heads.has_kv else heads.query_norm
    weights = (heads.query_norm, key_norm, heads.kv_scales if kv.itemsize == 1 else None, heads.eps)
    parts = (heads.norms_values, query_stride, num_vectors, qkv.stride(0))
    shape = (num_kv_heads, group, dim, cos_sin.shape[1], page_size, slot_column)
    # With many tokens, heads share a program and its angles.
    together = 1 if len(qkv) <= 256 else math.gcd(num_kv_heads, 2)
    tensors = (qkv, queries, kv, inputs, cos_sin)
    grid = (len(qkv), num_kv_heads // together)
    options = {"num_warps": 1 if dim <= 128 else 4, "launch_pdl": pdl.supported()}
    _rope_store[grid](*tensors, *weights, *parts, *shape, together, **options)
    return queries
