"""The prefiller's side of a transfer.

The node announces each batch before it runs. A group's layer counter rises by one for each layer of each of
its batches, so its value says which layer of which batch is ready to go. Every `Requested` job gets exactly
one `Sent`, and only when none of its writes is still reading its pages.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass, field

from fabric_lib import TAG_LIMIT
from kv_messenger import planner
from kv_messenger.actions import Counted, Digest, Digested, Landed, Watch, Write
from kv_messenger.handshake import Callee
from kv_messenger.history import History
from kv_messenger.messages import Cancel, Checksums, Drained, Hello, Message, Prefill, ProtocolError
from kv_messenger.peers import Peer


@dataclass(frozen=True)
class Requested:
    """A receiver wants the KV of all of `tokens` but the last, from the attention group `group`."""

    job: int
    tokens: list[int]
    group: int
    details: bytes = b""


@dataclass(frozen=True)
class Cached:
    """The first pages of a job need no computing, and can go at once."""

    job: int
    pages: list[int]


@dataclass(frozen=True)
class Progress:
    """After a batch, the first `computed` tokens of a job will have their KV in `pages`."""

    job: int
    computed: int
    pages: list[int]


@dataclass(frozen=True)
class Announce:
    """One for each batch of each group, in order, even if it holds no job that is wanted."""

    chunks: list[Progress]
    group: int = 0


@dataclass(frozen=True)
class Refuse:
    job: int
    reason: str


@dataclass(frozen=True)
class Sent:
    job: int
    bytes: int
    computed_at: float | None
    """When the last layer of the last chunk was ready. None if the job was cut short."""
    history: History = field(default_factory=History, compare=False)


@dataclass(eq=False)
class _Job:
    number: int
    peer: Peer
    request: Prefill
    routes: list[list[planner.Route]]
    """The model's, and then the draft's."""
    unposted: int
    """Pages, counted once for each layer."""
    pages: list[int] = field(default_factory=list)
    """Those to send that are cached, or that announced batches complete."""
    reading: int = 0
    """Writes and checksums under way."""
    sums: dict[int, int] = field(default_factory=dict)
    bytes: int = 0
    moved_at: float = 0.0
    computed_at: float | None = None
    stopped: str | None = None
    history: History = field(default_factory=History)


@dataclass
class _Group:
    batches: deque[list[tuple[_Job, list[int], list[int]]]] = field(default_factory=deque)
    """For each chunk: its job, and the source and target pages that it completes."""
    announced: int = 0
    counted: int = 0
    posted: int = 0
    """These three are in layers."""
    began_at: float = 0.0
    """When the device could start on the next layer."""
    finished: deque[tuple[float, float]] = field(default_factory=deque)
    """When each layer that is done, and not yet posted, began and ended."""
    posted_at: float = -math.inf


class Sender(Callee):
    def __init__(self, hello: Hello, timeout: float, secret: bytes = b"", gather_seconds: float = 0) -> None:
        """A layer that ends within `gather_seconds` of the last post waits for a later one of its batch."""
        super().__init__(hello, timeout, secret)
        self.gather_seconds = gather_seconds
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()
        self._layers = sum(layout.layers for layout in hello.layouts)
        self._groups = [_Group() for _ in range(hello.layout.dp)]

    def _on(self, event: object) -> None:
        layout = self._hello.layout
        match event:
            case Counted(rank, layers):
                group = self._groups[rank // layout.tp]
                group.counted = layers
                self._post(group)
            case Landed(number) if job := self._jobs.get(number):
                job.history.landed(self._now)
                self._finish_reading(job)
            case Digested(number, route, value) if job := self._jobs.get(number):
                job.sums[route] = value
                if len(job.sums) == len(job.routes[0]):
                    self._send(
                        job.peer,
                        Checksums(job.request.transfer, [job.sums[each] for each in sorted(job.sums)]),
                    )
                self._finish_reading(job)
            case Announce(chunks, index):
                group = self._groups[index]
                if not group.batches:
                    group.began_at = self._now
                group.batches.append([self._claim(chunk) for chunk in chunks if chunk.job in self._jobs])
                group.announced += self._layers
                self._out.append(Watch(index * layout.tp, group.announced))
                self._post(group)
            case Cached(number, pages) if number in self._jobs:
                job, source, target = self._claim(Progress(number, len(pages) * layout.page_size, pages))
                for layer in range(self._layers if source and job.stopped is None else 0):
                    self._write(job, layer, source, target, (None, self._now))
            case Refuse(number, reason) if job := self._jobs.get(number):
                self._stop(job, reason)
            case _:
                super()._on(event)

    def _read(self, peer: Peer, message: Message) -> None:
        match message:
            case Prefill():
                self._accept(peer, message)
            case Cancel(transfer):
                for job in self._jobs.values():
                    if job.peer is peer and job.request.transfer == transfer:
                        self._stop(job, "cancelled")
                        return
                self._send(peer, Drained(transfer, "cancelled"))
            case _:
                raise ProtocolError(f"a receiver may not send {type(message).__name__}")

    def _accept(self, peer: Peer, request: Prefill) -> None:
        ours, theirs, pages = self._hello.layout, peer.terms.layout, request.pages
        if not pages or not 0 <= request.held == planner.pages_sent(ours, len(request.tokens)) - len(pages):
            raise ProtocolError(f"{len(pages)} pages do not fit a prompt of {len(request.tokens)} tokens")
        groups = 0 <= request.source_group < ours.dp and 0 <= request.target_group < theirs.dp
        if min(pages) < 0 or max(pages) >= theirs.pages or not 0 <= request.tag < TAG_LIMIT or not groups:
            raise ProtocolError("a page, group or tag is out of range")
        routes = [
            planner.routes(*layouts, request.source_group, request.target_group, request.seed)
            for layouts in zip(self._hello.layouts, peer.terms.layouts, strict=True)
        ]
        job = _Job(next(self._numbers), peer, request, routes, self._layers * len(pages))
        self._jobs[job.number] = job
        self._out.append(Requested(job.number, request.tokens, request.source_group, request.details))

    def _claim(self, chunk: Progress) -> tuple[_Job, list[int], list[int]]:
        job = self._jobs[chunk.job]
        request, done = job.request, len(job.pages)
        ready = planner.pages_ready(self._hello.layout, len(request.tokens), chunk.computed)
        source = chunk.pages[request.held + done : ready]
        job.pages += source
        return job, source, request.pages[done : len(job.pages)]

    def _post(self, group: _Group) -> None:
        layers, done = self._layers, min(group.counted, group.announced)
        while group.posted + len(group.finished) < done:
            group.finished.append((group.began_at, self._now))
            group.began_at = self._now
        if self._now < group.posted_at + self.gather_seconds:
            done -= done % layers
        while group.posted < done:
            times = group.finished.popleft()
            for job, source, target in group.batches[0]:
                if source and job.stopped is None:
                    self._write(job, group.posted % layers, source, target, times)
            group.posted, group.posted_at = group.posted + 1, self._now
            if not group.posted % layers:
                group.batches.popleft()

    def _write(
        self, job: _Job, layer: int, source: list[int], target: list[int], times: tuple[float | None, float]
    ) -> None:
        peer, ours, theirs = job.peer, self._hello, job.peer.terms
        part, starts, index, before = 0, (0, 0), layer, job.bytes
        if layer >= ours.layout.layers:
            part, starts, index = 1, (ours.layout.bytes, theirs.layout.bytes), layer - ours.layout.layers
        if not job.reading:
            job.moved_at = self._now
        for route in job.routes[part]:
            write = planner.plan_layer(
                ours.layouts[part], theirs.layouts[part], route, index, source, target, starts
            )
            link = peer.links[route.source_rank, route.target_rank]
            self._out.append(Write(link, job.number, write, theirs.ranks[route.target_rank], job.request.tag))
            job.bytes += write.length * len(source)
            job.reading += 1
        job.history.posted(layer, job.bytes - before, len(job.routes[part]), *times)
        job.unposted -= len(source)
        if not job.unposted:
            job.computed_at = self._now
            # The draft's KV has no checksum: it cannot change an answer.
            for index, route in enumerate(job.routes[0] if job.request.verify else ()):
                self._out.append(
                    Digest(route.source_rank, job.number, index, job.pages, route.source_head, route.heads)
                )
                job.reading += 1

    def _finish_reading(self, job: _Job) -> None:
        job.reading, job.moved_at = job.reading - 1, self._now
        self._settle(job)

    def _stop(self, job: _Job, reason: str) -> None:
        job.stopped = reason
        self._settle(job)

    def _settle(self, job: _Job) -> None:
        if job.reading or (job.unposted and job.stopped is None):
            return
        if job.stopped is not None:
            self._send(job.peer, Drained(job.request.transfer, job.stopped))
        del self._jobs[job.number]
        self._out.append(
            Sent(job.number, job.bytes, job.computed_at if job.stopped is None else None, job.history)
        )

    def _lose(self, peer: Peer, reason: str) -> None:
        for job in [job for job in self._jobs.values() if job.peer is peer]:
            job.reading = 0
            self._stop(job, reason)

    def _expire(self) -> None:
        for job in self._jobs.values():
            if job.reading and self._now > job.moved_at + self._timeout:
                self._fence(job.peer, f"no write landed within {self._timeout:g} s")
