"""A model on its device, with its kernels and its KV pages."""

from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

from kvbaton.kernels.interface import Kernels, Rows, Span
from kvbaton.models.model import Model, Pass

M = TypeVar("M", bound=Model)


class Resident(Generic[M]):
    def __init__(self, model: M, kernels: Kernels, kv: Tensor, positions: int) -> None:
        self.model, self.kernels, self.kv = model, kernels, kv
        self.layer_done: Callable[[], None] = lambda: None
        self._layers = list(kv)
        self._cos_sin = model.cos_sin(positions).to(kv.device)

    def begin(
        self,
        slot: int,
        inputs: Tensor,
        rows: Rows,
        spans: list[Span],
        *,
        wants_hidden: bool,
        wanted_lines: int = 0,
        most_lines: int = 0,
        taps: tuple[int, ...] = (),
        states: Tensor | None = None,
        replayed: bool = False,
    ) -> Pass:
        """The lines of `inputs` before those of the spans are decodes."""
        decodes = len(inputs) - sum(span.end - span.start for span in spans)
        return Pass(
            kernels=self.kernels,
            inputs=inputs,
            kv=self._layers,
            attend=self.kernels.begin(slot, inputs[:decodes], rows, spans, replayed),
            layer_done=self.layer_done,
            wants_hidden=wants_hidden,
            most_lines=most_lines or len(inputs),
            cos_sin=self._cos_sin,
            taps=taps,
            states=states,
            wanted_lines=wanted_lines,
        )
