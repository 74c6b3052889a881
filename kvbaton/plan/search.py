"""Finds a cluster's goodput, the highest rate at which enough requests meet the SLO, and the best split."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from kvbaton.bench.slo import Latencies
from kvbaton.bench.trace import Arrival
from kvbaton.bench.workload import rate_of, sped_up
from kvbaton.plan.cluster import Setup, simulate
from kvbaton.plan.profile import StepTimes

PRECISION = 1.03
_LOWEST, _HIGHEST = 0.01, 16
"""Of the rate that the step times suggest. Below, requests hardly meet; above, they arrive all at once."""


@dataclass(frozen=True)
class Goodput:
    prefillers: int
    decoders: int
    rate: float
    """Requests a second. 0 if no rate meets the SLO, and infinite if the requests are too few to break it."""


class Search:
    def __init__(
        self,
        setup: Setup,
        arrivals: list[Arrival],
        slo: Latencies,
        attainment: float,
        nodes: int,
        trying: Callable[[int, float], object] = lambda *_: None,
    ) -> None:
        """`trying` is told the prefillers and the rate of each simulation."""
        self._setup, self._arrivals, self._nodes, self._trying = setup, arrivals, nodes, trying
        self._slo, self._attainment = slo, attainment
        prefill, decode = _seconds_of_work(setup, arrivals)
        self._guess, self._prefill_share = nodes / (prefill + decode), prefill / (prefill + decode)

    def colocated(self) -> Goodput:
        return self._goodput(0, self._guess)

    def best_split(self) -> Goodput:
        """Goodput rises and then falls with the number of prefillers, so this climbs from a guess."""
        start = min(max(1, round(self._prefill_share * self._nodes)), self._nodes - 1)
        best = self._goodput(start, self._guess)
        for step in (-1, 1):
            while 0 < (prefillers := best.prefillers + step) < self._nodes and best.rate < float("inf"):
                higher = max(best.rate * PRECISION, self._guess * _LOWEST)
                if not self._meets(prefillers, higher):
                    break
                best = self._goodput(prefillers, higher * 1.2, higher)
            if best.prefillers != start:
                break
        return best

    def _goodput(self, prefillers: int, rate: float, good: float = 0.0) -> Goodput:
        bad, stride = float("inf"), 1.4
        while bad > good * PRECISION:
            good, bad = (rate, bad) if self._meets(prefillers, rate) else (good, rate)
            if good > self._guess * _HIGHEST:
                good = float("inf")
            elif not good and bad < self._guess * _LOWEST:
                break
            rate = good * stride if bad == float("inf") else (good * bad) ** 0.5 if good else bad / stride
            stride **= 1.5
        return Goodput(prefillers, self._nodes - prefillers, good)

    def _meets(self, prefillers: int, rate: float) -> bool:
        self._trying(prefillers, rate)
        arrivals = sped_up(self._arrivals, rate / rate_of(self._arrivals))
        latencies = simulate(self._setup, arrivals, prefillers, self._nodes - prefillers).latencies
        # The first requests find an empty cluster, and the last ones leave an emptying one.
        steady = latencies[len(latencies) // 5 : len(latencies) - len(latencies) // 10]
        return fmean(each.within(self._slo) for each in steady) >= self._attainment


def _seconds_of_work(setup: Setup, arrivals: list[Arrival]) -> tuple[float, float]:
    """Roughly what the mean request takes of a prefiller, and of a well filled decoder."""
    profile, times = setup.profile, StepTimes(setup.profile)
    context = round(fmean(each.prompt_tokens + each.output_tokens / 2 for each in arrivals))
    streams = max(1, min(profile.seats // 2, profile.pages * profile.page_size // context))
    prefill = fmean(times.step(0, 0, [(0, each.prompt_tokens)]) for each in arrivals)
    outputs = fmean(each.output_tokens for each in arrivals)
    return prefill, outputs * times.step(streams, streams * context) / streams
