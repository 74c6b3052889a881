"""Forward passes with prefill chunks as CUDA graphs. Launched one by one, a dense model's kernels take the
host about 20 ms, which is more than the GPU needs for a short prompt.

The kernels read from tables which tokens are decodes and what each chunk attends to, so a graph serves any
mix of its length. The target has two for each length. One is for a step with no decodes: it stops at the last
layer's KV, and counts its layers if a peer waits for them. The other goes on to the decodes' hidden states.
A draft has only the first kind.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fabric_lib import LayerCounter
from kvbaton.core.sizes import Sizes, chunk_lengths, round_up
from kvbaton.engine.graphs import Graphs
from kvbaton.engine.step import Prefill, Step, padding_inputs, padding_span
from kvbaton.kernels.kv_interface import Rows, Span, num_tokens
from kvbaton.models.loaded import LoadedModel
from kvbaton.models.model import ForwardBatch
from kvbaton.spec_decode.drafters import Drafter


def graph_lengths(model: LoadedModel[Any], sizes: Sizes, dp: int) -> list[int]:
    lengths = chunk_lengths(sizes.max_num_batched_tokens, dp)
    return [each for each in lengths if model.can_replay([padding_span(each, sizes)])]


@dataclass(eq=False, kw_only=True)
class _PaddedPasses:
    """A model's passes on inputs at a fixed address, which are padded to one of `lengths`."""

    model: LoadedModel[Any]
    rows: Rows
    sizes: Sizes
    lengths: list[int]
    counter: LayerCounter | None
    num_replays: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self._padding = torch.from_numpy(padding_inputs(self.lengths[-1], self.sizes)).to(self.model.device)
        self._inputs = self._padding.clone()
        self._counts_layers = self._padding.new_zeros(1)
        """On the device, since DP ranks must replay the same graph whether they count or not."""
        self._graphs = Graphs()
        self._batch: ForwardBatch

    def _can_replay(self, length: int, num_decode_tokens: int, spans: list[Span]) -> bool:
        return self.model.can_replay(self._padded(length, num_decode_tokens + num_tokens(spans), spans))

    def _begin(
        self, length: int, inputs: Tensor, spans: list[Span], has_decodes: bool, **options: Any
    ) -> ForwardBatch:
        padded = torch.cat([inputs, self._padding[len(inputs) : length]], out=self._inputs[:length])
        # With only the padding row in the table, the graph leaves out decode attention.
        rows = self.rows if has_decodes else replace(self.rows, table=self.rows.table[-1:])
        all_spans = self._padded(length, len(inputs), spans)
        batch = self.model.begin(0, padded, rows, all_spans, replayed=True, **options)
        return batch if has_decodes else replace(batch, layer_done=self._layer_done)

    def _layer_done(self) -> None:
        if self.counter:
            self.model.kernels.bump(self.counter, self._counts_layers)

    def _padded(self, length: int, count: int, spans: list[Span]) -> list[Span]:
        return [*spans, padding_span(length - count, self.sizes)] if count < length else spans


