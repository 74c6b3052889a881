"""The one thing that is scheduled: a sample of a request, or a prompt whose KV a peer has asked for."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kvbaton.core.prompt_extras import PromptImage
from kvbaton.core.sampling import Sampling
from kvbaton.scheduler.prefix import PageHashes


class Status(Enum):
    WAITING = auto()
    RECEIVING = auto()
    """It has its pages, and a peer is writing KV into them."""
    RUNNING = auto()
    FINISHED = auto()


class Pull(NamedTuple):
    """A peer should hold the beginning of a sequence."""

    num_tokens: int
    """At least."""
    end: int
    """Up to where it is asked."""
    dp_rank: int | None = None
    is_retry: bool = False


@dataclass(eq=False, kw_only=True, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt, and the output that has been committed. Samples share the list until they decode."""
    prompt_length: int
    sampling: Sampling
    index: int = 0
    """Which of its request's `n` samples it is."""
    dp_rank: int = 0
    siblings: list["Sequence"] = field(default_factory=list)
    """The request's other samples. They are forked off once the prompt's KV is there."""
    hashes: PageHashes | None = None
    """None keeps it out of the prefix cache."""
    lora: Hashable | None = None
    images: list[PromptImage] = field(default_factory=list)
    has_prefiller: bool = False
    """Whether a peer can compute the KV of all its tokens but the last."""
    head: int = 0
    """If not 0, the peer is asked for no more than this many positions, and the rest is computed here."""
    pull: Pull | None = None
    """In place of a prefiller. It counts for one admission."""
    priority: int = 0
    """Lower goes first."""
    wants_prompt_logprobs: bool = False
    """True until its first token. It must then compute every position itself."""
    queued_at: float | None = None
    """When it arrived, until the node starts on it."""

    max_length: int = field(init=False)
    status: Status = Status.WAITING
    arrival: int = 0
    """Its place in the order of arrival."""
    tokens_before: int = 0
    """The prompt tokens to compute that had arrived before it. They are the clock by which prompts age."""
    turn: float = 0.0
    """Its place in the queue, among those of its priority."""
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    """From the first position, with -1 for those that it does not hold."""
    states: list[int] = field(default_factory=list)
    """The page of its recurrent state, and then those for its siblings."""
    state_source: int = -1
    """The page from which its next step copies its state, if that is not in its own yet."""
    last_decode_start: int = 0
    """The first position of its last decode that was committed."""
    resume_points: list[int] = field(default_factory=list)
    """The page boundaries at which a later prompt is likely to part from it."""
    row: int = -1
    """Its row in the device's tables, from its first decode on."""
    lora_slot: int = -1
    num_reserved_seqs: int = 0
    """Its share of `max_num_seqs`: one, and one for each sibling that will be forked off it."""
    num_computed_tokens: int = 0
    """Positions whose KV is there, or is being computed by a step in flight."""
    num_cached_tokens: int = 0
    """Positions that it found in the prefix cache when it was last admitted."""
    was_preempted: bool = False
    has_loaded: bool = False
    """Whether the host tier has been asked for it since it was queued."""
    num_loaded_tokens: int = 0
    awaits_load: bool = False
    """Whether it was admitted with cached pages that are still on their way from the host."""
    num_offered_pages: int = 0
    """How many of its pages the prefix cache has seen."""
    inflight_refs: int = 0
    """The steps in flight (0 to 2), or the transfer, that can still write to its pages."""
    lane_refs: int = 0
    """Those of them that are steps of the prefill lane."""
    num_pending_images: int = 0
    """Calls to the image processor that must return before it can be prefilled."""
    sits_out: bool = False
    """Its grammar's mask came too late for two steps, and it joins no other until the mask is there."""
    tiles: dict[bytes, np.ndarray] = field(default_factory=dict)
    """Its images' tiles by digest, while it prefills."""
    drafts: list[int] = field(default_factory=list)
    """The draft tokens that its row holds after the last committed step."""
    draft_gap: int | None = None
    """The first position whose KV the draft model lacks, because it has rested."""

    def __post_init__(self) -> None:
        self.max_length = self.prompt_length + self.sampling.max_tokens

    @property
    def serves_peer(self) -> bool:
        """It makes no tokens. The messenger reads its pages, so it is never preempted."""
        return not self.sampling.max_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        """Of its prompt, without the last, which is its first decode."""
        return len(self.tokens) - 1 - self.num_computed_tokens

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def needs_mask(self) -> bool:
        sampling = self.sampling
        if sampling.masked:
            return True
        return sampling.min_tokens > 0 and self.output_length < sampling.min_tokens

    def fetch_end(self, page_size: int) -> int:
        """Up to where its peer is asked for KV. The last token is always computed here."""
        last = len(self.tokens) - 1
        if self.pull:
            end = min(last, self.pull.end) // page_size * page_size
            for image in reversed(self.images):  # A peer finds an image only by all of its tokens.
                if image.positions[0] < end <= image.positions[-1]:
                    end = int(image.positions[0]) // page_size * page_size
            return end
        return min(last, self.head - self.head % page_size) if self.head else last

    def images_from(self, position: int) -> list[PromptImage]:
        return [image for image in self.images if image.positions[-1] >= position]
