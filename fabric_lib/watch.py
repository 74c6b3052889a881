"""What the poll loop waits for besides sockets: a `wake`, and the layer counter."""

import os
import threading

from fabric_lib.errors import FabricError
from fabric_lib.interface import Advanced
from fabric_lib.memory import LayerCounter


class Wakeup:
    """A descriptor that any thread can make ready."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._lock = threading.RLock()  # so that a late `set` cannot write to a reused descriptor

    def set(self) -> None:
        with self._lock:
            if self.fd >= 0:
                os.eventfd_write(self.fd, 1)

    def clear(self) -> None:
        os.eventfd_read(self.fd)

    def close(self) -> None:
        with self._lock:
            os.close(self.fd)
            self.fd = -1


class LayerWatch:
    def __init__(self, wakeup: Wakeup) -> None:
        self._wakeup = wakeup
        self._counter: LayerCounter | None = None
        self._seen = self._until = 0

    def extend(self, counter: LayerCounter, until: int) -> None:
        if self._counter not in (None, counter):
            raise FabricError("a fabric watches one counter")
        self._counter = counter
        counter._wake = self._wakeup.set
        self._until = max(self._until, until)

    def look(self) -> list[Advanced]:
        old = self._seen
        if self._counter is not None:
            self._seen = max(old, min(self._counter.value, self._until))
        return [Advanced(old, self._seen)] if self._seen > old else []

    def goal(self) -> tuple[int | None, int]:
        """The counter's address if a GPU may bump it now, which sets no wakeup; and its next value."""
        silent = self._counter is not None and self._counter.device is not None and self._seen < self._until
        return self._counter.address if self._counter and silent else None, self._seen + 1
