"""What a device must be able to do with a KV group. The files in `cpu/` say what each operation means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kv_messenger import KvKind
from kvbaton.kernels import columns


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
    recent: Tensor | None = None
    """[state layer, row, position, key head, input]: a ring of what its latest decodes gave those layers."""


def first_page_column(table: Tensor, kind: KvKind) -> int:
    """With a window group, the rows have two page tables of one length."""
    return columns.PAGES + kind * (table.shape[1] - columns.PAGES) // 2


@dataclass(frozen=True)
class Span:
    """A chunk of a prompt: positions `start` to `end` attend to the KV in `pages`."""

    start: int
    end: int
    pages: list[int]
    window_pages: list[int] | None = None
    """From the first position too. Those behind the first position's window may be -1."""
    state: int = -1
    """The page whose state it advances."""
    snapshots: tuple[tuple[int, int], ...] = ()
    """(position, page): the state after that many positions goes there too."""

    def pages_of(self, kind: KvKind) -> list[int]:
        return self.window_pages if kind is KvKind.WINDOW and self.window_pages else self.pages


def num_tokens(spans: list[Span]) -> int:
    return sum(span.end - span.start for span in spans)


@dataclass(frozen=True)
class Heads:
    """What a layer's projection holds, and what is done to it besides RoPE."""

    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 0.0
    norms_values: bool = False
    """With no gain."""
    has_gates: bool = False
    """Each query is followed by a gate of its size, which is passed over here."""
    has_kv: bool = True
    kv_scales: Tensor | None = None
    """FP8 pages hold keys divided by the first of the two, and values by the second. Queries make up for the
    first, and the caller for the second."""


class Attend(Protocol):
    def __call__(self, queries: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
        """[token, head, dim], from queries of that shape and a layer's pages. A latent's value is its key,
        less the rotary part. Given fewer queries than the step has tokens, it attends for the decodes alone.
        `sinks` has a score for each head, in float32, that takes part in the softmax and has no value."""


AttendExpanded = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
"""(queries, a layer's pages, k_up, v_up, out): MLA for the spans, as plain attention. A head's key is `k_up`
[head, dim, latent] times the latent, followed by the rotary part, and its value `v_up` times the latent."""


class Attention(Protocol):
    """For a full or a window group."""

    def rope_store(self, qkv: Tensor, heads: Heads, cos_sin: Tensor, inputs: Tensor, kv: Tensor) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values in their pages, returns the queries.
        Only as many of a head's first dimensions are rotated as `cos_sin` is wide."""

    def mla_store(
        self, q_rope: Tensor, latent: Tensor, norm: Tensor, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        """Norms each latent, rotates the key at its end, and stores both. Returns queries that end in the
        rotated `q_rope` [token, head, dim], with the part that meets the latent left to be filled in."""

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Attend:
        """Completes the decodes' inputs from their rows, and plans attention for them and the spans.

        If `replayed`, a graph that captured the attention of one such step serves any other of its size.
        """

    def begin_expanded(self, spans: list[Span]) -> AttendExpanded | None:
        """With MLA, if the spans are so long that this is faster. Then `begin` is not given them."""

    def can_replay(self, spans: list[Span]) -> bool: ...


class DeltaInputs(NamedTuple):
    """A Gated DeltaNet layer's projections. Each is [token, key head, that head's part], with any strides
    but the last. All but the first two have the parts of the key head's value heads side by side."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor
    beta: Tensor
    """Before its sigmoid."""
    dt: Tensor
    """Before its bias and its softplus."""


@dataclass(frozen=True)
class DeltaWeights:
    conv: Tensor
    """[key head, tap, its q, k and v]"""
    log_rate: Tensor
    dt_bias: Tensor
    """These two are by value head, in float32."""
    norm: Tensor
    eps: float


Recur = Callable[[DeltaInputs, DeltaWeights, Tensor, Tensor], Tensor]
"""(inputs, weights, a layer's pages, its `Rows.recent`) -> [token, value head x dim], normed and gated"""


class Recurrence(Protocol):
    """For a state group. A head's part of a page is its value heads' [key dim, value dim] matrices, and then
    the inputs that its convolution still needs.

    A span advances its page. A decode cannot, since its token may be a wrong draft or may be run again. So
    a row's page lags: each step first takes in the tokens that the row kept in its last, from `Rows.recent`.
    """

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Recur:
        """As `Attention.begin`, but it leaves the inputs as they are."""

    def can_replay(self, spans: list[Span]) -> bool: ...
