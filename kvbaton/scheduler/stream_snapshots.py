"""When the recurrent state of a sequence that decodes is copied into the prefix cache, and for how long.

Such snapshots take at most half of the pages that no sequence holds, so that prompts keep theirs.
"""

from collections import deque
from dataclasses import dataclass, field

from kvbaton.core.blocks import Block
from kvbaton.scheduler.batch import Batch, RowSnapshot
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.prefix import PageHashes
from kvbaton.scheduler.sequence import Sequence

SNAPSHOT_TOKENS = 64
"""How often a stream's state is copied. Each copy moves as many bytes as the state's part of a decode."""
LINGER_TOKENS = 32
"""The snapshot before its latest is spared for this long, since a decoder that the stream moves to asks for
what it had a few steps ago."""
OVERDUE_TOKENS = 32
"""Accepted drafts can carry a stream over the page boundaries at which its state could be copied. Once a
snapshot is this late, the stream stops at the next boundary, which wastes the drafts beyond it."""


@dataclass(slots=True, kw_only=True)
class _Stream:
    hashes: PageHashes
    start: int
    """The position of its first decode."""
    last_due: int
    """The boundary at which a snapshot was last due, with room for it or not. Or the one before `start`."""
    block: Block | None
    """The last one before its latest snapshot, if routers are told."""
    positions: deque[int] = field(default_factory=deque)
    """Of the one or two snapshots that it still needs."""

    @property
    def latest(self) -> int:
        return self.positions[-1] if self.positions else 0


class StreamSnapshots:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._streams: dict[Sequence, _Stream] = {}
        self._of_ended: deque[bytes] = deque()
        """The last snapshots of streams that have ended, oldest first."""
        self._num_kept = 0

    def add_decode(self, sequence: Sequence, batch: Batch) -> None:
        if stream := self._streams.get(sequence):
            # A row's page lags: it has taken in the tokens before the row's last decode.
            position = len(sequence.tokens) - 1 if sequence.inflight_refs else sequence.last_decode_start
            if not position % stream.hashes.page_size:
                self._take_if_due(sequence, stream, position, batch)
            reach = sequence.num_computed_tokens + batch.query_len
            if batch.query_len > 1 and reach > stream.last_due + SNAPSHOT_TOKENS + OVERDUE_TOKENS:
                batch.kept_in_page.add(sequence)
        elif hashes := sequence.hashes:
            start = sequence.num_computed_tokens
            self._streams[sequence] = _Stream(
                hashes=hashes, start=start, last_due=start - start % hashes.page_size, block=hashes.block
            )
            hashes.block = None  # An answer's pages are of no use without a snapshot, so that is reported.

    def commit(self, batch: Batch) -> None:
        for sequence, snapshot in batch.row_snapshots.items():
            stream = self._streams[sequence]
            labels = None
            if stream.block:
                if blocks := stream.block.following(sequence.tokens, snapshot.position):
                    stream.block = blocks[-1]
                # A next turn that leaves the answer out would still match a block of the prompt.
                if stream.block.end > sequence.prompt_length:
                    labels = [stream.block.label]
            self._pool.cache(snapshot.target, stream.hashes.before(snapshot.position), labels)
            self._pool.release([snapshot.target])

    def free(self, sequence: Sequence) -> None:
        if (stream := self._streams.pop(sequence, None)) and stream.positions:
            self._of_ended.append(stream.hashes.before(stream.positions.pop()))
            self._give_up_all(stream, but=0)

    def _take_if_due(self, sequence: Sequence, stream: _Stream, position: int, batch: Batch) -> None:
        pool = self._pool
        if position >= stream.latest + LINGER_TOKENS:
            self._give_up_all(stream, but=1)
        if position < stream.latest + SNAPSHOT_TOKENS:
            return
        stream.last_due = position
        if not pool.free or pool.find(stream.hashes.before(position)) is not None:
            return
        while self._of_ended and self._num_kept >= pool.free // 2:
            self._give_up(self._of_ended.popleft())
        if self._num_kept >= pool.free // 2:
            if not stream.positions:
                return
            self._give_up_all(stream, but=0)
        self._num_kept += 1
        stream.positions.append(position)
        [target] = pool.allocate(1)
        batch.row_snapshots[sequence] = RowSnapshot(
            row=sequence.row, source=sequence.states[0], target=target, position=position, start=stream.start
        )

    def _give_up_all(self, stream: _Stream, but: int) -> None:
        while len(stream.positions) > but:
            self._give_up(stream.hashes.before(stream.positions.popleft()))

    def _give_up(self, name: bytes) -> None:
        self._num_kept -= 1
        if (page := self._pool.find(name)) is not None:
            self._pool.evict_first(page)
