"""Norms and the activation. Unlike a library's, they let the next kernel start while they run."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import overlap
from kvbaton.kernels.cuda.overlap import wait_for_inputs


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: int,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    real = column < WIDTH
    gain = tl.load(weight + column, real).to(tl.float32)
    wait_for_inputs(OVERLAP)
    wide = tl.load(x + token * stride + column, real, 0.0).to(tl.float32)
    if residual is not None:
        wide += tl.load(residual + token * WIDTH + column, real, 0.0).to(tl.float32)
        tl.store(residual + token * WIDTH + column, wide, real)
    tl.store(out + token * WIDTH + column, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS) * gain, real)


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    out, lanes = x.new_empty(x.shape), triton.next_power_of_2(x.shape[1])
    warps = min(max(lanes // 512, 1), 16)
    _norm[(len(x),)](
        x, residual, weight, out, x.stride(0), eps, x.shape[1], lanes, num_warps=warps, **overlap.options()
    )
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_rms_norm(x, None, weight, eps)


@triton.jit
def _silu_mul(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    blocks: tl.constexpr = (WIDTH + LANES - 1) // LANES
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * LANES + tl.arange(0, LANES)
    wait_for_inputs(OVERLAP)
    gate = tl.load(gate_up + 2 * token * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def silu_mul(gate_up: Tensor) -> Tensor:
    count, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    _silu_mul[(count * triton.cdiv(width, 1024),)](gate_up, out, width, 1024, **overlap.options())
    return out
