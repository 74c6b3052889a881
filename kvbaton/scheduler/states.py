"""The pages of recurrent state. A sequence changes its own in place, so whatever is shared is a copy.

The prefix cache holds snapshots: those that chunks leave at a prompt's resume points, a stream's latest, and
any state that was pulled. A sequence that starts from one, or from its request's first sample, copies that
in its first step.
"""

from collections.abc import Callable

from kv_messenger import KvKind, Layout
from kvbaton.scheduler.batch import Batch, Chunk, PageCopy
from kvbaton.scheduler.cache_log import CacheLog, SnapshotLog
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.sequence import Sequence
from kvbaton.scheduler.stream_snapshots import StreamSnapshots


class StatePages:
    kind = KvKind.STATE

    def __init__(self, layout: Layout, log: CacheLog | None) -> None:
        assert layout.pages >= 2, "a sequence needs a page beside the snapshot that it starts from"
        self.pool = PagePool(layout.pages, SnapshotLog(log) if log else None)
        self._page_size = layout.page_size
        self._of_streams = StreamSnapshots(self.pool)

    @property
    def usage(self) -> float:
        return self.pool.in_use / self.pool.total

    def reach(self, hashes: list[bytes], count: int, has: Callable[[KvKind, bytes], bool]) -> int:
        return next((each for each in range(count, 0, -1) if has(self.kind, hashes[each - 1])), 0)

    def needed(self, hashes: list[bytes]) -> list[bytes]:
        return hashes[-1:]

    def can_lend(self, count: int) -> bool:
        """Whatever is free may be taken."""
        return True

    def lend(self, count: int) -> None: ...

    def give_back(self, count: int) -> None: ...

    def worth_keeping(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        offered = range(first * self._page_size + 1, end * self._page_size + 1)
        assert sequence.hashes
        return [sequence.hashes.before(each) for each in sequence.resume_points if each in offered]

    def room(self, sequence: Sequence, num_cached_pages: int, fetch_end: int | None) -> int:
        """Several samples need one page more, for the state that they all copy."""
        num_free = self.pool.free - self.pool.unheld(self._snapshot(sequence, num_cached_pages))
        return num_free - 1 if num_free > 1 else num_free

    def admit(self, sequence: Sequence, fetch_end: int | None) -> None:
        if snapshot := self._snapshot(sequence, sequence.num_offered_pages):
            self.pool.retain(snapshot)
            [sequence.state_source] = snapshot
        num_seqs = sequence.num_reserved_seqs
        sequence.states = self.pool.allocate(num_seqs + 1 if num_seqs > 1 else 1)

    def received(self, sequence: Sequence, complete: bool) -> None:
        """After a failure the source overwrites what has landed. From position zero, no state is read."""
        if not complete:
            return
        self._drop_source(sequence)
        if sequence.pull and sequence.hashes and self.pool.free:  # A pull ends on a page boundary.
            sequence.state_source = sequence.states[0]
            [sequence.states[0]] = self.pool.allocate(1)
            self.pool.cache(sequence.state_source, sequence.hashes.before(sequence.num_computed_tokens))
        if sequence.hashes and not sequence.serves_peer:  # No prompt could go on from those blocks here.
            sequence.hashes.labels = {}

    def limit(self, sequence: Sequence) -> int:
        return sequence.max_length + self._page_size

    def add_chunk(self, chunk: Chunk, batch: Batch) -> None:
        sequence = chunk.sequence
        self._copy_source(sequence, batch)
        for position in sequence.resume_points:
            is_wanted = chunk.start < position <= chunk.end and self.pool.free
            if is_wanted and not self._snapshot(sequence, position // self._page_size):
                [page] = self.pool.allocate(1)
                batch.snapshots.setdefault(chunk, []).append((position, page))

    def add_decode(self, sequence: Sequence, batch: Batch) -> None:
        self._copy_source(sequence, batch)
        self._of_streams.add_decode(sequence, batch)

    def commit(self, batch: Batch) -> None:
        for chunk, snapshots in batch.snapshots.items():
            assert chunk.sequence.hashes
            for position, page in snapshots:
                self.pool.cache(page, chunk.sequence.hashes.before(position))
                self.pool.release([page])
        self._of_streams.commit(batch)

    def fork(self, sequence: Sequence, siblings: list[Sequence]) -> None:
        if not siblings:
            return
        first, *others = sequence.states
        if sequence.state_source < 0:
            sequence.state_source = first
        else:
            self.pool.release([first])
        for sample, page in zip((sequence, *siblings), others, strict=True):
            sample.states = [page]
            sample.state_source = sequence.state_source
        self.pool.retain([sequence.state_source] * len(siblings))

    def offer(self, sequence: Sequence, first: int, end: int) -> None:
        """Only snapshots are cached."""

    def free(self, sequence: Sequence) -> None:
        self._drop_source(sequence)
        self.pool.release(sequence.states)
        sequence.states = []
        self._of_streams.free(sequence)

    def _snapshot(self, sequence: Sequence, num_pages: int) -> list[int]:
        """The cached state after that many of its pages, if there is one."""
        if not (sequence.hashes and num_pages):
            return []
        return self.pool.match([sequence.hashes.before(num_pages * self._page_size)])

    def _copy_source(self, sequence: Sequence, batch: Batch) -> None:
        if sequence.state_source >= 0:
            batch.copies.append(PageCopy(self.kind, sequence.state_source, sequence.states[0]))
            sequence.state_source = -1

    def _drop_source(self, sequence: Sequence) -> None:
        if sequence.state_source >= 0:
            self.pool.release([sequence.state_source])
            sequence.state_source = -1
