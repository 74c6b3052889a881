"""When the router collects cyclic garbage. A collection stalls every stream, by up to 25 ms with 256 open.

Only a request that fails leaves any: its traceback, and with it its body. Python would collect whenever five
more requests are open than before, so it gets a higher threshold, and large bodies count by their size.
"""

import gc

from kvbaton.router.limits import GARBAGE_BYTES, GARBAGE_OBJECTS


def collect_rarely() -> None:
    gc.freeze()  # A full collection would otherwise walk every imported module.
    gc.set_threshold(GARBAGE_OBJECTS)


class BodyCounter:
    def __init__(self) -> None:
        self._num_bytes = 0

    def add(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > GARBAGE_BYTES:
            self._num_bytes = 0
            gc.collect()
