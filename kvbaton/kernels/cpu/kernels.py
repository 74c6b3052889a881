"""Every operation in plain torch: the CPU's kernels, and the reference for the GPU's."""

import torch
from torch import Tensor

from fabric_lib import LayerCounter
from kvbaton.kernels import columns
from kvbaton.kernels.cpu import moe, sampling
from kvbaton.kernels.cpu.gemm import gemm
from kvbaton.kernels.cpu.pointwise import activate, rms_norm
from kvbaton.kernels.interface import Activations, LoraB, Matrix
from kvbaton.kernels.shapes import SILU, Activation


class CpuKernels:
    rms_norm = rms_norm_fp8 = staticmethod(rms_norm)  # FP8 weights are widened as they are loaded.
    choose_experts = staticmethod(moe.choose_experts)
    quantize = staticmethod(moe.quantize)
    moe = staticmethod(moe.moe)
    draw = staticmethod(sampling.draw)
    accept = staticmethod(sampling.accept)

    def linear(
        self, x: Activations, weight: Matrix, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        assert isinstance(x, Tensor)
        y = gemm(x, weight.values, out)
        return y if bias is None else y.add_(bias)

    def gated_linear(
        self, x: Activations, weight: Matrix, bias: Tensor | None, fp8: bool, activation: Activation = SILU
    ) -> Tensor:
        return activate(self.linear(x, weight, bias), activation)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x.mul_(gate.sigmoid())

    def lora_expand(
        self, y: Tensor, shrunk: Tensor, b: LoraB, inputs: Tensor, gated: Activation | None
    ) -> Tensor:
        width = b.values.shape[1]
        own = torch.arange(width) // b.rank + 1 == inputs[: len(y), columns.ADAPTER, None]
        pairs = zip(shrunk.split(width, 1), b.values.split(b.sizes), strict=True)
        y = y[:, : len(b.values)] + torch.cat([torch.where(own, each, 0) @ up.T for each, up in pairs], 1)
        return activate(y, gated) if gated else y

    def bump(self, counter: LayerCounter, wanted: Tensor | None = None) -> None:
        if wanted is None or wanted:
            counter.bump()
