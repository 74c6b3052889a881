"""Puts steps on one rank's device. Only `read` waits for it."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kvbaton.engine.graphs import Graphs
from kvbaton.engine.row import Load
from kvbaton.engine.sizing import Sizes
from kvbaton.engine.stages import Chunks, Stages
from kvbaton.engine.step import Step, padding_inputs
from kvbaton.kernels.interface import Span
from kvbaton.kernels.stream import Stream
from kvbaton.lora.cache import DeviceLoras
from kvbaton.multimodal.encoder_cache import EncoderCache


class Runner:
    def __init__(
        self,
        stages: Stages,
        stream: Stream,
        sizes: Sizes,
        adapters: DeviceLoras | None,
        gallery: EncoderCache | None,
    ) -> None:
        self._stages, self._stream, self._sizes = stages, stream, sizes
        self._adapters, self._gallery, self._graphs = adapters, gallery, Graphs()
        self._steps: dict[int, Step] = {}
        self._waits: dict[int, tuple[Callable[[], object], int]] = {}

    def launch(self, slot: int, step: Step) -> None:
        stages, stream = self._stages, self._stream
        self._steps[slot] = step
        stream.upload(stages.slots[slot].inputs, step.inputs)
        for load in step.loads:
            load.put(stages.rows, stream)
        for place, words in step.adapters.items():
            assert self._adapters
            stream.put(self._adapters.arriving, words)
            stream.run(partial(self._adapters.fill, place))
        if self._gallery:
            self._gallery.add(step.tiles, stream)
        if step.copies:
            stream.run(partial(stages.copy_pages, step.copies))
        if step.replays:
            self._run(stages.forward, slot, step.decodes)
        else:
            scored = [range(*lines) for lines in step.scored if lines]
            chunks = Chunks(step.spans, scored, step.dp_max_tokens, step.wants_hidden)
            stream.run(partial(stages.forward, slot, step.decodes, chunks))
        if self._sizes.draft and (spans := step.spans + step.arrears):
            stream.run(partial(stages.fill, slot, step.decodes, spans))

    def finalize(self, slot: int, masks: np.ndarray | None) -> None:
        stages, step = self._stages, self._steps.pop(slot)
        if masks is not None:
            self._stream.upload(stages.slots[slot].masks, masks)
        if step.decodes:
            self._run(stages.sample, slot, step.decodes, step.width, step.filtered)
        if step.logprobs:
            self._run(stages.logprobs, slot, step.decodes)
        if step.decodes and self._proposes(step.drafts):
            self._run(stages.propose, slot, step.decodes, step.width, step.drafts, step.filtered)
        lines = max((lines[1] for lines in step.scored if lines), default=step.decodes)
        self._waits[slot] = self._stream.download(stages.slots[slot].results, lines), lines

    def read(self, slot: int) -> np.ndarray:
        """The step's results, valid until the slot is finalized again."""
        wait, lines = self._waits.pop(slot)
        wait()
        return self._stages.slots[slot].results.array[:lines]

    def warm_up(self, chunk_lengths: list[int]) -> None:
        """Runs every kernel on the padding page, and captures the graphs, so that no request waits for it."""
        stages, stream, sizes = self._stages, self._stream, self._sizes
        Load.padding(sizes.rows, sizes.vocab_size, []).put(stages.rows, stream)

        def settle() -> None:
            """What a commit does for a step: after it, a slot's pinned buffers may be written again."""
            stream.download(stages.slots[0].results, 0)()

        settle()
        if sizes.graphs:
            gc.collect()  # Another engine's graphs must not be destroyed in the middle of a capture.
        for slot, buffers in enumerate(stages.slots):
            stream.upload(buffers.inputs, padding_inputs(len(buffers.inputs.array), sizes))
            for length in () if slot else chunk_lengths:
                span = Span(0, length, [sizes.pages] * sizes.layout.pages_for(length))
                chunks = Chunks([span], [range(1)] if sizes.rows else [], length, bool(sizes.rows))
                stream.run(partial(stages.forward, slot, 0, chunks))
                if sizes.draft:
                    stream.run(partial(stages.fill, slot, 0, [span]))
                settle()
            for stage, *arguments in self._steady_stages():
                if not slot:
                    self._run(stage, slot, *arguments)
                if sizes.graphs:
                    self._graphs.capture(stage, slot, *arguments)
            settle()

    def _steady_stages(self) -> list[tuple[Any, ...]]:
        """Those of steps that verify as many drafts as they make. A step that changes the number has no graph
        for its drafts. Largest first, so that the others fit in its scratch memory."""
        stages, sizes = self._stages, self._sizes
        counts = sizes.batch_sizes[1:] if sizes.graphs else sizes.batch_sizes[1:2]
        shapes = [(count * (1 + drafts), drafts) for count in counts for drafts in sizes.draft_lengths]
        found: list[tuple[Any, ...]] = []
        for lines, drafts in sorted((shape for shape in shapes if shape[0] <= sizes.lines), reverse=True):
            found.append((stages.forward, lines))
            for filtered in (False, True):
                found.append((stages.sample, lines, 1 + drafts, filtered))
                if self._proposes(drafts):
                    found.append((stages.propose, lines, 1 + drafts, drafts, filtered))
            found.append((stages.logprobs, lines))
        return list(dict.fromkeys(found))

    def _proposes(self, drafts: int) -> bool:
        drafter = self._stages.drafter
        return drafter is not None and bool(drafts or not drafter.rests)

    def _run(self, stage: Callable[..., None], *arguments: object) -> None:
        self._stream.run(partial(self._graphs.run, stage, *arguments))
