"""Serves the KV that peers ask for: from the prefix cache at once, and the rest as it is computed.

A job's sequence stays with the scheduler, holding its pages, until the messenger has no more use for them.
"""

from dataclasses import dataclass, field
from functools import partial

from kv_messenger import Announce, Cached, Progress, Refuse, Requested, Sent
from kvbaton.core import logs
from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.core.sampling import Sampling
from kvbaton.core.tracing import Stage, Trace
from kvbaton.node.node import MAX_WAITING, Node, PromptInputs
from kvbaton.scheduler.batch import Batch
from kvbaton.scheduler.sequence import Sequence, Status
from prefiller.pulls import PullServer
from prefiller.timeline import Timelines, TransferRecord

LINK_MEMORY, LINK_MEMORY_SECONDS = 0.9, 10.0
"""A link that looks slow gets no prompts, so its rate is forgotten after a while, and measured again."""
_KV_ONLY = Sampling(max_tokens=0)


@dataclass
class _Job:
    request: Requested
    arrived_at: float
    trace: Trace | None
    extras: PromptExtras = field(default_factory=PromptExtras)
    sequence: Sequence | None = None
    """None while the driver prepares its inputs."""
    launched_at: float | None = None


class Prefiller:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._metrics = node.metrics
        self._jobs: dict[int, _Job] = {}
        self._by_sequence: dict[Sequence, _Job] = {}
        self.pulls = PullServer(node)
        self.timelines = Timelines()
        self._link_seconds = self._link_tokens = self._sent_at = 0.0

    @property
    def idle(self) -> bool:
        return not self._jobs

    def link_token_seconds(self, now: float) -> float:
        """What sending one token's KV has lately taken, or 0. For any thread."""
        is_known = self._link_tokens and (self._jobs or now < self._sent_at + LINK_MEMORY_SECONDS)
        return self._link_seconds / self._link_tokens if is_known else 0.0

    def check(self, only_held: bool = False) -> None:
        """Raises if a new job is refused. Any thread may call it."""
        if self._node.draining and not only_held:  # Its streams leave with their KV.
            raise RequestError("this prefiller is shutting down")
        if len(self._jobs) >= MAX_WAITING:
            raise RequestError(f"{MAX_WAITING} prompts are queued on this prefiller")

    def requested(self, notice: Requested, now: float, trace: Trace | None = None) -> None:
        """A peer wants KV. `add` or `refuse` follows, once the driver has loaded the prompt's adapter."""
        self._jobs[notice.job] = _Job(notice, arrived_at=now, trace=trace)

    def add(self, number: int, inputs: PromptInputs) -> None:
        if not (job := self._jobs.get(number)):  # It was cancelled meanwhile.
            return
        job.extras = inputs.extras
        if job.extras.only_held:
            self.pulls.add(job.request, inputs)
            return
        job.sequence = Sequence(
            tokens=job.request.tokens,
            prompt_length=len(job.request.tokens),
            sampling=_KV_ONLY,
            dp_rank=job.request.group,
            hashes=inputs.hashes,
            lora=inputs.lora,
            images=inputs.images,
            pull=self._node.pull_for(job.extras.holder, len(job.request.tokens)),
            priority=inputs.priority,
            queued_at=job.arrived_at,
        )
        self._by_sequence[job.sequence] = job
        self._node.schedulers[job.request.group].add(job.sequence)

    def refuse(self, number: int, error: RequestError) -> None:
        """The peer prefills by itself, and `sent` follows."""
        self._node.driver.post(Refuse(number, str(error)))

    def admitted(self, sequence: Sequence, now: float) -> None:
        extras = self._by_sequence[sequence].extras
        if sequence.pull and extras.holder:
            self._node.fetches.start(sequence, extras.holder.address, extras, now, self._go_on)
        else:
            self._go_on(sequence, None, now)

    def scheduled(self, dp_rank: int, batch: Batch, now: float) -> None:
        progress = []
        for chunk in batch.peer_chunks:
            sequence = chunk.sequence
            job = self._by_sequence[sequence]
            self._node.dequeue(sequence, now)
            if job.launched_at is None:
                job.launched_at = now
            own = Progress(
                job=job.request.job,
                computed=chunk.end,
                pages=sequence.pages,
                window_pages=sequence.window_pages,
                states=sequence.states,
            )
            progress.append(own)
        if self.pulls.pulls:
            self.pulls.resume(dp_rank)
        if progress:
            self._node.driver.post(Announce(progress, group=dp_rank))
        if any(
            not each.pull for each in self._node.schedulers[dp_rank].receiving
        ):  # A pull waits in no queue.
            self._refuse_waiting(dp_rank)

    def sent(self, notice: Sent, now: float) -> None:
        """The messenger says that no write reads a job's pages any more."""
        job = self._jobs.pop(notice.job, None)
        if job and job.trace:
            _end_trace(job.trace, job, notice, now)
        self.pulls.end(notice.job)
        self._metrics.sent_bytes.inc(notice.bytes)
        if notice.computed_at is not None:  # Pulls count too, since a decoder sends nothing else.
            self._link_seconds = LINK_MEMORY * self._link_seconds + notice.link_seconds
            self._link_tokens = LINK_MEMORY * self._link_tokens + notice.num_tokens
            self._sent_at = now
        if not job or not (sequence := job.sequence):
            return
        del self._by_sequence[sequence]
        self._node.finish(sequence)
        if notice.computed_at is not None:
            began_at = notice.computed_at if job.launched_at is None else job.launched_at
            self._metrics.prefill_time.observe(notice.computed_at - began_at)
            self._metrics.transfer_tail.observe(now - notice.computed_at)
        facts = {"tokens": sequence.prompt_length, "cached_tokens": sequence.num_cached_tokens}
        logs.requests.info("sent KV", extra=logs.about(job.extras.request_id, **facts, bytes=notice.bytes))
        record = TransferRecord(job.extras.request_id, len(sequence.tokens), job.arrived_at, notice.history)
        self.timelines.add(record)

    def _go_on(self, sequence: Sequence, error: str | None, now: float) -> None:
        """It has all the KV that it will not compute. A failed pull is no error of the job's."""
        if not (job := self._by_sequence.get(sequence)):
            return
        number = job.request.job
        # Pages that are still coming from the host go with its first chunk, layer by layer.
        if sequence.num_offered_pages and not sequence.awaits_load:
            self._node.dequeue(sequence, now)
            states = [sequence.state_source] if sequence.state_source >= 0 else list(sequence.states)
            pages = sequence.pages[: sequence.num_offered_pages]
            self._node.driver.post(Cached(number, pages, list(sequence.window_pages), states))
        self._node.process_images(sequence, partial(self.refuse, number))

    def _refuse_waiting(self, dp_rank: int) -> None:
        """A node that waits for KV lets no peer wait in its queue, or two full nodes could wait for ever."""
        for sequence, job in self._by_sequence.items():
            if sequence.status is Status.WAITING and sequence.dp_rank == dp_rank:
                self._node.finish(sequence)
                error = RequestError("this node waits for KV itself, so it queues no peer")
                self.refuse(job.request.job, error)


def _end_trace(trace: Trace, job: _Job, notice: Sent, now: float) -> None:
    """The prefill and the sending overlap, since each layer is sent while the next is computed."""
    first_piece = next(notice.history.pieces(), None)
    sending_at = first_piece.posted_at if first_piece else None
    began_at = min(filter(None, (job.launched_at, sending_at)), default=None)
    trace.stages.append(Stage("queue", job.arrived_at, began_at))
    if job.launched_at is not None:
        trace.stages.append(Stage("prefill", job.launched_at, notice.computed_at))
    if sending_at is not None:
        trace.stages.append(Stage("send", sending_at, now, {"bytes": notice.bytes}))
    trace.attributes |= {
        "gen_ai.request.id": job.extras.request_id,
        "tokens": len(job.request.tokens) - 1,
        "cached_tokens": job.sequence.num_cached_tokens if job.sequence else 0,
    }
    trace.end("the transfer was refused or cut short" if notice.computed_at is None else None)
