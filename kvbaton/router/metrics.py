"""What a router measures: latencies as clients see them, from a request's arrival."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kvbaton.errors import RequestError

_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"kvbaton_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvbaton_{name}_total", text, labels, registry=registry)

        self.time_to_first_token = seconds(
            "time_to_first_token", "From a prompt's arrival to its first token."
        )
        self.inter_token_latency = seconds("inter_token_latency", "Between two tokens of a sample.")
        self.e2e_request_latency = seconds(
            "e2e_request_latency", "From a prompt's arrival to its last token."
        )
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that got a first token.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated for clients.")
        self.successes = counter("request_success", "Samples that ended, by reason.", "finished_reason")
        self.failures = counter("request_failure", "Submitted prompts that failed, by gRPC status.", "code")
        self.refusals = counter("request_refusal", "Calls turned away by the router, by gRPC status.", "code")
        self.resumes = counter("request_resume", "Prompts started again on a decoder, by cause.", "cause")
        self.waiting = Gauge(
            "kvbaton_num_requests_waiting", "Prompts that have no first token yet.", registry=registry
        )
        self.running = Gauge(
            "kvbaton_num_requests_running", "Prompts taken on and not ended.", registry=registry
        )

    @contextmanager
    def counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self.refusals.labels(error.code.name).inc()
            raise
