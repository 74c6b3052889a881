"""Continuous batching over paged KV: admission, prefix reuse, chunked prefill, preemption and zombies.

- A sequence is admitted with pages for all of its tokens, and takes more as it decodes.
- A window or state group has a pool of its own. A prefix hit ends where every group can go on.
- A request starts with as many of its samples as there is room for, so it never holds up a queue by its `n`.
- A page is cached once a committed step or a complete transfer has filled it with tokens that count.
- Pages are reserved in `schedule` and tokens counted in `commit`, which may run a step behind.
- A zombie has ended or been preempted, but is still in a step or a transfer. It keeps its pages, row and
  LoRA slot until `inflight_refs` is zero.
- Prompts go by priority, and then short ones overtake long ones, but only for a while.
- A sequence is preempted only for one of a better priority, or for an older one of the same. So the first
  always advances. One that serves a peer is never preempted, and holds its pages until its transfer ends.
"""

import itertools
import math
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from kv_messenger import KvKind, Layout
from kvbaton.scheduler.batch import Batch, Chunk, PageCopy
from kvbaton.scheduler.bounded import BoundedGroup
from kvbaton.scheduler.cache_log import CacheLog
from kvbaton.scheduler.draft_catch_up import DraftCatchUp
from kvbaton.scheduler.host_tier import HostCopy, HostTier, TierSize
from kvbaton.scheduler.lora_slots import LoraSlots
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.prefix_cache import PrefixCache
from kvbaton.scheduler.sequence import Sequence, Status
from kvbaton.scheduler.states import StatePages
from kvbaton.scheduler.windows import WindowPages

PATIENCE = 4
"""A prompt can be overtaken until this many times its length has arrived, counting its own tokens."""
CROWDED_PAGES = 2
"""With fewer free pages than this for each sequence, a preemption is near."""
ChunkLimit = Callable[[Batch, int], int]
"""How many tokens a chunk from some position may add to a batch."""
_RANK = attrgetter("priority", "arrival")
_TURN = attrgetter("priority", "turn", "arrival")


