"""Puts steps on one rank's device. Only `read` waits for it."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kvbaton.core.sizes import Sizes
from kvbaton.engine.custom_logprobs import CustomLogprobs
from kvbaton.engine.graphs import Graphs
from kvbaton.engine.row import RowLoad
from kvbaton.engine.stages import Stages
from kvbaton.engine.step import Prefill, Step, padding_inputs, padding_span
from kvbaton.kernels import columns
from kvbaton.kernels.stream import Stream
from kvbaton.lora.cache import DeviceLoras
from kvbaton.multimodal.encoder_cache import EncoderCache


@dataclass
class ModelRunner:
    stages: Stages
    stream: Stream
    sizes: Sizes
    loras: DeviceLoras | None
    encoder_cache: EncoderCache | None
    _graphs: Graphs = field(default_factory=Graphs)
    _steps: dict[int, Step] = field(default_factory=dict)
    _downloads: dict[int, tuple[Callable[[], object], int]] = field(default_factory=dict)
    """By buffer: what waits for its results, and how many rows those have."""
    _num_replays: int = 0

    @property
    def num_graph_steps(self) -> int:
        return self._num_replays + (self.stages.chunk_graphs.num_replays if self.stages.chunk_graphs else 0)

    def launch(self, buffer: int, step: Step) -> None:
        stages, stream = self.stages, self.stream
        self._steps[buffer] = step
        stream.upload(stages.buffers[buffer].inputs, step.inputs)
        for load in step.loads:
            load.put(stages.rows, stream)
        for slot, words in step.loras.items():
            assert self.loras
            stream.put(self.loras.arriving, words)
            stream.run(partial(self.loras.fill, slot))
        if step.images:
            assert self.encoder_cache
            self.encoder_cache.run(step.images, stream)
        if step.awaited_load:
            stream.run(partial(stages.await_load, step.awaited_load))
        if step.copies:
            stream.run(partial(stages.copy_pages, step.copies))
        for snapshot in step.row_snapshots:
            stream.run(partial(stages.snapshot_row, snapshot))
        if step.prefill:
            stream.run(partial(stages.forward, buffer, step.num_decode_tokens, step.prefill))
        else:
            self._run(stages.forward, buffer, step.num_decode_tokens)
            self._num_replays += self._graphs.has(stages.forward, buffer, step.num_decode_tokens)
        if step.draft_spans:
            counts_layers = bool(step.prefill and step.prefill.counts_layers)
            stream.run(partial(stages.fill, buffer, step.num_decode_tokens, step.draft_spans, counts_layers))

    def finalize(self, buffer: int, masks: np.ndarray | None) -> None:
        stages, step = self.stages, self._steps.pop(buffer)
        num_tokens = step.num_decode_tokens
        if masks is not None:
            self.stream.upload(stages.buffers[buffer].masks, masks)
        customs = [CustomLogprobs(stages, buffer, step, mode) for mode in step.custom_logprobs]
        for custom in customs:
            self.stream.put(custom.on_device, custom.wanted)
            self.stream.run(custom.score)
        if num_tokens:
            self._run(stages.sample, buffer, num_tokens, step.query_len, step.filtered)
        if step.wants_logprobs:
            self._run(stages.logprobs, buffer, num_tokens)
        for custom in customs:
            self.stream.run(custom.report)
        if num_tokens and self._proposes(step.num_drafts):
            self._run(stages.propose, buffer, num_tokens, step.query_len, step.num_drafts, step.filtered)
        if step.prefill and step.prefill.scored:
            _, num_tokens = step.prefill.scored[-1]
        self._downloads[buffer] = self.stream.download(stages.buffers[buffer].results, num_tokens), num_tokens

    def read(self, buffer: int) -> np.ndarray:
        """The step's results, valid until the buffer is finalized again."""
        wait, num_tokens = self._downloads.pop(buffer)
        wait()
        return self.stages.buffers[buffer].results.array[:num_tokens]

    def warm_up(self, *, chunks: bool = True) -> None:
        """Runs every kernel on the padding page, and captures the graphs, so that no request waits for it."""
        stages, stream, sizes = self.stages, self.stream, self.sizes
        RowLoad.padding(sizes.max_num_seqs, sizes.vocab_size, []).put(stages.rows, stream)

        def settle() -> None:
            """What a commit does for a step: after it, the pinned buffers may be written again."""
            stream.download(stages.buffers[0].results, 0)()

        settle()
        if sizes.use_graphs:
            gc.collect()  # Another engine's graphs must not be destroyed in the middle of a capture.
        for buffer, tables in enumerate(stages.buffers):
            is_first = buffer == 0  # Only graphs differ by buffer.
            inputs = padding_inputs(len(tables.inputs.array), sizes)
            inputs[:, columns.TOKEN] = np.arange(len(inputs)) % sizes.vocab_size  # To reach all experts.
            stream.upload(tables.inputs, inputs)
            for length in self._chunk_lengths() if chunks and is_first else ():
                spans = [padding_span(length, sizes)]
                prefill = Prefill(
                    spans=spans, scored=[(0, 1)], dp_max_tokens=length, wants_hidden=True, dp_has_chunks=True
                )
                stream.run(partial(stages.forward, buffer, 0, prefill))
                if sizes.has_draft_kv:
                    stream.run(partial(stages.fill, buffer, 0, spans, counts_layers=False))
                settle()
            for stage, *arguments in self._steady_stages():
                if is_first:
                    self._run(stage, buffer, *arguments)
                if sizes.use_graphs:
                    self._graphs.capture(stage, buffer, *arguments)
            settle()

    def _chunk_lengths(self) -> list[int]:
        """A GPU's kernel is loaded at its first use, and picked by the number of tokens. Some FP8 projections
        have one that serves only lengths between 256 and 512."""
        most = self.sizes.max_num_batched_tokens
        lengths = sorted({min(384, most), most, *(2**power for power in range(most.bit_length()))})
        return lengths[::-1] if self.stages.target.device.type == "cuda" else lengths[:2]

    def _steady_stages(self) -> list[tuple[Any, ...]]:
        """The stages of steps that verify as many drafts as they make, with their arguments. The largest come
        first, so that the others fit in their scratch memory."""
        stages, sizes = self.stages, self.sizes
        counts = sizes.batch_sizes[1:] if sizes.use_graphs else sizes.batch_sizes[1:2]
        shapes = [(count * (1 + drafts), drafts) for count in counts for drafts in sizes.draft_lengths]
        found: list[tuple[Any, ...]] = []
        for num_tokens, num_drafts in sorted(shapes, reverse=True):
            if num_tokens > sizes.max_decode_tokens:
                continue
            found.append((stages.forward, num_tokens))
            for filtered in (False, True):
                found.append((stages.sample, num_tokens, 1 + num_drafts, filtered))
                if self._proposes(num_drafts):
                    found.append((stages.propose, num_tokens, 1 + num_drafts, num_drafts, filtered))
            found.append((stages.logprobs, num_tokens))
        return list(dict.fromkeys(found))

    def _proposes(self, num_drafts: int) -> bool:
        drafter = self.stages.drafter
        return drafter is not None and bool(num_drafts or not drafter.rests)

    def _run(self, stage: Callable[..., None], *arguments: object) -> None:
        self.stream.run(partial(self._graphs.run, stage, *arguments))
