"""What prefillers and decoders share: one thread that owns the schedulers and keeps the pipeline full.

Each attention group has its own pages, and so its own scheduler. Other threads (gRPC, the messenger) reach
them only through `call`.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from prometheus_client import CollectorRegistry

from kv_messenger.peers import Side
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import RequestError, outcome
from kvbaton.daemon.prompts import Prompts
from kvbaton.engine.sample import Sample
from kvbaton.engine.step import Step, write_steps
from kvbaton.executor.executor import Executor
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.node.metrics import NodeMetrics
from kvbaton.scheduler.batch import Batch, Stage
from kvbaton.scheduler.pipeline import Pipeline
from kvbaton.scheduler.scheduler import Scheduler

MAX_WAITING = 4096
S = TypeVar("S", bound=Sample)


class Work(NamedTuple, Generic[S]):
    """One group's part of a step."""

    scheduler: Scheduler[S]
    batch: Batch[S]
    step: Step


class Node(ABC, Generic[S]):
    def __init__(
        self,
        config: NodeConfig,
        checkpoint: Checkpoint,
        team: Executor,
        side: Side,
        registry: CollectorRegistry,
    ) -> None:
        self.team, self.engine, self.fabric = team, team.engine, team.engine.port.fabric
        sizes, speculation = team.engine.sizes, config.speculation
        self.schedulers: list[Scheduler[S]] = [
            Scheduler(
                sizes.pages,
                sizes.layout.page_size,
                sizes.seats,
                sizes.step_tokens,
                min_remote=config.min_remote_prefill,
                most_drafts=sizes.most_drafts,
                draft_rests=bool(speculation and speculation.method == "draft_model"),
                adapter_slots=config.max_loras,
            )
            for _ in range(sizes.layout.dp)
        ]
        self.metrics = NodeMetrics(registry, self.schedulers, team.engine.stages.idle_clock)
        self.messenger = team.messenger(side, self._notify)
        self.draining = self._stopping = False
        self._pipeline: Pipeline[list[Work[S]]] = Pipeline(self, config.pipeline_depth)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stall_timeout = config.stall_timeout
        self._busy_since = math.inf
        self.preparing: set[object] = set()
        """What waits for other threads before it can be queued."""
        self.prompts = Prompts(config, checkpoint, team.engine, self.metrics)

    @property
    @abstractmethod
    def idle(self) -> bool:
        """Whether it owes nothing to anybody."""

    @abstractmethod
    def notice(self, notice: object) -> None:
        """What the messenger has to say, on the messenger's thread."""

    @abstractmethod
    def committed(self, work: Work[S], results: np.ndarray) -> None: ...

    @abstractmethod
    def reject(self, sample: S, error: RequestError) -> None:
        """The sample cannot be prefilled."""

    def admitted(self, sample: S) -> None:
        """The sample has its pages."""

    def plan(self) -> list[Batch[S]]:
        return [scheduler.plan() for scheduler in self.schedulers]

    def masks(self, work: Work[S]) -> np.ndarray | None:
        """A bitmask of the allowed tokens for each line of the sequences in `work.step.masked`."""
        return None

    def cut_images(self, sample: S) -> None:
        """If it is to prefill here, it waits until other threads have cut the images that it lacks."""
        if sample.stage is not Stage.RUNNING or not (cuts := self.prompts.cut(sample)):
            return

        def go_on() -> None:
            try:
                sample.tiles |= {digest: outcome(cut) for digest, cut in cuts.items()}
                sample.blocked -= 1
            except RequestError as error:
                self.reject(sample, error)

        sample.blocked += 1
        self.call_after(list(cuts.values()), go_on)

    @property
    def pages_in_use(self) -> int:
        return sum(scheduler.pool.in_use for scheduler in self.schedulers)

    @property
    def stalled(self) -> bool:
        """Whether a step or the messenger has stood still for too long. For any thread."""
        return time.monotonic() - min(self._busy_since, self.messenger.turned_at) > self._stall_timeout

    def call(self, work: Callable[[], None]) -> None:
        """Run `work` on the node's thread, between steps."""
        self._inbox.put(work)

    def call_after(self, futures: list[Future[Any] | None], work: Callable[[], None]) -> None:
        """`call`, once all of the futures are done."""
        if not (waiting := [each for each in futures if each and not each.done()]):
            self.call(work)
            self.call(partial(self.preparing.discard, work))
            return
        self.preparing.add(work)
        waiting[0].add_done_callback(lambda _: self.call_after(futures, work))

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
                    if self.draining and self.idle and not self.preparing and self._inbox.empty():
                        return
                    self._busy_since = math.inf
                    self._inbox.get()()
        finally:
            self.team.close()

    def tick(self) -> bool:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        for scheduler in self.schedulers:
            for sample in scheduler.admit():
                self.admitted(sample)
                self.cut_images(sample)
        batches = self.plan()
        if not any(batches):
            return self._pipeline.tick(None)
        return self._pipeline.tick(
            list(map(Work, self.schedulers, batches, write_steps(batches, self.engine.sizes)))
        )

    def launch(self, slot: int, works: list[Work[S]]) -> None:
        for group, (_, batch, step) in enumerate(works):
            self.prompts.show(group, batch.chunks, step)
            for sample in [*batch.joins, *(chunk.sequence for chunk in batch.chunks)]:
                self.started(sample)
                sample.drafts = []
            if tokens := len(batch.joins) + sum(chunk.end - chunk.start for chunk in batch.chunks):
                self.metrics.prompt_tokens.inc(tokens)
        self.metrics.steps.inc()
        self.team.launch(slot, [work.step for work in works])

    def finalize(self, slot: int, works: list[Work[S]]) -> None:
        self.team.finalize(slot, [self.masks(work) for work in works])

    def commit(self, slot: int, works: list[Work[S]]) -> None:
        for work, results in zip(works, self.team.read(slot), strict=True):
            self.committed(work, results)

    def started(self, sample: S) -> None:
        if sample.queued_at is not None:
            self.metrics.queue_time.observe(time.monotonic() - sample.queued_at)
            sample.queued_at = None

    def _notify(self, notice: object) -> None:
        if not isinstance(notice, Exception):
            self.notice(notice)
            return

        def fail() -> None:  # A node that cannot move KV must not look healthy.
            raise notice

        self.call(fail)
