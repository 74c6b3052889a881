"""Matrix products in Triton: the tile that experts and FP8 projections share, and the FP8 projection.

In FP8, each run of 128 inputs has a scale for each token and one for each block of weights.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import overlap
from kvbaton.kernels.cuda.overlap import wait_for_inputs
from kvbaton.kernels.interface import Matrix
from kvbaton.models.config_json import FP8_BLOCK

BLOCK = tl.constexpr(FP8_BLOCK)
BAND = 8
"""Tiles of tokens that go through all the weights together, so that they stay in the L2 cache."""


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        sizes = {"TOKENS": self.tokens, "OUTPUTS": self.outputs, "INPUTS": self.inputs, "STAGES": self.stages}
        return {**sizes, "num_warps": self.warps, **overlap.options()}


TILES = {32: Tile(32, 64, 128, 4, 8), 256: Tile(64, 64, 128, 4, 6), 1 << 31: Tile(128, 128, 128, 8, 4)}
"""By the most tokens that each is for."""


@triton.jit
def product(
    weights: tl.tensor,
    weight_scales: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    real: tl.tensor,
    width: int,
    INPUTS: tl.constexpr,
    RAGGED: tl.constexpr,
    ODD_SCALES: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[token, output], from pointers to the start of each row of weights, and of each `real` token. The rows
    share their scales, except that those of the odd rows are `ODD_SCALES` further on."""
    # Hopper's matrix instructions want 64 rows on the left, which a decode step has only in its weights.
    FLIPPED: tl.constexpr = x.shape[0] < 64
    column, odd = tl.arange(0, INPUTS)[None, :], tl.arange(0, weights.shape[0]) % 2 == 1
    if FLIPPED:
        total = tl.zeros([weights.shape[0], x.shape[0]], tl.float32)
    else:
        total = tl.zeros([x.shape[0], weights.shape[0]], tl.float32)
    # Naming the stages here makes Triton fetch the scales ahead too, and not only the operands of the dot.
    for start in tl.range(0, width, INPUTS, num_stages=STAGES):
        at = start + column
        if RAGGED:
            rows = tl.load(weights[:, None] + at, at < width, 0.0)
            lines = tl.load(x[:, None] + at, real[:, None] & (at < width), 0.0)
        else:
            rows, lines = tl.load(weights[:, None] + at), tl.load(x[:, None] + at, real[:, None], 0.0)
        left, right = (rows, lines) if FLIPPED else (lines, rows)
        if weight_scales is None:
            total = tl.dot(left, tl.trans(right), total)
        else:
            by_token = tl.expand_dims(tl.load(x_scales + start // BLOCK), 0 if FLIPPED else 1)
            scale = by_token * tl.load(weight_scales + start // BLOCK)
            if ODD_SCALES:
                other = by_token * tl.load(weight_scales + ODD_SCALES + start // BLOCK)
                scale = tl.where(tl.expand_dims(odd, 1 if FLIPPED else 0), other, scale)
            total += tl.dot(left, tl.trans(right)) * scale
    if FLIPPED:
        total = tl.trans(total)
    return total


@triton.jit(do_not_specialize=["count"])
def _quantize(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, count: int, RUNS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    at = run[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(OVERLAP)
    wide = tl.load(x + at, run[:, None] < count, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1), 1e-10) / 448
    tl.store(values + at, wide / scale[:, None], run[:, None] < count)
    tl.store(scales + run, scale, run < count)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values and their scales, which stretch each run of 128 to FP8's full range."""
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // FP8_BLOCK, dtype=torch.float32)
    _quantize[(triton.cdiv(scales.numel(), 16),)](
        x.contiguous(), values, scales, scales.numel(), 16, **overlap.options()
    )
    return values, scales


@triton.jit(do_not_specialize=["count"])
def _project(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    count: int,
    height: int,
    width: int,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first_token = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TOKENS
    first_output = tl.program_id(1) * OUTPUTS
    wait_for_inputs(OVERLAP)
    if first_token < count:
        token, output = first_token + tl.arange(0, TOKENS), first_output + tl.arange(0, OUTPUTS)
        source, runs = tl.minimum(token, count - 1).to(tl.int64), width // BLOCK
        y = product(
            weights + tl.minimum(output, height - 1).to(tl.int64) * width,
            weight_scales + first_output // BLOCK * runs,
            x + source * width,
            x_scales + source * runs,
            token < count,
            width,
            INPUTS,
            False,
            0,
            STAGES,
        )
        inside = (token < count)[:, None] & (output < height)[None, :]
        tl.store(out + source[:, None] * height + output[None, :], y, inside)


def project(x: Tensor, weight: Matrix, out: Tensor) -> None:
    count, (height, width) = len(x), weight.values.shape
    tile = next(tile for most, tile in TILES.items() if count <= most)
    tiles = triton.cdiv(count, tile.tokens)
    _project[min(tiles, BAND), triton.cdiv(height, tile.outputs), triton.cdiv(tiles, BAND)](
        *quantize(x), weight.values, weight.scales, out, count, height, width, **tile.options()
    )
