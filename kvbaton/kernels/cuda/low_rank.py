"""The second half of every adapter's term in one kernel: `plain.py` says what it computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels import columns
from kvbaton.kernels.cuda import overlap
from kvbaton.kernels.cuda.overlap import wait_for_inputs
from kvbaton.kernels.interface import LowRank

OUTPUTS = 64


@triton.jit
def _weights(
    b: tl.tensor, output: tl.tensor, real: tl.tensor, at: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(b + output[:, None] * WIDTH + at[None, :], real[:, None] & (at < WIDTH)[None, :], 0.0)


@triton.jit
def _add(
    y: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    real: tl.tensor,
    slot: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`y` and `shrunk` point at each token's line, and `weights` are the first columns of `b`."""
    CHUNK: tl.constexpr = weights.shape[1]
    total = tl.load(y + output[None, :], real[None, :], 0.0).to(tl.float32)
    for start in tl.static_range(0, WIDTH, CHUNK):
        at = start + tl.arange(0, CHUNK)
        if start:
            weights = _weights(b, output, real, at, WIDTH)
        own = tl.load(shrunk + at[None, :], (at[None, :] // RANK + 1 == slot[:, None]), 0.0)
        total = tl.dot(own, tl.trans(weights), total)
    return total


@triton.jit(do_not_specialize=["count"])
def _expand(
    y: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    count: int,
    Y_STRIDE: tl.constexpr,
    SHRUNK_STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    OTHER: tl.constexpr,
    HEIGHT: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One tile. The first part has FIRST outputs, each other OTHER. No tile spans two."""
    FIRST_TILES: tl.constexpr = (FIRST + OUTPUTS - 1) // OUTPUTS
    OTHER_TILES: tl.constexpr = (OTHER + OUTPUTS - 1) // OUTPUTS
    tile, token = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    later = tl.maximum(tile - FIRST_TILES, 0)
    part = tl.where(tile < FIRST_TILES, 0, 1 + later // OTHER_TILES)
    within = tl.where(part == 0, tile, later % OTHER_TILES) * OUTPUTS + tl.arange(0, OUTPUTS)
    real = within < tl.where(part == 0, FIRST, OTHER)
    output = within + tl.where(part == 0, 0, FIRST + (part - 1) * OTHER)
    line = tl.minimum(token, count - 1).to(tl.int64)
    slot = tl.load(inputs + line * columns.INPUT_WIDTH + columns.ADAPTER)
    weights = _weights(b, output, real, tl.arange(0, CHUNK), WIDTH)
    if GATED:
        up_weights = _weights(b, output + FIRST, real, tl.arange(0, CHUNK), WIDTH)
    wait_for_inputs(OVERLAP)
    y_lines, shrunk_lines = (
        y + line[:, None] * Y_STRIDE,
        shrunk + line[:, None] * SHRUNK_STRIDE + part * WIDTH,
    )
    total = _add(y_lines, shrunk_lines, b, weights, output, real, slot, RANK, WIDTH)
    if GATED:
        up = _add(y_lines, shrunk_lines + WIDTH, b, up_weights, output + FIRST, real, slot, RANK, WIDTH)
        total = total * tl.sigmoid(total) * up
    tl.store(out + line[:, None] * HEIGHT + output[None, :], total, (token < count)[:, None] & real[None, :])


def add_low_rank(y: Tensor, shrunk: Tensor, terms: LowRank, inputs: Tensor, gated: bool) -> Tensor:
    count, width = len(y), terms.b.shape[1]
    sizes = terms.sizes[:1] if gated else terms.sizes
    out, tokens = torch.empty(count, sum(sizes), dtype=y.dtype, device=y.device), 32 if count <= 256 else 64
    shape = (y.stride(0), shrunk.stride(0), sizes[0], sizes[-1], sum(sizes), terms.rank, width)
    chunk = min(128, max(16, triton.next_power_of_2(width)))
    _expand[sum(triton.cdiv(size, OUTPUTS) for size in sizes), triton.cdiv(count, tokens)](
        y, shrunk, terms.b, inputs, out, count, *shape, chunk, gated, tokens, OUTPUTS, **overlap.options()
    )
    return out
