"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._stopped = False
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def stop(self) -> None:
        self._stopped = True

    def run(self) -> None:
        while self._events and not self._stopped:
            self.now, _, action = heapq.heappop(self._events)
            action()
