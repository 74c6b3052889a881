"""The Prometheus metrics of every node. Those of one role are made beside that role's code."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily

from kvbaton.engine.stages import Clock
from kvbaton.scheduler.scheduler import Scheduler

SECONDS = tuple(round(digit * 10.0**power, 5) for power in range(-4, 2) for digit in (1, 2, 5))


class NodeMetrics:
    def __init__(
        self, registry: CollectorRegistry, schedulers: list[Scheduler[Any]], idle_clock: Clock | None
    ) -> None:
        self._registry, self._idle_clock, self._schedulers = registry, idle_clock, schedulers
        self.steps = self.counter("steps", "Forward passes.")
        self.prompt_tokens = self.counter(
            "prompt_tokens", "Prompt tokens computed on this node, or recomputed."
        )
        self.queue_time = self.seconds(
            "request_queue_time", "From arrival until the node starts on a request."
        )
        self._gauge("num_requests_running", "Sequences in the batch.", lambda each: len(each.running))
        self._gauge("num_requests_waiting", "Sequences that wait for pages.", lambda each: len(each.waiting))
        pages = sum(each.pool.total for each in schedulers)
        self._gauge(
            "kv_cache_usage_perc", "Share of pages in use, 0 to 1.", lambda each: each.pool.in_use / pages
        )
        self._gauge("kv_cache_pages", "Pages in the pool.", lambda each: each.pool.total)
        registry.register(self)

    def counter(self, name: str, text: str) -> Counter:
        return Counter(f"kvbaton_{name}_total", text, registry=self._registry)

    def seconds(self, name: str, text: str) -> Histogram:
        return Histogram(f"kvbaton_{name}_seconds", text, registry=self._registry, buckets=SECONDS)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Totals that are kept elsewhere."""
        for name, text, total in (
            ("num_preemptions", "Sequences that lost their pages.", "preemptions"),
            ("prefix_cache_queries", "Tokens looked up in the prefix cache.", "queried_tokens"),
            ("prefix_cache_hits", "Tokens found in the prefix cache.", "hit_tokens"),
        ):
            yield CounterMetricFamily(f"kvbaton_{name}", text, sum(map(attrgetter(total), self._schedulers)))
        if self._idle_clock:
            text = "Time between the stages of steps, by the GPU's clock."
            yield CounterMetricFamily("kvbaton_gpu_idle_seconds", text, self._idle_clock.seconds())

    def _gauge(self, name: str, text: str, read: Callable[[Scheduler[Any]], float]) -> None:
        gauge = Gauge(f"kvbaton_{name}", text, registry=self._registry)
        gauge.set_function(lambda: sum(map(read, self._schedulers)))
