"""The B matrices of all adapters in one kernel, with each token taking its own adapter's."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels import columns
from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.activation import activate, constants
from kvbaton.kernels.interface import LoraB
from kvbaton.kernels.shapes import Activation

BLOCK_N = tl.constexpr(64)


@triton.jit
def _load_b(b: tl.tensor, output: tl.tensor, valid: tl.tensor, at: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(b + output[:, None] * K + at[None, :], valid[:, None] & (at < K)[None, :], 0.0)


@triton.jit
def _add(
    y: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    valid: tl.tensor,
    lora_slot: tl.tensor,
    RANK: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """`y` and `shrunk` point at each token's values, and `weights` are the first columns of `b`."""
    BLOCK_K: tl.constexpr = weights.shape[1]
    acc = tl.load(y + output[None, :], valid[None, :], 0.0).to(tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        at = start + tl.arange(0, BLOCK_K)
        if start:
            weights = _load_b(b, output, valid, at, K)
        own = tl.load(shrunk + at[None, :], (at[None, :] // RANK + 1 == lora_slot[:, None]), 0.0)
        acc = tl.dot(own, tl.trans(weights), acc)
    return acc


@triton.jit(do_not_specialize=["m"])
def _expand(
    y: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    m: int,
    Y_STRIDE: tl.constexpr,
    SHRUNK_STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    OTHER: tl.constexpr,
    N: tl.constexpr,
    RANK: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """One tile. The first part has FIRST outputs, each other OTHER. No tile spans two."""
    FIRST_TILES: tl.constexpr = triton.cdiv(FIRST, BLOCK_N)
    OTHER_TILES: tl.constexpr = triton.cdiv(OTHER, BLOCK_N)
    tile = tl.program_id(0)
    token = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    later = tl.maximum(tile - FIRST_TILES, 0)
    part = tl.where(tile < FIRST_TILES, 0, 1 + later // OTHER_TILES)
    within = tl.where(part == 0, tile, later % OTHER_TILES) * BLOCK_N + tl.arange(0, BLOCK_N)
    valid = within < tl.where(part == 0, FIRST, OTHER)
    output = within + tl.where(part == 0, 0, FIRST + (part - 1) * OTHER)
    source = tl.minimum(token, m - 1).to(tl.int64)
    lora_slot = tl.load(inputs + source * columns.INPUT_WIDTH + columns.ADAPTER)
    weights = _load_b(b, output, valid, tl.arange(0, BLOCK_K), K)
    if KIND is not None:
        up_weights = _load_b(b, output + FIRST, valid, tl.arange(0, BLOCK_K), K)
    pdl.wait_for_inputs()
    ys = y + source[:, None] * Y_STRIDE
    own = shrunk + source[:, None] * SHRUNK_STRIDE + part * K
    acc = _add(ys, own, b, weights, output, valid, lora_slot, RANK, K)
    if KIND is not None:
        up = _add(ys, own + K, b, up_weights, output + FIRST, valid, lora_slot, RANK, K)
        acc = activate(acc, up, KIND, LIMIT)
    tl.store(out + source[:, None] * N + output[None, :], acc, (token < m)[:, None] & valid[None, :])


def lora_expand(y: Tensor, shrunk: Tensor, b: LoraB, inputs: Tensor, gated: Activation | None) -> Tensor:
    k = b.values.shape[1]
    sizes = b.sizes[:1] if gated else b.sizes
    out = y.new_empty(len(y), sum(sizes))
    block_m = 32 if len(y) <= 256 else 64
    block_k = min(128, max(16, triton.next_power_of_2(k)))
    grid = (sum(triton.cdiv(size, BLOCK_N.value) for size in sizes), triton.cdiv(len(y), block_m))
    strides = (y.stride(0), shrunk.stride(0))
    shape = (sizes[0], sizes[-1], sum(sizes), b.rank, k, block_k, *constants(gated), block_m)
    _expand[grid](y, shrunk, b.values, inputs, out, len(y), *strides, *shape, launch_pdl=pdl.supported())
    return out
