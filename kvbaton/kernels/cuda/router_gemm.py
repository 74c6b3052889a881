"""A router's logits, in float32. It has few outputs, so for a step's decodes its inputs are split among
programs too. The routing adds up their sums as it reads them, which saves waiting for a further kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.gemm import Tile, gemm_tile
from kvbaton.kernels.cuda.linear import linear_in_float32

SPLIT_TOKENS = range(33, 513)
MAX_SPLITS = 8
TILE = Tile(32, 64, 64, 4, 6)


@triton.jit(do_not_specialize=["m"])
def _router_gemm(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    m: int,
    N: tl.constexpr,
    K: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    split = tl.program_id(0)
    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    token = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = weights + tl.minimum(output, N - 1) * K + split * (K // SPLITS)
    tokens = x + token * K + split * (K // SPLITS)
    pdl.wait_for_inputs()
    y = gemm_tile(rows, None, tokens, None, 0, token < m, K // SPLITS, BLOCK_K, STAGES)
    at = (token[:, None] * SPLITS + split) * N + output[None, :]
    tl.store(out + at, y, (token[:, None] < m) & (output[None, :] < N))


def router_logits(x: Tensor, router: Tensor) -> Tensor:
    """[token, split, logit]: the logits are the sums over the splits."""
    (m, k), n = x.shape, len(router)
    if m not in SPLIT_TOKENS or k % TILE.k or not (x.is_contiguous() and router.is_contiguous()):
        return linear_in_float32(x, router)[:, None]
    num_splits = max(count for count in range(1, MAX_SPLITS + 1) if not k // TILE.k % count)
    out = x.new_empty(m, num_splits, n, dtype=torch.float32)
    grid = (num_splits, triton.cdiv(n, TILE.n), triton.cdiv(m, TILE.m))
    _router_gemm[grid](x, router, out, m, n, k, num_splits, **TILE.options())
    return out
