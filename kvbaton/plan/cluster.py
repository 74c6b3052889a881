"""A simulated cluster: the router's real policy in front of prefillers, links and decoders."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from kvbaton.bench.profile_file import Profile, StepTimes
from kvbaton.bench.slo import Latencies
from kvbaton.bench.trace import Arrival
from kvbaton.core.config import NodeConfig
from kvbaton.plan.clock import Clock
from kvbaton.plan.node import Node
from kvbaton.plan.request import Request
from kvbaton.router.routing.policy import POLICIES, Policy
from kvbaton.scheduler.batch import Batch, Sequence, Stage
from kvbaton.scheduler.prefix import PageHashes

MESSAGE_SECONDS = 0.0005
"""Assumed for a decoder's request to reach a prefiller, and again for the last write to be noticed."""


@dataclass(frozen=True)
class Setup:
    profile: Profile
    layers: int
    token_bytes: int
    """The KV of one token, on all of a node's ranks."""
    link_rate: float
    """Bytes a second that a prefiller can send."""
    policy: str = POLICIES[0]
    min_remote: int = NodeConfig.min_remote_prefill


@dataclass
class Run:
    latencies: list[Latencies]
    """In order of arrival."""
    gaps: list[float] = field(default_factory=list)
    gap_counts: list[int] = field(default_factory=list)
    """How many tokens came after each of those gaps."""
    prefilled_tokens: int = 0
    seconds: float = 0.0


class Layout(NamedTuple):
    prefillers: int
    decoders: int
    step_tokens: int
    """The nodes' --max-num-batched-tokens."""


Watcher = Callable[[int, Latencies], bool]
"""Is told of each request as it ends, and says whether to stop the run."""


class Simulator:
    def __init__(self, setup: Setup, arrivals: list[Arrival]) -> None:
        self.setup = replace(setup, profile=_with_larger_pages(setup.profile, arrivals))
        self.times = StepTimes(setup.profile)
        self.caches = any(arrival.blocks for arrival in arrivals)
        """Where nothing is shared, a cache would only take time."""
        self.requests = [
            Request.hashed(each, index, self.setup.profile.page_size)
            if self.caches
            else Request.unhashed(each)
            for index, each in enumerate(arrivals)
        ]

    def run(self, layout: Layout, speedup: float = 1.0, watcher: Watcher = lambda *_: False) -> Run:
        gc.disable()  # Each collection would walk every token of every sequence.
        try:
            cluster = _Cluster(self, layout, watcher)
            for index, request in enumerate(self.requests):
                cluster.clock.at(request.arrival.seconds / speedup, partial(cluster.route, index, request))
            cluster.clock.run()
        finally:
            gc.enable()
        return cluster.run


@dataclass(eq=False, kw_only=True)
class _Answer(Sequence):
    index: int
    arrived_at: float
    gaps: int
    prefiller: "_Prefiller | None"
    work: int
    """Its share of its prefiller's load, until its first token."""
    first_at: float = 0.0
    last_at: float = math.inf
    longest_gap: float = 0.0


@dataclass(eq=False, kw_only=True)
class _Job(Sequence):
    answer: _Answer
    decoder: "_Decoder"
    sent: int
    """The tokens that the decoder has, or that are on their way."""


class _Cluster:
    def __init__(self, simulator: Simulator, layout: Layout, watcher: Watcher) -> None:
        self.setup, self.times, self.caches = simulator.setup, simulator.times, simulator.caches
        seats = min(self.setup.profile.seats, layout.step_tokens)
        self.profile = replace(self.setup.profile, step_tokens=layout.step_tokens, seats=seats)
        self.clock, self.run, self.watcher = Clock(), Run([Latencies()] * len(simulator.requests)), watcher
        self._policy = Policy(self.setup.policy)
        self._prefillers = [_Prefiller(self) for _ in range(layout.prefillers)]
        self._decoders = [_Decoder(self) for _ in range(layout.decoders)]

    def route(self, index: int, request: Request) -> None:
        arrival, prompt, page_hashes = request
        decoder = self._policy.decoder(self._decoders, prompt)
        prefiller, work = self._policy.prefiller(self._prefillers, prompt) if self._prefillers else (None, 0)
        decoder.load += 1
        if prefiller:
            prefiller.load += work
        answer = _Answer(
            tokens=[-1 - index] * arrival.prompt_tokens,
            limit=arrival.prompt_tokens + arrival.output_tokens,
            remote=bool(prefiller),
            hashes=PageHashes(self.profile.page_size, values=page_hashes[:]) if self.caches else None,
            index=index,
            arrived_at=self.clock.now,
            gaps=max(1, arrival.output_tokens - 1),
            prefiller=prefiller,
            work=work,
        )
        decoder.call(partial(decoder.scheduler.add, answer), adds_work=not prefiller)


