"""The side of a transfer that writes KV into a peer's pool.

The node announces a step before it runs, if the step holds a chunk that a peer asked for. A dp_rank's layer
counter rises by one for each layer of each announced step, so its value says which layer of which step is
ready to go. Every `Requested` job gets exactly one `Sent`, and only when no write is still reading its pages.
"""

import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

from fabric_lib import TAG_LIMIT, Advanced
from kv_messenger import planner
from kv_messenger.actions import Digest, Digested, JobWritten, Polled, Watch, Write
from kv_messenger.handshake import Callee
from kv_messenger.history import History
from kv_messenger.layout import KvKind
from kv_messenger.messages import (
    Cancel,
    Checksums,
    Drained,
    Message,
    ProtocolError,
    RangeRequest,
    Terms,
    Working,
)
from kv_messenger.peers import Hello, Peer


@dataclass(frozen=True)
class Requested:
    """A receiver wants the KV of all of `tokens` but the last, from the dp_rank `group`."""

    job: int
    tokens: list[int]
    group: int
    details: bytes = b""
    traceparent: str = ""


@dataclass(frozen=True)
class Cached:
    """The first pages of a job need no computing, and can go at once. See `Progress` for the lists."""

    job: int
    pages: list[int]
    window_pages: list[int] = field(default_factory=list)
    states: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Progress:
    """After a step, the first `computed` tokens of a job will have their KV in `pages`."""

    job: int
    computed: int
    pages: list[int]
    window_pages: list[int] = field(default_factory=list)
    """From the first position, like `pages`. Only those of the last window are read."""
    states: list[int] = field(default_factory=list)
    """The first has the state. It is read only once the whole range is computed."""

    def sources(self, kind: KvKind) -> list[int]:
        return (self.pages, self.window_pages, self.states)[kind]


@dataclass(frozen=True)
class Announce:
    """One for each step in which the layer counter of the dp_rank `group` rises, in order, even if empty."""

    chunks: list[Progress]
    group: int = 0


@dataclass(frozen=True)
class Refuse:
    job: int
    reason: str
    held: int = 0
    group: int = 0
    """For the receiver's `Fetched`."""


@dataclass(frozen=True)
class Sent:
    job: int
    bytes: int
    computed_at: float | None
    """When the last layer of the last chunk was ready. None if the job was cut short."""
    history: History = field(default_factory=History, compare=False)
    link_seconds: float = field(default=0.0, compare=False)
    """For how long any write of this node was under way, since the last such notice."""
    num_tokens: int = field(default=0, compare=False)
    """The positions of the pages that it sent."""


@dataclass(eq=False)
class _Job:
    number: int
    peer: Peer
    request: RangeRequest
    routes: list[list[planner.Route]]
    """By KV group."""
    num_unposted: int
    """Pages, counted once for each layer."""
    pages: list[list[int]]
    """By KV group: those to send that are cached, or that announced steps complete."""
    num_reads: int = 0
    """Writes and checksums under way."""
    sums: dict[tuple[int, planner.Route], int] = field(default_factory=dict)
    bytes: int = 0
    moved_at: float = 0.0
    computed_at: float | None = None
    stopped: Drained | None = None
    has_seen_tick: bool = False
    """Most jobs end within a tick, and need no report of progress."""
    history: History = field(default_factory=History)


@dataclass(frozen=True)
class _Claim:
    """The pages of a job that one chunk completes, here and at the receiver, by KV group."""

    job: _Job
    source_pages: list[list[int]]
    target_pages: list[list[int]]


@dataclass
class _DpRank:
    steps: deque[list[_Claim]] = field(default_factory=deque)
    num_announced: int = 0
    num_computed: int = 0
    num_posted: int = 0
    """These three count layers."""
    began_at: float = 0.0
    """When the device could start on the next layer."""
    finished: deque[tuple[float, float]] = field(default_factory=deque)
    """When each layer that is done, and not yet posted, began and ended."""
    posted_at: float = -math.inf


