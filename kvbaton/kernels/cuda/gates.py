"""A sigmoid gate on attention's heads or on a shared expert, in place."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl

BLOCK = tl.constexpr(1024)


@triton.jit
def _sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    DIM_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl.wait_for_inputs()
    at = token * TOKEN_STRIDE + column // DIM * HEAD_STRIDE + column % DIM * DIM_STRIDE
    opening = tl.sigmoid(tl.load(gate + at, column < WIDTH).to(tl.float32))
    values = x + token * WIDTH + column
    tl.store(values, tl.load(values, column < WIDTH) * opening, column < WIDTH)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    num_tokens, num_heads, dim = x.shape
    grid = (num_tokens, triton.cdiv(num_heads * dim, BLOCK.value))
    _sigmoid_gate[grid](
        x, gate, *gate.expand_as(x).stride(), num_heads * dim, dim, launch_pdl=pdl.supported()
    )
    return x
