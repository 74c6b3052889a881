"""The pages of sliding-window layers. A sequence takes them as it goes, and frees those behind its window.

Each sequence claims a window's worth for as long as it is admitted, and a chunk may claim more while there is
room. The claims never add up to more than the pool, so a page is always there when it is needed.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kv_messenger import KvKind, Layout
from kvbaton.core.sizes import window_claim
from kvbaton.scheduler.batch import Batch, Chunk, PageCopy
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.sequence import Sequence

LINGER_TOKENS = 64
"""A stream's pages are not the first to be evicted until they are this far behind its window. A decoder that
it moves to asks for the window that it had a few steps ago."""


@dataclass(slots=True)
class _Claim:
    least: int
    """For each of its samples."""
    first: int
    """It holds no page before this index."""
    num_held: int = 0
    size: int = 0
    lingering: deque[bytes] = field(default_factory=deque)
    """The hashes of the pages that it has lately left behind, oldest first."""


class WindowPages:
    kind = KvKind.WINDOW

    def __init__(self, layout: Layout, max_drafts: int, max_chunk: int) -> None:
        self.pool = PagePool(layout.pages)
        self._layout = layout
        self._page_size = layout.page_size
        self._longest_claim = window_claim(layout, max_drafts)
        self._claims: dict[Sequence, _Claim] = {}
        self._num_unclaimed = layout.pages
        self._headroom = min(2 * layout.pages_for(max_chunk), layout.pages // 4)
        """What admission leaves unclaimed, so that chunks stay long."""

    @property
    def usage(self) -> float:
        return 1 - self._num_unclaimed / self.pool.total

    def reach(self, hashes: list[bytes], count: int, has: Callable[[KvKind, bytes], bool]) -> int:
        for index in reversed(range(count)):
            if index < self._first_page(count):
                break
            if not has(self.kind, hashes[index]):
                count = index
        return count

    def needed(self, hashes: list[bytes]) -> list[bytes]:
        return hashes[self._first_page(len(hashes)) :]

    def can_lend(self, count: int) -> bool:
        return count <= self._num_unclaimed

    def lend(self, count: int) -> None:
        self._num_unclaimed -= count

    def give_back(self, count: int) -> None:
        self._num_unclaimed += count

    def worth_keeping(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        assert sequence.hashes
        wanted = self._resume_windows(sequence)
        return [
            sequence.hashes.values[index]
            for index in range(first, end)
            if any(index in each for each in wanted)
        ]

    def room(self, sequence: Sequence, num_cached_pages: int, fetch_end: int | None) -> int:
        num_held = num_cached_pages - self._first_page(num_cached_pages)
        num_held += len(self._fetched(num_cached_pages, fetch_end))
        least = self._least(sequence)
        num_free = self._num_unclaimed - (self._headroom if self._claims else 0)
        return max(0, 1 + (num_free - max(least, num_held + 1)) // least)

    def admit(self, sequence: Sequence, fetch_end: int | None) -> None:
        num_cached = sequence.num_offered_pages
        first = self._first_page(num_cached)
        cached = self.pool.match(sequence.hashes.values[first:num_cached]) if sequence.hashes else []
        self._hold(sequence, first, cached)
        if fetched := self._fetched(num_cached, fetch_end):
            sequence.window_pages += [-1] * (fetched.start - num_cached)
            self._extend(sequence, fetched.stop)

    def received(self, sequence: Sequence, complete: bool) -> None:
        if not complete:
            num_cached = sequence.num_offered_pages
            self._release(sequence, sequence.window_pages[num_cached:])
            del sequence.window_pages[num_cached:]

    def limit(self, sequence: Sequence) -> int:
        claim = self._claims[sequence]
        num_spare = max(0, claim.least - 1 - claim.num_held) + self._num_unclaimed
        return (len(sequence.window_pages) + num_spare) * self._page_size

    def add_chunk(self, chunk: Chunk, batch: Batch) -> None:
        self._extend(chunk.sequence, self._layout.pages_for(chunk.end))

    def add_decode(self, sequence: Sequence, batch: Batch) -> None:
        pages = sequence.window_pages
        tail = sequence.num_computed_tokens // self._page_size
        if sequence.row < 0 and tail < len(pages) and self.pool.is_shared(shared := pages[tail]):
            [pages[tail]] = self.pool.allocate(1)
            batch.copies.append(PageCopy(self.kind, shared, pages[tail]))
        if len(pages) < len(sequence.pages):
            self._extend(sequence, len(sequence.pages))

    def commit(self, batch: Batch) -> None: ...

    def fork(self, sequence: Sequence, siblings: list[Sequence]) -> None:
        self._count(sequence, 0)
        first = self._layout.first_page(sequence.num_computed_tokens)
        for sibling in siblings:
            self._hold(sibling, first, sequence.window_pages[first:])

    def offer(self, sequence: Sequence, first: int, end: int) -> None:
        pages, claim = sequence.window_pages, self._claims[sequence]
        if sequence.hashes:
            for index in range(max(first, claim.first), end):
                if pages[index] >= 0:
                    self.pool.cache(pages[index], sequence.hashes.values[index])
        behind = range(claim.first, self._first_page(end))
        if not behind:
            return
        self._release(sequence, pages[behind.start : behind.stop])
        wanted = self._resume_windows(sequence)
        for index in behind:
            if sequence.hashes and pages[index] >= 0 and not any(index in window for window in wanted):
                claim.lingering.append(sequence.hashes.values[index])
            pages[index] = -1
        claim.first = behind.stop
        num_lingering = self._layout.pages_for(LINGER_TOKENS) if sequence.row >= 0 else 0
        # Or one long prompt would push out the last windows of all earlier ones.
        while len(claim.lingering) > num_lingering:
            if (page := self.pool.find(claim.lingering.popleft())) is not None:
                self.pool.evict_first(page)

    def free(self, sequence: Sequence) -> None:
        if sequence in self._claims:
            self._release(sequence, sequence.window_pages)
            self._num_unclaimed += self._claims.pop(sequence).size
            sequence.window_pages = []

    def _resume_windows(self, sequence: Sequence) -> list[range]:
        """Each has one page more, for a prompt that is sent again whole."""
        size = self._page_size
        return [range(self._layout.first_page(each), each // size + 1) for each in sequence.resume_points]

    def _first_page(self, num_pages: int) -> int:
        return self._layout.first_page(num_pages * self._page_size)

    def _fetched(self, num_cached_pages: int, fetch_end: int | None) -> range:
        if fetch_end is None:
            return range(0)
        first = max(num_cached_pages, self._layout.first_page(fetch_end))
        return range(first, self._layout.pages_for(fetch_end))

    def _least(self, sequence: Sequence) -> int:
        return min(self._longest_claim, self._layout.pages_for(sequence.max_length) + 1)

    def _hold(self, sequence: Sequence, first: int, pages: list[int]) -> None:
        self.pool.retain(pages)
        sequence.window_pages = [-1] * first + pages
        self._claims[sequence] = _Claim(least=self._least(sequence), first=first)
        self._count(sequence, len(pages))

    def _extend(self, sequence: Sequence, num_pages: int) -> None:
        count = max(0, num_pages - len(sequence.window_pages))
        sequence.window_pages += self.pool.allocate(count)
        self._count(sequence, count)

    def _release(self, sequence: Sequence, pages: list[int]) -> None:
        held = [page for page in pages if page >= 0]
        self.pool.release(held)
        self._count(sequence, -len(held))

    def _count(self, sequence: Sequence, change: int) -> None:
        """A claim has one page to spare, for the source of a copy."""
        claim = self._claims[sequence]
        claim.num_held += change
        size = max(claim.least, claim.num_held + 1) + claim.least * (sequence.num_reserved_seqs - 1)
        self._num_unclaimed -= size - claim.size
        claim.size = size
