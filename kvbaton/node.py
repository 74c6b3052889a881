"""What prefillers and decoders share: one thread that owns the scheduler and keeps the pipeline full.

Other threads (gRPC, the messenger) reach it only through `call`.
"""

import math
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

from prometheus_client import CollectorRegistry

from fabric_lib import Fabric
from kv_messenger import Messenger
from kvbaton.config import NodeConfig
from kvbaton.engine.engine import Engine
from kvbaton.engine.sample import Sample
from kvbaton.node_metrics import NodeMetrics
from kvbaton.scheduler.batch import Batch
from kvbaton.scheduler.pipeline import Pipeline
from kvbaton.scheduler.scheduler import Scheduler

MAX_WAITING = 4096
S = TypeVar("S", bound=Sample)


class Node(Generic[S]):
    messenger: Messenger

    def __init__(
        self, config: NodeConfig, engine: Engine, fabric: Fabric, registry: CollectorRegistry
    ) -> None:
        sizes = engine.sizes
        self.engine, self.fabric = engine, fabric
        self.scheduler: Scheduler[S] = Scheduler(
            sizes.pages, sizes.layout.page_size, sizes.rows, sizes.step_tokens
        )
        self.metrics = NodeMetrics(registry, self.scheduler, engine.stages.idle_clock)
        self._pipeline = Pipeline(self, config.pipeline_depth)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stall_timeout = config.stall_timeout
        self._busy_since = math.inf
        self._stopping = self.draining = False

    def call(self, work: Callable[[], None]) -> None:
        """Run `work` on the node's thread, between steps."""
        self._inbox.put(work)

    @property
    def idle(self) -> bool:
        """Whether it owes nothing to anybody."""
        raise NotImplementedError

    @property
    def stalled(self) -> bool:
        """Whether a step or the messenger has stood still for too long. For any thread."""
        return time.monotonic() - min(self._busy_since, self.messenger.turned_at) > self._stall_timeout

    def drain(self) -> None:
        """Refuse new work, and let `run` return once the rest is done."""
        self.draining = True
        self.call(lambda: None)

    def stop(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._stopping = True
        self.call(lambda: None)

    def run(self) -> None:
        try:
            while not self._stopping:
                self._busy_since = time.monotonic()
                if not self.tick():
                    if self.draining and self.idle and self._inbox.empty():
                        return
                    self._busy_since = math.inf
                    self._inbox.get()()
        finally:
            self.messenger.close()

    def tick(self) -> bool:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        for sample in self.scheduler.admit():
            self.admitted(sample)
        return self._pipeline.tick(self.scheduler.plan())

    def admitted(self, sample: S) -> None:
        """The sample has its pages."""

    def launch(self, slot: int, batch: Batch[S]) -> None:
        self.engine.runner.launch(slot, batch)
        for chunk in batch.chunks:
            self.started(chunk.sequence)
            self.metrics.prompt_tokens.inc(chunk.end - chunk.start)
        self.metrics.steps.inc()

    def finalize(self, slot: int, batch: Batch[S]) -> None:
        self.engine.runner.finalize(slot, batch)

    def commit(self, slot: int, batch: Batch[S]) -> None:
        self.engine.runner.read(slot)
        self.scheduler.commit(batch, [])

    def started(self, sample: S) -> None:
        if sample.queued_at is not None:
            self.metrics.queue_time.observe(time.monotonic() - sample.queued_at)
            sample.queued_at = None

    def messenger_failed(self, error: Exception) -> None:
        """A node that cannot move KV must not look healthy, so it goes down."""

        def fail() -> None:
            raise error

        self.call(fail)
