"""A DP rank's pools as one prefix cache: how far a prompt can go on with what all groups and tiers hold."""

from collections.abc import Callable

from kv_messenger import KvKind
from kvbaton.scheduler.bounded import BoundedGroup, resume_points
from kvbaton.scheduler.draft_catch_up import DraftCatchUp
from kvbaton.scheduler.host_tier import HostTier, Names
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.sequence import Sequence


class PrefixCache:
    def __init__(
        self, page_size: int, pool: PagePool, groups: list[BoundedGroup], catch_up: DraftCatchUp | None
    ) -> None:
        self.pools = {KvKind.FULL: pool} | {group.kind: group.pool for group in groups}
        self.host: HostTier | None = None
        self.num_queried_tokens = self.num_hit_tokens = self.num_host_hit_tokens = 0
        self._page_size = page_size
        self._pool = pool
        self._groups = groups
        self._catch_up = catch_up

    def match(self, sequence: Sequence) -> list[int]:
        """The pages that the device has for it now, or is loading."""
        hashes = _hashes(sequence)
        pages = self._pool.match(hashes)
        if self._catch_up and sequence.serves_peer:  # A peer would not know to fill the draft's gaps.
            del pages[self._catch_up.count_whole(pages) :]
        del pages[self._reach(hashes, len(pages), self._is_on_device) :]
        return pages

    def count_held(self, sequence: Sequence) -> int:
        """How many pages it could have after a load."""
        if not (host := self.host):
            return len(self.match(sequence))
        hashes = _hashes(sequence)
        count = next(
            (index for index, name in enumerate(hashes) if not host.has(KvKind.FULL, name)), len(hashes)
        )
        if self._catch_up and sequence.serves_peer:
            count = self._catch_up.count_whole(list(map(self._pool.find, hashes[:count])))
        return self._reach(hashes, count, host.has)

    def reuse(self, sequence: Sequence, cached: list[int]) -> None:
        """It is admitted with these pages, which `match` has given."""
        self._pool.retain(cached)
        sequence.num_offered_pages = len(cached)
        sequence.num_computed_tokens = sequence.num_cached_tokens = len(cached) * self._page_size
        if self._catch_up:
            self._catch_up.inherit(sequence, cached)
        if self._groups and sequence.hashes:
            num_shared = len(self._pool.match(sequence.hashes.of_prompt(sequence.tokens)))
            sequence.resume_points = resume_points(len(sequence.tokens), num_shared, self._page_size)
        is_counted = sequence.pull and sequence.pull.is_retry
        if sequence.hashes and not is_counted:
            self.num_queried_tokens += len(sequence.tokens)
            self.num_hit_tokens += sequence.num_cached_tokens
            self.num_host_hit_tokens += min(sequence.num_loaded_tokens, sequence.num_cached_tokens)
        sequence.has_loaded = False
        sequence.num_loaded_tokens = 0

    def offer(self, sequence: Sequence, num_tokens: int) -> None:
        """That many of its positions have their final KV, so the pages that they fill are cached."""
        first, end = sequence.num_offered_pages, num_tokens // self._page_size
        sequence.num_offered_pages = max(first, end)
        if sequence.hashes:
            hashes = sequence.hashes.extend(sequence.tokens, end)
            for index in range(first, end):
                self._pool.cache(sequence.pages[index], hashes[index], sequence.hashes.labels.get(index))
            if self._catch_up:
                self._catch_up.offered(sequence, first, end)
            if self.host:
                self.keep(KvKind.FULL, hashes[first:end])
                for group in self._groups:
                    self.keep(group.kind, group.worth_keeping(sequence, first, end))
        for group in self._groups:
            group.offer(sequence, first, end)

    def load(self, sequence: Sequence, num_cached: int, num_spare: int) -> bool:
        """Starts to load what the host has beyond that many pages, if that pays and leaves `num_spare` free.
        It looks once for each time that the sequence is queued."""
        if sequence.has_loaded or not (host := self.host):
            return False
        sequence.has_loaded = True
        if (count := self.count_held(sequence)) <= num_cached:
            return False
        names = self._names(sequence, count)
        if not host.pays(host.missing(names), (count - num_cached) * self._page_size):
            return False
        if not self._borrow(names, num_spare):
            return False
        host.load(names)
        if self._catch_up:
            self._catch_up.loaded(host.started[-1].device_pages[KvKind.FULL])
        sequence.num_loaded_tokens = (len(self.match(sequence)) - num_cached) * self._page_size
        return True

    def awaited(self, sequence: Sequence, num_pages: int) -> int:
        """The last load that brings any of what it needs after that many pages, or 0."""
        return self.host.awaited(self._names(sequence, num_pages)) if self.host and num_pages else 0

    def hold(self, sequence: Sequence, num_pages: int, num_spare: int) -> dict[KvKind, list[int]] | None:
        """What it needs after that many pages, all on the device. None if there is no room to hold that."""
        names = self._names(sequence, num_pages)
        if not self._borrow(names, num_spare):
            return None
        held = {kind: self.pools[kind].match(own) for kind, own in names.items()}
        for kind, pages in held.items():
            self.pools[kind].retain(pages)
        return held

    def release(self, held: dict[KvKind, list[int]]) -> None:
        """Of `hold`, or of a load."""
        for kind, pages in held.items():
            self.pools[kind].release(pages)
        for group in self._groups if held else ():
            group.give_back(len(held[group.kind]))

    def keep(self, kind: KvKind, names: list[bytes]) -> None:
        """They are cached, and worth keeping on the host too."""
        if not self.host:
            return
        if self._catch_up and kind is KvKind.FULL:  # The host would not remember a draft's gaps.
            names = names[: self._catch_up.count_whole(list(map(self._pool.find, names)))]
        self.host.keep(kind, names)

    def keep_end(self, sequence: Sequence) -> None:
        """It is about to be freed. The host keeps what a later one needs to go on from near its end."""
        if not (self.host and sequence.hashes and sequence.pages):
            return
        hashes = sequence.hashes.values[: sequence.num_offered_pages]
        self.keep(KvKind.FULL, hashes)
        for group in self._groups:
            count = group.reach(hashes, len(hashes), self._is_on_device)
            self.keep(group.kind, group.needed(hashes[:count]))

    def clear(self) -> None:
        for pool in self.pools.values():
            pool.clear_cache()
        if self.host:
            self.host.clear()

    def _is_on_device(self, kind: KvKind, name: bytes) -> bool:
        return self.pools[kind].find(name) is not None

    def _reach(self, hashes: list[bytes], count: int, has: Callable[[KvKind, bytes], bool]) -> int:
        while (
            least := min((each.reach(hashes, count, has) for each in self._groups), default=count)
        ) < count:
            count = least
        return count

    def _names(self, sequence: Sequence, num_pages: int) -> Names:
        hashes = _hashes(sequence)[:num_pages]
        return {KvKind.FULL: hashes} | {group.kind: group.needed(hashes) for group in self._groups}

    def _borrow(self, names: Names, num_spare: int) -> bool:
        """Whether the pools can hold all of these at once. If so, `release` must follow."""
        for kind, own in names.items():
            pool = self.pools[kind]
            found = [page for page in map(pool.find, own) if page is not None]
            num_taken = len(own) - len(found) + pool.unheld(found)
            if num_taken and num_taken + (0 if kind else num_spare) > pool.free:
                return False
        if not all(group.can_lend(len(names[group.kind])) for group in self._groups):
            return False
        for group in self._groups:
            group.lend(len(names[group.kind]))
        return True


def _hashes(sequence: Sequence) -> list[bytes]:
    if not sequence.hashes or sequence.wants_prompt_logprobs:
        return []
    return sequence.hashes.of_prompt(sequence.tokens)
