"""Which KV pages are free, how many sequences and steps hold each of the others, and the prefix cache.

A cached page that nobody holds counts as free. It is evicted, least recently used first, when no other is.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from kvbaton.scheduler.cache_log import CacheLog, SnapshotLog


class PagePool:
    def __init__(self, total: int, log: CacheLog | SnapshotLog | None = None) -> None:
        self.total = total
        self.versions = [0] * total
        """How often each page has left the cache."""
        self._log = log
        self._refs = [0] * total
        # A stack that hands out ascending runs: neighbouring pages travel as one write.
        self._empty = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[Hashable, int] = {}
        self._hashes: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.total - self.free

    @property
    def num_cached(self) -> int:
        return len(self._hashes)

    def is_shared(self, page: int) -> bool:
        return self._refs[page] > 1

    def unheld(self, pages: Iterable[int]) -> int:
        """How many of these `retain` would take from the free ones."""
        return sum(not self._refs[page] for page in pages)

    def match(self, hashes: Iterable[Hashable]) -> list[int]:
        """The cached pages of the longest prefix. Retain them before the next `allocate`."""
        pages = []
        for each in hashes:
            if (page := self._by_hash.get(each)) is None:
                break
            pages.append(page)
        return pages

    def find(self, name: Hashable) -> int | None:
        return self._by_hash.get(name)

    def cache(self, page: int, name: Hashable, labels: list[int] | None = None) -> None:
        """The page is held, complete, and never written again. Of two equal pages the first stays."""
        if name not in self._by_hash and page not in self._hashes:
            self._by_hash[name], self._hashes[page] = page, name
            if self._log:
                self._log.cached(name, labels)

    def clear_cache(self) -> None:
        """Pages that are held stay with their holders."""
        self._empty = sorted([*self._empty, *self._idle], reverse=True)
        self._idle.clear()
        for page in list(self._hashes):
            self._forget(page)

    def allocate(self, count: int) -> list[int]:
        pages = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        pages += sorted(self._evict() for _ in range(count - len(pages)))
        self.retain(pages)
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        refs = self._refs
        for page in pages:
            if not refs[page]:
                self._idle.pop(page, None)
            refs[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # So a prefix outlives what follows it.
            assert self._refs[page] > 0, f"page {page} was released twice"
            self._refs[page] -= 1
            if self._refs[page]:
                continue
            if page in self._hashes:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def touch(self, name: Hashable) -> bool:
        """Makes a page the last to be evicted. Returns whether it is cached."""
        page = self._by_hash.get(name)
        if page is not None and page in self._idle:
            self._idle.move_to_end(page)
        return page is not None

    def evict_first(self, page: int) -> None:
        """If nobody holds it: a cached page that is unlikely to be asked for."""
        if page in self._idle:
            self._idle.move_to_end(page, last=False)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        self._forget(page)
        return page

    def _forget(self, page: int) -> None:
        name = self._hashes.pop(page)
        del self._by_hash[name]
        self.versions[page] += 1
        if self._log:
            self._log.evicted(name)
