"""How a layer's norms, attention and MLP are put together."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.interface import Activations, Kernels
from kvbaton.models.attention import Gqa, Mla
from kvbaton.models.collectives import Collectives
from kvbaton.models.delta_net import DeltaNet
from kvbaton.models.linear import Linear
from kvbaton.models.mlp import Mlp, Moe
from kvbaton.models.model import ForwardBatch

Mixer = Gqa | Mla | DeltaNet


@dataclass(frozen=True)
class Layer:
    """A norm before attention, and one before the MLP."""

    attention_norm: Tensor
    attention: Mixer
    mlp_norm: Tensor
    mlp: Mlp | Moe
    eps: float

    @property
    def moe(self) -> Moe | None:
        return self.mlp if isinstance(self.mlp, Moe) else None

    def attention_input(self, kernels: Kernels, x: Tensor, residual: Tensor) -> Activations:
        norm = kernels.rms_norm_fp8 if self.attention.takes_fp8 else kernels.rms_norm
        return norm(x, self.attention_norm, self.eps, residual)

    def feed_forward(
        self, batch: ForwardBatch, collectives: Collectives, y: Tensor, residual: Tensor
    ) -> Tensor:
        """Adds attention's output `y` to the residual stream, and returns what is still to be added."""
        fp8 = isinstance(self.mlp, Mlp) and self.mlp.gate_up.takes_fp8
        norm = batch.kernels.rms_norm_fp8 if fp8 else batch.kernels.rms_norm
        return self.mlp(batch, collectives, norm(y, self.mlp_norm, self.eps, residual))


@dataclass(frozen=True)
class ExpertsBeside:
    """Gemma 4's experts, which run beside the MLP. Each of the two has a norm on its output."""

    moe: Moe
    router_norm: Tensor
    gains: Tensor
    """What each expert's weight is multiplied by."""
    input_norm: Tensor
    output_norm: Tensor
    mlp_output_norm: Tensor


@dataclass(frozen=True)
class PerLayerInput:
    """Gemma 4 gives each layer an embedding of its own, which the residual stream gates."""

    index: int
    gate: Linear
    out: Linear
    norm: Tensor


@dataclass(frozen=True)
class SandwichLayer(Layer):
    """Gemma's: attention and the MLP have a norm after them too."""

    attention_output_norm: Tensor
    mlp_output_norm: Tensor
    experts: ExpertsBeside | None = None
    per_layer: PerLayerInput | None = None
    scale: Tensor | None = None
    """Of the whole residual stream, at the layer's end."""

    @property
    def moe(self) -> Moe | None:
        return self.experts.moe if self.experts else None

    def feed_forward(
        self, batch: ForwardBatch, collectives: Collectives, y: Tensor, residual: Tensor
    ) -> Tensor:
        def norm(x: Tensor, gain: Tensor) -> Tensor:
            return batch.kernels.rms_norm(x, gain, self.eps)

        y = super().feed_forward(batch, collectives, norm(y, self.attention_output_norm), residual)
        if experts := self.experts:
            choices = batch.kernels.choose_experts(norm(residual, experts.router_norm), experts.moe.experts)
            choices.weights.mul_(experts.gains[choices.ids])
            routed = experts.moe(batch, collectives, norm(residual, experts.input_norm), choices)
            y = norm(y, experts.mlp_output_norm).add_(norm(routed, experts.output_norm))
        y = norm(y, self.mlp_output_norm)
        if own := self.per_layer:
            gate = functional.gelu(own.gate(batch, residual.add_(y)), approximate="tanh")
            y = norm(own.out(batch, gate.mul_(batch.per_layer_inputs[own.index][: len(gate)])), own.norm)
        if self.scale is not None:
            residual.mul_(self.scale)
            y.mul_(self.scale)
        return y
