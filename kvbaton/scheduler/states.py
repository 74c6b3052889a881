"""The pages of recurrent state. A sequence changes its own in place, so whatever is shared is a copy.

The prefix cache holds snapshots: those that chunks leave at a prompt's resume points, a stream's latest, and
any state that was pulled. A sequence that starts from one, or from its request's first sample, copies that
in its first step.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kv_messenger import KvKind, Layout
from kvbaton.scheduler.batch import Batch, Chunk, PageCopy, RowSnapshot
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.sequence import Sequence

SNAPSHOT_TOKENS = 64
"""How often a stream's state is copied. Each copy moves as many bytes as the state's part of a decode."""
LINGER_TOKENS = 32
"""The snapshot before its latest is spared for this long, since a decoder that the stream moves to asks for
what it had a few steps ago."""


@dataclass(slots=True)
class _Stream:
    start: int
    """The position of its first decode."""
    due: int
    """From which position on it wants its next snapshot."""
    snapshots: deque[int] = field(default_factory=deque)
    """The positions of the one or two that it still needs."""


class StatePages:
    kind = KvKind.STATE

    def __init__(self, layout: Layout) -> None:
        assert layout.pages >= 2, "a sequence needs a page beside the snapshot that it starts from"
        self.pool = PagePool(layout.pages)
        self._page_size = layout.page_size
        self._streams: dict[Sequence, _Stream] = {}
        self._num_stream_snapshots = 0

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
        points = [each // self._page_size for each in sequence.resume_points]
        assert sequence.hashes
        return [sequence.hashes.values[count - 1] for count in points if first < count <= end]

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
            self.pool.cache(sequence.state_source, self._name(sequence, sequence.num_computed_tokens))
        elif sequence.hashes and not sequence.serves_peer:  # Routers hear only of its answer's blocks.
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
        if stream := self._streams.get(sequence):
            # A row's page lags: it has taken in the tokens before the row's last decode.
            position = len(sequence.tokens) - 1 if sequence.inflight_refs else sequence.last_decode_start
            if not position % self._page_size:
                self._take_snapshot(sequence, stream, position, batch)
        elif sequence.hashes:
            self._streams[sequence] = _Stream(start=sequence.num_computed_tokens, due=SNAPSHOT_TOKENS)

    def commit(self, batch: Batch) -> None:
        taken = [(chunk.sequence, *each) for chunk, own in batch.snapshots.items() for each in own]
        taken += [(sequence, each.position, each.target) for sequence, each in batch.row_snapshots.items()]
        for sequence, position, page in taken:
            self.pool.cache(page, self._name(sequence, position))
            self.pool.release([page])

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
        if stream := self._streams.pop(sequence, None):
            self._give_up_snapshots(sequence, stream, keep=1)
            self._num_stream_snapshots -= len(stream.snapshots)

    def _take_snapshot(self, sequence: Sequence, stream: _Stream, position: int, batch: Batch) -> None:
        """If one is due. With drafts a stream can jump over a page boundary, and then waits for the next."""
        if stream.snapshots and position >= stream.snapshots[-1] + LINGER_TOKENS:
            self._give_up_snapshots(sequence, stream, keep=1)
        if (
            position < stream.due
            or not self.pool.free
            or self._snapshot(sequence, position // self._page_size)
        ):
            return
        if self._num_stream_snapshots >= self.pool.free // 2:  # Half of the cache is left to prompts.
            if not stream.snapshots:
                return
            self._give_up_snapshots(sequence, stream, keep=0)
        self._num_stream_snapshots += 1
        stream.snapshots.append(position)
        stream.due = position + SNAPSHOT_TOKENS
        [target] = self.pool.allocate(1)
        batch.row_snapshots[sequence] = RowSnapshot(
            row=sequence.row, source=sequence.states[0], target=target, position=position, start=stream.start
        )

    def _give_up_snapshots(self, sequence: Sequence, stream: _Stream, keep: int) -> None:
        while len(stream.snapshots) > keep:
            self._num_stream_snapshots -= 1
            for page in self._snapshot(sequence, stream.snapshots.popleft() // self._page_size):
                self.pool.evict_first(page)

    def _name(self, sequence: Sequence, position: int) -> bytes:
        assert sequence.hashes
        return sequence.hashes.values[position // self._page_size - 1]

    def _snapshot(self, sequence: Sequence, num_pages: int) -> list[int]:
        """The cached state after that many of its pages, if there is one."""
        if not (sequence.hashes and num_pages):
            return []
        return self.pool.match([sequence.hashes.values[num_pages - 1]])

    def _copy_source(self, sequence: Sequence, batch: Batch) -> None:
        if sequence.state_source >= 0:
            batch.copies.append(PageCopy(self.kind, sequence.state_source, sequence.states[0]))
            sequence.state_source = -1

    def _drop_source(self, sequence: Sequence) -> None:
        if sequence.state_source >= 0:
            self.pool.release([sequence.state_source])
            sequence.state_source = -1
