"""A mixture of experts as two grouped matrix products and a sum, with nothing read back by the host.

Each expert's pairs are cut into tiles. The grid has room for the most tiles that any routing could give, and
a program works out from the experts' counts which tile is its own, if any.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import overlap
from kvbaton.kernels.cuda.gemm import BLOCK, Tile, product, quantize
from kvbaton.kernels.cuda.overlap import wait_for_inputs
from kvbaton.kernels.cuda.routing import Routes, route
from kvbaton.kernels.interface import Experts, Matrix

TILES = {10: Tile(16, 64, 128, 4, 3), 64: Tile(64, 128, 64, 4, 4), 1 << 31: Tile(128, 256, 64, 8, 4)}
FP8_TILES = {10: Tile(16, 128, 128, 4, 4), 64: Tile(64, 64, 128, 4, 4), 1 << 31: Tile(128, 128, 128, 8, 4)}
"""By the most pairs that an expert gets on average."""
SUM_WIDTH = 512


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    tokens: int,
    HELD: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS_A_LINE: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A tile of one expert's pairs, and of its outputs. If GATED, those are silu(gate) * up."""
    part, tile, every = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    wait_for_inputs(OVERLAP)
    sizes = tl.load(counts + every, every < HELD, 0)
    tiles = tl.cdiv(sizes, TOKENS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32)).to(tl.int64)
    if expert < HELD:
        place = (tile - tl.sum(tl.where(before, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
        real = place < tl.load(counts + expert)
        pair = tl.load(pairs + expert * tokens + place, real, 0).to(tl.int64)
        line, output = pair // PAIRS_A_LINE, part * OUTPUTS + tl.arange(0, OUTPUTS)
        row = tl.minimum(output, HEIGHT - 1)
        if GATED:  # Each gate's row is next to that of its up.
            row = row // 2 + row % 2 * (HEIGHT // 2)
        row_scales, line_scales = None, None
        if weight_scales is not None:
            block = part * (OUTPUTS // 2 if GATED else OUTPUTS) // BLOCK
            row_scales = weight_scales + (expert * tl.cdiv(HEIGHT, BLOCK) + block) * (WIDTH // BLOCK)
            line_scales = x_scales + line * (WIDTH // BLOCK)
        rows, lines = weights + (expert * HEIGHT + row) * WIDTH, x + line * WIDTH
        UP_SCALES: tl.constexpr = HEIGHT // 2 // BLOCK * (WIDTH // BLOCK) if GATED else 0
        y = product(
            rows, row_scales, lines, line_scales, real, WIDTH, INPUTS, WIDTH % INPUTS != 0, UP_SCALES, STAGES
        )
        if GATED:
            gate, up = tl.split(tl.reshape(y, TOKENS, OUTPUTS // 2, 2))
            inner = part * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[None, :]
            inside = real[:, None] & (inner < HEIGHT // 2)
            tl.store(out + pair[:, None] * (HEIGHT // 2) + inner, gate * tl.sigmoid(gate) * up, inside)
        else:
            inside = real[:, None] & (output[None, :] < HEIGHT)
            tl.store(out + pair[:, None] * HEIGHT + output[None, :], y, inside)


@triton.jit
def _sum(
    y: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    CHOSEN: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A stretch of one token. Nothing was written for pairs of other ranks, so those must not be read."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    choice = tl.arange(0, LANES)
    pair = token * CHOSEN + choice
    wait_for_inputs(OVERLAP)
    weight = tl.load(weights + pair, choice < CHOSEN, 0.0)[:, None]
    terms = tl.load(
        y + pair[:, None] * HIDDEN + column[None, :], (weight != 0) & (column[None, :] < HIDDEN), 0.0
    )
    tl.store(out + token * HIDDEN + column, tl.sum(terms.to(tl.float32) * weight, 0), column < HIDDEN)


def mix_experts(x: Tensor, experts: Experts) -> Tensor:
    routes, chosen = route(x, experts), experts.mixture.chosen
    load = len(x) * chosen / experts.mixture.experts
    inner = _multiply(x, experts.gate_up, routes, load, gated=True)
    y = _multiply(inner, experts.down, routes, load, gated=False)
    out, hidden = x.new_empty(x.shape), x.shape[1]
    _sum[len(x), triton.cdiv(hidden, SUM_WIDTH)](
        y,
        routes.weights,
        out,
        hidden,
        chosen,
        triton.next_power_of_2(chosen),
        SUM_WIDTH,
        num_warps=2,
        **overlap.options(),
    )
    return out


def _multiply(x: Tensor, matrix: Matrix, routes: Routes, load: float, gated: bool) -> Tensor:
    """A line for each pair. The gated product takes a line for each token, the other one for each pair."""
    (held, height, width), (tokens, chosen) = matrix.values.shape, routes.weights.shape
    tile = next(
        tile for most, tile in (TILES if matrix.scales is None else FP8_TILES).items() if load <= most
    )
    out = x.new_empty(tokens * chosen, height // 2 if gated else height)
    lines = (x, None) if matrix.scales is None else quantize(x)
    most_tiles = min(len(out), len(out) // tile.tokens + held, held * triton.cdiv(tokens, tile.tokens))
    shape = (held, triton.next_power_of_2(held), height, width, chosen if gated else 1, gated)
    _grouped[triton.cdiv(height, tile.outputs), most_tiles](
        *lines,
        matrix.values,
        matrix.scales,
        routes.counts,
        routes.pairs,
        out,
        tokens,
        *shape,
        **tile.options(),
    )
    return out
