"""What a device must be able to do. `plain.py` says what each operation means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fabric_lib import LayerCounter
from kvbaton.models.config import Mixture

LATENT_NORM_EPS = 1e-6
"""DeepSeek's norms inside attention do not follow `rms_norm_eps`."""


@dataclass(frozen=True)
class Rows:
    """The state of every sequence that decodes. The last row pads batches."""

    table: Tensor
    counts: Tensor
    """[row, token]: twice its count in the output, plus one if it is in the prompt. For PENALIZED rows."""
    bias: Tensor
    """[row, token]. For BIASED rows."""
    history: Tensor | None = None
    """[row, position]: all of its tokens, for the drafter that looks them up."""


@dataclass(frozen=True)
class Span:
    """A chunk of a prompt: positions `start` to `end` attend to the KV in `pages`."""

    start: int
    end: int
    pages: list[int]


def num_tokens(spans: list[Span]) -> int:
    return sum(span.end - span.start for span in spans)


@dataclass(frozen=True)
class HeadNorms:
    query: Tensor
    key: Tensor
    eps: float


@dataclass(frozen=True)
class Matrix:
    values: Tensor
    """[output, input], or a stack of those."""
    scales: Tensor | None = None
    """If the values are FP8, which is never on a CPU: what each block is multiplied by, in float32."""


@dataclass(frozen=True)
class LowRank:
    """The second halves of all adapters' terms, for projections that are computed together."""

    b: Tensor
    """[output, slot x rank]"""
    sizes: list[int]
    """Each projection's outputs. Those after the first are equal."""
    rank: int


@dataclass(frozen=True)
class Experts:
    """A layer's router, and the experts from `first` on, or slices of them."""

    mixture: Mixture
    router: Tensor
    bias: Tensor | None
    """None: scores are a softmax. Otherwise they are sigmoids, and this is added to them for the choice."""
    first: int
    gate_up: Matrix
    down: Matrix


Attend = Callable[[Tensor, Tensor], Tensor]
"""(queries [token, head, dim], a layer's pages) -> [token, head, dim]. A latent's value is its key, less the
rotary part. Given fewer queries than the step has lines, it attends for the decodes alone."""


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns its norm. May overwrite `x`."""

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor: ...

    def gated_linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """`silu_mul` of `linear`."""

    def add_low_rank(self, y: Tensor, shrunk: Tensor, terms: LowRank, inputs: Tensor, gated: bool) -> Tensor:
        """The first outputs of `y`, plus B times what each token's own adapter gave in `shrunk` [token,
        projection x slot x rank]. If `gated`, `silu_mul` of that."""

    def mix_experts(self, x: Tensor, experts: Experts) -> Tensor:
        """For each token, the weighted sum of those of its chosen experts that are here."""

    def rope_store(
        self, qkv: Tensor, norms: HeadNorms | None, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values in their pages, returns the queries."""

    def latent_store(
        self, rotary: Tensor, latent: Tensor, norm: Tensor, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        """Norms each latent, rotates the key at its end, and stores both. Returns queries that end in the
        rotated `rotary` [token, head, dim], with the part that meets the latent left to be filled in."""

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Attend:
        """Completes the decodes' inputs from their rows, and plans attention for them and the spans.

        If `replayed`, a graph that captured the attention of one such step serves any other of as many lines.
        """

    def can_replay(self, spans: list[Span]) -> bool: ...

    def draw(
        self, logits: Tensor, decodes: Tensor, rows: Rows, masks: Tensor, filtered: bool, out: Tensor
    ) -> None:
        """Draws a token for each decode into `out`, as if the drafts before it were accepted. `filtered`:
        some row has top-k, top-p or min-p."""

    def accept(self, decodes: Tensor, width: int, rows: Rows, out: Tensor) -> None:
        """Each sequence has `width` lines. Its row takes the tokens in `out` up to the first that is not the
        next line's draft, and loses its drafts."""

    def bump(self, counter: LayerCounter) -> None:
        """Adds one, after all work queued so far."""