class Sender(Callee):
    def __init__(
        self, hello: Terms | Hello, timeout: float, secret: bytes = b"", gather_seconds: float = 0
    ) -> None:
        """A layer that ends within `gather_seconds` of the last post waits for a later one of its step."""
        super().__init__(hello, timeout, secret)
        self.gather_seconds = gather_seconds
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()
        self._num_reads = 0
        self._link_seconds = self._link_at = 0.0
        self._has_progressed = False
        """Whether a layer has been computed, or a write has landed, since the last tick."""
        self._layers = planner.layer_order(self._terms.kv_groups)
        self._paging = self._terms.paging
        self._dp_ranks = [_DpRank() for _ in range(self._paging.dp)]

    def _on(self, event: object) -> None:
        match event:
            case JobWritten(number) if number in self._jobs:
                job = self._jobs[number]
                job.history.landed(self._now)
                self._finish_read(job)
            case Polled(rank, Advanced(new=num_layers)):
                dp_rank = self._dp_ranks[rank // self._paging.tp]
                dp_rank.num_computed = num_layers
                self._has_progressed = True
                self._post(dp_rank)
            case Digested(owner=number, route=route, value=value, group=group) if number in self._jobs:
                job = self._jobs[number]
                job.sums[group, route] = value
                checked = planner.checked_routes(self._terms.kv_groups, job.routes)
                if len(job.sums) == len(checked):
                    values = [job.sums[each] for each in checked]
                    self._send(job.peer, Checksums(job.request.transfer, values))
                self._finish_read(job)
            case Announce(chunks, index):
                dp_rank = self._dp_ranks[index]
                if not dp_rank.steps:
                    dp_rank.began_at = self._now
                dp_rank.steps.append([self._claim(chunk) for chunk in chunks if chunk.job in self._jobs])
                dp_rank.num_announced += len(self._layers)
                self._out.append(Watch(rank=index * self._paging.tp, until=dp_rank.num_announced))
                self._post(dp_rank)
            case Cached(number, pages, window_pages, states) if number in self._jobs:
                computed = len(pages) * self._paging.page_size
                claim = self._claim(Progress(number, computed, pages, window_pages, states))
                for layer in range(len(self._layers)):
                    self._write(claim, layer, began_at=None, ended_at=self._now)
            case Refuse(number, reason, held, group) if number in self._jobs:
                self._stop(self._jobs[number], reason, held, group)
            case _:
                super()._on(event)

    def _read(self, peer: Peer, message: Message) -> None:
        match message:
            case RangeRequest():
                self._accept(peer, message)
            case Cancel(transfer):
                for job in self._jobs.values():
                    if job.peer is peer and job.request.transfer == transfer:
                        self._stop(job, "cancelled")
                        return
                self._send(peer, Drained(transfer, "cancelled"))
            case _:
                raise ProtocolError(f"a receiver may not send {type(message).__name__}")

    def _accept(self, peer: Peer, request: RangeRequest) -> None:
        kv_groups = peer.terms.kv_groups
        targets = [request.targets(layout.kind) for layout in kv_groups]
        for layout, pages in zip(kv_groups, targets, strict=True):
            num_sent = len(planner.pages_sent(layout, request.held, request.end))
            if not request.pages or request.held < 0 or len(pages) != num_sent:
                raise ProtocolError(f"{len(pages)} pages do not fit a prompt of {len(request.tokens)} tokens")
        if not (
            all(
                0 <= min(pages) <= max(pages) < layout.pages
                for layout, pages in zip(kv_groups, targets, strict=True)
                if pages
            )
            and 0 <= request.source_dp_rank < self._paging.dp
            and 0 <= request.target_dp_rank < peer.terms.paging.dp
            and 0 <= request.tag < TAG_LIMIT
        ):
            raise ProtocolError("a page, dp_rank or tag is out of range")
        routes = request.routes(self._terms, peer.terms)
        if any((route.source_rank, route.target_rank) not in peer.links for each in routes for route in each):
            raise ProtocolError("a transfer needs a pair of ranks that is not linked")
        job = _Job(
            number=next(self._numbers),
            peer=peer,
            request=request,
            routes=routes,
            num_unposted=sum(len(targets[group]) for group, _ in self._layers),
            pages=[[] for _ in kv_groups],
        )
        self._jobs[job.number] = job
        self._out.append(
            Requested(
                job.number, request.tokens, request.source_dp_rank, request.details, request.traceparent
            )
        )

    def _claim(self, chunk: Progress) -> _Claim:
        job = self._jobs[chunk.job]
        request = job.request
        claim = _Claim(job, source_pages=[], target_pages=[])
        for layout, claimed in zip(self._terms.kv_groups, job.pages, strict=True):
            first = planner.pages_sent(layout, request.held, request.end).start + len(claimed)
            num_ready = planner.pages_ready(layout, request.end, chunk.computed)
            sources = chunk.sources(layout.kind)[first:num_ready]
            claim.source_pages.append(sources)
            claim.target_pages.append(
                request.targets(layout.kind)[len(claimed) : len(claimed) + len(sources)]
            )
            claimed += sources
        return claim

    def _post(self, dp_rank: _DpRank) -> None:
        num_layers = len(self._layers)
        num_done = min(dp_rank.num_computed, dp_rank.num_announced)
        while dp_rank.num_posted + len(dp_rank.finished) < num_done:
            dp_rank.finished.append((dp_rank.began_at, self._now))
            dp_rank.began_at = self._now
        if self._now < dp_rank.posted_at + self.gather_seconds:
            num_done -= num_done % num_layers
        while dp_rank.num_posted < num_done:
            began_at, ended_at = dp_rank.finished.popleft()
            for claim in dp_rank.steps[0]:
                self._write(claim, dp_rank.num_posted % num_layers, began_at, ended_at)
            dp_rank.num_posted += 1
            dp_rank.posted_at = self._now
            if not dp_rank.num_posted % num_layers:
                dp_rank.steps.popleft()

    def _write(self, claim: _Claim, layer: int, began_at: float | None, ended_at: float) -> None:
        job = claim.job
        group, layer_in_group = self._layers[layer]
        sources, targets = claim.source_pages[group], claim.target_pages[group]
        if not sources or job.stopped is not None:
            return
        if not job.num_reads:
            job.moved_at = self._now
        ours, theirs = self._terms.kv_groups, job.peer.terms.kv_groups
        num_bytes = 0
        for route in job.routes[group]:
            write = Write(
                link=job.peer.links[route.source_rank, route.target_rank],
                job=job.number,
                length=route.length,
                source=planner.locate(ours, group, layer_in_group, route.source_head, sources),
                target=planner.locate(theirs, group, layer_in_group, route.target_head, targets),
                region=job.peer.terms.ranks[route.target_rank],
                tag=job.request.tag,
            )
            self._out.append(write)
            num_bytes += route.length * len(sources)
            self._count_reads(job, 1)
        job.bytes += num_bytes
        job.history.posted(layer, num_bytes, len(job.routes[group]), began_at, ended_at)
        job.num_unposted -= len(sources)
        if not job.num_unposted:
            job.computed_at = self._now
            if job.request.verify:
                self._digest(job)

    def _digest(self, job: _Job) -> None:
        for group, route in planner.checked_routes(self._terms.kv_groups, job.routes):
            pages = job.pages[group]
            self._out.append(Digest(sending=True, owner=job.number, route=route, pages=pages, group=group))
            self._count_reads(job, 1)

    def _count_reads(self, job: _Job, change: int) -> None:
        if self._num_reads:
            self._link_seconds += self._now - self._link_at
        self._link_at = self._now
        self._num_reads += change
        job.num_reads += change

    def _finish_read(self, job: _Job) -> None:
        self._has_progressed = True
        self._count_reads(job, -1)
        job.moved_at = self._now
        self._settle(job)

    def _stop(self, job: _Job, reason: str, held: int = 0, dp_rank: int = 0) -> None:
        job.stopped = Drained(job.request.transfer, reason, held, dp_rank)
        self._settle(job)

    def _settle(self, job: _Job) -> None:
        if job.num_reads or (job.num_unposted and job.stopped is None):
            return
        if job.stopped is not None:
            self._send(job.peer, job.stopped)
        del self._jobs[job.number]
        computed_at = job.computed_at if job.stopped is None else None
        num_tokens = len(job.pages[0]) * self._paging.page_size
        self._out.append(
            Sent(job.number, job.bytes, computed_at, job.history, self._link_seconds, num_tokens)
        )
        self._link_seconds = 0.0

    def _lose(self, peer: Peer, reason: str) -> None:
        for job in [job for job in self._jobs.values() if job.peer is peer]:
            self._count_reads(job, -job.num_reads)
            self._stop(job, reason)

    def _expire(self) -> None:
        for job in self._jobs.values():
            if job.num_reads and self._now > job.moved_at + self._timeout:
                self._fence(job.peer, f"no write landed within {self._timeout:g} s")
        self._report_progress()

    def _report_progress(self) -> None:
        """Work on any job counts for all of them, because it shortens the queue that they stand in."""
        owed: dict[Peer, list[int]] = defaultdict(list)
        for job in self._jobs.values():
            if self._has_progressed and job.has_seen_tick:
                owed[job.peer].append(job.request.transfer)
            job.has_seen_tick = True
        self._has_progressed = False
        for peer, transfers in owed.items():
            self._send(peer, Working(transfers))
