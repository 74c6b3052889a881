"""Forward passes with prefill chunks as CUDA graphs. Launched one by one, a dense model's kernels take the
host about 20 ms, which is more than the GPU needs for a short prompt.

The kernels read from tables which tokens are decodes and what each chunk attends to, so a graph serves any
mix of its length. There are two for each length. The one for peers counts its layers and stops at the last
layer's KV. The local one counts nothing, and goes on to the decodes' hidden states.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvbaton.core.sizes import CHUNK_LENGTHS, Sizes, round_up
from kvbaton.engine.graphs import Graphs
from kvbaton.engine.step import Prefill, padding_inputs, padding_span
from kvbaton.kernels.kv_interface import Rows, Span
from kvbaton.models.loaded import LoadedModel
from kvbaton.models.model import ForwardBatch, Model


def graph_lengths(target: LoadedModel[Any], sizes: Sizes) -> list[int]:
    lengths = sorted({min(length, sizes.max_num_batched_tokens) for length in CHUNK_LENGTHS})
    return [each for each in lengths if target.can_replay([padding_span(each, sizes)])]


class ChunkGraphs:
    def __init__(self, target: LoadedModel[Model], rows: Rows, sizes: Sizes) -> None:
        self._target = target
        self._rows = rows
        self._sizes = sizes
        self.lengths = graph_lengths(target, sizes)
        self._padding = torch.from_numpy(padding_inputs(self.lengths[-1], sizes)).to(target.device)
        self._inputs = self._padding.clone()
        self._graphs = Graphs()
        self._captured: set[bool] = set()
        """The values of `for_peer` that have graphs."""
        self._batch: ForwardBatch
        self._hidden: Tensor | None = None
        self.num_replays = 0

    def takes(self, num_tokens: int, prefill: Prefill) -> bool:
        if not prefill.spans or prefill.scored or _is_for_peer(prefill) not in self._captured:
            return False
        fits = num_tokens <= self.lengths[-1]
        return fits and self._target.can_replay(self._padded(num_tokens, prefill.spans))

    def forward(self, inputs: Tensor, num_decode_tokens: int, prefill: Prefill) -> Tensor | None:
        """Returns hidden states, of which the first are those of the decodes."""
        for_peer = _is_for_peer(prefill)
        length = self._begin(inputs, prefill.spans, for_peer, counts_layers=for_peer)
        inputs[:num_decode_tokens] = self._inputs[:num_decode_tokens]  # As the device has completed them.
        self._graphs.run(self._forward, length, for_peer)
        self.num_replays += 1
        if prefill.counts_layers and not for_peer:  # A peer's chunk beside decodes: its layers go at the end.
            for _ in range(self._target.num_kv_layers):
                self._target.layer_done()
        return self._hidden

    def capture(self, *, only_for_peers: bool) -> None:
        """Leaves the layer counter alone, since warming up counts nothing and capturing runs nothing."""
        for for_peer in (True,) if only_for_peers else (False, True):
            for length in reversed(self.lengths):
                spans = [padding_span(length, self._sizes)]
                self._begin(self._padding[:length], spans, for_peer, counts_layers=False)
                self._forward(length, for_peer)
                self._begin(self._padding[:length], spans, for_peer, counts_layers=for_peer)
                self._graphs.capture(self._forward, length, for_peer, replay=False)
            self._captured.add(for_peer)

    def _begin(self, inputs: Tensor, spans: list[Span], for_peer: bool, counts_layers: bool) -> int:
        length = round_up(len(inputs), self.lengths)
        padded = torch.cat([inputs, self._padding[len(inputs) : length]], out=self._inputs[:length])
        # With only the padding row in the table, the graph leaves out decode attention.
        rows = replace(self._rows, table=self._rows.table[-1:]) if for_peer else self._rows
        self._batch = self._target.begin(
            0,
            padded,
            rows,
            self._padded(len(inputs), spans),
            wants_hidden=not for_peer,
            num_hidden_tokens=self._sizes.max_decode_tokens,
            replayed=True,
            counts_layers=counts_layers,
        )
        return length

    def _forward(self, length: int, for_peer: bool) -> None:
        """The arguments only name the graph."""
        if (hidden := self._target.model.forward(self._batch)) is not None:
            if self._hidden is None:
                self._hidden = hidden.new_empty(self._sizes.max_decode_tokens, hidden.shape[1])
            self._hidden[: len(hidden)] = hidden

    def _padded(self, num_tokens: int, spans: list[Span]) -> list[Span]:
        missing = round_up(num_tokens, self.lengths) - num_tokens
        return [*spans, padding_span(missing, self._sizes)] if missing else spans


def _is_for_peer(prefill: Prefill) -> bool:
    return prefill.counts_layers and not prefill.wants_hidden
