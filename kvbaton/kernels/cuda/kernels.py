"""The GPU's kernels apart from KV: Triton's, and cuBLAS for large GEMMs."""

from torch import Tensor

from fabric_lib import LayerCounter
from kvbaton.kernels.cuda import gates, linear, lora, moe, pointwise, routing, sampling, signals


class CudaKernels:
    rms_norm = staticmethod(pointwise.rms_norm)
    rms_norm_fp8 = staticmethod(pointwise.rms_norm_fp8)
    gated_linear = staticmethod(linear.gated_linear)
    linear = staticmethod(linear.linear)
    lora_expand = staticmethod(lora.lora_expand)
    choose_experts = staticmethod(routing.choose_experts)
    quantize = staticmethod(moe.quantize_tokens)
    moe = staticmethod(moe.moe)
    sigmoid_gate = staticmethod(gates.sigmoid_gate)
    draw = staticmethod(sampling.draw)
    accept = staticmethod(sampling.accept)

    def bump(self, counter: LayerCounter, wanted: Tensor | None = None) -> None:
        signals.bump(counter.address, wanted)
