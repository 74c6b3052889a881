"""Continuous batching over paged KV: admission, chunked prefill, preemption and zombies.

- A sequence is admitted with pages for all of its tokens, and takes more as it decodes.
- Pages are reserved in `plan` and tokens counted in `commit`, which may run a step behind.
- A sequence that ends or is preempted keeps its pages and its row until `inflight_refs` is zero.
- Only a younger sequence is preempted for an older one, so the oldest always advances.
"""

import itertools
from bisect import insort
from operator import attrgetter
from typing import Generic

from kvbaton.scheduler.batch import Batch, Chunk, S, Stage
from kvbaton.scheduler.pages import PagePool

_ARRIVAL = attrgetter("arrival")


class Scheduler(Generic[S]):
    def __init__(self, pages: int, page_size: int, rows: int, step_tokens: int) -> None:
        assert rows <= step_tokens, "every row must fit in a step"
        self.pool = PagePool(pages)
        self.waiting: list[S] = []
        self.running: list[S] = []
        self.preemptions = 0
        self._page_size = page_size
        self._step_tokens = step_tokens
        self._rows = rows
        self._free_rows = list(reversed(range(rows)))
        self._seats = 0
        self._leaving: set[S] = set()
        self._arrivals = itertools.count()

    @property
    def load(self) -> int:
        return self._seats + len(self.waiting)

    def add(self, sequence: S) -> None:
        for member in (sequence, *sequence.siblings):
            member.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def admit(self) -> list[S]:
        """Give pages to waiting sequences, oldest first. For each that is now RECEIVING, call `received`."""
        admitted = []
        while self.waiting:
            sequence = self.waiting[0]
            pages = -(-len(sequence.tokens) // self._page_size)
            seats = 1 + len(sequence.siblings)
            # A spare page for each seat taken: newcomers must not starve those that run.
            if (
                sequence.inflight_refs
                or pages + self._seats > self.pool.free
                or self._seats + seats > self._rows
            ):
                break
            admitted.append(self.waiting.pop(0))
            sequence.pages, sequence.seats = self.pool.allocate(pages), seats
            self._seats += seats
            if sequence.remote and len(sequence.tokens) > 1:
                sequence.stage, sequence.inflight_refs = Stage.RECEIVING, 1
            else:
                self._run(sequence)
        return admitted

    def received(self, sequence: S, *, complete: bool) -> None:
        """A transfer is over and nothing more can land. If it is not complete, prefill here."""
        if sequence.stage is Stage.RECEIVING:
            sequence.launched = len(sequence.tokens) - 1 if complete else 0
            self._run(sequence)
        self._unref(sequence)

    def finish(self, sequence: S) -> None:
        """End a sequence at any stage. Siblings that have not forked yet end with it."""
        if sequence.stage is Stage.WAITING:
            self.waiting.remove(sequence)
        elif sequence.stage is Stage.RUNNING:
            self.running.remove(sequence)
        for member in (sequence, *sequence.siblings):
            member.stage = Stage.FINALIZED
        self._leave(sequence)

    def plan(self) -> Batch[S]:
        batch: Batch[S] = Batch()
        prefilling = []
        for sequence in self.running:  # Forks and preemptions change only the part of the list still to come.
            if sequence.launched < len(sequence.tokens) - 1:
                prefilling.append(sequence)
            else:
                self._decode(sequence, batch)
        budget = self._step_tokens - len(batch.decodes)
        for sequence in prefilling:
            if not budget:
                break
            last = len(sequence.tokens) - 1
            chunk = Chunk(sequence, sequence.launched, min(last, sequence.launched + budget))
            batch.chunks.append(chunk)
            sequence.launched = chunk.end
            budget -= chunk.end - chunk.start
            # Siblings copy the tail page before a step, so they must wait for the next one.
            if chunk.end == last and budget and not sequence.siblings and self._decode(sequence, batch):
                budget -= 1
        for sequence in batch.sequences:
            sequence.inflight_refs += 1
        return batch

    def commit(self, batch: Batch[S], tokens: list[int]) -> list[int]:
        """Count a step's tokens. Returns the indices of the decodes that were not zombies."""
        live = []
        for index, (sequence, token) in enumerate(zip(batch.decodes, tokens, strict=True)):
            if sequence.stage is not Stage.FINALIZED:
                live.append(index)
                sequence.tokens.append(token)
                if token in sequence.stop_tokens or len(sequence.tokens) == sequence.limit:
                    self.finish(sequence)
        for sequence in batch.sequences:
            self._unref(sequence)
        self.pool.release([source for source, _ in batch.copies])
        return live

    def _decode(self, sequence: S, batch: Batch[S]) -> bool:
        if sequence.launched + 1 >= sequence.limit:  # Steps in flight count against the limit.
            return False
        if sequence.siblings:
            self._fork(sequence)
        while self._needs_page(sequence):
            if self.pool.free:
                self._give_page(sequence, batch)
            elif self._leaving or self.running[-1] is sequence:
                return (
                    False  # Pages that are about to come back are worth the wait: preemption costs a prefill.
                )
            else:
                self._preempt(self.running.pop())
        if sequence.row < 0:
            sequence.row = self._free_rows.pop()
            batch.joins.append(sequence)
        batch.decodes.append(sequence)
        sequence.launched += 1
        return True

    def _fork(self, sequence: S) -> None:
        for sibling in sequence.siblings:
            sibling.pages, sibling.launched, sibling.seats = list(sequence.pages), sequence.launched, 1
            self.pool.retain(sibling.pages)
            self._run(sibling)
        sequence.siblings, sequence.seats = [], 1

    def _needs_page(self, sequence: S) -> bool:
        full = sequence.launched == len(sequence.pages) * self._page_size
        return full or (sequence.row < 0 and self.pool.is_shared(sequence.pages[-1]))

    def _give_page(self, sequence: S, batch: Batch[S]) -> None:
        [page] = self.pool.allocate(1)
        if sequence.launched < len(sequence.pages) * self._page_size:
            # A tail page shared with siblings. The batch takes over this sequence's reference to it.
            batch.copies.append((sequence.pages.pop(), page))
        sequence.pages.append(page)

    def _preempt(self, victim: S) -> None:
        victim.stage = Stage.WAITING
        insort(self.waiting, victim, key=_ARRIVAL)
        self.preemptions += 1
        self._leave(victim)

    def _run(self, sequence: S) -> None:
        sequence.stage = Stage.RUNNING
        insort(self.running, sequence, key=_ARRIVAL)

    def _unref(self, sequence: S) -> None:
        sequence.inflight_refs -= 1
        if sequence.stage is not Stage.RUNNING:
            self._leave(sequence)

    def _leave(self, sequence: S) -> None:
        if sequence.inflight_refs:
            self._leaving.add(sequence)
            return
        self._leaving.discard(sequence)
        self.pool.release(sequence.pages)
        if sequence.row >= 0:
            self._free_rows.append(sequence.row)
        self._seats -= sequence.seats
        sequence.pages, sequence.row, sequence.seats, sequence.launched = [], -1, 0, 0
