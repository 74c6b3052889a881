"""Norms and the activation. Unlike a library's, they let the next kernel start while they run."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: int,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    valid = column < WIDTH
    gain = tl.load(weight + column, valid).to(tl.float32)
    pdl.wait_for_inputs()
    wide = tl.load(x + token * stride + column, valid, 0.0).to(tl.float32)
    if residual is not None:
        wide += tl.load(residual + token * WIDTH + column, valid, 0.0).to(tl.float32)
        tl.store(residual + token * WIDTH + column, wide, valid)
    tl.store(out + token * WIDTH + column, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS) * gain, valid)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape)
    num_warps = min(max(triton.next_power_of_2(x.shape[1]) // 512, 1), 16)
    options = {"num_warps": num_warps, "launch_pdl": pdl.supported()}
    _norm[(len(x),)](x, residual, weight, out, x.stride(0), eps, x.shape[1], **options)
    return out


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    BLOCKS: tl.constexpr = triton.cdiv(WIDTH, LANES)
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * LANES + tl.arange(0, LANES)
    pdl.wait_for_inputs()
    gate = tl.load(gate_up + 2 * token * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def silu_mul(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    _silu_mul[(len(out) * triton.cdiv(width, 1024),)](gate_up, out, width, 1024, launch_pdl=pdl.supported())
    return out
