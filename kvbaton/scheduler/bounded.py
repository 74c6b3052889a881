"""What the scheduler asks of a KV group that holds a bounded amount for each sequence: a window, or state.

A sequence is admitted with room for all that it will ever need there, so nobody is preempted for such pages.
"""

from collections.abc import Callable
from typing import Protocol

from kv_messenger import KvKind
from kvbaton.scheduler.batch import Batch, Chunk
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.sequence import Sequence

TEMPLATE_TAIL = 8
"""A chat template may end a prompt with a few tokens, such as `<think>`, that the next turn leaves out."""
STRIDE_TOKENS = 4096
"""A long prompt has a resume point this often, for later prompts that share only its beginning."""


def resume_points(length: int, num_shared_pages: int, page_size: int) -> list[int]:
    """Such a group cannot keep what every position would need to go on, so it keeps that for a few: near the
    prompt's end, where the prompt parts from what is cached, and at a stride."""
    positions = [length - 1 - min(TEMPLATE_TAIL, length // 4), *range(STRIDE_TOKENS, length, STRIDE_TOKENS)]
    pages = {num_shared_pages, *(position // page_size for position in positions)}
    return sorted(count * page_size for count in pages if count > 0)


class BoundedGroup(Protocol):
    """`fetch_end` is None for a sequence that is prefilled here."""

    kind: KvKind
    pool: PagePool

    @property
    def usage(self) -> float: ...

    def reach(self, hashes: list[bytes], count: int, has: Callable[[KvKind, bytes], bool]) -> int:
        """The most pages, up to `count`, after which a prompt can go on with what the cache `has`."""

    def needed(self, hashes: list[bytes]) -> list[bytes]:
        """Those of its pages that a prompt needs to go on after all of these."""

    def can_lend(self, count: int) -> bool:
        """Whether that many pages may be held for a while for something other than a sequence."""

    def lend(self, count: int) -> None: ...

    def give_back(self, count: int) -> None: ...

    def worth_keeping(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        """Of the pages that it has just offered."""

    def room(self, sequence: Sequence, num_cached_pages: int, fetch_end: int | None) -> int:
        """For how many of its samples."""

    def admit(self, sequence: Sequence, fetch_end: int | None) -> None: ...

    def received(self, sequence: Sequence, complete: bool) -> None:
        """If the transfer is complete, the sequence counts its positions as computed already."""

    def limit(self, sequence: Sequence) -> int:
        """The position up to which it can have pages now."""

    def add_chunk(self, chunk: Chunk, batch: Batch) -> None: ...

    def add_decode(self, sequence: Sequence, batch: Batch) -> None:
        """It has its full pages for that. At its first decode it has no row yet."""

    def commit(self, batch: Batch) -> None:
        """Its chunks' pages have been offered."""

    def fork(self, sequence: Sequence, siblings: list[Sequence]) -> None: ...

    def offer(self, sequence: Sequence, first: int, end: int) -> None:
        """These of its pages are final, and no step will run a position in them again."""

    def free(self, sequence: Sequence) -> None: ...
