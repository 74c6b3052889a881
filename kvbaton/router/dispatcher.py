"""Keeps every request on a decoder that can serve it, and every wait within its deadline.

A request leaves its decoder when that is lost or drains, or when its client falls far behind. It is then
stranded until a sweep starts it again, oldest first.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from kvbaton.core import logs
from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import Sampling
from kvbaton.router.generation import Generation
from kvbaton.router.limits import MAX_UNREAD_TOKENS, READ_SECONDS, Limits
from kvbaton.router.metrics import Metrics
from kvbaton.router.request import Request
from kvbaton.router.routing.cluster import Cluster
from kvbaton.router.routing.node import Node
from kvbaton.router.routing.policy import Policy
from kvbaton.router.suspicion import Suspicion

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.25
HURRIED_SWEEP_SECONDS = 0.03
"""While suspects wait for their turns."""


@dataclass(slots=True)
class _Record:
    suspicion: Suspicion = field(default_factory=Suspicion)
    cause: str = ""
    """Why it last left a decoder: a label of the resume metric."""
    why: str = ""
    """The same, for its client."""
    stranded_at: float = 0.0


class Dispatcher:
    def __init__(self, cluster: Cluster, limits: Limits, metrics: Metrics, policy: Policy) -> None:
        self.generations: set[Generation] = set()
        """Those whose clients have not been given everything."""
        self.unanswered: dict[Request, None] = {}
        """The queue: requests with no token yet, oldest first."""
        self._cluster, self._limits, self._metrics, self._policy = cluster, limits, metrics, policy
        self._records: dict[Request, _Record] = {}
        self._timer: asyncio.TimerHandle | None = None
        cluster.watchers.append(self._sweep_soon)
        metrics.waiting.set_function(lambda: len(self.unanswered))

    def submit(self, generation: Generation, samplings: Sequence[Sampling]) -> None:
        """A ready decoder must be able to hold each prompt."""
        self.generations.add(generation)
        generation.on_close.append(lambda: self.generations.discard(generation))
        for index, sampling in enumerate(samplings):
            request = Request(generation, index, sampling, self, self._metrics)
            generation.on_stop.append(request.cancel)
            self._records[request], self.unanswered[request] = _Record(), None
            self._start(request, self._cluster.able("decoder", request.length))

    def fail_all(self, error: RequestError) -> None:
        for request in list(self._records):
            request.fail(error)

    def answered(self, request: Request) -> None:
        del self.unanswered[request]

    def ended(self, request: Request) -> None:
        del self._records[request]
        self.unanswered.pop(request, None)

    def refused(self, request: Request, error: RequestError) -> None:
        assert request.decoder
        record = self._records[request]
        if error.code == grpc.StatusCode.UNAVAILABLE:
            request.decoder.refused_work()
        elif not (error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and record.cause):
            request.fail(error)
            return
        # The clock of an earlier refusal runs on, or it could go round for ever.
        since = record.stranded_at if record.cause == "refused" else time.monotonic()
        self._strand(request, "refused", f"the decoder at {request.decoder.address} said: {error}", since)

    def lost(self, request: Request, why: str) -> None:
        assert request.decoder
        suspicion, why = self._records[request].suspicion, f"the decoder at {request.decoder.address} {why}"
        planned = request.decoder.info.state == "stopping"
        if not planned:
            suspicion.lose(request.tokens, len(request.samples))
        if suspicion.guilty:
            about = logs.about(request.generation.query.request_id)
            log.error(
                "a request with a prompt of %d tokens keeps losing decoders", len(request.prompt), extra=about
            )
            message = (
                f"{suspicion.losses} decoders failed while they ran this request, so it is not tried again"
            )
            request.fail(RequestError(f"{message}; last, {why}", grpc.StatusCode.ABORTED))
        else:
            self._strand(request, "drain" if planned else "loss", why, time.monotonic())
            self._sweep_soon()

    def _strand(self, request: Request, cause: str, why: str, since: float) -> None:
        request.withdraw()
        record = self._records[request]
        record.cause, record.why, record.stranded_at = cause, why, since

    def _start(self, request: Request, decoders: list[Node], *, suspect: bool = False) -> None:
        decoder = self._policy.decoder(decoders, request.prefix)
        # A suspect is kept from the prefillers, since it might kill those too.
        longest = len(request.prompt) + max(len(sample.output) for sample in request.samples.values())
        prefillers = [] if suspect else self._cluster.able("prefiller", longest)
        prefiller, work = self._policy.prefiller(prefillers, request.prefix) if prefillers else (None, 0)
        request.start(decoder, prefiller, work)
        if cause := self._records[request].cause:
            self._metrics.resumes.labels(cause).inc()
            about = logs.about(request.generation.query.request_id, decoder=decoder.address)
            logs.requests.info("resumed, because %s", self._records[request].why, extra=about)

    def _sweep_soon(self, seconds: float = 0.0) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._sweep)

    def _sweep(self) -> None:
        now = time.monotonic()
        self._sweep_soon(SWEEP_SECONDS)
        for generation in [each for each in self.generations if now - each.unread_since > READ_SECONDS]:
            generation.abandon()
        trying = {
            request.decoder
            for request, record in self._records.items()
            if record.suspicion.losses and request.decoder and record.suspicion.suspect(request.tokens)
        }
        for request, record in list(self._records.items()):
            if not request.samples:  # It ended with another prompt of its batch, earlier in this loop.
                continue
            if not request.tokens and now - request.generation.arrived_at > self._limits.queue_timeout:
                message = f"no token came within {self._limits.queue_timeout:g} s; try again later"
                request.fail(RequestError(message, grpc.StatusCode.RESOURCE_EXHAUSTED))
            elif request.generation.unread >= MAX_UNREAD_TOKENS:
                self._strand(request, "slow_client", "the client read slowly", now)
            elif not request.decoder or request.decoder.state != "ready":
                self._move(request, record, trying, now)

    def _move(self, request: Request, record: _Record, trying: set[Node], now: float) -> None:
        """`trying` has the decoders that have a suspect."""
        able = self._cluster.able("decoder", request.length)
        suspect = record.suspicion.suspect(request.tokens)
        free = [node for node in able if not (suspect and node in trying)]
        if request.decoder:  # It drains, and is still a better place than another's queue.
            free = [node for node in free if node.load + len(request.samples) <= node.info.max_num_seqs]
            if not free:
                return
            self._strand(request, "drain", f"the decoder at {request.decoder.address} is stopping", now)
        if now - record.stranded_at > self._limits.resume_timeout and (not able or record.cause == "refused"):
            waited = f"no decoder took over within {self._limits.resume_timeout:g} s"
            request.fail(RequestError(f"{record.why}, and {waited}; try again", grpc.StatusCode.UNAVAILABLE))
        elif free:
            self._start(request, free, suspect=suspect)
            if suspect and request.decoder:
                trying.add(request.decoder)
        elif able:
            record.stranded_at = now
            self._sweep_soon(HURRIED_SWEEP_SECONDS)
