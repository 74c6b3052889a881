"""The order of work on the two buffers. No device code.

A tick launches the forward pass of step t+1, commits step t, and finalizes t+1 (masks, then sampling):

- the device has t+1 queued before the host waits for t, so it never waits for the host;
- t+1 is finalized after t is committed, so its masks know every earlier token;
- a buffer is launched again only after its last step was committed, so its buffers have been read.
"""

from typing import Generic, Protocol, TypeVar

from kvbaton.core.config import NUM_BUFFERS

W = TypeVar("W", contravariant=True)


class Steps(Protocol[W]):
    def launch(self, buffer: int, work: W, /) -> None: ...

    def finalize(self, buffer: int, work: W, /) -> None: ...

    def commit(self, buffer: int, work: W, /) -> None:
        """The only one of the three that waits for the device."""


class Pipeline(Generic[W]):
    def __init__(self, steps: Steps[W], depth: int) -> None:
        self._steps = steps
        self._depth = depth
        self._buffer = 0
        self._inflight: tuple[int, W] | None = None

    def tick(self, work: W | None) -> bool:
        """Returns whether anything happened. If not, nothing will until the scheduler is told of an event."""
        busy = bool(work or self._inflight)
        if work:
            self._steps.launch(self._buffer, work)
        self._commit()
        if work:
            self._steps.finalize(self._buffer, work)
            self._inflight = (self._buffer, work)
            self._buffer = (self._buffer + 1) % NUM_BUFFERS
        if self._depth == 1:
            self._commit()
        return busy

    def _commit(self) -> None:
        if self._inflight:
            self._steps.commit(*self._inflight)
            self._inflight = None
