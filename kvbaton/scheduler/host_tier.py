"""A second, larger prefix cache in host memory: what it holds, and which pages are copied in and out.

- A cached page is stored in the background, and nothing holds it meanwhile. If it is evicted before the copy
  has ended, that copy is dropped. So no step waits for an eviction.
- A load puts pages into the device's cache at once, marked as still arriving, and holds them until they are
  there. Loads end in the order in which they start.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kv_messenger import KvKind
from kvbaton.scheduler.cache_log import CacheLog
from kvbaton.scheduler.pages import PagePool

LEAST_STORE_BYTES, MOST_STORE_BYTES = 16 << 20, 256 << 20
"""A busy node gathers this much for one copy, and a copy takes no more pages from this much on."""
Names = dict[KvKind, list[bytes]]
_Prefixes = dict[int, tuple[KvKind, list[bytes]]]
"""Lists that were given to `keep`, by their `id`."""


class TierSize(NamedTuple):
    num_pages: int
    page_bytes: int
    """On one rank, in all groups of its kind."""


@dataclass(frozen=True)
class HostCopy:
    """For all ranks of a DP rank. When they have made it, call `Scheduler.copied`."""

    number: int
    to_host: bool
    device_pages: dict[KvKind, list[int]]
    host_pages: dict[KvKind, list[int]]


@dataclass
class _Running:
    copy: HostCopy
    names: Names
    versions: dict[KvKind, list[int]] = field(default_factory=dict)
    """Of a store's device pages, when it began."""
    held: dict[KvKind, list[int]] = field(default_factory=dict)
    """A load's device pages, and those that it completes to a prefix."""
    prefixes: _Prefixes = field(default_factory=dict)
    """Those that a store's pages belong to."""


