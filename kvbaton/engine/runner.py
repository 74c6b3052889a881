"""Turns the scheduler's batches into device work. Only `read` waits for the device."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from kvbaton.engine.graphs import Graphs, ladder
from kvbaton.engine.sample import Sample, padding_state
from kvbaton.engine.sizing import Sizes
from kvbaton.engine.stages import Stages
from kvbaton.engine.stream import Stream
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Span
from kvbaton.scheduler.batch import Batch, Chunk
from kvbaton.scheduler.pipeline import SLOTS

S = TypeVar("S", bound=Sample)


class Runner:
    def __init__(self, stages: Stages, stream: Stream, sizes: Sizes, graphs: bool) -> None:
        self._stages, self._stream, self._layout = stages, stream, sizes.layout
        self._graphs, self._graphed = Graphs(), graphs
        rows, vocab_size = stages.rows.counts.shape[0] - 1, stages.rows.counts.shape[1]
        self._batch_sizes = [0, *ladder(rows)] if graphs and rows else list(range(rows + 1))
        self._padding = np.zeros(columns.INPUT_WIDTH, np.int32)
        self._padding[[columns.ROW, columns.PAGE, columns.MASK]] = rows, sizes.pages, -1
        stream.put(stages.rows.table[rows, : columns.PAGES], padding_state(vocab_size, []))
        self._masked: list[list[int]] = [[] for _ in range(SLOTS)]
        self._waits: dict[int, Callable[[], object]] = {}

    def launch(self, slot: int, batch: Batch[S]) -> None:
        stages, stream, decodes = self._stages, self._stream, batch.decodes
        mirror = stages.slots[slot].inputs
        lines = padded = self._padded(batch)
        inputs = mirror.array
        inputs[:padded] = self._padding
        inputs[: len(decodes), columns.ROW] = [sample.row for sample in decodes]
        inputs[: len(decodes), columns.PAGE_INDEX] = [len(sample.pages) - 1 for sample in decodes]
        inputs[: len(decodes), columns.PAGE] = [sample.pages[-1] for sample in decodes]
        if masked := [line for line, sample in enumerate(decodes) if sample.needs_mask]:
            inputs[masked, columns.MASK] = range(len(masked))
        self._masked[slot] = masked
        spans = []
        for chunk in batch.chunks:
            spans.append(self._fill(inputs[lines:][: chunk.end - chunk.start], chunk))
            lines += chunk.end - chunk.start
        stream.upload(mirror, lines)
        for sample in batch.joins:
            sample.load(stages.rows, stream)
        if batch.copies:
            stream.run(partial(stages.copy_pages, batch.copies))
        if spans:
            stream.run(partial(stages.forward, slot, padded, spans, [each for _, each in self.scored(batch)]))
        else:
            self._run(stages.forward, slot, padded)

    def masks(self, slot: int) -> tuple[list[int], np.ndarray]:
        """The decodes that need a mask, and their bitmasks, to be filled before `finalize`."""
        return self._masked[slot], self._stages.slots[slot].masks.array

    def finalize(self, slot: int, batch: Batch[S]) -> None:
        stages, padded = self._stages, self._padded(batch)
        if self._masked[slot]:
            self._stream.upload(stages.slots[slot].masks, len(self._masked[slot]))
        if padded:
            self._run(stages.sample, slot, padded, any(sample.sampling.filtered for sample in batch.decodes))
        if any(sample.sampling.logprobs is not None for sample in batch.decodes):
            self._run(stages.logprobs, slot, padded)
        lines = max((lines.stop for _, lines in self.scored(batch)), default=padded)
        self._waits[slot] = self._stream.download(stages.slots[slot].results, lines)

    def read(self, slot: int) -> np.ndarray:
        """The step's results, valid until the slot is finalized again."""
        self._waits.pop(slot)()
        return self._stages.slots[slot].results.array

    def scored(self, batch: Batch[S]) -> Iterator[tuple[Chunk[S], range]]:
        """The chunks that want prompt logprobs, with their lines in the results."""
        line = self._padded(batch)
        for chunk in batch.chunks:
            lines = range(line, line + chunk.end - chunk.start)
            if chunk.sequence.scores_prompt:
                yield chunk, lines
            line = lines.stop

    def warm_up(self, chunk_lengths: list[int]) -> None:
        """Runs every kernel on the padding page, and captures the graphs, so that no request waits for it."""
        stages, page = self._stages, int(self._padding[columns.PAGE])
        sizes = self._batch_sizes[1:] if self._graphed else self._batch_sizes[1:2]
        kinds: list[tuple[Callable[..., None], tuple[bool, ...]]] = [
            (stages.forward, ()),
            (stages.sample, (False,)),
            (stages.sample, (True,)),
            (stages.logprobs, ()),
        ]
        for slot, buffers in enumerate(stages.slots):
            buffers.inputs.array[:] = self._padding
            buffers.inputs.array[:, columns.PLACE] = page * self._layout.page_size
            self._stream.upload(buffers.inputs, len(buffers.inputs.array))
            for length in () if slot else chunk_lengths:
                span = Span(0, length, [page] * self._layout.pages_for(length))
                self._stream.run(partial(stages.forward, slot, 0, [span], [range(1)] if sizes else []))
            # Largest first, so that the others fit in its scratch memory.
            for size, (stage, options) in itertools.product(reversed(sizes), kinds):
                if not slot:
                    self._run(stage, slot, size, *options)
                if self._graphed:
                    self._graphs.capture(stage, slot, size, *options)
            self._stream.download(buffers.results, 0)()

    def _padded(self, batch: Batch[S]) -> int:
        return self._batch_sizes[bisect_left(self._batch_sizes, len(batch.decodes))]

    def _run(self, stage: Callable[..., None], *arguments: object) -> None:
        self._stream.run(partial(self._graphs.run, stage, *arguments))

    def _fill(self, inputs: np.ndarray, chunk: Chunk[S]) -> Span:
        size, sample = self._layout.page_size, chunk.sequence
        span = Span(chunk.start, chunk.end, sample.pages[: self._layout.pages_for(chunk.end)])
        tokens, positions = (
            np.array(sample.tokens[chunk.start : chunk.end + 1]),
            np.arange(chunk.start, chunk.end),
        )
        inputs[:, columns.TOKEN], inputs[:, columns.NEXT_TOKEN] = tokens[:-1], tokens[1:]
        inputs[:, columns.POSITION] = positions
        inputs[:, columns.PLACE] = np.array(span.pages)[positions // size] * size + positions % size
        return span