@dataclass(eq=False, kw_only=True)
class Scheduler:
    num_pages: int
    page_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    min_remote_prefill: int = 0
    max_drafts: int = 0
    draft_rests: bool = False
    """Whether a step that makes no drafts leaves a gap in the draft's KV."""
    max_loras: int = 0
    bounded_groups: list[Layout] = field(default_factory=list)
    """The window and state groups, each with as many pages as sequences can have."""
    log: CacheLog | None = None

    def __post_init__(self) -> None:
        assert self.max_num_seqs <= self.max_num_batched_tokens, "every decode must fit in a step"
        self.pool = PagePool(self.num_pages, self.log)
        self._groups: list[BoundedGroup] = [
            WindowPages(each, self.max_drafts, self.max_num_batched_tokens)
            if each.kind is KvKind.WINDOW
            else StatePages(each, self.log)
            for each in self.bounded_groups
        ]
        self.waiting: list[Sequence] = []
        self.receiving: set[Sequence] = set()
        self.running: list[Sequence] = []
        self.num_reserved_seqs = 0
        self.num_preemptions = 0
        self._lora_slots = LoraSlots(self.max_loras)
        self._catch_up = DraftCatchUp(self.page_size) if self.draft_rests else None
        self.cache = PrefixCache(self.page_size, self.pool, self._groups, self._catch_up)
        self.pools = self.cache.pools
        self._awaited_load = 0
        """The last one that brings pages to a sequence that runs already."""
        self._free_rows = list(reversed(range(self.max_num_seqs)))
        self._zombies: set[Sequence] = set()
        self._arrivals = itertools.count()
        self._num_arrived_tokens = 0

    def add_host_tier(
        self, sizes: dict[KvKind, TierSize], byte_seconds: float, token_seconds: Callable[[], float]
    ) -> None:
        """See `HostTier`."""
        self.cache.host = HostTier(sizes, byte_seconds, token_seconds, self.pools, self.log)

    @property
    def load(self) -> int:
        return self.num_reserved_seqs + len(self.waiting)

    @property
    def has_streams(self) -> bool:
        return len(self._free_rows) < self.max_num_seqs

    @property
    def kv_usage(self) -> float:
        """Of the fullest pool, the share that is not free for new sequences. For any thread."""
        return max([self.pool.in_use / self.num_pages, *(group.usage for group in self._groups)])

    @property
    def backlog(self) -> int:
        """About how many prompt tokens it has yet to compute. For any thread."""
        queued = sum(len(each.tokens) for each in list(self.waiting) if not each.has_prefiller)
        return queued + sum(max(0, each.num_uncomputed_tokens) for each in list(self.running) if each.row < 0)

    def add(self, sequence: Sequence) -> None:
        num_tokens = len(sequence.tokens) - len(self.match(sequence)) * self.page_size
        for member in (sequence, *sequence.siblings):
            member.arrival = next(self._arrivals)
            member.tokens_before = self._num_arrived_tokens
        sequence.turn = self._num_arrived_tokens + PATIENCE * num_tokens
        self._num_arrived_tokens += num_tokens
        insort(self.waiting, sequence, key=_TURN)

    def admit(self) -> list[Sequence]:
        """Gives pages to waiting sequences, in turn. For each that is now RECEIVING, call `received`."""
        admitted = []
        index = 0  # Those before it wait for pages from the host, or for a LoRA slot.
        lacks_slot = False  # Only others with adapters could delay that.
        worst_priority = math.inf  # A worse one than that of a loading sequence would be preempted for it.
        while index < len(self.waiting):
            sequence = self.waiting[index]
            num_seqs = min(1 + len(sequence.siblings), self.max_num_seqs - self.num_reserved_seqs)
            if sequence.inflight_refs or sequence.priority > worst_priority:
                break
            if sequence.lora and (lacks_slot or not self._lora_slots.has_room(sequence.lora)):
                lacks_slot = True
                index += 1
                continue
            cached = self.match(sequence) if num_seqs else []
            missing = -(-len(sequence.tokens) // self.page_size) - len(cached)
            fetch_end = self._fetch_end(sequence, len(cached))
            num_seqs = min(
                [num_seqs, *(each.room(sequence, len(cached), fetch_end) for each in self._groups)]
            )
            # A page stays spare for each admitted sequence, so that newcomers do not starve those that run.
            if not num_seqs or missing + self.pool.unheld(cached) + self.num_reserved_seqs > self.pool.free:
                victim = self._victim()
                if not victim or victim.priority <= sequence.priority:
                    break
                self._preempt(victim)
                continue
            if self.load_from_host(sequence, len(cached)):
                continue
            awaited = self.cache.awaited(sequence, len(cached))
            # Its first chunk can run as the layers arrive, unless streams would wait with it.
            has_chunk = fetch_end is None and len(cached) * self.page_size < len(sequence.tokens) - 1
            if awaited and (self.has_streams or not has_chunk):
                worst_priority = sequence.priority
                index += 1
                continue
            sequence.awaits_load = bool(awaited)
            self._awaited_load = max(self._awaited_load, awaited)
            admitted.append(self.waiting.pop(index))
            self.cache.reuse(sequence, cached)
            self._hold_lora(sequence)
            sequence.pages = cached + self.pool.allocate(missing)
            sequence.num_reserved_seqs = num_seqs
            self.num_reserved_seqs += num_seqs
            for group in self._groups:
                group.admit(sequence, fetch_end)
            if fetch_end is None:
                sequence.pull = None
                self._run(sequence)
            else:
                sequence.status = Status.RECEIVING
                sequence.inflight_refs = 1
                self.receiving.add(sequence)
        return admitted

    def match(self, sequence: Sequence) -> list[int]:
        return self.cache.match(sequence)

    def load_from_host(self, sequence: Sequence, num_cached_pages: int) -> bool:
        return self.cache.load(sequence, num_cached_pages, num_spare=self.num_reserved_seqs)

    def take_copies(self) -> list[HostCopy]:
        """Those between the tiers that should start now."""
        if not (host := self.cache.host):
            return []
        host.store(is_busy=bool(self.running))
        copies, host.started = host.started, []
        return copies

    def copied(self, number: int) -> None:
        assert self.cache.host
        self.cache.release(self.cache.host.finish(number))
        if number == self._awaited_load:
            self._awaited_load = 0

    def pin(self, sequence: Sequence, num_pages: int) -> dict[KvKind, list[int]] | None:
        """Holds cached pages for a peer until `unpin`, if the sequences here can spare them."""
        return self.cache.hold(sequence, num_pages, self.num_reserved_seqs)

    def unpin(self, held: dict[KvKind, list[int]]) -> None:
        self.cache.release(held)

    def at_risk(self) -> list[Sequence]:
        """The streams that have been preempted, or will be within a few dozen steps unless they leave."""
        found = [each for each in self.waiting if each.output_length and each.was_preempted]
        short = CROWDED_PAGES * len(self.running) - self.pool.free
        if short > 0:
            wanted = sum(-(-each.max_length // self.page_size) - len(each.pages) for each in self.running)
            short = min(short, wanted - self.pool.free)
        for sequence in self.running[:0:-1] if short > 0 else ():
            if sequence.output_length and short > 0:
                found.append(sequence)
                short -= len(sequence.pages)
        return found

    def received(self, sequence: Sequence, *, complete: bool) -> None:
        """A transfer is over and nothing more can land. If it is not complete, the node prefills."""
        self.receiving.remove(sequence)
        if sequence.status is Status.RECEIVING:
            end = sequence.fetch_end(self.page_size)
            if complete := complete and end > sequence.num_computed_tokens:
                sequence.num_computed_tokens = end
            for group in self._groups:
                group.received(sequence, complete)
            if complete:
                self.cache.offer(sequence, sequence.num_computed_tokens)
            self._run(sequence)
        self._unref(sequence)

    def admit_again(self, sequence: Sequence) -> None:
        """In place of `received`, for a transfer that should be asked for anew."""
        self.receiving.remove(sequence)
        sequence.status = Status.WAITING
        self._requeue(sequence)
        self._unref(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence, unless it has ended. Siblings that have not forked yet end with it."""
        if sequence.status is Status.FINISHED:
            return
        if sequence.status is Status.WAITING:
            self.waiting.remove(sequence)
        elif sequence.status is Status.RUNNING:
            self.running.remove(sequence)
        for member in (sequence, *sequence.siblings):
            member.status = Status.FINISHED
        self._free(sequence)

    def schedule(self, query_len: int = 1, num_drafts: int = 0, limit: ChunkLimit | None = None) -> Batch:
        """Every decode that can have its pages, and then as many prompt tokens as fit in the step."""
        batch = Batch(query_len=query_len, num_drafts=num_drafts, awaited_load=self._awaited_load)
        prefilling = []
        for sequence in self.running:  # Forks and preemptions change only the part of the list still to come.
            if sequence.num_computed_tokens >= len(sequence.tokens) - 1:
                self._decode(sequence, batch)
            elif not sequence.num_pending_images:
                prefilling.append(sequence)
        budget = self.max_num_batched_tokens - len(batch.decodes)
        for sequence in sorted(prefilling, key=_prompt_turn):
            start, last = sequence.num_computed_tokens, len(sequence.tokens) - 1
            count = min(budget, limit(batch, start)) if limit else budget
            if not (chunk := self._add_chunk(batch, sequence, count)):
                break
            budget -= chunk.num_tokens
            # Siblings copy the tail page before a step, so they must wait for the next one.
            ready = chunk.end == last and budget and not sequence.siblings
            # Nobody can be preempted any more, since the younger sequences are in the batch by now.
            fits = ready and self._missing_pages(sequence, batch) <= self.pool.free
            if fits and self._decode(sequence, batch):
                budget -= 1
            if chunk.end < last:
                break
        if self._catch_up:
            self._catch_up.schedule(batch, budget)
        for sequence in batch.sequences:
            sequence.inflight_refs += 1
        if batch and self._lora_slots.unloaded:
            batch.loras = self._lora_slots.unloaded
            self._lora_slots.unloaded = {}
        return batch

    def commit(self, batch: Batch, tokens: list[list[int]]) -> list[int]:
        """Appends each decode's new tokens, and returns how many of them count. None of a zombie's do, if it
        has ended, and none after a stop token."""
        for chunk in batch.chunks:
            self.cache.offer(chunk.sequence, chunk.end)
        for group in self._groups:
            group.commit(batch)
        counts = []
        for sequence, new_tokens in zip(batch.decodes, tokens, strict=True):
            sequence.num_computed_tokens -= batch.query_len - len(new_tokens)  # Rejected drafts.
            length = len(sequence.tokens)
            sequence.last_decode_start = length - 1
            for token in new_tokens:
                if sequence.status is Status.FINISHED:
                    break
                sequence.tokens.append(token)
                if token in sequence.sampling.stop_token_ids or len(sequence.tokens) == sequence.max_length:
                    self.finish(sequence)
            counts.append(len(sequence.tokens) - length)
            if len(sequence.tokens) > (sequence.num_offered_pages + 1) * self.page_size:
                self.cache.offer(sequence, len(sequence.tokens) - 1)
        for sequence in batch.sequences:
            self._unref(sequence)
        for copy in reversed(batch.copies):
            self.pools[copy.kind].release([copy.source])
        return counts

    def prompts(self) -> list[Sequence]:
        """Those that have chunks to come, in turn. Only the node's own steps wait for a load."""
        if self._awaited_load:
            return []
        return sorted((each for each in self.running if each.num_uncomputed_tokens > 0), key=_prompt_turn)

    def schedule_lane(self, prompts: list[Sequence], budget: int) -> Batch:
        """Chunks alone, for the prefill lane. It is not ordered with other steps, so a prompt that is in one
        of those waits for its commit, and no other step takes a sequence until `commit_lane`."""
        batch = Batch()
        for sequence in prompts:
            if sequence.inflight_refs > sequence.lane_refs:
                break
            if not (chunk := self._add_chunk(batch, sequence, budget)):
                break
            budget -= chunk.num_tokens
            sequence.inflight_refs += 1
            sequence.lane_refs += 1
        return batch

    def commit_lane(self, batch: Batch) -> None:
        for chunk in batch.chunks:
            chunk.sequence.lane_refs -= 1
        self.commit(batch, tokens=[])

    def _add_chunk(self, batch: Batch, sequence: Sequence, max_tokens: int) -> Chunk | None:
        start = sequence.num_computed_tokens
        end = min(
            [start + max_tokens, len(sequence.tokens) - 1, *(each.limit(sequence) for each in self._groups)]
        )
        if end <= start:
            return None
        chunk = Chunk(sequence, start, end)
        batch.chunks.append(chunk)
        sequence.num_computed_tokens = end
        for group in self._groups:
            group.add_chunk(chunk, batch)
        return chunk

    def _fetch_end(self, sequence: Sequence, num_cached_pages: int) -> int | None:
        """None for a few tokens, which are sooner computed here unless they need the vision encoder."""
        start, end = num_cached_pages * self.page_size, sequence.fetch_end(self.page_size)
        if pull := sequence.pull:
            return end if min(pull.num_tokens, end) - start >= max(1, self.min_remote_prefill) else None
        is_long = end + 1 - start >= max(2, self.min_remote_prefill)
        return end if sequence.has_prefiller and (is_long or sequence.images_from(start)) else None

    def _hold_lora(self, sequence: Sequence) -> None:
        if sequence.lora:
            sequence.lora_slot = self._lora_slots.hold(sequence.lora)

    def _decode(self, sequence: Sequence, batch: Batch) -> bool:
        if sequence.num_computed_tokens + 1 >= sequence.max_length:  # Steps in flight count against it.
            return False
        if sequence.sits_out or sequence.lane_refs:
            return False
        if sequence.siblings:
            self._fork(sequence)
        missing = self._missing_pages(sequence, batch)
        for group in self._groups:  # Its chunks in flight may hold all that it can have.
            if group.limit(sequence) < (len(sequence.pages) + missing) * self.page_size:
                return False
        if (missing or sequence.row < 0) and not self._give_pages(sequence, missing, batch):
            return False
        for group in self._groups:
            group.add_decode(sequence, batch)
        if sequence.row < 0:
            sequence.row = self._free_rows.pop()
            sequence.tokens = list(sequence.tokens)  # Its siblings may have the same list.
            batch.new_decodes.append(sequence)
        if sequence.needs_mask or sequence in batch.kept_in_page:
            batch.masked.append(sequence)
        batch.decodes.append(sequence)
        sequence.num_computed_tokens += batch.query_len
        return True

    def _missing_pages(self, sequence: Sequence, batch: Batch) -> int:
        """The pages that it lacks for a decode, and for the drafts after that."""
        reach = min(sequence.num_computed_tokens + batch.query_len + self.max_drafts, sequence.max_length)
        return max(0, -(-reach // self.page_size) - len(sequence.pages))

    def _fork(self, sequence: Sequence) -> None:
        """The samples for which it has no room go back to the queue, where the prefix cache serves them."""
        num_forks = sequence.num_reserved_seqs - 1
        for sibling in sequence.siblings:
            if sequence.hashes:
                sibling.hashes = sequence.hashes.copy()
        if unforked := sequence.siblings[num_forks:]:
            unforked[0].siblings = unforked[1:]
            self._requeue(unforked[0])
        for sibling in sequence.siblings[:num_forks]:
            sibling.pages = list(sequence.pages)
            sibling.num_computed_tokens = sequence.num_computed_tokens
            sibling.num_offered_pages = sequence.num_offered_pages
            sibling.num_reserved_seqs = 1
            sibling.resume_points = sequence.resume_points
            sibling.draft_gap = sequence.draft_gap
            self.pool.retain(sibling.pages)
            self._hold_lora(sibling)
            self._run(sibling)
        sequence.num_reserved_seqs = 1
        for group in self._groups:
            group.fork(sequence, sequence.siblings[:num_forks])
        sequence.siblings = []

    def _give_pages(self, sequence: Sequence, count: int, batch: Batch) -> bool:
        """All or none. A sequence that starts to decode also needs a tail page that no sibling has."""
        while True:
            copies_tail = sequence.row < 0 and self.pool.is_shared(sequence.pages[-1])
            needed = count + 1 if copies_tail else count
            if needed <= self.pool.free:
                break
            victim = self._victim()
            if not victim or victim is sequence:
                return False
            self._preempt(victim)
        pages = self.pool.allocate(needed)
        if copies_tail:  # The batch takes over this sequence's reference to the shared page.
            batch.copies.append(PageCopy(KvKind.FULL, sequence.pages.pop(), pages[0]))
        sequence.pages += pages
        return True

    def _victim(self) -> Sequence | None:
        # Pages that are about to come back are worth the wait, since a preemption costs a prefill.
        if self._zombies:
            return None
        return next((each for each in reversed(self.running) if not each.serves_peer), None)

    def _requeue(self, sequence: Sequence) -> None:
        """Its answer has begun, so it goes before those that have not."""
        sequence.turn = -math.inf
        insort(self.waiting, sequence, key=_TURN)

    def _preempt(self, victim: Sequence) -> None:
        self.running.remove(victim)
        victim.status = Status.WAITING
        victim.was_preempted = True
        self._requeue(victim)
        self.num_preemptions += 1
        self._free(victim)

    def _run(self, sequence: Sequence) -> None:
        sequence.status = Status.RUNNING
        insort(self.running, sequence, key=_RANK)

    def _unref(self, sequence: Sequence) -> None:
        sequence.inflight_refs -= 1
        if sequence.status is not Status.RUNNING:
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        if sequence.inflight_refs:
            self._zombies.add(sequence)
            return
        self._zombies.discard(sequence)
        self.cache.keep_end(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        for group in self._groups:
            group.free(sequence)
        if sequence.row >= 0:
            self._free_rows.append(sequence.row)
            sequence.row = -1
        if sequence.lora_slot >= 0:
            self._lora_slots.release(sequence.lora)
            sequence.lora_slot = -1
        self.num_reserved_seqs -= sequence.num_reserved_seqs
        sequence.num_reserved_seqs = sequence.num_computed_tokens = 0


def _prompt_turn(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.tokens_before + PATIENCE * sequence.num_uncomputed_tokens