class HostTier:
    def __init__(
        self,
        sizes: dict[KvKind, TierSize],
        byte_seconds: float,
        token_seconds: Callable[[], float],
        device_pools: dict[KvKind, PagePool],
        log: CacheLog | None,
    ) -> None:
        """`byte_seconds` is the pace of loading, and `token_seconds` that of computing, or 0 if unknown."""
        self.pools = {kind: PagePool(size.num_pages, None if kind else log) for kind, size in sizes.items()}
        self.started: list[HostCopy] = []
        """Those that the driver has yet to take."""
        self.num_stored_bytes = 0
        self._page_bytes = {kind: size.page_bytes for kind, size in sizes.items()}
        self._byte_seconds = byte_seconds
        self._token_seconds = token_seconds
        self._device_pools = device_pools
        self._numbers = itertools.count(1)
        self._running: dict[int, _Running] = {}
        self._unstored: OrderedDict[tuple[KvKind, bytes], list[bytes]] = OrderedDict()
        """Each page with all that it was last kept with."""
        self._is_storing = False
        self._arriving: dict[KvKind, dict[Hashable, int]] = {kind: {} for kind in sizes}
        """By hash: the load that brings it."""

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._unstored)

    def is_running(self, number: int) -> bool:
        return number in self._running

    def has(self, kind: KvKind, name: bytes) -> bool:
        """In either tier."""
        return self._device_pools[kind].find(name) is not None or self.pools[kind].find(name) is not None

    def keep(self, kind: KvKind, names: list[bytes]) -> None:
        """They are worth having here, the first the longest."""
        pool = self.pools[kind]
        for name in reversed(names):
            if not pool.touch(name):
                self._unstored[kind, name] = names
        while len(self._unstored) > sum(each.total for each in self._device_pools.values()):
            self._unstored.popitem(last=False)  # The device cannot have them all any more.

    def awaited(self, names: Names) -> int:
        """The last load that brings any of these, or 0."""
        loads = (map(arriving.get, names[kind]) for kind, arriving in self._arriving.items() if arriving)
        return max(filter(None, itertools.chain(*loads)), default=0)

    def missing(self, names: Names) -> Names:
        """Those that the device lacks."""
        pools = self._device_pools
        return {kind: [name for name in own if pools[kind].find(name) is None] for kind, own in names.items()}

    def pays(self, missing: Names, num_tokens: int) -> bool:
        """Whether those would be here, behind the loads under way, before that many tokens were computed."""
        num_bytes = sum(
            size * (len(missing[kind]) + len(self._arriving[kind])) for kind, size in self._page_bytes.items()
        )
        token_seconds = self._token_seconds()
        return not token_seconds or num_bytes * self._byte_seconds < num_tokens * token_seconds

    def load(self, names: Names) -> None:
        """The device's pools must have room for them all."""
        number, missing = next(self._numbers), self.missing(names)
        running = self._running[number] = _Running(HostCopy(number, False, {}, {}), missing)
        for kind, own in missing.items():
            device, host = self._device_pools[kind], self.pools[kind]
            present = [page for page in map(device.find, names[kind]) if page is not None]
            device.retain(present)
            pages = running.copy.device_pages[kind] = device.allocate(len(own))
            running.held[kind] = present + pages
            running.copy.host_pages[kind] = host.match(own)
            host.retain(running.copy.host_pages[kind])
            for page, name in zip(pages, own, strict=True):
                device.cache(page, name)
            self._arriving[kind] |= dict.fromkeys(own, number)
        self.started.append(running.copy)

    def store(self, is_busy: bool) -> None:
        """Starts the next store, if it is time for one."""
        if self._is_storing or not self._unstored:
            return
        if is_busy and len(self._unstored) * max(self._page_bytes.values()) < LEAST_STORE_BYTES:
            return
        names: Names = {kind: [] for kind in self.pools}
        prefixes: _Prefixes = {}
        num_bytes = 0
        while self._unstored and num_bytes < MOST_STORE_BYTES:
            (kind, name), prefix = self._unstored.popitem(last=False)
            prefixes[id(prefix)] = kind, prefix
            host = self.pools[kind]
            is_here = self._device_pools[kind].find(name) is not None and name not in self._arriving[kind]
            if is_here and host.find(name) is None and len(names[kind]) < host.free:
                names[kind].append(name)
                num_bytes += self._page_bytes[kind]
        if not any(names.values()):
            self._put_in_order(prefixes)
            return
        running = _Running(HostCopy(next(self._numbers), True, {}, {}), names, prefixes=prefixes)
        for kind, own in names.items():
            device = self._device_pools[kind]
            pages = running.copy.device_pages[kind] = device.match(own)
            running.versions[kind] = [device.versions[page] for page in pages]
            running.copy.host_pages[kind] = self.pools[kind].allocate(len(own))
        self._running[running.copy.number] = running
        self._is_storing = True
        self.started.append(running.copy)

    def finish(self, number: int) -> dict[KvKind, list[int]]:
        """Returns the device pages that it held, which the caller releases."""
        running = self._running.pop(number)
        copy = running.copy
        for kind, names in running.names.items():
            host, device = self.pools[kind], self._device_pools[kind]
            for index, name in enumerate(names):
                if not copy.to_host:
                    if self._arriving[kind].get(name) == number:
                        del self._arriving[kind][name]
                elif device.versions[copy.device_pages[kind][index]] == running.versions[kind][index]:
                    host.cache(copy.host_pages[kind][index], name)
                    self.num_stored_bytes += self._page_bytes[kind]
            host.release(copy.host_pages[kind])
        self._put_in_order(running.prefixes)
        self._is_storing &= not copy.to_host
        return running.held

    def clear(self) -> None:
        self._unstored.clear()
        for pool in self.pools.values():
            pool.clear_cache()

    def _put_in_order(self, prefixes: _Prefixes) -> None:
        """A tail is stored after its head, but is of no use without it, so it must be evicted first."""
        for kind, names in prefixes.values():
            for name in reversed(names):
                self.pools[kind].touch(name)
