"""The device's work in a step. A stage reads and writes fixed buffers only, so a graph can replay it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from kvbaton.engine.sizing import Sizes
from kvbaton.engine.stream import Mirror
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Kernels, Rows, Span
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


class Stages:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        kv: Tensor,
        sizes: Sizes,
        dtype: torch.dtype,
        vocab_size: int,
        rows: int,
    ) -> None:
        """`rows` is how many sequences can decode at once: none on a prefiller."""
        self._model, self._kernels, self._cos_sin = (
            model,
            kernels,
            model.cos_sin(sizes.max_model_len).to(kv.device),
        )
        self._kv, self._layers = kv, list(kv)
        device = kv.device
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

    def forward(
        self, slot: int, decodes: int, spans: Sequence[Span] = (), scored: Sequence[range] = ()
    ) -> None:
        """`scored` are lines of prompt tokens that want the logprobs of their successors."""
        buffers = self.slots[slot]
        inputs = buffers.inputs.device[: decodes + sum(span.end - span.start for span in spans)]
        with self._busy():
            attend = self._kernels.begin(slot, inputs[:decodes], self.rows, list(spans))
            wanted = bool(decodes or scored)
            hidden = self._model.forward(
                Pass(
                    self._kernels,
                    inputs,
                    self._layers,
                    attend,
                    self.layer_done,
                    wanted,
                    len(inputs),
                    self._cos_sin,
                )
            )
            if hidden is None:
                return
            for lines in scored:
                for start in lines[:: len(self._logits)]:
                    part = slice(start, min(start + len(self._logits), lines.stop))
                    targets = inputs[part, columns.NEXT_TOKEN]
                    _score(self._project(hidden[part]), targets, buffers.results.device[part])
            self._project(hidden[:decodes])

    def sample(self, slot: int, decodes: int, filtered: bool) -> None:
        buffers = self.slots[slot]
        inputs, masks, results = buffers.inputs.device[:decodes], buffers.masks.device, buffers.results.device
        with self._busy():
            self._kernels.sample(self._logits[:decodes], inputs, self.rows, masks, filtered, results)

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
