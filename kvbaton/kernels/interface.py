"""What a device must be able to do, apart from KV. `cpu/kernels.py` says what each operation means."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fabric_lib import LayerCounter
from kvbaton.kernels.kv_interface import Rows
from kvbaton.kernels.shapes import SILU, Activation, MoeConfig


@dataclass(frozen=True)
class Matrix:
    values: Tensor
    """[output, input], or a stack of those."""
    scales: Tensor | None = None
    """If the values are FP8, which is never on a CPU: what each block is multiplied by, in float32."""
    row_scales: Tensor | None = None
    """Beside `scales`, a further factor for each output."""

    @property
    def is_fp8(self) -> bool:
        return self.scales is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


@dataclass(frozen=True, kw_only=True)
class Packed(Matrix):
    """Weights of four bits, which are never on a CPU. `packing.py` lays out their values and scales."""

    group: int
    """The inputs that share a scale."""
    offsets: Tensor | None = None

    @property
    def is_fp8(self) -> bool:
        return False

    @property
    def is_mxfp4(self) -> bool:
        return self.scales is not None and self.scales.dtype == torch.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, strips, words = self.values.shape
        return *stack, 16 * strips, words // 4


@dataclass(frozen=True)
class Quantized:
    """Activations in FP8, on their way to a projection with FP8 weights. Further rows are padding."""

    values: Tensor
    scales: Tensor
    """[token, block of inputs], in either order in memory."""
    num_tokens: int
    dtype: torch.dtype
    """Of what the projection will make of them."""

    def __len__(self) -> int:
        return self.num_tokens


Activations = Tensor | Quantized


@dataclass(frozen=True)
class LoraB:
    """The B matrices of all adapters, for projections that are computed together."""

    values: Tensor
    """[output, LoRA slot x rank]"""
    sizes: list[int]
    """Each projection's outputs. Those after the first are equal."""
    rank: int


@dataclass(frozen=True)
class Experts:
    """A layer's router, and the experts from `first` on, or slices of them."""

    config: MoeConfig
    router: Tensor
    bias: Tensor | None
    """None: scores are a softmax. Otherwise they are sigmoids, and this is added to them for the choice."""
    first: int
    gate_up: Matrix
    down: Matrix
    load: Tensor
    """For each expert that is here, how many tokens it has computed, in int64."""
    activation: Activation = SILU
    logit_bias: Tensor | None = None
    """Added to what the router gives."""
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    """[expert, output]. Of the ranks that hold slices of an expert, only one has `down_bias`."""
    has_shared: bool = False
    """Whether one more expert follows them all, which every token takes as its last choice. Its weight is
    the sigmoid of the router's next row, or one if there is no such row. It has no `load`."""

    @property
    def num_choices(self) -> int:
        return self.config.top_k + self.has_shared


class Choices(NamedTuple):
    """Both are [token, choice]."""

    ids: Tensor
    """The experts, in int32."""
    weights: Tensor
    """In float32. A choice that weighs nothing is not computed, and a token of zeros has only such."""


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """Given a `residual`, it adds `x` to that in place, and norms the sum."""

    def rms_norm_fp8(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Activations:
        """The same for a projection with FP8 weights, which then need not quantize it."""

    def linear(
        self, x: Activations, weight: Matrix, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor: ...

    def gated_linear(
        self, x: Activations, weight: Matrix, bias: Tensor | None, fp8: bool, activation: Activation = SILU
    ) -> Activations:
        """The activation, with the first half of the outputs as its gate. `fp8` says that it goes to a
        projection with FP8 weights, so that it may come out quantized."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """Multiplies a contiguous [token, head, dim] in place by the sigmoid of a gate that expands to it."""

    def lora_expand(
        self, y: Tensor, shrunk: Tensor, b: LoraB, inputs: Tensor, gated: Activation | None
    ) -> Tensor:
        """The first outputs of `y`, plus B times what each token's own adapter gave in `shrunk` [token,
        projection x LoRA slot x rank]. If `gated`, it ends as `gated_linear` does."""

    def choose_experts(self, x: Tensor, experts: Experts) -> Choices: ...

    def quantize(self, x: Tensor) -> Quantized:
        """For experts with FP8 weights: with no padding, and each token's scales side by side."""

    def moe(
        self, x: Activations, experts: Experts, choices: Choices | None = None, base: Tensor | None = None
    ) -> Tensor:
        """For each token, the weighted sum of those of its chosen experts that are here, plus `base`. It adds
        to their load. Without `choices` it makes them, for which `x` must not be quantized."""

    def draw(
        self, logits: Tensor, decodes: Tensor, rows: Rows, masks: Tensor, filtered: bool, out: Tensor
    ) -> None:
        """Draws a token for each decode into `out`, as if the drafts before it were accepted. `filtered`:
        some row has top-k, top-p or min-p."""

    def accept(self, decodes: Tensor, width: int, rows: Rows, out: Tensor) -> None:
        """Each sequence has `width` decodes. Its row takes the tokens in `out` up to the first that is not
        the next draft, and loses its drafts. It stops before a -1, so an empty mask holds it still."""

    def bump(self, counter: LayerCounter, wanted: Tensor | None = None) -> None:
        """Adds one after all work queued so far, unless `wanted` then holds zero."""
