"""What the engine asks of a model, whatever its family."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from kv_messenger import KvKind
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Kernels
from kvbaton.kernels.kv_interface import Attend, AttendExpanded, Attention, Recur
from kvbaton.models.config import ModelConfig


@dataclass(frozen=True)
class PagedGroup:
    """A full or a window group, in one forward pass."""

    kernels: Attention
    kv: list[Tensor]
    cos_sin: Tensor
    attend: Attend
    attend_expanded: AttendExpanded | None = None
    """If given, it serves the spans, and `attend` only the decodes before them."""


@dataclass(frozen=True)
class StateGroup:
    recur: Recur
    pages: list[Tensor]
    recent: list[Tensor]


@dataclass(frozen=True)
class ForwardBatch:
    """What a forward pass runs on."""

    kernels: Kernels
    inputs: Tensor
    groups: dict[KvKind, PagedGroup]
    layer_done: Callable[[], None]
    """Call once a layer's KV is stored on every rank of the TP group."""
    wants_hidden: bool
    """If not, the pass is run for its KV alone. The same on all ranks."""
    dp_max_tokens: int
    """The length of the longest `inputs` among the DP ranks."""
    state: StateGroup | None = None
    taps: tuple[int, ...] = ()
    tapped: dict[int, Tensor] = field(default_factory=dict)
    """The pass leaves here the residual stream after as many layers as each tap says."""
    states: Tensor | None = None
    """For a draft head: the hidden state that it takes with each token."""
    num_hidden_tokens: int = 0
    """Unless zero, only the decodes need a hidden state, and they are within this many first tokens."""
    dp_has_chunks: bool = False
    """Whether some DP rank has a chunk of a prompt, and the pass is not a graph."""
    is_real: Tensor | None = None
    """In a DP rank's graph with chunks: false for the tokens that pad it."""
    num_decodes: int = 0
    per_layer_inputs: list[Tensor] = field(default_factory=list)
    """The embedding leaves them here, if the model has them."""
    grid_columns: Tensor | None = None
    """With M-RoPE, as `rope.grid_columns` makes them."""

    @property
    def has_spans(self) -> bool:
        """Only they can hold images. It is true of every step that a graph of chunks serves."""
        return self.num_decodes < len(self.inputs)

    def with_grid_angles(self) -> "ForwardBatch":
        """The kernels know one position a token. So each token gets its own angles, and points at those.

        Call it before the embedding, since the kernels read these tables early.
        """
        if self.grid_columns is None or not self.has_spans:
            return self
        positions = self.inputs[:, columns.POSITION, None] + self.inputs.index_select(1, self.grid_columns)
        group = self.groups[KvKind.FULL]
        group = replace(group, cos_sin=group.cos_sin.gather(0, positions.long()))
        inputs = self.inputs.clone()
        inputs[:, columns.POSITION] = torch.arange(len(inputs), device=inputs.device)
        return replace(self, inputs=inputs, groups={KvKind.FULL: group})

    def tap(self, num_layers: int, residual: Tensor) -> None:
        if num_layers in self.taps:
            self.tapped[num_layers] = residual.clone()


class Model(Protocol):
    @property
    def config(self) -> ModelConfig: ...

    def forward(self, batch: ForwardBatch) -> Tensor | None:
        """The last layer's normed hidden state of every token that it is wanted for."""

    def logits(self, kernels: Kernels, hidden: Tensor, out: Tensor) -> None:
        """Over the whole vocabulary. Every rank of the TP group calls it."""
