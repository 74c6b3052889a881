"""Drives a real node on a profile's step times, with a simulated link in place of its messenger.

A batch that only decodes stays the same until a stream ends or something arrives. So it is scheduled once and
stands for that many steps, which is what makes a large cluster quick to simulate. For the same reason, a
stream to which a step only adds a token is left out of that step's commit.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from decoder.duty import Decoder
from kv_messenger import Announce, Cached, Fetch, Fetched, KvKind, Progress, Refuse, Requested, Sent
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.node.load_report import report_load
from kvbaton.node.node import Node
from kvbaton.node.step_sizer import StepSizer
from kvbaton.node.tick import StepLoop
from kvbaton.router.routing.policy import NodeLoad
from kvbaton.scheduler.batch import Batch, StepOutput
from kvbaton.scheduler.host_tier import HostCopy, TierSize
from kvbaton.scheduler.scheduler import Scheduler
from prefiller.duty import Prefiller

if TYPE_CHECKING:
    from kvbaton.plan.cluster import SimulatedCluster

MOST_STEPS = 64
"""After this many, a batch is timed again, because its contexts have grown."""
MESSAGE_SECONDS = 0.0005
"""Assumed for a decoder's request to reach a prefiller, and again for the last write to be noticed."""


@dataclass
class _Transfer:
    fetch: Fetch
    receiver: "SimulatedNode"
    end: int
    num_sent_tokens: int
    """The positions that the receiver has, or that are on their way."""


