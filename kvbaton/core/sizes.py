"""The sizes of a node's pool, tables and steps. They are fixed once its weights are loaded."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from kv_messenger import Layout

CHUNK_LENGTHS = (
    *(16, 32, 64, 128),
    *range(192, 512, 32),
    *range(512, 1280, 64),
    *range(1280, 2048, 128),
    *range(2048, 4097, 256),
)
"""A graph with prefill chunks has one of these numbers of tokens. A step under a target is rounded down to
one, so they are closest where that would cost the largest share."""


def round_up(count: int, sizes: Sequence[int]) -> int:
    """To the next of some ascending sizes. A count beyond them all stays as it is."""
    return sizes[bisect_left(sizes, count)] if sizes and count <= sizes[-1] else count


@dataclass(frozen=True, kw_only=True)
class Sizes:
    kv_groups: list[Layout]
    """The model's KV, and then the draft's if it has any. The last page of each takes the KV of padding."""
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
    def layout(self) -> Layout:
        """The first KV group. All groups have its pages, its page size and its ranks."""
        return self.kv_groups[0]

    @property
    def has_draft_kv(self) -> bool:
        return len(self.kv_groups) > 1

    @property
    def num_pages(self) -> int:
        """The pages that sequences can have. This is also the number of the padding page."""
        return self.layout.pages - 1

    @property
    def max_drafts(self) -> int:
        return self.draft_lengths[-1]

    def padded(self, num_decodes: int) -> int:
        return round_up(num_decodes, self.batch_sizes)
