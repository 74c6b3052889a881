"""A cluster in simulated time: the router's real policy in front of prefillers, links and decoders."""

import gc
import heapq
import itertools
import math
from array import array
from bisect import insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

from msgspec import structs
from prometheus_client import CollectorRegistry

from decoder.request import Connection, Crowded, Output, Request, RequestProgress, TokenOutput
from kvbaton.bench.profile_file import Profile, StepTimes
from kvbaton.bench.slo import Latencies
from kvbaton.bench.trace import Arrival
from kvbaton.core.config import LEAST_FETCH
from kvbaton.core.prompt_extras import Holder, PromptExtras
from kvbaton.core.sampling import Sampling
from kvbaton.core.sizes import chunk_lengths
from kvbaton.node.metrics import NodeMetrics
from kvbaton.node.node import PromptInputs
from kvbaton.plan.drafts import SimulatedDrafts
from kvbaton.plan.node import SimulatedNode
from kvbaton.router.routing.placement import Placement, place
from kvbaton.router.routing.policy import POLICIES, Policy
from kvbaton.router.routing.prefixes import HashedPrompt
from kvbaton.router.routing.roles import RoleBalancer
from kvbaton.scheduler.batch import Batch
from kvbaton.scheduler.prefix import PageHashes

REPORT_SECONDS = 0.5
"""How often a router hears of each node's load."""


@dataclass(frozen=True)
class Setup:
    profile: Profile
    layers: int
    token_bytes: int
    """The KV of one token, on all of a node's ranks."""
    link_rate: float
    """Bytes a second that a prefiller can send."""
    policy: str = POLICIES[0]
    min_remote: int | None = None
    """The nodes' --min-remote-prefill."""
    dp: int = 1
    """The DP ranks of a node. The profile is of one."""
    drafts: SimulatedDrafts | None = None
    delivery_seconds: float = 0.0
    """As in `StepSizer`. Simulated tokens take no time to reach their clients, so it only shortens steps."""
    host_tokens: int = 0
    """What the host tier of each DP rank holds."""
    host_rate: float = math.inf
    """Bytes a second between it and the DP rank's GPUs, each way."""


@dataclass
class Run:
    latencies: list[Latencies]
    """In order of arrival."""
    gaps: list[float] = field(default_factory=list)
    gap_counts: list[int] = field(default_factory=list)
    """How many tokens came after each of those gaps."""
    prefilled_tokens: int = 0
    placements: Counter[str] = field(default_factory=Counter)
    prefillers: list[tuple[float, int]] = field(default_factory=list)
    """After each change of a role: its time, and how many prefillers there were then."""
    seconds: float = 0.0


class Deployment(NamedTuple):
    prefillers: int
    decoders: int
    step_tokens: int
    """The nodes' --max-num-batched-tokens."""
    itl_target: float | None = math.inf
    """In seconds, or None for the nodes' default."""
    places: bool = False
    """Whether each prompt is placed, or all go to the prefillers."""
    changes_roles: bool = False


class _TraceRequest(NamedTuple):
    arrival: Arrival
    prompt: HashedPrompt
    """For the router."""
    page_hashes: list[bytes]
    """For the nodes."""


Watcher = Callable[[int, Latencies], bool]
"""Is told of each request as it ends, and says whether to stop the run."""


