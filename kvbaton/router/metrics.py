"""What a router measures: latencies as clients see them, from a request's arrival."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from kvbaton.core.errors import RequestError
from kvbaton.router.routing.cluster import Cluster

_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
MAX_MODEL_LABELS = 256
"""Adapters can come and go without end, so those that come after this many names share one label."""
OTHER_ADAPTERS = "(other adapters)"


class RouterMetrics:
    def __init__(self, cluster: Cluster, model: str) -> None:
        self._cluster = cluster
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"kvbaton_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        def tokens(name: str, text: str) -> Histogram:
            return Histogram(f"kvbaton_{name}_tokens", text, buckets=_TOKENS, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvbaton_{name}_total", text, labels, registry=registry)

        self.time_to_first_token = seconds("time_to_first_token", "From arrival to a prompt's first token.")
        self.e2e_request_latency = seconds("e2e_request_latency", "From arrival to a prompt's last token.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that got a first token.")
        self.prompt_length = tokens("request_prompt", "The length of each prompt that got a first token.")
        self.output_length = tokens("request_generation", "The length of each output that ended.")
        self._requests = counter("model_requests", "Prompts taken on, by model or adapter.", "model_name")
        # A name from the command line can hold bytes that are not text.
        self._base_requests = self._requests.labels(model.encode(errors="replace").decode())
        self._adapters: set[str] = set()
        self.successes = counter("request_success", "Sequences that ended, by reason.", "finished_reason")
        self.failures = counter("request_failure", "Submitted prompts that failed, by gRPC status.", "code")
        self.refusals = counter("request_refusal", "Calls turned away by the router, by gRPC status.", "code")
        self.resumes = counter("request_resume", "Prompts started again on a decoder, by cause.", "cause")
        self.moves = counter("request_move", "Those of them whose KV went with them, by cause.", "cause")
        # A series that appears only with its first event hides that event from rate().
        for family, labels in (
            (self.successes, ("stop", "length")),
            (self.failures, ("CANCELLED", "INTERNAL", "ABORTED", "UNAVAILABLE")),
            (self.refusals, ("RESOURCE_EXHAUSTED", "UNAUTHENTICATED", "UNAVAILABLE")),
            (self.resumes, ("loss", "drain", "refused", "slow_client", "role", "preemption")),
            (self.moves, ("drain", "role", "preemption")),
        ):
            for label in labels:
                family.labels(label)
        self.waiting = Gauge("kvbaton_num_requests_waiting", "Prompts with no token yet.", registry=registry)
        self.running = Gauge("kvbaton_num_requests_running", "Prompts under way.", registry=registry)
        # These move with every token, and the library's locks would show in the router's speed.
        self.generation_tokens = 0
        self._gaps = [0] * (len(_SECONDS) + 1)
        self._gap_seconds = 0.0
        registry.register(self)

    def count_request(self, adapter: str | None) -> None:
        if adapter is None:
            self._base_requests.inc()
            return
        if len(self._adapters) < MAX_MODEL_LABELS:
            self._adapters.add(adapter)
        self._requests.labels(adapter if adapter in self._adapters else OTHER_ADAPTERS).inc()

    def observe_gap(self, seconds: float) -> None:
        self._gaps[bisect_left(_SECONDS, seconds)] += 1
        self._gap_seconds += seconds

    def collect(self) -> Iterator[Metric]:
        statuses = list(map(self._cluster.status_of, self._cluster.nodes))
        text = "1 for each node, with the role and the state in which this router sees it."
        nodes = GaugeMetricFamily("kvbaton_node_info", text, labels=["address", "current_role", "state"])
        for status in statuses:
            nodes.add_metric([status.address, status.role, status.state], 1)
        yield nodes
        text = "Pairs of a ready prefiller and a ready decoder between which KV cannot move."
        yield GaugeMetricFamily(
            "kvbaton_kv_broken_paths", text, sum(len(each.broken_paths) for each in statuses)
        )
        yield CounterMetricFamily(
            "kvbaton_generation_tokens", "Tokens generated for clients.", self.generation_tokens
        )
        bounds = [*map(floatToGoString, _SECONDS), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._gaps), strict=True))
        text = "Between two tokens of a sequence."
        yield HistogramMetricFamily("kvbaton_inter_token_latency_seconds", text, buckets, self._gap_seconds)

    @contextmanager
    def counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self.refusals.labels(error.code.name).inc()
            raise
