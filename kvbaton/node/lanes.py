"""Decides when a node splits its GPU into lanes, and schedules the steps of the prefill lane.

While the GPU is split, the node's own steps only decode, on the decode lane, and prompts have steps of their
own on the other. A sequence goes from one lane to the other only once its steps have been committed, so
neither lane ever waits for the other on the device.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.node.step_sizer import Measured, StepSizer
from kvbaton.scheduler.batch import Batch
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Sequence

MAX_IN_FLIGHT = 2
"""The second keeps the lane busy while the node waits for a decode step."""
STEPS_IN_A_ROW = 16
"""After this many steps on the prefill lane, chunks are timed again."""
FORGET_SECONDS = 10.0
"""Lanes that look slow are not used, and so not timed. After this long they get another try."""
MEMORY = 0.75
"""The weight that the prefill lane's earlier steps keep beside a new one."""
RISE, FALL = 0.25, 0.02
"""How fast the slowdown follows longer and shorter steps. So it stays near the longest."""


@dataclass(eq=False, kw_only=True)
class Lanes:
    scheduler: Scheduler
    sizer: StepSizer
    max_tokens: int
    """In a step of the prefill lane."""
    first_slowdown: float
    """How many times longer a step is taken to be on the decode lane, until one has been timed."""
    launch: Callable[[Batch], None]
    """Queues a step on the prefill lane. The driver calls `commit` for each, in order."""

    _in_flight: deque[Batch] = field(default_factory=deque)
    _used_at: float = -math.inf
    _steps_left: int = 0
    _lane_tokens: float = 0.0
    _lane_seconds: float = 0.0
    _chunk_tokens: int = 0
    _chunk_seconds: float = 0.0
    """These two are of the latest step that had as many prompt tokens as the target allowed."""
    _most_chunk_tokens: int = 0

    def __post_init__(self) -> None:
        self._slowdown = self.first_slowdown

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    def schedule(self, now: float) -> Batch | None:
        """The prefill lane's next step, which may be empty. None if the node's own steps take the prompts."""
        if now > self._used_at + FORGET_SECONDS:
            self._used_at = now
            self._lane_tokens = self._lane_seconds = 0.0
            self._slowdown = min(self._slowdown, self.first_slowdown)
        prompts = self.scheduler.prompts()
        if not (prompts and all(map(_is_plain, prompts)) and self.beat_chunks(prompts)):
            return Batch() if self.is_busy else None
        self._used_at = now
        has_room = len(self._in_flight) < MAX_IN_FLIGHT
        batch = self.scheduler.schedule_lane(prompts, self.max_tokens if has_room else 0)
        if batch:
            self._steps_left -= 1
            self._in_flight.append(batch)
            self.launch(batch)
        return batch

    def beat_chunks(self, prompts: list[Sequence]) -> bool:
        """Whether the streams would keep their target, and the prompts be done sooner."""
        if not self.sizer.decodes or self._steps_left <= 0:
            return False
        step_seconds = self._slowdown * self.sizer.decode_seconds(self.sizer.decodes)
        if not 0 < step_seconds <= self.sizer.aim(self.sizer.current_target):
            return False
        num_tokens = sum(each.num_uncomputed_tokens for each in prompts)
        on_lane = num_tokens * self._lane_seconds / max(1, self._lane_tokens)
        if not self.is_busy:  # A prompt waits for a step to get onto the lane, and for one to get off it.
            on_lane += 2 * step_seconds
        return on_lane < num_tokens * self._chunk_seconds / self._chunk_tokens

    def commit(self, seconds: float) -> None:
        """The oldest step of the prefill lane has ended, and took that long."""
        batch = self._in_flight.popleft()
        self._lane_tokens = MEMORY * self._lane_tokens + batch.num_chunk_tokens
        self._lane_seconds = MEMORY * self._lane_seconds + seconds
        self.scheduler.commit_lane(batch)

    def learn(self, batch: Batch, measured: Measured, seconds: float) -> None:
        """One of the node's own steps took that long."""
        if batch.on_decode_lane and (whole := self.sizer.decode_seconds(measured.decodes)):
            change = min(seconds / whole - self._slowdown, self._slowdown)
            self._slowdown += (RISE if change > 0 else FALL) * change
        if not (batch.chunks and measured.has_streams):
            return
        num_tokens, last = batch.num_chunk_tokens, batch.chunks[-1]
        is_cut = last.end < len(last.sequence.tokens) - 1
        is_growing = num_tokens > self._most_chunk_tokens
        self._most_chunk_tokens = max(self._most_chunk_tokens, num_tokens)
        if is_cut and not is_growing and seconds > self.sizer.current_target / 2:
            self._chunk_tokens, self._chunk_seconds = num_tokens, seconds
            self._steps_left = STEPS_IN_A_ROW


def _is_plain(sequence: Sequence) -> bool:
    """Adapters, images and the layer counter rely on the order of the node's own steps, and prompt logprobs
    on their buffers."""
    return not (sequence.lora or sequence.images or sequence.serves_peer or sequence.wants_prompt_logprobs)
