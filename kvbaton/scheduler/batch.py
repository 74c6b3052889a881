"""What the scheduler works on (sequences), and what it hands to the engine (batches)."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, Self, TypeVar

from kvbaton.scheduler.prefix import PageHashes


class Stage(Enum):
    WAITING = auto()
    RECEIVING = auto()
    RUNNING = auto()
    FINALIZED = auto()


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]
    """The prompt, and the output that has been committed."""
    limit: int
    """The most tokens that it may reach. On a prefiller this is the prompt's length."""
    stop_tokens: frozenset[int] = frozenset()
    remote: bool = False
    """Whether a prefiller computes the KV of all tokens but the last."""
    remote_until: int = 0
    """If it lacks any position before this one, that is worth a prefiller, however few it lacks."""
    siblings: list[Self] = field(default_factory=list)
    """Other samples of the same prompt. They are forked off once its KV is there."""
    hashes: PageHashes | None = None
    """None keeps it out of the prefix cache."""
    adapter: Hashable | None = None
    scores_prompt: bool = False
    """While it is to give prompt logprobs, for which it must compute every position."""

    stage: Stage = Stage.WAITING
    arrival: int = 0
    pages: list[int] = field(default_factory=list)
    row: int = -1
    """Its place in the device's tables, from its first decode step on."""
    adapter_slot: int = -1
    """Held for as long as its pages are."""
    launched: int = 0
    """Positions whose KV is there or on its way: an upper bound of the length on the device."""
    blocked: int = 0
    """Jobs that must end before it can be prefilled."""
    hit: int = 0
    """Positions that it found in the prefix cache when it was last admitted."""
    offered: int = 0
    """How many of its pages the prefix cache has seen."""
    undrafted: int | None = None
    """The first position whose KV a draft model lacks, because it has rested."""
    inflight_refs: int = 0
    """The steps in flight (0 to 2), or the transfer, that can still write to its pages."""
    seats: int = 0
    """Its share of `max_num_seqs`: one, and one for each sibling not yet forked."""


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Chunk(Generic[S]):
    sequence: S
    start: int
    end: int


@dataclass
class Batch(Generic[S]):
    """One step. Only decodes sample: a prompt's last token is a decode, even beside its own last chunk."""

    decodes: list[S] = field(default_factory=list)
    chunks: list[Chunk[S]] = field(default_factory=list)
    joins: list[S] = field(default_factory=list)
    """The decodes that are new to their rows."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """(from, to) pages, copied before the step."""
    adapters: dict[int, Hashable] = field(default_factory=dict)
    """By slot: those to load before the step."""
    width: int = 1
    """Lines for each decode: its newest token, and the drafts to verify."""
    drafts: int = 0
    """To make for the next step."""
    arrears: list[Chunk[S]] = field(default_factory=list)
    """Chunks of the decodes for the draft model alone."""

    @property
    def sequences(self) -> Iterable[S]:
        return dict.fromkeys([*self.decodes, *(chunk.sequence for chunk in self.chunks)])

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)
