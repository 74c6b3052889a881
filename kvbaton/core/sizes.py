"""The sizes of a node's pool, tables and steps. They are fixed once its weights are loaded."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kv_messenger import KvKind, Layout

CHUNK_LENGTHS = (
    *(16, 32, 64, 128),
    *range(192, 512, 32),
    *range(512, 1280, 64),
    *range(1280, 2048, 128),
    *range(2048, 4097, 256),
)
"""A graph with prefill chunks has one of these numbers of tokens. A step under a target is rounded down to
one, so they are closest where that would cost the largest share."""
MAX_GATHERED_TOKENS = 4096
"""In a graph, each DP rank gathers all ranks' tokens, padding included. This bounds what that costs."""


def chunk_lengths(max_tokens: int, dp: int) -> list[int]:
    """Of the graphs with chunks, for steps of up to `max_tokens`."""
    return sorted({min(each, max_tokens) for each in CHUNK_LENGTHS if each * dp <= MAX_GATHERED_TOKENS})


def round_up(count: int, sizes: Sequence[int]) -> int:
    """To the next of some ascending sizes. A count beyond them all stays as it is."""
    return sizes[bisect_left(sizes, count)] if sizes and count <= sizes[-1] else count


def window_claim(layout: Layout, max_drafts: int) -> int:
    """The most window pages that a sequence holds while it decodes: from the window before its last page
    boundary, to the drafts after two steps in flight, and one to copy from."""
    return layout.pages_for(layout.window + layout.page_size + 3 * (1 + max_drafts)) + 2


@dataclass(frozen=True, kw_only=True)
class Sizes:
    target_groups: list[Layout]
    draft_groups: list[Layout] = field(default_factory=list)
    """The last page of each KV group takes the KV of padding."""
    host_pages: dict[KvKind, int] = field(default_factory=dict)
    """Of the host tier, if there is one."""
    max_model_len: int
    vocab_size: int
    max_num_batched_tokens: int
    max_num_seqs: int
    max_decode_tokens: int
    """The most tokens that the decodes of one step take, with their drafts."""
    use_graphs: bool
    batch_sizes: list[int]
    """The number of decodes in a step is padded up to one of these."""
    draft_lengths: list[int]
    """The numbers of drafts that a step can make, in ascending order."""
    keeps_history: bool
    """Whether the device keeps every token of each sequence, for the n-gram drafter."""

    @property
    def kv_groups(self) -> list[Layout]:
        return self.target_groups + self.draft_groups

    @property
    def layout(self) -> Layout:
        """The first KV group. All groups have its page size and its ranks, and the draft's its pages too."""
        return self.target_groups[0]

    @property
    def bounded_groups(self) -> list[Layout]:
        """The window and state groups, without their padding pages."""
        return [replace(each, pages=each.pages - 1) for each in self.target_groups[1:]]

    def padding_page(self, kind: KvKind) -> int | None:
        """None if there is no group of that kind."""
        return next((each.pages - 1 for each in self.target_groups if each.kind is kind), None)

    @property
    def has_draft_kv(self) -> bool:
        return bool(self.draft_groups)

    @property
    def num_pages(self) -> int:
        """The pages that sequences can have. This is also the number of the padding page."""
        return self.layout.pages - 1

    @property
    def max_drafts(self) -> int:
        return self.draft_lengths[-1]

    def padded(self, num_decodes: int) -> int:
        return round_up(num_decodes, self.batch_sizes)
