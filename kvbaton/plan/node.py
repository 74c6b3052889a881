"""A simulated node: the real scheduler, stepping on a profile's times.

A batch that only decodes stays the same until a stream ends or something arrives. So it is planned once and
stands for that many steps, which is what makes a large cluster quick to simulate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Generic

from kvbaton.bench.profile_file import Profile, StepTimes
from kvbaton.plan.clock import Clock
from kvbaton.router.routing.policy import Target
from kvbaton.scheduler.batch import Batch, S
from kvbaton.scheduler.scheduler import Scheduler

MOST_STEPS = 64
"""Then a batch is timed again, because its contexts have grown."""


class Node(Target, ABC, Generic[S]):
    def __init__(
        self, clock: Clock, profile: Profile, times: StepTimes, caches: bool, min_remote: int
    ) -> None:
        super().__init__(profile.held_tokens if caches else 0, profile.seats)
        self.scheduler: Scheduler[S] = Scheduler(
            profile.pages, profile.page_size, profile.seats, profile.step_tokens, min_remote=min_remote
        )
        self._clock, self._profile, self._times = clock, profile, times
        self._inbox: list[tuple[int, Callable[[], None]]] = []
        """With the number of steps that must have ended first."""
        self._batch: Batch[S] = Batch()
        self._began = self._seconds = 0.0
        self._steps = self._ended = 0
        """That the batch stands for, and that ended before it."""

    @abstractmethod
    def admitted(self, sequence: S) -> None: ...

    @abstractmethod
    def committed(self, batch: Batch[S], steps: int, seconds: float) -> None:
        """`steps` steps of `seconds` each have just ended."""

    def call(self, action: Callable[[], None], *, adds_work: bool) -> None:
        """Between steps. A pipelined node has planned its next step by then, so new work misses that too."""
        if not self._batch:
            action()
            self._start()
            return
        running = min(self._steps, int((self._clock.now - self._began) / self._seconds) + 1)
        steps = running + adds_work * (self._profile.pipeline_depth - 1)
        self._inbox.append((self._ended + steps, action))
        if steps < self._steps:
            self._end_after(steps)

    def _start(self) -> None:
        self._deliver(self._ended)
        preemptions = self.scheduler.preemptions
        batch = self.scheduler.plan()
        if not batch and self._inbox:
            self._deliver(max(due for due, _ in self._inbox))
            batch = self.scheduler.plan()
        self._batch, self._began = batch, self._clock.now
        if batch:
            context = sum([sequence.launched for sequence in batch.decodes])
            chunks = [(chunk.start, chunk.end) for chunk in batch.chunks]
            self._seconds = self._times.step(len(batch.decodes), context, chunks)
            # The pages of a preempted sequence may let another in at the next step.
            self._end_after(self._steady_steps(batch) if preemptions == self.scheduler.preemptions else 1)

    def _deliver(self, ended: int) -> None:
        inbox, self._inbox = self._inbox, [each for each in self._inbox if each[0] > ended]
        for due, action in inbox:
            if due <= ended:
                action()
        for sequence in self.scheduler.admit():
            self.admitted(sequence)

    def _steady_steps(self, batch: Batch[S]) -> int:
        if batch.chunks or len(batch.decodes) < len(self.scheduler.running):
            return 1
        return min(
            MOST_STEPS,
            1 + self.scheduler.pool.free // len(batch.decodes) * self._profile.page_size,
            *[sequence.limit - sequence.launched for sequence in batch.decodes],
            *[due - self._ended for due, _ in self._inbox],
        )

    def _end_after(self, steps: int) -> None:
        self._steps = steps
        self._clock.at(self._began + steps * self._seconds, partial(self._end, self._batch, steps))

    def _end(self, batch: Batch[S], steps: int) -> None:
        if batch is not self._batch or steps != self._steps:
            return  # It was cut short.
        if skipped := [0] * (steps - 1):
            size = self._profile.page_size
            for sequence in batch.decodes:
                sequence.tokens += skipped
                sequence.launched += steps - 1
                if (beyond := sequence.launched - len(sequence.pages) * size) > 0:
                    sequence.pages += self.scheduler.pool.allocate(-(-beyond // size))
        self.scheduler.commit(batch, [0] * len(batch.decodes))
        self._ended += steps
        self.committed(batch, steps, self._seconds)
        self._start()
