"""Continuous batching over paged KV: admission, prefix reuse, chunked prefill, preemption and zombies.

- A sequence is admitted with pages for all of its tokens, and takes more as it decodes.
- A page is cached once a committed step or a complete transfer has filled it with tokens that count.
- Pages are reserved in `plan` and tokens counted in `commit`, which may run a step behind.
- A sequence that ends or is preempted keeps its pages, row and adapter until `inflight_refs` is zero.
- Only a younger sequence is preempted for an older one, so the oldest always advances.
"""

import itertools
from bisect import insort
from dataclasses import replace
from operator import attrgetter
from typing import Generic

from kvbaton.scheduler.batch import Batch, Chunk, S, Stage
from kvbaton.scheduler.draft_catch_up import DraftCatchUp
from kvbaton.scheduler.lora_slots import LoraSlots
from kvbaton.scheduler.pages import PagePool

_ARRIVAL = attrgetter("arrival")


class Scheduler(Generic[S]):
    def __init__(
        self,
        pages: int,
        page_size: int,
        rows: int,
        step_tokens: int,
        *,
        min_remote: int = 0,
        most_drafts: int = 0,
        draft_rests: bool = False,
        adapter_slots: int = 0,
    ) -> None:
        """A sequence that lacks fewer than `min_remote` tokens prefills here. `draft_rests`: a step with
        no drafts leaves a gap in the draft's KV."""
        assert rows <= step_tokens, "every row must fit in a step"
        self.pool = PagePool(pages)
        self._adapters = LoraSlots(adapter_slots)
        self.waiting: list[S] = []
        self.running: list[S] = []
        self.preemptions = self.queried_tokens = self.hit_tokens = 0
        self.seats = 0
        self._min_remote, self._most_drafts = max(2, min_remote), most_drafts
        self._arrears = DraftCatchUp(page_size) if draft_rests else None
        self._page_size = page_size
        self._step_tokens = step_tokens
        self._rows = rows
        self._free_rows = list(reversed(range(rows)))
        self._leaving: set[S] = set()
        self._arrivals = itertools.count()

    @property
    def load(self) -> int:
        return self.seats + len(self.waiting)

    def add(self, sequence: S) -> None:
        for member in (sequence, *sequence.siblings):
            member.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def admit(self) -> list[S]:
        """Give pages to waiting sequences, oldest first. For each that is now RECEIVING, call `received`."""
        admitted = []
        while self.waiting:
            sequence = self.waiting[0]
            seats = 1 + len(sequence.siblings)
            if sequence.inflight_refs or self.seats + seats > self._rows:
                break
            if sequence.adapter and not self._adapters.has_room(sequence.adapter):
                break
            found = self.match(sequence)
            missing = -(-len(sequence.tokens) // self._page_size) - len(found)
            # A spare page for each seat taken: newcomers must not starve those that run.
            if missing + self.pool.unheld(found) + self.seats > self.pool.free:
                break
            admitted.append(self.waiting.pop(0))
            self._reuse(sequence, found)
            self._hold_adapter(sequence)
            sequence.pages, sequence.seats = found + self.pool.allocate(missing), seats
            self.seats += seats
            much = len(sequence.tokens) - sequence.hit >= self._min_remote
            if sequence.remote and (much or sequence.hit < sequence.remote_until):
                sequence.stage, sequence.inflight_refs = Stage.RECEIVING, 1
            else:
                self._run(sequence)
        return admitted

    def match(self, sequence: S) -> list[int]:
        """The pages that the prefix cache has for it now."""
        if not sequence.hashes or sequence.scores_prompt:
            return []
        return self.pool.match(sequence.hashes.of_prompt(sequence.tokens))

    def received(self, sequence: S, *, complete: bool) -> None:
        """A transfer is over and nothing more can land. If it is not complete, prefill here."""
        if sequence.stage is Stage.RECEIVING:
            if complete:
                sequence.launched = len(sequence.tokens) - 1
                self._offer(sequence, sequence.launched)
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

    def plan(self, width: int = 1, drafts: int = 0) -> Batch[S]:
        batch: Batch[S] = Batch(width=width, drafts=drafts)
        prefilling = []
        for sequence in self.running:  # Forks and preemptions change only the part of the list still to come.
            if sequence.launched < len(sequence.tokens) - 1:
                prefilling += [] if sequence.blocked else [sequence]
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
            # Nobody can be preempted any more, since the younger ones are in the batch by now.
            ready = chunk.end == last and budget and not sequence.siblings
            if ready and self._lacking(sequence, batch) <= self.pool.free and self._decode(sequence, batch):
                budget -= 1
        if self._arrears:
            self._arrears.plan(batch, budget)
        for sequence in batch.sequences:
            sequence.inflight_refs += 1
        if batch and self._adapters.unloaded:
            batch.adapters, self._adapters.unloaded = self._adapters.unloaded, {}
        return batch

    def commit(self, batch: Batch[S], tokens: list[int], kept: list[int] | None = None) -> list[int]:
        """Count a step's tokens, of which it has one for each line. `kept` says how many of each decode's
        lines passed verification. Returns the lines that count: none of a zombie, and none after a stop."""
        live, width = [], batch.width
        for chunk in batch.chunks:
            self._offer(chunk.sequence, chunk.end)
        for index, sequence in enumerate(batch.decodes):
            count = kept[index] if kept else 1
            sequence.launched -= width - count
            for line in range(index * width, index * width + count):
                if sequence.stage is Stage.FINALIZED:
                    break
                live.append(line)
                sequence.tokens.append(tokens[line])
                if tokens[line] in sequence.stop_tokens or len(sequence.tokens) == sequence.limit:
                    self.finish(sequence)
            if len(sequence.tokens) > (sequence.offered + 1) * self._page_size:
                self._offer(sequence, len(sequence.tokens) - 1)
        for sequence in batch.sequences:
            self._unref(sequence)
        self.pool.release([source for source, _ in batch.copies])
        return live

    def _reuse(self, sequence: S, found: list[int]) -> None:
        self.pool.retain(found)
        sequence.offered = len(found)
        sequence.launched = sequence.hit = len(found) * self._page_size
        if self._arrears:
            self._arrears.inherit(sequence, found)
        if sequence.hashes:
            self.queried_tokens += len(sequence.tokens)
            self.hit_tokens += sequence.hit

    def _hold_adapter(self, sequence: S) -> None:
        if sequence.adapter:
            sequence.adapter_slot = self._adapters.hold(sequence.adapter)

    def _offer(self, sequence: S, positions: int) -> None:
        """That many positions have their final KV."""
        first, end = sequence.offered, positions // self._page_size
        sequence.offered = max(first, end)
        if not sequence.hashes:
            return
        hashes, pages = sequence.hashes.extend(sequence.tokens, end), sequence.pages
        for index in range(first, end):
            self.pool.cache(pages[index], hashes[index])
        if self._arrears:
            self._arrears.cached(sequence, first, end)

    def _decode(self, sequence: S, batch: Batch[S]) -> bool:
        if sequence.launched + 1 >= sequence.limit:  # Steps in flight count against the limit.
            return False
        if sequence.siblings:
            self._fork(sequence)
        more = self._lacking(sequence, batch)
        if (more or sequence.row < 0) and not self._give_pages(sequence, more, batch):
            return False
        if sequence.row < 0:
            sequence.row = self._free_rows.pop()
            batch.joins.append(sequence)
        batch.decodes.append(sequence)
        sequence.launched += batch.width
        return True

    def _lacking(self, sequence: S, batch: Batch[S]) -> int:
        """The pages that it needs for a decode, and for the drafts after that."""
        reach = min(sequence.launched + batch.width + self._most_drafts, sequence.limit)
        return max(0, -(-reach // self._page_size) - len(sequence.pages))

    def _fork(self, sequence: S) -> None:
        for sibling in sequence.siblings:
            sibling.pages, sibling.launched, sibling.seats = list(sequence.pages), sequence.launched, 1
            sibling.offered, sibling.undrafted = sequence.offered, sequence.undrafted
            if sequence.hashes:
                sibling.hashes = replace(sequence.hashes, values=list(sequence.hashes.values))
            self.pool.retain(sibling.pages)
            self._hold_adapter(sibling)
            self._run(sibling)
        sequence.siblings, sequence.seats = [], 1

    def _give_pages(self, sequence: S, count: int, batch: Batch[S]) -> bool:
        """All or none. A sequence that starts to decode also needs a tail page that no sibling has."""
        while True:
            copies = sequence.row < 0 and self.pool.is_shared(sequence.pages[-1])
            if count + copies <= self.pool.free:
                break
            # Pages that are about to come back are worth the wait: preemption costs a prefill.
            if self._leaving or self.running[-1] is sequence:
                return False
            self._preempt(self.running.pop())
        pages = self.pool.allocate(count + copies)
        if copies:  # The batch takes over this sequence's reference to the shared one.
            batch.copies.append((sequence.pages.pop(), pages[0]))
        sequence.pages += pages
        return True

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
        if sequence.adapter_slot >= 0:
            self._adapters.release(sequence.adapter)
            sequence.adapter_slot = -1
        self.seats -= sequence.seats
        sequence.pages, sequence.row, sequence.seats, sequence.launched = [], -1, 0, 0
