"""The prefiller's side of a transfer, as a state machine with no I/O and no clock.

The node announces each batch before it runs. The layer counter rises by one for each layer of each batch,
so its value says which layer of which batch is ready to go. Every `Requested` job gets exactly one `Sent`,
and only when none of its writes is still reading its pages.
"""

import itertools
from collections import deque
from dataclasses import dataclass

from fabric_lib import TAG_LIMIT, Advanced, Closed, Received
from kv_messenger import handshake, planner
from kv_messenger.actions import Fence, Landed, Send, Tick, Watch, Write
from kv_messenger.messages import Cancel, Drained, Hello, Prefill, ProtocolError, decode


@dataclass(frozen=True)
class Requested:
    """A receiver wants the KV of all of `tokens` but the last."""

    job: int
    tokens: list[int]


@dataclass(frozen=True)
class Progress:
    """After a batch, the first `computed` tokens of a job will have their KV in `pages`."""

    job: int
    computed: int
    pages: list[int]


@dataclass(frozen=True)
class Announce:
    """One for each batch, in order, even if none of its jobs is still wanted."""

    chunks: list[Progress]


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


@dataclass
class _Job:
    number: int
    link: int
    request: Prefill
    unposted: int
    """Units, as the receiver counts them."""
    announced: int = 0
    """Pages."""
    writes: int = 0
    bytes: int = 0
    moved_at: float = 0.0
    computed_at: float | None = None
    stopped: str | None = None


class Sender:
    def __init__(self, hello: Hello, timeout: float) -> None:
        self._hello = hello
        self._timeout = timeout
        self._peers: dict[int, Hello] = {}
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()
        self._batches: deque[list[tuple[_Job, list[int], list[int]]]] = deque()
        self._counter = self._posted = self._announced = 0

    def handle(self, event: object, now: float) -> list[object]:
        match event:
            case Advanced(_, new):
                self._counter = new
                return self._post(now)
            case Landed(number) if job := self._jobs.get(number):
                job.writes, job.moved_at = job.writes - 1, now
                return self._settle(job)
            case Announce(chunks):
                self._batches.append([self._claim(chunk) for chunk in chunks if chunk.job in self._jobs])
                self._announced += self._hello.layout.layers
                return [Watch(self._announced), *self._post(now)]
            case Refuse(number, reason) if job := self._jobs.get(number):
                job.stopped = reason
                return self._settle(job)
            case Received(link, payload):
                try:
                    return self._read(link, payload)
                except ProtocolError as error:
                    return [Fence(link, str(error))]
            case Closed(link, reason):
                self._peers.pop(link, None)
                lost = [job for job in self._jobs.values() if job.link == link]
                for job in lost:
                    job.stopped = reason
                return [self._end(job) for job in lost]
            case Tick():
                stuck = {
                    job.link
                    for job in self._jobs.values()
                    if job.writes and now > job.moved_at + self._timeout
                }
                return [Fence(link, f"no write landed within {self._timeout:g} s") for link in stuck]
        return []

    def _read(self, link: int, payload: bytes) -> list[object]:
        match decode(payload):
            case Hello() as theirs:
                self._peers[link] = theirs
                return [Send(link, self._hello)]
            case Prefill() as request if link in self._peers:
                return self._accept(link, request)
            case Cancel(transfer):
                for job in self._jobs.values():
                    if (job.link, job.request.transfer) == (link, transfer):
                        job.stopped = "cancelled"
                        return self._settle(job)
                return [Send(link, Drained(transfer, "cancelled"))]
            case other:
                raise ProtocolError(f"unexpected {type(other).__name__}")

    def _accept(self, link: int, request: Prefill) -> list[object]:
        peer, pages = self._peers[link], request.pages
        try:
            handshake.check(self._hello, peer)
        except ProtocolError as error:  # Not a fence, which could overtake the message that says why.
            return [Send(link, Drained(request.transfer, str(error)))]
        if not pages or len(pages) != planner.pages_sent(peer.layout, len(request.tokens)):
            raise ProtocolError(f"{len(pages)} pages do not fit a prompt of {len(request.tokens)} tokens")
        if min(pages) < 0 or max(pages) >= peer.layout.pages or not 0 <= request.tag < TAG_LIMIT:
            raise ProtocolError("a page number or tag is out of range")
        number = next(self._numbers)
        self._jobs[number] = _Job(
            number, link, request, planner.expected_count(peer.layout, len(request.tokens))
        )
        return [Requested(number, request.tokens)]

    def _claim(self, chunk: Progress) -> tuple[_Job, list[int], list[int]]:
        job = self._jobs[chunk.job]
        ready = slice(
            job.announced, planner.pages_ready(self._hello.layout, len(job.request.tokens), chunk.computed)
        )
        job.announced = ready.stop
        return job, chunk.pages[ready], job.request.pages[ready]

    def _post(self, now: float) -> list[object]:
        actions: list[object] = []
        layout = self._hello.layout
        while self._posted < min(self._counter, self._announced):
            layer = self._posted % layout.layers
            for job, source, target in self._batches[0]:
                if job.stopped is not None or not source:
                    continue
                peer = self._peers[job.link]
                write = planner.plan_layer(layout, peer.layout, layer, source, target)
                actions.append(Write(job.link, job.number, write, peer.region, job.request.tag))
                if not job.writes:
                    job.moved_at = now
                job.writes += 1
                job.bytes += write.length * len(source)
                job.unposted -= len(source)
                if not job.unposted:
                    job.computed_at = now
            self._posted += 1
            if layer == layout.layers - 1:
                self._batches.popleft()
        return actions

    def _settle(self, job: _Job) -> list[object]:
        if job.writes or (job.unposted and job.stopped is None):
            return []
        if job.stopped is None:
            return [self._end(job)]
        return [Send(job.link, Drained(job.request.transfer, job.stopped)), self._end(job)]

    def _end(self, job: _Job) -> Sent:
        del self._jobs[job.number]
        return Sent(job.number, job.bytes, job.computed_at if job.stopped is None else None)