class _Decoder(Node[_Answer]):
    def __init__(self, cluster: _Cluster) -> None:
        super().__init__(
            cluster.clock, cluster.profile, cluster.times, cluster.caches, cluster.setup.min_remote
        )
        self._run, self._watcher = cluster.run, cluster.watcher

    def admitted(self, answer: _Answer) -> None:
        if answer.stage is Stage.RECEIVING and (prefiller := answer.prefiller):
            tokens, hashes = answer.tokens[:], answer.hashes
            job = _Job(
                tokens=tokens,
                limit=len(tokens),
                hashes=hashes and replace(hashes, values=hashes.values[:]),
                answer=answer,
                decoder=self,
                sent=answer.hit,
            )
            ask = partial(prefiller.call, partial(prefiller.scheduler.add, job), adds_work=True)
            self._clock.at(self._clock.now + MESSAGE_SECONDS, ask)

    def committed(self, batch: Batch[_Answer], steps: int, seconds: float) -> None:
        now, run = self._clock.now, self._run
        first_end = now - (steps - 1) * seconds
        run.prefilled_tokens += sum(chunk.end - chunk.start for chunk in batch.chunks)
        if gaps := steps * len(batch.decodes) - len(batch.joins):
            run.gaps.append(seconds)
            run.gap_counts.append(gaps)
        for answer in batch.joins:
            if not answer.first_at:
                answer.first_at, answer.longest_gap = first_end, seconds * (steps > 1)
                if answer.prefiller:
                    answer.prefiller.load -= answer.work
        for answer in batch.decodes:
            if first_end - answer.last_at > answer.longest_gap:
                answer.longest_gap = first_end - answer.last_at
            answer.last_at = now
            if len(answer.tokens) == answer.limit:
                self.load -= 1
                start = answer.arrived_at - self._profile.request_ms / 1000
                tpot = (now - answer.first_at) / answer.gaps
                latencies = Latencies(answer.first_at - start, tpot, answer.longest_gap, now - start)
                run.latencies[answer.index], run.seconds = latencies, now
                if self._watcher(answer.index, latencies):
                    self._clock.stop()


class _Prefiller(Node[_Job]):
    def __init__(self, cluster: _Cluster) -> None:
        super().__init__(cluster.clock, cluster.profile, cluster.times, cluster.caches, 0)
        self._setup, self._run, self._link_free_at = cluster.setup, cluster.run, 0.0

    def admitted(self, job: _Job) -> None:
        if job.hit:
            self._send(job, job.hit, self._clock.now)

    def committed(self, batch: Batch[_Job], steps: int, seconds: float) -> None:
        for chunk in batch.chunks:
            self._run.prefilled_tokens += chunk.end - chunk.start
            self._send(chunk.sequence, chunk.end, self._clock.now - seconds + seconds / self._setup.layers)

    def _send(self, job: _Job, tokens: int, first_layer_at: float) -> None:
        """Layers leave as they are computed, so a fast link adds only the last one's time."""
        setup = self._setup
        seconds = max(0, tokens - job.sent) * setup.token_bytes / setup.link_rate
        job.sent = max(job.sent, tokens)
        self._link_free_at = max(self._link_free_at, first_layer_at) + seconds
        if tokens == len(job.tokens) - 1:
            landed_at = max(self._link_free_at, self._clock.now + seconds / setup.layers)
            self._clock.at(landed_at + MESSAGE_SECONDS, partial(self._landed, job))

    def _landed(self, job: _Job) -> None:
        self.call(partial(self.scheduler.finish, job), adds_work=False)
        job.decoder.call(partial(job.decoder.scheduler.received, job.answer, complete=True), adds_work=True)


def _with_larger_pages(profile: Profile, arrivals: list[Arrival]) -> Profile:
    """The same memory in pages of up to a 32nd of the mean prompt. Each page takes time to simulate."""
    mean = sum(each.prompt_tokens for each in arrivals) // len(arrivals)
    longest = max(each.prompt_tokens + each.output_tokens for each in arrivals)
    factor = 1 << max(1, mean // 32 // profile.page_size).bit_length() - 1
    larger = replace(profile, page_size=profile.page_size * factor, pages=profile.pages // factor)
    return larger if larger.held_tokens >= longest else profile
