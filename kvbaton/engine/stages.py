"""The device's work in a step. A stage reads and writes fixed buffers only, so a graph can replay it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvbaton.engine.sizing import Sizes
from kvbaton.engine.stream import Mirror
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Kernels, Rows, Span
from kvbaton.models.collectives import Collectives
from kvbaton.models.model import Model, Pass
from kvbaton.sampling import MAX_LOGPROBS
from kvbaton.scheduler.pipeline import SLOTS


class Clock(Protocol):
    def resume(self) -> None: ...

    def pause(self) -> None: ...

    def seconds(self) -> float: ...


class Slot:
    """What the host and the device exchange for one step."""

    def __init__(self, lines: int, rows: int, vocab_size: int, device: torch.device) -> None:
        self.inputs = Mirror(lines, columns.INPUT_WIDTH, device)
        self.masks = Mirror(rows, -(-vocab_size // 32), device)
        self.results = Mirror(lines, columns.RESULT_WIDTH, device)


@dataclass(frozen=True)
class Chunks:
    """What makes a forward pass more than a replay of decodes."""

    spans: list[Span]
    scored: list[range]
    """Lines of prompt tokens that want the logprobs of their successors."""
    most_lines: int
    wants_hidden: bool


class Stages:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        collectives: Collectives,
        kv: Tensor,
        sizes: Sizes,
        dtype: torch.dtype,
    ) -> None:
        self._model, self._kernels, self._collectives = model, kernels, collectives
        device, rows, vocab_size = kv.device, sizes.rows, sizes.vocab_size
        self._kv, self._layers = kv, list(kv)
        self._cos_sin = model.cos_sin(sizes.max_model_len).to(device)
        width = columns.PAGES + sizes.layout.pages_for(sizes.max_model_len)
        self.rows = Rows(
            torch.zeros(rows + 1, width, dtype=torch.int32, device=device),
            torch.empty(rows + 1, vocab_size, dtype=torch.int32, device=device),
            torch.empty(rows + 1, vocab_size, dtype=torch.float32, device=device),
        )
        self.slots = [Slot(sizes.step_tokens + rows, rows, vocab_size, device) for _ in range(SLOTS)]
        # One for both slots: a step is sampled before the next one's forward pass runs.
        self._logits = torch.empty(rows, vocab_size, dtype=dtype, device=device)
        self.layer_done: Callable[[], None] = lambda: None
        self.idle_clock: Clock | None = None

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            self._kv[:, target] = self._kv[:, source]

    def forward(self, slot: int, decodes: int, chunks: Chunks | None = None) -> None:
        buffers, chunks = self.slots[slot], chunks or Chunks([], [], decodes, wants_hidden=True)
        inputs = buffers.inputs.device[: decodes + sum(span.end - span.start for span in chunks.spans)]
        with self._busy():
            step = Pass(
                kernels=self._kernels,
                inputs=inputs,
                kv=self._layers,
                attend=self._kernels.begin(slot, inputs[:decodes], self.rows, chunks.spans),
                layer_done=self.layer_done,
                wants_hidden=chunks.wants_hidden,
                most_lines=chunks.most_lines,
                cos_sin=self._cos_sin,
            )
            if (hidden := self._model.forward(step)) is None:
                return
            for lines in chunks.scored:
                for start in lines[:: len(self._logits)]:
                    part = slice(start, min(start + len(self._logits), lines.stop))
                    targets = inputs[part, columns.NEXT_TOKEN]
                    _score(self._project(hidden[part]), targets, buffers.results.device[part])
            if decodes:
                self._project(hidden[:decodes])

    def sample(self, slot: int, decodes: int, filtered: bool) -> None:
        """A group's leader draws the tokens, and hands them to the other ranks on the device."""
        buffers, shard, table = self.slots[slot], self._collectives.shard, self.rows.table
        inputs, masks, results = buffers.inputs.device[:decodes], buffers.masks.device, buffers.results.device
        with self._busy():
            if not shard.tp_rank:
                self._kernels.sample(self._logits[:decodes], inputs, self.rows, masks, filtered, results)
            if shard.tp > 1:
                tokens = self._collectives.broadcast(results[:decodes, columns.SAMPLED].clamp(min=0))
                if shard.tp_rank:
                    rows = inputs[:, columns.ROW]
                    table[rows, columns.LAST_TOKEN] = tokens
                    table[rows, columns.LENGTH] += table[rows, columns.STRIDE]

    def logprobs(self, slot: int, decodes: int) -> None:
        results = self.slots[slot].results.device[:decodes]
        with self._busy():
            _score(self._logits[:decodes], results[:, columns.SAMPLED].clamp(min=0), results)

    def _project(self, hidden: Tensor) -> Tensor:
        self._model.logits(hidden, logits := self._logits[: len(hidden)])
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
