"""Norms and activations in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.shapes import Activation


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    wide = (x if residual is None else residual.add_(x)).float()
    return (weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)).to(x.dtype)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    if activation.kind == "clamped":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    opened = functional.silu(gate) if activation.kind == "silu" else functional.gelu(gate, approximate="tanh")
    return opened.mul_(up)
