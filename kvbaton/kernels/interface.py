"""What a device must be able to do. `plain.py` says what each operation means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fabric_lib import LayerCounter


@dataclass(frozen=True)
class Rows:
    """The state of every sequence that decodes. The last row pads batches."""

    table: Tensor
    counts: Tensor
    """[row, token]: twice its count in the output, plus one if it is in the prompt. For PENALIZED rows."""
    bias: Tensor
    """[row, token]. For BIASED rows."""


@dataclass(frozen=True)
class Span:
    """A chunk of a prompt: positions `start` to `end` attend to the KV in `pages`."""

    start: int
    end: int
    pages: list[int]


@dataclass(frozen=True)
class HeadNorms:
    query: Tensor
    key: Tensor
    eps: float


Attend = Callable[[Tensor, Tensor], Tensor]
"""(queries [token, head, dim], a layer's pages) -> [token, head, dim]"""


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns its norm. May overwrite `x`."""

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def rope_store(
        self, qkv: Tensor, norms: HeadNorms | None, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values in their pages, returns the queries."""

    def begin(self, slot: int, decodes: Tensor, rows: Rows, spans: list[Span]) -> Attend:
        """Completes the decodes' inputs from their rows, and plans attention for them and the spans."""

    def sample(
        self, logits: Tensor, decodes: Tensor, rows: Rows, masks: Tensor, filtered: bool, out: Tensor
    ) -> None:
        """Draws a token for each decode, into `out` and into its row. `filtered`: some row has top-k, top-p
        or min-p."""

    def bump(self, counter: LayerCounter) -> None:
        """Adds one, after all work queued so far."""
