"""One step of one DP rank: the batch that the scheduler hands to the executor, and what comes back."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kv_messenger import KvKind
from kvbaton.scheduler.sequence import Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int

    @property
    def num_tokens(self) -> int:
        return self.end - self.start


class PageCopy(NamedTuple):
    kind: KvKind
    source: int
    target: int


class RowSnapshot(NamedTuple):
    """A copy of the recurrent state of a sequence that decodes."""

    row: int
    source: int
    target: int
    position: int
    """The source has taken in this many tokens."""
    start: int
    """The position of the row's first decode."""


@dataclass(kw_only=True)
class Batch:
    """Only decodes sample. A prompt's last token is a decode, even in the step of its own last chunk."""

    decodes: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    new_decodes: list[Sequence] = field(default_factory=list)
    """The decodes that have just been given their rows."""
    masked: list[Sequence] = field(default_factory=list)
    """The decodes that need token masks."""
    kept_in_page: set[Sequence] = field(default_factory=set)
    """Those of them whose masks refuse the drafts that would carry them over a page boundary."""
    late: set[Sequence] = field(default_factory=set)
    """Those whose masks were not there in time. They draw no token, and run the same position again later."""
    copies: list[PageCopy] = field(default_factory=list)
    """Made before the step. The batch holds their sources."""
    snapshots: dict[Chunk, list[tuple[int, int]]] = field(default_factory=dict)
    """(position, page): where a chunk leaves a copy of its state, for the prefix cache."""
    row_snapshots: dict[Sequence, RowSnapshot] = field(default_factory=dict)
    """Taken before the step, for the prefix cache."""
    loras: dict[int, Hashable] = field(default_factory=dict)
    """The adapters to load before the step, by slot."""
    query_len: int = 1
    """The tokens of each decode: its newest one, and the drafts to verify."""
    num_drafts: int = 0
    """How many drafts each decode makes for the next step."""
    draft_chunks: list[Chunk] = field(default_factory=list)
    """Chunks of the decodes that only the draft model runs, to catch up."""
    awaited_load: int = 0
    """Unless zero, each layer waits on the device until that load from the host has brought its pages."""
    on_decode_lane: bool = False
    """Whether it has only a part of the GPU, because prompts run on the rest."""

    @property
    def sequences(self) -> Iterable[Sequence]:
        return dict.fromkeys([*self.decodes, *(chunk.sequence for chunk in self.chunks)])

    @property
    def num_chunk_tokens(self) -> int:
        return sum(chunk.num_tokens for chunk in self.chunks)

    @property
    def peer_chunks(self) -> list[Chunk]:
        """If there are any, the step counts its layers, so that each can be sent as soon as it is ready."""
        return [chunk for chunk in self.chunks if chunk.sequence.serves_peer]

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)


class TokenLogprobs(NamedTuple):
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(kw_only=True)
class StepOutput:
    finished_at: float
    tokens: list[list[int]]
    """For each decode: the drafts that were accepted, and one token more. -1 is a failed draw."""
    drafts: list[list[int]] = field(default_factory=list)
    """For each decode: its drafts for the next step. Empty on a node that does not speculate."""
    logprobs: dict[Sequence, list[TokenLogprobs]] = field(default_factory=dict)
    """Of `tokens`, for the decodes that want them."""
    prompt_logprobs: dict[Chunk, list[TokenLogprobs]] = field(default_factory=dict)
    num_encoded_tiles: int = 0
