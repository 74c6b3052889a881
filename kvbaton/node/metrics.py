"""A node's Prometheus metrics: those that the tick and the duties count, and those read at each scrape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kv_messenger import KvKind
from kvbaton.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from kvbaton.kernels.cuda.signals import IdleClock

SECONDS = tuple(round(digit * 10.0**power, 5) for power in range(-4, 2) for digit in (1, 2, 5))


class NodeMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str) -> Counter:
            return Counter(f"kvbaton_{name}_total", text, registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"kvbaton_{name}_seconds", text, registry=registry, buckets=SECONDS)

        text = "Prompts by where their KV came from: the prefiller, the decoder, or a head and a tail."
        placed = Counter("kvbaton_prompt_placements_total", text, ["placement"], registry=registry)
        self.placements = {name: placed.labels(name) for name in ("prefiller", "decoder", "shared")}
        self.pulled_tokens = counter("kv_pulled_tokens", "Tokens whose KV came from a peer's cache.")
        self.pulled_bytes = counter("kv_pulled_bytes", "KV that came from peers' caches.")
        self.pull_misses = counter("kv_pull_misses", "Pulls that brought nothing.")
        self.steps = counter("steps", "Forward passes.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens computed on this node, or recomputed.")
        self.lane_tokens = counter("lane_prompt_tokens", "Prompt tokens computed on the prefill lane.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.zombie_tokens = counter("zombie_tokens", "Tokens computed for sequences that had already ended.")
        self.late_masks = counter("late_masks", "Times that a sequence sat out a step for its grammar.")
        self.itl_misses = counter("itl_target_misses", "Steps with streams that took longer than the target.")
        self.image_tiles = counter("image_tiles", "Tiles that the vision encoder has run on.")
        self.sent_bytes = counter("kv_sent_bytes", "KV written into peers.")
        self.transfer_failures = counter("kv_transfer_failures", "Transfers replaced by a local prefill.")
        self.drafts = counter("spec_decode_num_drafts", "Times that a sequence had drafts to verify.")
        self.draft_tokens = counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self.accepted_tokens = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self.queue_time = seconds("request_queue_time", "From arrival until the node starts on a request.")
        self.prefill_time = seconds("request_prefill_time", "First launch to first token, or to last layer.")
        self.kv_wait = seconds("kv_wait", "From asking a prefiller until all KV has arrived.")
        self.transfer_tail = seconds("kv_transfer_tail", "Last layer computed to last write complete.")
        self.first_step = seconds("first_step", "From the arrival of KV to the first token.")
        self.image_cut = seconds("image_cut", "Decoding, scaling and tiling one image.")


@dataclass(eq=False)
class StateCollector:
    schedulers: list[Scheduler]
    idle_clock: "IdleClock | None"

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, read: Callable[[Scheduler], float]) -> Metric:
            return GaugeMetricFamily(f"kvbaton_{name}", text, sum(map(read, self.schedulers)))

        def counter(name: str, text: str, read: Callable[[Scheduler], float]) -> Metric:
            return CounterMetricFamily(f"kvbaton_{name}", text, sum(map(read, self.schedulers)))

        num_ranks = len(self.schedulers)
        yield gauge("num_requests_running", "Sequences in the batch.", lambda s: len(s.running))
        yield gauge("num_requests_waiting", "Sequences that wait for pages.", lambda s: len(s.waiting))
        yield gauge("kv_cache_usage_perc", "Share of pages in use, 0 to 1.", lambda s: s.kv_usage / num_ranks)
        yield gauge("kv_cache_pages", "Pages in the pool.", lambda s: s.pool.total)
        yield counter("num_preemptions", "Sequences that lost their pages.", lambda s: s.num_preemptions)
        yield counter(
            "prefix_cache_queries", "Tokens looked up in the cache.", lambda s: s.cache.num_queried_tokens
        )
        yield counter(
            "prefix_cache_hits", "Tokens found in the prefix cache.", lambda s: s.cache.num_hit_tokens
        )
        text = "The part of those that was loaded from host memory."
        yield counter("prefix_cache_host_hits", text, lambda s: s.cache.num_host_hit_tokens)
        yield gauge("kv_host_pages", "Pages that host memory holds.", _host_pages)
        text = "KV copied to host memory, on each rank."
        yield counter(
            "kv_offloaded_bytes", text, lambda s: s.cache.host.num_stored_bytes if s.cache.host else 0
        )
        if self.idle_clock:
            text = "Time between the stages of steps, by the GPU's clock."
            yield CounterMetricFamily("kvbaton_gpu_idle_seconds", text, self.idle_clock.seconds())


def _host_pages(scheduler: Scheduler) -> int:
    return scheduler.cache.host.pools[KvKind.FULL].num_cached if scheduler.cache.host else 0
