"""The device's work in a step. A stage reads and writes fixed buffers only, so a graph can replay it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvbaton.core.config import NUM_BUFFERS
from kvbaton.core.sampling import MAX_LOGPROBS
from kvbaton.engine.chunk_graphs import ChunkGraphs
from kvbaton.engine.sizing import Sizes
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Rows, Span
from kvbaton.kernels.stream import Mirror
from kvbaton.models.collectives import Collectives
from kvbaton.models.loaded import LoadedModel
from kvbaton.models.model import Model
from kvbaton.spec_decode.drafters import Drafter, Round


class Clock(Protocol):
    def resume(self) -> None: ...

    def pause(self) -> None: ...

    def seconds(self) -> float: ...


class Slot:
    """What the host and the device exchange for one step."""

    def __init__(self, lines: int, decodes: int, vocab_size: int, device: torch.device) -> None:
        self.inputs = Mirror(lines, columns.INPUT_WIDTH, device)
        self.masks = Mirror(decodes, -(-vocab_size // 32), device)
        self.results = Mirror(lines, columns.RESULT_WIDTH, device)


@dataclass(frozen=True)
class Chunks:
    """What makes a forward pass more than a replay of decodes."""

    spans: list[Span]
    scored: list[range]
    """Lines of prompt tokens that want the logprobs of their successors."""
    dp_max_tokens: int
    wants_hidden: bool


class Stages:
    def __init__(
        self,
        target: LoadedModel[Model],
        drafter: Drafter | None,
        pools: list[Tensor],
        collectives: Collectives,
        sizes: Sizes,
        dtype: torch.dtype,
    ) -> None:
        self.target, self.drafter, self._pools, self._collectives = target, drafter, pools, collectives
        device, rows, lines, vocab_size = target.kv.device, sizes.rows, sizes.lines, sizes.vocab_size
        width = columns.PAGES + sizes.layout.pages_for(sizes.max_model_len)
        table = torch.zeros(rows + 1, width, dtype=torch.int32, device=device)
        self.rows = Rows(
            table,
            table.new_empty(rows + 1, vocab_size),
            table.new_empty(rows + 1, vocab_size, dtype=torch.float32),
            table.new_zeros(rows + 1, sizes.max_model_len) if sizes.keeps_history else None,
        )
        self.slots = [Slot(sizes.step_tokens + lines, lines, vocab_size, device) for _ in range(NUM_BUFFERS)]
        # One for both slots: a step is sampled before the next one's forward pass runs.
        self._logits = torch.empty(lines, vocab_size, dtype=dtype, device=device)
        self.idle_clock: Clock | None = None
        self.chunk_graphs: ChunkGraphs | None = None

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        for pool in self._pools:
            for source, target in copies:
                pool[:, target] = pool[:, source]

    def forward(self, slot: int, decodes: int, chunks: Chunks | None = None) -> None:
        buffers, chunks = self.slots[slot], chunks or Chunks([], [], decodes, wants_hidden=True)
        inputs = buffers.inputs.device[: decodes + sum(span.end - span.start for span in chunks.spans)]
        with self._busy():
            if (hidden := self._hidden(slot, inputs, decodes, chunks)) is None:
                return
            for lines in chunks.scored:
                for start in lines[:: len(self._logits)]:
                    part = slice(start, min(start + len(self._logits), lines.stop))
                    targets = inputs[part, columns.NEXT_TOKEN]
                    _score(self._project(hidden[part]), targets, buffers.results.device[part])
            if decodes:
                self._project(hidden[:decodes])

    def fill(self, slot: int, decodes: int, spans: list[Span]) -> None:
        """The draft's KV for the spans, whose lines follow those of the decodes."""
        assert self.drafter
        inputs = self.slots[slot].inputs.device[decodes:][: sum(span.end - span.start for span in spans)]
        with self._busy():
            self.drafter.fill(slot, inputs, self.rows, spans)

    def sample(self, slot: int, decodes: int, width: int, filtered: bool) -> None:
        """A group's leader draws the tokens, and hands them to the other ranks on the device."""
        buffers, shard, kernels = self.slots[slot], self._collectives.shard, self.target.kernels
        inputs, masks, results = buffers.inputs.device[:decodes], buffers.masks.device, buffers.results.device
        with self._busy():
            if not shard.tp_rank:
                kernels.draw(self._logits[:decodes], inputs, self.rows, masks, filtered, results)
            if shard.tp > 1:
                drawn = results[:decodes, columns.SAMPLED]
                drawn.copy_(self._collectives.broadcast(drawn.clone(memory_format=torch.contiguous_format)))
            kernels.accept(inputs, width, self.rows, results)

    def propose(self, slot: int, decodes: int, width: int, drafts: int, filtered: bool) -> None:
        assert self.drafter
        buffers = self.slots[slot]
        inputs, results = (
            each.device[:decodes].unflatten(0, (-1, width)) for each in (buffers.inputs, buffers.results)
        )
        with self._busy():
            self.drafter.propose(Round(slot, inputs, results, self.rows, drafts, filtered))

    def logprobs(self, slot: int, decodes: int) -> None:
        results = self.slots[slot].results.device[:decodes]
        with self._busy():
            _score(self._logits[:decodes], results[:, columns.SAMPLED].clamp(min=0), results)

    def _hidden(self, slot: int, inputs: Tensor, decodes: int, chunks: Chunks) -> Tensor | None:
        graphs, drafter = self.chunk_graphs, self.drafter or Drafter
        if graphs and chunks.spans and not chunks.scored and graphs.takes(len(inputs), chunks.spans):
            return graphs.forward(inputs, decodes, chunks.spans)
        step = self.target.begin(
            slot,
            inputs,
            self.rows,
            chunks.spans,
            wants_hidden=chunks.wants_hidden or drafter.needs_hidden,
            num_hidden_tokens=0 if chunks.scored or self.drafter else decodes,
            dp_max_tokens=chunks.dp_max_tokens,
            taps=drafter.reads,
            counts_layers=True,
        )
        hidden = self.target.model.forward(step)
        if self.drafter:
            self.drafter.see(step, hidden, decodes)
        return hidden

    def _project(self, hidden: Tensor) -> Tensor:
        self.target.model.logits(self.target.kernels, hidden, logits := self._logits[: len(hidden)])
        return logits

    @contextmanager
    def _busy(self) -> Iterator[None]:
        if self.idle_clock:
            self.idle_clock.resume()
        yield
        if self.idle_clock:
            self.idle_clock.pause()


def _score(logits: Tensor, tokens: Tensor, results: Tensor) -> None:
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    count = min(MAX_LOGPROBS, logits.shape[1])
    top, real = logprobs.topk(count), results.view(torch.float32)
    real[:, columns.LOGPROB] = logprobs.gather(1, tokens[:, None].long())[:, 0]
    results[:, columns.TOP_IDS :][:, :count] = top.indices
    real[:, columns.TOP_LOGPROBS :][:, :count] = top.values
