"""The metrics that are read from a node's state at each scrape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvbaton.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from kvbaton.kernels.cuda.signals import IdleClock


@dataclass(eq=False)
class StateCollector:
    schedulers: list[Scheduler]
    idle_clock: "IdleClock | None"

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, read: Callable[[Scheduler], float]) -> Metric:
            return GaugeMetricFamily(f"kvbaton_{name}", text, sum(map(read, self.schedulers)))

        def counter(name: str, text: str, read: Callable[[Scheduler], float]) -> Metric:
            return CounterMetricFamily(f"kvbaton_{name}", text, sum(map(read, self.schedulers)))

        pages = sum(each.pool.total for each in self.schedulers)
        yield gauge("num_requests_running", "Sequences in the batch.", lambda s: len(s.running))
        yield gauge("num_requests_waiting", "Sequences that wait for pages.", lambda s: len(s.waiting))
        yield gauge("kv_cache_usage_perc", "Share of pages in use, 0 to 1.", lambda s: s.pool.in_use / pages)
        yield gauge("kv_cache_pages", "Pages in the pool.", lambda s: s.pool.total)
        yield counter("num_preemptions", "Sequences that lost their pages.", lambda s: s.num_preemptions)
        yield counter(
            "prefix_cache_queries", "Tokens looked up in the cache.", lambda s: s.num_queried_tokens
        )
        yield counter("prefix_cache_hits", "Tokens found in the prefix cache.", lambda s: s.num_hit_tokens)
        if self.idle_clock:
            text = "Time between the stages of steps, by the GPU's clock."
            yield CounterMetricFamily("kvbaton_gpu_idle_seconds", text, self.idle_clock.seconds())