class SimulatedNode(NodeLoad):
    def __init__(self, cluster: "SimulatedCluster", number: int) -> None:
        profile, setup = cluster.profile, cluster.setup
        self.number = number
        self.role_since = -math.inf
        max_num_seqs = min(profile.max_num_seqs, cluster.step_tokens)
        host_pages = setup.host_tokens // profile.page_size if cluster.simulator.caches else 0
        held_tokens = max(profile.held_tokens, setup.host_tokens)
        super().__init__(setup.dp * held_tokens * cluster.simulator.caches, setup.dp * max_num_seqs)
        self._cluster = cluster
        self._page_size = profile.page_size
        self._schedulers = [
            Scheduler(
                num_pages=profile.pages,
                page_size=profile.page_size,
                max_num_seqs=max_num_seqs,
                max_num_batched_tokens=cluster.step_tokens,
                min_remote_prefill=cluster.least_fetch,
                max_drafts=setup.drafts.speculation.num_speculative_tokens if setup.drafts else 0,
            )
            for _ in range(setup.dp)
        ]
        node = self._node = Node(
            self._schedulers, cluster.simulator.metrics, driver=self, address=str(number)
        )
        self.decoder = Decoder(node)
        self._prefiller = Prefiller(node)
        self._sizer = StepSizer(
            target=cluster.deployment.itl_target,
            max_tokens=cluster.step_tokens,
            batch_sizes=[],
            chunk_lengths=cluster.chunk_lengths,
            metrics=node.metrics,
            delivery_seconds=setup.delivery_seconds,
        )
        sizes = {KvKind.FULL: TierSize(host_pages, profile.page_size * setup.token_bytes)}
        for scheduler in self._schedulers if host_pages else ():
            scheduler.add_host_tier(sizes, 1 / setup.host_rate, lambda: self._sizer.prefill_pace[1])
        self._copies_end_at = defaultdict[tuple[int, bool], float](float)
        """By DP rank and direction."""
        drafts = setup.drafts.planner(max_num_seqs, node.metrics) if setup.drafts else None
        self._loop = StepLoop(node, self.decoder, self._prefiller, drafts, self._sizer)
        self._inbox: list[tuple[int, Callable[[], None]]] = []
        """Each call waits until that many steps have ended."""
        self._batches: list[Batch] = []
        """One for each DP rank, while a step runs."""
        self._began_at = self.step_seconds = 0.0
        self.num_steps = 0
        """How many steps the batches stand for."""
        self._num_ended = 0
        self._jobs = itertools.count()
        self._transfers: dict[int, _Transfer] = {}
        self._announced: list[Progress] = []
        self._link_free_at = 0.0

    def send_report(self) -> None:
        now = self._cluster.now
        link_token_seconds = self._prefiller.link_token_seconds(now)
        self.take_report(
            report_load(self._schedulers, self._sizer, link_token_seconds, now - self.role_since)
        )

    def call(self, work: Callable[[], None], *, adds_work: bool) -> None:
        """Between steps. A pipelined node has scheduled its next step by then, so new work misses it."""
        if not self._batches:
            work()
            self._start()
            return
        num_steps = min(self.num_steps, int((self._cluster.now - self._began_at) / self.step_seconds) + 1)
        if adds_work:
            num_steps += self._cluster.profile.pipeline_depth - 1
        self._inbox.append((self._num_ended + num_steps, work))
        if num_steps < self.num_steps:
            self._end_after(num_steps)

    def post(self, command: object) -> None:
        match command:
            case Fetch():
                sender = self._cluster.nodes[int(command.address)]
                serve = partial(sender.call, partial(sender._serve, command, self), adds_work=True)
                self._cluster.at(self._cluster.now + MESSAGE_SECONDS, serve)
            case Cached(job, pages):
                self._send(job, len(pages) * self._page_size, self._cluster.now)
            case Announce(chunks):
                self._announced += chunks
            case Refuse(job, reason, held, group):
                refused = Fetched(self._transfers[job].fetch.transfer, reason, held, group)
                self._cluster.at(
                    self._cluster.now + MESSAGE_SECONDS, partial(self._end_transfer, job, refused)
                )

    def copy(self, dp_rank: int, copy: HostCopy) -> None:
        setup, key = self._cluster.setup, (dp_rank, copy.to_host)
        seconds = len(copy.host_pages[KvKind.FULL]) * self._page_size * setup.token_bytes / setup.host_rate
        end_at = self._copies_end_at[key] = max(self._copies_end_at[key], self._cluster.now) + seconds
        copied = partial(self._schedulers[dp_rank].copied, copy.number)
        self._cluster.at(end_at, partial(self.call, copied, adds_work=False))

    def process_images(self, *_: Any) -> None:
        raise NotImplementedError("a trace has no images")

    def _start(self) -> None:
        num_preemptions = sum(each.num_preemptions for each in self._schedulers)
        batches = self._schedule(self._num_ended)
        if not any(batches) and self._inbox:
            batches = self._schedule(max(due for due, _ in self._inbox))
        self._batches = batches if any(batches) else []
        self._began_at = self._cluster.now
        if self._batches:
            self.step_seconds = max(map(self._time, batches))  # DP ranks keep step.
            for dp_rank, batch in enumerate(batches):
                if batch.awaited_load:
                    loading = self._copies_end_at[dp_rank, False] - self._cluster.now
                    self.step_seconds = max(self.step_seconds, loading)
            # The pages of a preempted sequence may let another in at the next step.
            has_preempted = num_preemptions != sum(each.num_preemptions for each in self._schedulers)
            self._end_after(1 if has_preempted else min(map(self._steady_steps, self._schedulers, batches)))

    def _schedule(self, num_ended: int) -> list[Batch]:
        inbox = self._inbox
        self._inbox = [(due, work) for due, work in inbox if due > num_ended]
        for due, work in inbox:
            if due <= num_ended:
                work()
        return self._loop.schedule(self._cluster.now)

    def _time(self, batch: Batch) -> float:
        """Each draft that is verified counts as a stream, since it reads its sequence's KV again."""
        times, drafts, width = self._cluster.simulator.times, self._cluster.setup.drafts, batch.query_len
        context = sum([sequence.num_computed_tokens for sequence in batch.decodes])
        chunks = [(chunk.start, chunk.end) for chunk in batch.chunks]
        seconds = times.step(width * len(batch.decodes), width * context, chunks, self._cluster.chunk_lengths)
        if drafts and batch.decodes:
            seconds += batch.num_drafts * drafts.cost * times.step(1, 0)
        return seconds

    def _steady_steps(self, scheduler: Scheduler, batch: Batch) -> int:
        if batch.chunks or len(batch.decodes) < len(scheduler.running) or self._cluster.setup.drafts:
            return 1
        if not batch:
            return MOST_STEPS
        return min(
            MOST_STEPS,
            1 + scheduler.pool.free // len(batch.decodes) * self._page_size,
            *[sequence.max_length - sequence.num_computed_tokens for sequence in batch.decodes],
            *[due - self._num_ended for due, _ in self._inbox],
        )

    def _end_after(self, num_steps: int) -> None:
        self.num_steps = num_steps
        end = partial(self._end, self._batches, num_steps)
        self._cluster.at(self._began_at + num_steps * self.step_seconds, end)

    def _end(self, batches: list[Batch], num_steps: int) -> None:
        if batches is not self._batches or num_steps != self.num_steps:
            return  # It was cut short.
        cluster, outputs = self._cluster, []
        for scheduler, batch in zip(self._schedulers, batches, strict=True):
            cluster.count(batch, num_steps, self.step_seconds)
            self._skip(scheduler, batch, num_steps - 1)
            if not cluster.setup.drafts:
                cluster.hear_tokens(self, self._commit_uneventful(batch))
            output = StepOutput(finished_at=cluster.now, tokens=[[0]] * len(batch.decodes))
            if cluster.setup.drafts:
                cluster.setup.drafts.verify(batch, output, cluster.rng)
            outputs.append(output)
        self._loop.update(batches, outputs, num_steps)
        self._num_ended += num_steps
        for chunk in self._announced:
            self._send(chunk.job, chunk.computed, self._began_at + self.step_seconds / cluster.setup.layers)
        self._announced = []
        self._start()

    def _skip(self, scheduler: Scheduler, batch: Batch, num_steps: int) -> None:
        skipped = [0] * num_steps
        for sequence in batch.decodes if skipped else ():
            sequence.tokens += skipped
            sequence.num_computed_tokens += num_steps
            if (beyond := sequence.num_computed_tokens - len(sequence.pages) * self._page_size) > 0:
                sequence.pages += scheduler.pool.allocate(-(-beyond // self._page_size))

    def _commit_uneventful(self, batch: Batch) -> list[int]:
        """Takes the streams out of the batch that neither begin nor end, and have no page for the cache.
        Returns the numbers of their requests."""
        numbers, others = [], []
        for sequence in batch.decodes:
            tokens = sequence.tokens
            fills_page = sequence.hashes and len(tokens) >= (sequence.num_offered_pages + 1) * self._page_size
            if fills_page or len(tokens) + 1 == sequence.max_length or sequence in batch.new_decodes:
                others.append(sequence)
            else:
                tokens.append(0)
                sequence.inflight_refs -= 1
                numbers.append(-1 - tokens[0])
        batch.decodes = others
        return numbers

    def _serve(self, fetch: Fetch, receiver: "SimulatedNode") -> None:
        assert fetch.end is not None
        job = next(self._jobs)
        self._transfers[job] = _Transfer(fetch, receiver, fetch.end, fetch.held * self._page_size)
        backlogs = [each.backlog for each in self._schedulers] if len(self._schedulers) > 1 else [0]
        group = backlogs.index(min(backlogs)) if fetch.source_group is None else fetch.source_group
        requested = Requested(job, fetch.tokens[: fetch.end + 1], group)
        self._prefiller.requested(requested, self._cluster.now)
        self._prefiller.add(job, self._cluster.inputs(PromptExtras.decode(fetch.details)))

    def _send(self, job: int, num_tokens: int, first_layer_at: float) -> None:
        """Layers leave as they are computed, so a fast link adds only the last one's time."""
        setup, transfer = self._cluster.setup, self._transfers[job]
        seconds = max(0, num_tokens - transfer.num_sent_tokens) * setup.token_bytes / setup.link_rate
        transfer.num_sent_tokens = max(transfer.num_sent_tokens, num_tokens)
        self._link_free_at = max(self._link_free_at, first_layer_at) + seconds
        if num_tokens == transfer.end:
            landed_at = max(self._link_free_at, self._cluster.now + seconds / setup.layers)
            self._cluster.at(landed_at + MESSAGE_SECONDS, partial(self._end_transfer, job))

    def _end_transfer(self, job: int, refused: Fetched | None = None) -> None:
        transfer, now = self._transfers.pop(job), self._cluster.now
        setup, num_tokens = (
            self._cluster.setup,
            transfer.end - transfer.fetch.held * self._page_size,
        )
        seconds = num_tokens * setup.token_bytes / setup.link_rate
        sent = Sent(
            job, bytes=0, computed_at=None if refused else now, link_seconds=seconds, num_tokens=num_tokens
        )
        self.call(partial(self._prefiller.sent, sent, now), adds_work=False)
        fetched = refused or Fetched(transfer.fetch.transfer)
        transfer.receiver.call(partial(transfer.receiver._node.fetches.fetched, fetched, now), adds_work=True)
