"""The order of work on the two slots. No device code.

A tick launches the forward pass of step t+1, commits step t, and finalizes t+1 (masks, then sampling):

- the device has t+1 queued before the host waits for t, so it never waits for the host;
- t+1 is finalized after t is committed, so its masks know every earlier token;
- a slot is launched again only after its last step was committed, so its buffers have been read.
"""

from typing import Generic, Protocol

from kvbaton.scheduler.batch import Batch, S

SLOTS = 2


class Steps(Protocol[S]):
    def launch(self, slot: int, batch: Batch[S]) -> None: ...

    def finalize(self, slot: int, batch: Batch[S]) -> None: ...

    def commit(self, slot: int, batch: Batch[S]) -> None:
        """The only one of the three that waits for the device."""


class Pipeline(Generic[S]):
    def __init__(self, steps: Steps[S], depth: int) -> None:
        self._steps = steps
        self._depth = depth
        self._slot = 0
        self._inflight: tuple[int, Batch[S]] | None = None

    def tick(self, batch: Batch[S]) -> bool:
        """Returns whether anything happened. If not, nothing will until the scheduler is told of an event."""
        busy = bool(batch or self._inflight)
        if batch:
            self._steps.launch(self._slot, batch)
        self._commit()
        if batch:
            self._steps.finalize(self._slot, batch)
            self._inflight = (self._slot, batch)
            self._slot = (self._slot + 1) % SLOTS
        if self._depth == 1:
            self._commit()
        return busy

    def _commit(self) -> None:
        if self._inflight:
            self._steps.commit(*self._inflight)
            self._inflight = None
