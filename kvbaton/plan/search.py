"""Finds a cluster's goodput, the highest rate at which enough requests meet the SLO."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median

from kvbaton.bench.slo import Latencies
from kvbaton.bench.trace import Arrival
from kvbaton.bench.workload import rate_of
from kvbaton.plan.cluster import Deployment, Setup, Simulator

PRECISION = 1.03
MIN_REQUESTS = 100
_LOWEST, _HIGHEST = 0.01, 16
"""Bounds on the search, as multiples of the rate that the step times suggest."""


@dataclass(frozen=True)
class Goodput:
    deployment: Deployment
    rate: float
    """Requests a second. 0 if no rate meets the SLO."""

    def scaled(self, nodes: int) -> "Goodput":
        factor = nodes / (self.deployment.prefillers + self.deployment.decoders)
        prefillers = round(self.deployment.prefillers * factor)
        return Goodput(
            Deployment(prefillers, nodes - prefillers, self.deployment.step_tokens), self.rate * factor
        )


class Search:
    def __init__(
        self,
        setup: Setup,
        arrivals: list[Arrival],
        slo: Latencies,
        attainment: float,
        nodes: int,
        trying: Callable[[Deployment, float], object] = lambda *_: None,
    ) -> None:
        """`trying` is told of each simulation."""
        self._profile = setup.profile
        self._simulator = Simulator(setup, arrivals)
        self._times = self._simulator.times
        self._arrivals = arrivals
        self._slo = slo
        self._attainment = attainment
        self._nodes = nodes
        self._trying = trying
        # Roughly what the mean request takes of a prefiller, and of a well filled decoder.
        context = round(fmean(each.prompt_tokens + each.output_tokens / 2 for each in arrivals))
        streams = max(1, min(self._profile.seats // 2, self._profile.held_tokens // context))
        prefill = fmean(self._times.step(0, 0, [(0, each.prompt_tokens)]) for each in arrivals)
        decode = (
            fmean(each.output_tokens for each in arrivals)
            * self._times.step(streams, streams * context)
            / streams
        )
        self._guess = nodes / (prefill + decode)
        self._prefill_share = prefill / (prefill + decode)
        self._streams = streams
        self._context = context

    def colocated(self) -> Goodput:
        """Smaller steps stall streams for less long, so a fair comparison must choose their size too."""
        most, streams, context = self._profile.step_tokens, self._streams // 2, self._context
        sizes = [most, *(size for size in (most >> power for power in range(1, 20)) if size >= 128)]
        stalls = [self._times.step(streams, streams * context, [(context, context + size)]) for size in sizes]
        start = min(sum(stall > self._slo.itl for stall in stalls), len(sizes) - 1)
        return self._climb([Deployment(0, self._nodes, size) for size in sizes], start)

    def best_split(self) -> Goodput:
        nodes, step_tokens = self._nodes, self._profile.step_tokens
        start = min(max(1, round(self._prefill_share * nodes)), nodes - 1)
        return self._climb(
            [Deployment(count, nodes - count, step_tokens) for count in range(1, nodes)], start - 1
        )

    def _climb(self, deployments: list[Deployment], start: int) -> Goodput:
        """Goodput is taken to rise and then fall along `deployments`."""
        best = self._goodput(deployments[start], self._guess)
        for others in (deployments[:start][::-1], deployments[start + 1 :]):
            for deployment in others:
                higher = max(best.rate * PRECISION, self._guess * _LOWEST)
                if not self._meets(deployment, higher):
                    break
                best = self._goodput(deployment, higher * 1.1, higher)
            if best.deployment != deployments[start]:
                break
        return best

    def _goodput(self, deployment: Deployment, rate: float, good: float = 0.0) -> Goodput:
        bad, stride = math.inf, 1.12
        while bad > max(good * PRECISION, self._guess * _LOWEST) and good < self._guess * _HIGHEST:
            good, bad = (rate, bad) if self._meets(deployment, rate) else (good, rate)
            rate = good * stride if bad == math.inf else math.sqrt(good * bad) if good else bad / stride
            stride = min(stride**2, 4)
        return Goodput(deployment, good)

    def _meets(self, deployment: Deployment, rate: float) -> bool:
        self._trying(deployment, rate)
        # The first requests find an empty cluster, and the last ones leave an emptying one.
        count = len(self._arrivals)
        steady, misses = range(count // 5, count - count // 10), 0
        allowed = len(steady) - math.ceil(self._attainment * len(steady))

        def hopeless(index: int, latencies: Latencies) -> bool:
            nonlocal misses
            misses += index in steady and not latencies.within(self._slo)
            return misses > allowed

        run = self._simulator.run(deployment, rate / rate_of(self._arrivals), hopeless)
        # A short run can stay within the SLO on a queue that only grows.
        early, late = (
            median(run.latencies[i].ttft for i in part)
            for part in (steady[: count // 10], steady[-count // 10 :])
        )
        return misses <= allowed and late - early <= (PRECISION - 1) * len(steady) / rate
