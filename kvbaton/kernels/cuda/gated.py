"""A gated projection of many tokens on Hopper, without writing its gate and up to memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.cuda.activation import activate, constants
from kvbaton.kernels.shapes import Activation

MIN_TOKENS = 512
"""With fewer, cuBLAS and a second kernel are faster."""
BLOCK_M, BLOCK_N, BLOCK_K = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
GROUP_M = tl.constexpr(16)
"""Tiles of tokens that go through all the weights together, so that they stay in the L2 cache."""


@triton.jit(do_not_specialize=["m_tiles"])
def _gated(
    x: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    m_tiles: int,
    N_TILES: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    pdl.wait_for_inputs()
    for tile in tl.range(tl.program_id(0), m_tiles * N_TILES, tl.num_programs(0), flatten=True):
        top = tile // (GROUP_M * N_TILES) * GROUP_M
        group_m = tl.minimum(m_tiles - top, GROUP_M)
        within = tile % (GROUP_M * N_TILES)
        token, output = (top + within % group_m) * BLOCK_M, within // group_m * BLOCK_N
        acc = tl.zeros([BLOCK_M, 2 * BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            both = weights.load([0, output, start]).reshape(2 * BLOCK_N, BLOCK_K)
            acc = tl.dot(x.load([token, start]), both.T, acc)
        gate, up = acc.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        out.store([token, output], activate(gate, up, KIND, LIMIT).to(out.dtype))


def gemm(x: Tensor, weight: Tensor, out: Tensor, num_sms: int, activation: Activation) -> None:
    m_tiles, n_tiles = triton.cdiv(len(x), BLOCK_M.value), triton.cdiv(out.shape[1], BLOCK_N.value)
    descriptors = (
        TensorDescriptor.from_tensor(x, [BLOCK_M.value, BLOCK_K.value]),
        TensorDescriptor.from_tensor(weight.unflatten(0, (2, -1)), [2, BLOCK_N.value, BLOCK_K.value]),
        TensorDescriptor.from_tensor(out, [BLOCK_M.value, BLOCK_N.value]),
    )
    grid = (min(num_sms, m_tiles * n_tiles),)
    shape = (m_tiles, n_tiles, x.shape[1], *constants(activation))
    _gated[grid](*descriptors, *shape, num_warps=8, num_stages=4, launch_pdl=True)
