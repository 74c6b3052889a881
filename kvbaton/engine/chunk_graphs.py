"""Forward passes with prefill chunks as CUDA graphs. Launched one by one, a dense model's kernels take the
host about 20 ms, which is more than the GPU needs for a short prompt.

There is a graph for each of a few numbers of lines. Which lines are decodes, and what each chunk attends to,
the kernels read from tables, so one graph serves any mix.
"""

from bisect import bisect_left

import torch
from torch import Tensor

from kvbaton.engine.graphs import Graphs
from kvbaton.engine.sizing import Sizes
from kvbaton.engine.step import padding_inputs
from kvbaton.kernels.interface import Rows, Span
from kvbaton.models.loaded import LoadedModel
from kvbaton.models.model import ForwardBatch, Model

LENGTHS = (16, 32, 64, 128, 192, *range(256, 2048, 128), *range(2048, 4097, 256))
"""Matrix products go by tiles of 128 tokens anyway."""


class ChunkGraphs:
    def __init__(self, target: LoadedModel[Model], rows: Rows, sizes: Sizes) -> None:
        self._target, self._rows, self._sizes = target, rows, sizes
        lengths = sorted({min(length, sizes.step_tokens) for length in LENGTHS})
        self._lengths = [each for each in lengths if target.kernels.can_replay([self._padding_span(each)])]
        self._padding = torch.from_numpy(padding_inputs(self._lengths[-1], sizes)).to(target.kv.device)
        self._inputs = self._padding.clone()
        self._graphs = Graphs()
        self._step: ForwardBatch
        self._hidden: Tensor | None = None

    def takes(self, lines: int, spans: list[Span]) -> bool:
        return lines <= self._lengths[-1] and self._target.kernels.can_replay(self._padded(lines, spans))

    def forward(self, inputs: Tensor, decodes: int, spans: list[Span]) -> Tensor | None:
        """On a decoder, hidden states whose first lines are those of the decodes."""
        length = self._begin(inputs, spans)
        inputs[:decodes] = self._inputs[:decodes]  # As the device has completed them.
        self._graphs.run(self._forward, length)
        return self._hidden

    def warm_up(self) -> None:
        for length in reversed(self._lengths):
            self._forward(self._begin(self._padding[:length], [self._padding_span(length)]))

    def capture(self) -> None:
        """Runs no pass, so that a layer counter stays where it is."""
        for length in reversed(self._lengths):
            self._begin(self._padding[:length], [self._padding_span(length)])
            self._graphs.capture(self._forward, length, replay=False)

    def _begin(self, inputs: Tensor, spans: list[Span]) -> int:
        length, most_decodes = self._length(len(inputs)), self._sizes.lines
        own = torch.cat([inputs, self._padding[len(inputs) : length]], out=self._inputs[:length])
        self._step = self._target.begin(
            0,
            own,
            self._rows,
            self._padded(len(inputs), spans),
            wants_hidden=bool(most_decodes),
            num_hidden_tokens=most_decodes,
            replayed=True,
            counts_layers=True,
        )
        return length

    def _forward(self, length: int) -> None:
        if (hidden := self._target.model.forward(self._step)) is not None:
            if self._hidden is None:
                self._hidden = hidden.new_empty(self._sizes.lines, hidden.shape[1])
            self._hidden[: len(hidden)] = hidden

    def _length(self, lines: int) -> int:
        return self._lengths[bisect_left(self._lengths, lines)]

    def _padded(self, lines: int, spans: list[Span]) -> list[Span]:
        missing = self._length(lines) - lines
        return [*spans, self._padding_span(missing)] if missing else spans

    def _padding_span(self, length: int) -> Span:
        return Span(0, length, [self._sizes.pages] * self._sizes.layout.pages_for(length))