@dataclass(eq=False, kw_only=True)
class ChunkGraphs(_PaddedPasses):
    """The target's."""

    drafter: Drafter | None
    has_dp: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        network = self.model.model
        self._drafter = self.drafter or Drafter()
        self._places = torch.arange(self.lengths[-1], device=self.model.device)
        self._is_real = torch.zeros_like(self._places, dtype=torch.bool) if self.has_dp else None
        self._hidden = network.head.new_empty(self.sizes.max_decode_tokens, network.config.hidden_size)
        self._states = self._hidden.new_empty(self.lengths[-1], self._drafter.state_size)

    def assign(self, steps: list[Step]) -> None:
        """Gives the DP ranks' steps a graph, if one serves them all."""
        parts = [(step.num_decode_tokens, step.prefill) for step in steps if step.prefill]
        if not parts or any(prefill.scored for _, prefill in parts):
            return
        # A rank with only decodes needs room for a span of padding.
        most = max(first + max(1, num_tokens(prefill.spans)) for first, prefill in parts)
        length = round_up(most, self.lengths)
        if not self._graphs.has(self._forward, length, parts[0][1].wants_hidden):
            return
        if all(self._can_replay(length, first, prefill.spans) for first, prefill in parts):
            for _, prefill in parts:
                prefill.graph_length = length

    def forward(self, inputs: Tensor, num_decode_tokens: int, prefill: Prefill) -> tuple[Tensor, Tensor]:
        """Returns the decodes' hidden states, and the states that the drafter takes of all tokens."""
        length, has_decodes = prefill.graph_length, prefill.wants_hidden
        self._begin_target(length, inputs, prefill.spans, has_decodes)
        if has_decodes:
            inputs[:num_decode_tokens] = self._inputs[:num_decode_tokens]  # As the device has completed them.
        else:
            self._counts_layers.fill_(prefill.counts_layers)
        self._graphs.run(self._forward, length, has_decodes)
        self.num_replays += 1
        if prefill.counts_layers and has_decodes:  # Beside any DP rank's decodes, a peer's layers go last.
            for _ in range(self.model.num_kv_layers):
                self.model.layer_done()
        return self._hidden[:num_decode_tokens], self._states[: len(inputs)]

    def capture(self, *, has_decodes: bool) -> None:
        for length in reversed(self.lengths):
            spans = [padding_span(length, self.sizes)]
            self._begin_target(length, self._padding[:length], spans, has_decodes)
            self._forward(length, has_decodes)
            self._graphs.capture(self._forward, length, has_decodes, replay=False)

    def _begin_target(self, length: int, inputs: Tensor, spans: list[Span], has_decodes: bool) -> None:
        self._batch = self._begin(
            length,
            inputs,
            spans,
            has_decodes,
            wants_hidden=has_decodes or self._drafter.needs_hidden,
            num_hidden_tokens=0 if self._drafter.state_size else self.sizes.max_decode_tokens,
            taps=self._drafter.reads,
        )
        if self._is_real is not None:
            torch.lt(self._places, len(inputs), out=self._is_real)
            self._batch = replace(self._batch, is_real=self._is_real)

    def _forward(self, length: int, has_decodes: bool) -> None:
        batch = replace(self._batch, tapped={})  # Nothing may hold on to the graph's scratch memory.
        hidden = self.model.model.forward(batch)
        if has_decodes:
            self._hidden[:length] = hidden[: len(self._hidden)]
        if self._drafter.state_size:
            self._states[:length] = self._drafter.states(batch, hidden)


@dataclass(eq=False, kw_only=True)
class DraftChunkGraphs(_PaddedPasses):
    """They store a draft's KV. That takes no exchange among DP ranks, so each decides for itself."""

    state_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._states = self.model.model.head.new_zeros(self.lengths[-1], self.state_size)

    def takes(self, spans: list[Span]) -> bool:
        length = round_up(num_tokens(spans), self.lengths)
        return self._graphs.has(self._forward, length) and self._can_replay(length, 0, spans)

    def fill(self, inputs: Tensor, spans: list[Span], states: Tensor | None, counts_layers: bool) -> None:
        length = round_up(len(inputs), self.lengths)
        if states is not None:
            self._states[: len(states)] = states
        self._counts_layers.fill_(counts_layers)
        self._begin_draft(length, inputs, spans)
        self._graphs.run(self._forward, length)
        self.num_replays += 1

    def capture(self) -> None:
        for length in reversed(self.lengths):
            self._begin_draft(length, self._padding[:length], [padding_span(length, self.sizes)])
            self._forward(length)
            self._graphs.capture(self._forward, length, replay=False)

    def _begin_draft(self, length: int, inputs: Tensor, spans: list[Span]) -> None:
        states = self._states[:length]
        self._batch = self._begin(length, inputs, spans, has_decodes=False, wants_hidden=False, states=states)

    def _forward(self, length: int) -> None:
        """The argument only names the graph."""
        self.model.model.forward(self._batch)
