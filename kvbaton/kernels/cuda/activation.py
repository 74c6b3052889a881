"""An MLP's activation, for the kernels that end in one, and as a kernel of its own."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.shapes import Activation

LANES = tl.constexpr(1024)


def constants(activation: Activation | None) -> tuple[str | None, float]:
    """A kernel's `KIND` and `LIMIT`. With no kind, it is not gated."""
    return (activation.kind, activation.limit) if activation else (None, 0.0)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """In float32. Gluon's kernels call it too."""
    if KIND == "clamped":
        gate = tl.minimum(gate, LIMIT)
        up = tl.maximum(tl.minimum(up, LIMIT), -LIMIT) + 1
        opening = 1.702 * gate
    elif KIND == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 x).
        opening = 1.5957691216 * gate * (1 + 0.044715 * gate * gate)
    else:
        opening = gate
    return gate / (1 + tl.exp(-opening)) * up


@triton.jit
def _activate_halves(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr, LIMIT: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = triton.cdiv(WIDTH, LANES)
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * LANES + tl.arange(0, LANES)
    pdl.wait_for_inputs()
    gate = tl.load(gate_up + 2 * token * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + column, activate(gate, up, KIND, LIMIT), column < WIDTH)


def activate_halves(gate_up: Tensor, activation: Activation) -> Tensor:
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    grid = (len(out) * triton.cdiv(width, LANES.value),)
    _activate_halves[grid](gate_up, out, width, *constants(activation), launch_pdl=pdl.supported())
    return out