class Simulator:
    def __init__(self, setup: Setup, arrivals: list[Arrival]) -> None:
        self.setup = replace(setup, profile=_with_larger_pages(setup.profile, arrivals))
        self.times = StepTimes(setup.profile)
        self.caches = any(arrival.blocks for arrival in arrivals)
        """Where nothing is shared, a cache would only take time."""
        self.metrics = NodeMetrics(CollectorRegistry())
        self.requests = [self._hash(arrival, index) for index, arrival in enumerate(arrivals)]

    def run(self, deployment: Deployment, speedup: float = 1.0, watcher: Watcher = lambda *_: False) -> Run:
        gc.disable()  # Each collection would walk every token of every sequence.
        try:
            return SimulatedCluster(self, deployment, watcher).play(speedup)
        finally:
            gc.enable()

    def _hash(self, arrival: Arrival, index: int) -> _TraceRequest:
        """This is slow, so it is done once for all the runs of a search."""
        prompt = HashedPrompt(range(arrival.prompt_tokens))  # Of the tokens, only their number is kept.
        if not self.caches:
            return _TraceRequest(arrival, prompt, [])
        tokens: Any = array("i")
        for name in arrival.blocks:
            tokens += array("i", [name]) * min(arrival.block_tokens, arrival.prompt_tokens - len(tokens))
        tokens += array("i", [-1 - index]) * (arrival.prompt_tokens - len(tokens))
        prompt.blocks = HashedPrompt(tokens).blocks
        page_size = self.setup.profile.page_size
        return _TraceRequest(arrival, prompt, PageHashes(page_size).extend(tokens, len(tokens) // page_size))


@dataclass(slots=True)
class _Stream:
    """A request as its router and its client see it."""

    arrived_at: float
    placement: Placement[SimulatedNode]
    first_at: float = 0.0
    last_at: float = math.inf
    longest_gap: float = 0.0


class SimulatedCluster:
    def __init__(self, simulator: Simulator, deployment: Deployment, watcher: Watcher) -> None:
        self.simulator = simulator
        self.setup = simulator.setup
        self.profile = self.setup.profile
        self.deployment = deployment
        self.step_tokens = deployment.step_tokens
        self.least_fetch = LEAST_FETCH if self.setup.min_remote is None else self.setup.min_remote
        has_graphs = self.profile.device.startswith("NVIDIA")
        self.chunk_lengths = chunk_lengths(self.step_tokens, self.setup.dp) if has_graphs else []
        self.run = Run([Latencies()] * len(simulator.requests))
        self.now = 0.0
        self.rng = Random(0)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._stopped = False
        self.nodes = [
            SimulatedNode(self, each) for each in range(deployment.prefillers + deployment.decoders)
        ]
        self._decoders = self.nodes[: deployment.decoders]
        self._prefillers = self.nodes[deployment.decoders :]
        self._connections = {node: Connection(partial(self._receive, node)) for node in self.nodes}
        self._balancer = RoleBalancer()
        self._policy = Policy(self.setup.policy)
        self._watcher = watcher
        self._streams: dict[int, _Stream] = {}

    def at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def play(self, speedup: float) -> Run:
        for index, request in enumerate(self.simulator.requests):
            self.at(request.arrival.seconds / speedup, partial(self._route, index))
        self.at(0, self._hear_reports)
        while self._events and not self._stopped:
            self.now, _, action = heapq.heappop(self._events)
            action()
        return self.run

    def _hear_reports(self) -> None:
        for node in self.nodes:
            node.send_report()
        prefillers, decoders = self._prefillers, self._decoders
        changes_roles = self.deployment.changes_roles
        for changing in self._balancer.advise(prefillers, decoders, self.now) if changes_roles else ():
            old, new = (prefillers, decoders) if changing in prefillers else (decoders, prefillers)
            old.remove(changing)
            insort(new, changing, key=lambda node: node.number)
            changing.role_since = self.now
            self.run.prefillers.append((self.now, len(prefillers)))
        if self._events:
            self.at(self.now + REPORT_SECONDS, self._hear_reports)

    def _route(self, index: int) -> None:
        arrival, prompt, _ = self.simulator.requests[index]
        node, held = self._policy.decoder(self._decoders, prompt)
        node.load += 1
        placement = place(
            self._policy, node, held, self._prefillers, prompt, not self.deployment.places, self.nodes
        )
        prefiller, holder = placement.prefiller, placement.holder
        self.run.placements[placement.kind] += 1
        self._streams[index] = _Stream(self.now, placement)
        request = Request(
            connection=self._connections[node],
            number=index,
            prompt=[-1 - index] * arrival.prompt_tokens,
            sampling=Sampling(max_tokens=arrival.output_tokens),
            arrived_at=self.now,
            prefiller=str(prefiller.number) if prefiller else "",
            head=placement.head,
            extras=PromptExtras(
                request_id=str(index),
                holder=Holder(str(holder.number), placement.holder_tokens) if holder else None,
            ),
        )
        node.call(partial(node.decoder.add, request, self.inputs(request.extras)), adds_work=not prefiller)

    def inputs(self, extras: PromptExtras) -> PromptInputs:
        known = self.simulator.requests[int(extras.request_id)].page_hashes
        hashes = PageHashes(self.profile.page_size, values=list(known))
        return PromptInputs(extras=extras, hashes=hashes if self.simulator.caches else None)

    def count(self, batch: Batch, num_steps: int, seconds: float) -> None:
        """That many steps of `seconds` each have just ended on a node."""
        self.run.prefilled_tokens += sum(chunk.num_tokens for chunk in batch.chunks)
        if num_gaps := num_steps * len(batch.decodes) - len(batch.new_decodes):
            self.run.gaps.append(seconds)
            self.run.gap_counts.append(num_gaps)

    def hear_tokens(self, node: SimulatedNode, numbers: list[int]) -> None:
        """Each of those requests has a token from every step that the node's batch stood for."""
        now, streams = self.now, self._streams
        first_step_end = now - (node.num_steps - 1) * node.step_seconds
        for number in numbers:
            stream = streams[number]
            if not stream.first_at:
                stream.first_at = first_step_end
                stream.longest_gap = node.step_seconds if node.num_steps > 1 else 0.0
                stream.placement.release()
            if first_step_end - stream.last_at > stream.longest_gap:
                stream.longest_gap = first_step_end - stream.last_at
            stream.last_at = now

    def _receive(self, node: SimulatedNode, outputs: list[Output]) -> None:
        for token in outputs:
            if isinstance(token, RequestProgress | Crowded):
                continue
            assert isinstance(token, TokenOutput)
            self.hear_tokens(node, [token.request])
            if token.finish_reason:
                node.load -= 1
                self._finish(token.request)

    def _finish(self, index: int) -> None:
        stream = self._streams.pop(index)
        now = self.now
        start = stream.arrived_at - self.profile.request_ms / 1000
        tpot = (now - stream.first_at) / max(1, self.simulator.requests[index].arrival.output_tokens - 1)
        self.run.latencies[index] = Latencies(stream.first_at - start, tpot, stream.longest_gap, now - start)
        self.run.seconds = now
        if self._watcher(index, self.run.latencies[index]):
            self._stopped = True


def _with_larger_pages(profile: Profile, arrivals: list[Arrival]) -> Profile:
    """The same memory in pages of up to a 32nd of the mean prompt. Each page takes time to simulate."""
    mean = sum(each.prompt_tokens for each in arrivals) // len(arrivals)
    longest = max(each.prompt_tokens + each.output_tokens for each in arrivals)
    factor = 1 << max(1, mean // 32 // profile.page_size).bit_length() - 1
    larger = structs.replace(profile, page_size=profile.page_size * factor, pages=profile.pages // factor)
    return larger if larger.held_tokens >= longest else profile
