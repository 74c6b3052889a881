"""The blocks that a node has cached, in any tier and DP rank, as a log that routers follow."""

from collections import Counter
from collections.abc import Hashable
from typing import TypeVar

from kvbaton.wire.v1.node_pb2 import CacheCursor, CacheReport

T = TypeVar("T")
REPORT_CHANGES = 8192
"""The most in one report."""
LOG_FACTOR = 4
"""Once the log is this many times what it would take to list the cache, it starts again from that list."""


class CacheLog:
    def __init__(self, first_log: int = 1) -> None:
        """`first_log` must differ from the numbers that an earlier process at its address has used."""
        self._log: tuple[int, list[int]] = (first_log, [])
        """Its number, and its changes: a label, plus one if the block has come and not gone."""
        self._labels: dict[Hashable, list[int]] = {}
        """By a page's hash: the blocks that end in it."""
        self._copies: Counter[Hashable] = Counter()
        self._pages: Counter[int] = Counter()
        """By label. Pages whose hashes differ can share one."""

    def cached(self, name: Hashable, labels: list[int] | None = None) -> None:
        """Some pool has gained that page. Its labels need to be given only once."""
        self._copies[name] += 1
        if labels:
            self.label(name, labels)

    def evicted(self, name: Hashable) -> None:
        if not _count_down(self._copies, name):
            self.unlabel(name)

    def label(self, name: Hashable, labels: list[int]) -> bool:
        """Returns whether it did, which is if that page is cached and has no labels yet."""
        if name in self._labels or name not in self._copies:
            return False
        self._labels[name] = labels
        for label in labels:
            self._pages[label] += 1
            if self._pages[label] == 1:
                self._append(label + 1)
        return True

    def unlabel(self, name: Hashable) -> None:
        for label in self._labels.pop(name, ()):
            if not _count_down(self._pages, label):
                self._append(label)

    def report(self, cursor: CacheCursor) -> CacheReport:
        """For any thread."""
        number, changes = self._log
        start = cursor.offset if cursor.log == number and cursor.offset <= len(changes) else 0
        own = changes[start : start + REPORT_CHANGES]
        has_more = len(own) == REPORT_CHANGES
        return CacheReport(start=CacheCursor(log=number, offset=start), changes=own, has_more=has_more)

    def _append(self, change: int) -> None:
        number, changes = self._log
        changes.append(change)
        if len(changes) > LOG_FACTOR * max(len(self._pages), REPORT_CHANGES):
            self._log = (number + 1, [label + 1 for label in self._pages])


class SnapshotLog:
    """For a pool of state. A snapshot's labels last while both it and the page before it are cached."""

    def __init__(self, log: CacheLog) -> None:
        self._log = log
        self._labelled: set[Hashable] = set()

    def cached(self, name: Hashable, labels: list[int] | None = None) -> None:
        if labels and self._log.label(name, labels):
            self._labelled.add(name)

    def evicted(self, name: Hashable) -> None:
        if name in self._labelled:
            self._labelled.remove(name)
            self._log.unlabel(name)


def _count_down(counts: Counter[T], key: T) -> int:
    counts[key] -= 1
    if not (left := counts[key]):
        del counts[key]
    return left
