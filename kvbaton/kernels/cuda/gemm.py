"""GEMMs in Triton: the tile that experts and FP8 projections share, and the FP8 projection for
the GPUs and shapes that neither cuBLAS nor our Hopper kernels serve.

Here and in the other GEMMs, M counts tokens, N outputs and K inputs. In FP8, each block of 128 inputs has a
scale for each token, and one for each 128 outputs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.quantize import QUANT_BLOCK
from kvbaton.kernels.interface import Matrix, Quantized

GROUP_M = 8
"""Tiles of tokens that go through all the weights together, so that they stay in the L2 cache."""
SPARE_BYTES = 2048
"""Of shared memory, for scales and barriers."""


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    num_warps: int
    num_stages: int

    def fitted(self, weights: Tensor, weight_bits: int = 0) -> "Tile":
        """With no more stages than the shared memory of their GPU holds. `weight_bits` is for packed
        weights, with their scales."""
        gpu: Any = torch.cuda.get_device_properties(weights.device)  # Its stub lacks the limit below.
        if weight_bits and 4 * self.m * self.n > gpu.shared_memory_per_block_optin:  # Its sums pass through.
            return self._replace(m=self.m // 2).fitted(weights, weight_bits)
        stage_bytes = (self.m * weights.itemsize + self.n * (weight_bits / 8 or weights.itemsize)) * self.k
        in_registers = gpu.major not in (9, 10)  # The others' matrix instructions read shared memory.
        most = (gpu.shared_memory_per_block_optin - SPARE_BYTES) // int(stage_bytes) + in_registers
        return self._replace(num_stages=min(self.num_stages, most))

    def options(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k, "STAGES": self.num_stages}
        return {**sizes, "num_warps": self.num_warps, "launch_pdl": pdl.supported()}


TILES = {32: Tile(32, 64, 128, 4, 8), 256: Tile(64, 64, 128, 4, 6), 1 << 31: Tile(128, 128, 128, 8, 4)}
"""By the most tokens that each is for."""


@triton.jit
def find_pairs(
    counts: tl.tensor, m_tile: tl.tensor, NUM_HELD: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The expert of this tile of pairs (NUM_HELD or more if none), and where among its pairs that begins."""
    every = tl.arange(0, triton.next_power_of_2(NUM_HELD))
    tiles = tl.cdiv(tl.load(counts + every, every < NUM_HELD, 0), BLOCK_M)
    before = tl.cumsum(tiles, 0) <= m_tile
    return tl.sum(before.to(tl.int32)).to(tl.int64), (m_tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_M


@triton.jit
def gemm_tile(
    weights: tl.tensor,
    weight_scales: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    block_stride: int,
    valid: tl.tensor,
    k: int,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    RAGGED: tl.constexpr = False,
    ODD_SCALES: tl.constexpr = 0,
) -> tl.tensor:
    """[token, output], from pointers to the start of each row of weights, and of each `valid` token. The rows
    share their scales, except that those of the odd rows are `ODD_SCALES` further on."""
    # Hopper's matrix instructions want 64 rows on the left, which a decode step has only in its weights.
    FLIPPED: tl.constexpr = x.shape[0] < 64
    column = tl.arange(0, BLOCK_K)[None, :]
    odd = tl.arange(0, weights.shape[0]) % 2 == 1
    if FLIPPED:
        acc = tl.zeros([weights.shape[0], x.shape[0]], tl.float32)
    else:
        acc = tl.zeros([x.shape[0], weights.shape[0]], tl.float32)
    # Naming the stages here makes Triton fetch the scales ahead too, and not only the operands of the dot.
    for start in tl.range(0, k, BLOCK_K, num_stages=STAGES):
        at = start + column
        if RAGGED:
            rows = tl.load(weights[:, None] + at, at < k, 0.0)
            tokens = tl.load(x[:, None] + at, valid[:, None] & (at < k), 0.0)
        else:
            rows, tokens = tl.load(weights[:, None] + at), tl.load(x[:, None] + at, valid[:, None], 0.0)
        left, right = (rows, tokens) if FLIPPED else (tokens, rows)
        if weight_scales is None:
            acc = tl.dot(left, tl.trans(right), acc)
        else:
            by_token = tl.expand_dims(
                tl.load(x_scales + start // QUANT_BLOCK * block_stride), 0 if FLIPPED else 1
            )
            scale = by_token * tl.load(weight_scales + start // QUANT_BLOCK)
            if ODD_SCALES:
                other = by_token * tl.load(weight_scales + ODD_SCALES + start // QUANT_BLOCK)
                scale = tl.where(tl.expand_dims(odd, 1 if FLIPPED else 0), other, scale)
            acc += tl.dot(left, tl.trans(right)) * scale
    if FLIPPED:
        acc = tl.trans(acc)
    return acc


@triton.jit(do_not_specialize=["m", "token_stride", "block_stride"])
def _fp8_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    token_stride: int,
    block_stride: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first_token = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M
    first_output = tl.program_id(1) * BLOCK_N
    pdl.wait_for_inputs()
    if first_token < m:
        token, output = first_token + tl.arange(0, BLOCK_M), first_output + tl.arange(0, BLOCK_N)
        source = tl.minimum(token, m - 1).to(tl.int64)
        k_blocks = k // QUANT_BLOCK
        rows = weights + tl.minimum(output, n - 1).to(tl.int64) * k
        row_scales = weight_scales + first_output // QUANT_BLOCK * k_blocks
        tokens, token_scales = x + source * k, x_scales + source * token_stride
        y = gemm_tile(rows, row_scales, tokens, token_scales, block_stride, token < m, k, BLOCK_K, STAGES)
        inside = (token < m)[:, None] & (output < n)[None, :]
        tl.store(out + source[:, None] * n + output[None, :], y, inside)


def fp8_gemm(x: Quantized, weight: Matrix, out: Tensor) -> None:
    m = len(x)
    n, k = weight.values.shape
    tile = next(tile for most, tile in TILES.items() if m <= most).fitted(weight.values)
    tiles = triton.cdiv(m, tile.m)
    grid = (min(tiles, GROUP_M), triton.cdiv(n, tile.n), triton.cdiv(tiles, GROUP_M))
    tensors = (x.values, x.scales, weight.values, weight.scales, out)
    _fp8_gemm[grid](*tensors, m, n, k, *x.scales.stride(), **tile.options())
