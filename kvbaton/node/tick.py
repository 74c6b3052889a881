"""A node's tick: admit, schedule, run a step on the executor, and tell the duties what came of it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from kvbaton.node.draft_planner import DraftPlanner
from kvbaton.node.lanes import Lanes
from kvbaton.node.node import Node
from kvbaton.node.step_sizer import Measured, StepSizer
from kvbaton.scheduler.batch import Batch, StepOutput
from kvbaton.scheduler.pipeline import Pipeline
from kvbaton.scheduler.sequence import Sequence

SPARE_SHARE = 0.35
"""Of a step's time, the host has about this much left to wait for masks, besides its own work."""


class Duty(Protocol):
    def admitted(self, sequence: Sequence, now: float) -> None:
        """One of its sequences has been given pages."""

    def scheduled(self, dp_rank: int, batch: Batch, now: float) -> None:
        """A batch is about to be launched. It may be empty, or hold the other duty's sequences too."""


class DecodeDuty(Duty, Protocol):
    def masks(self, batch: Batch, spare_seconds: float) -> np.ndarray:
        """A bitmask of what may be drawn after each token of each sequence in `batch.masked`.
        It also fills in `batch.late`. Waiting for `spare_seconds` costs the step nothing."""

    def committed(self, batch: Batch, output: StepOutput, counts: list[int]) -> None:
        """Each decode has gained the first `counts` of its tokens in `output`."""


class Executor(Protocol):
    """The devices of all ranks. Each list has an entry for each DP rank."""

    def launch(self, buffer: int, batches: list[Batch]) -> None:
        """Queues the forward pass."""

    def finalize(self, buffer: int, masks: list[np.ndarray | None]) -> None:
        """Queues the sampling."""

    def read(self, buffer: int) -> list[StepOutput]:
        """The only one of the three that waits."""


@dataclass
class StepLoop:
    """The host's two halves of a step. `kvbaton plan` calls them itself, with simulated time in between."""

    node: Node
    decoder: DecodeDuty
    prefiller: Duty
    drafts: DraftPlanner | None
    sizer: StepSizer
    lanes: Lanes | None = None
    _launched: deque[tuple[float, Measured]] = field(default_factory=deque)
    """For each step in flight: when it was scheduled, and what the sizer made of it."""
    _committed_at: float = 0.0

    def schedule(self, now: float) -> list[Batch]:
        node = self.node
        for scheduler in node.schedulers:
            while admitted := scheduler.admit():  # Again, since a duty may end one at once.
                for sequence in admitted:
                    duty = self.prefiller if sequence.serves_peer else self.decoder
                    duty.admitted(sequence, now)
        has_streams = any(scheduler.has_streams for scheduler in node.schedulers)
        self.sizer.begin(now, has_streams)
        batches = self._schedule_lanes(now) or self._schedule_whole(has_streams)
        for dp_rank, batch in enumerate(batches):
            self._announce(dp_rank, batch, now)
            for copy in node.schedulers[dp_rank].take_copies():
                node.driver.copy(dp_rank, copy)
        if any(batches):
            node.metrics.steps.inc()
            self._launched.append((now, self.sizer.measure(batches)))
            if self.drafts:
                self.drafts.scheduled(batches)
        return batches

    def update(self, batches: list[Batch], outputs: list[StepOutput], num_steps: int = 1) -> None:
        """`kvbaton plan` lets one batch stand for `num_steps` that are alike."""
        launched_at, measured = self._launched.popleft()
        seconds = (outputs[0].finished_at - max(launched_at, self._committed_at)) / num_steps
        self._committed_at = outputs[0].finished_at
        self.sizer.count_miss(measured, seconds)
        if self.lanes:
            self.lanes.learn(batches[0], measured, seconds)
        if not batches[0].on_decode_lane:
            self.sizer.learn(measured, seconds)
        for batch, output in zip(batches, outputs, strict=True):
            for index, sequence in enumerate(batch.decodes if batch.late else ()):
                if sequence in batch.late:
                    output.tokens[index] = []
        if self.drafts:
            self.drafts.update(batches, outputs, seconds)
        for scheduler, batch, output in zip(self.node.schedulers, batches, outputs, strict=True):
            counts = scheduler.commit(batch, output.tokens)
            self.decoder.committed(batch, output, counts)
            if output.num_encoded_tiles:
                self.node.metrics.image_tiles.inc(output.num_encoded_tiles)

    def masks(self, batches: list[Batch]) -> list[np.ndarray | None]:
        """For the step that was launched last."""
        if not any(batch.masked for batch in batches):
            return [None] * len(batches)
        _, measured = self._launched[-1]
        spare_seconds = SPARE_SHARE * self.sizer.expected_seconds(measured)
        return [self.decoder.masks(batch, spare_seconds) if batch.masked else None for batch in batches]

    def _schedule_whole(self, has_streams: bool) -> list[Batch]:
        schedulers = self.node.schedulers
        query_len, num_drafts = self.drafts.choose(schedulers) if self.drafts else (1, 0)
        limit = self.sizer.limit if has_streams else None
        batches = [scheduler.schedule(query_len, num_drafts, limit) for scheduler in schedulers]
        if limit and not any(batches):  # No stream can go on, so the node must not wait for one.
            batches = [scheduler.schedule(query_len, num_drafts) for scheduler in schedulers]
        return batches

    def _schedule_lanes(self, now: float) -> list[Batch] | None:
        """If the prefill lane has the prompts: a step of decodes alone."""
        if not self.lanes or (of_prompts := self.lanes.schedule(now)) is None:
            return None
        self._announce(0, of_prompts, now)
        self.node.metrics.lane_tokens.inc(of_prompts.num_chunk_tokens)
        batch = self.lanes.scheduler.schedule(limit=lambda *_: 0)
        batch.on_decode_lane = self.lanes.is_busy
        return [batch]

    def _announce(self, dp_rank: int, batch: Batch, now: float) -> None:
        self.decoder.scheduled(dp_rank, batch, now)
        self.prefiller.scheduled(dp_rank, batch, now)
        if batch.chunks or batch.new_decodes:
            self.node.metrics.prompt_tokens.inc(len(batch.new_decodes) + batch.num_chunk_tokens)


class PipelinedLoop:
    """A `StepLoop` on an executor, in the order that `Pipeline` gives."""

    def __init__(self, loop: StepLoop, executor: Executor, depth: int) -> None:
        self._loop = loop
        self._executor = executor
        self._pipeline: Pipeline[list[Batch]] = Pipeline(self, depth)

    def tick(self, now: float) -> bool:
        """Returns whether anything happened. If not, nothing will until a duty is told of an event."""
        batches = self._loop.schedule(now)
        return self._pipeline.tick(batches if any(batches) else None)

    def launch(self, buffer: int, batches: list[Batch]) -> None:
        self._executor.launch(buffer, batches)

    def finalize(self, buffer: int, batches: list[Batch]) -> None:
        self._executor.finalize(buffer, self._loop.masks(batches))

    def commit(self, buffer: int, batches: list[Batch]) -> None:
        self._loop.update(batches, self._executor.read(buffer))
