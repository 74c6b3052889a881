"""silu(gate(x)) * up(x) for many tokens on Hopper, without writing the two products to memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvbaton.kernels.cuda import overlap
from kvbaton.kernels.cuda.overlap import wait_for_inputs

FEWEST_TOKENS = 512
"""With fewer, cuBLAS and a second kernel are faster."""
TOKENS, OUTPUTS, INPUTS = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
BAND = tl.constexpr(16)
"""Tiles of tokens that go through all the weights together, so that they stay in the L2 cache."""


@triton.jit(do_not_specialize=["down"])
def _gated(
    x: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    down: int,
    ACROSS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        top = tile // (BAND * ACROSS) * BAND
        band, within = tl.minimum(down - top, BAND), tile % (BAND * ACROSS)
        token, output = (top + within % band) * TOKENS, within // band * OUTPUTS
        total = tl.zeros([TOKENS, 2 * OUTPUTS], tl.float32)
        for start in range(0, WIDTH, INPUTS):
            both = weights.load([0, output, start]).reshape(2 * OUTPUTS, INPUTS)
            total = tl.dot(x.load([token, start]), both.T, total)
        gate, up = total.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1).split()
        out.store([token, output], (gate * tl.sigmoid(gate) * up).to(out.dtype))


def project(x: Tensor, weight: Tensor, out: Tensor, processors: int) -> None:
    down, across = triton.cdiv(len(x), TOKENS.value), triton.cdiv(out.shape[1], OUTPUTS.value)
    _gated[(min(processors, down * across),)](
        TensorDescriptor.from_tensor(x, [TOKENS.value, INPUTS.value]),
        TensorDescriptor.from_tensor(weight.unflatten(0, (2, -1)), [2, OUTPUTS.value, INPUTS.value]),
        TensorDescriptor.from_tensor(out, [TOKENS.value, OUTPUTS.value]),
        down,
        across,
        x.shape[1],
        num_warps=8,
        num_stages=4,
        **overlap.options(),
    )
