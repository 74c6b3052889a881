"""When the daemons collect cyclic garbage. A collection holds up every stream, by up to 25 ms with 256 open.

Only a request that fails leaves any: its traceback, and with it its body. But Python collects whenever a few
more requests are open than before, so both daemons raise its threshold, and choose their own times.
"""

import gc

NODE_THRESHOLD, ROUTER_THRESHOLD = 10_000, 100_000
"""In objects. A router has about 200 for each open request."""
DUE_OBJECTS, DUE_COLLECTIONS = 700, 10
"""Python's usual thresholds."""
DUE_BYTES = 128 << 20


def collect_rarely(threshold: int) -> None:
    gc.freeze()  # A full collection would otherwise walk every imported module.
    gc.set_threshold(threshold)


def collect_if_due() -> None:
    """For a node that is about to wait, and so has time for it. Without `collect_rarely` it does nothing."""
    young, middle, old = gc.get_count()
    if young > DUE_OBJECTS and gc.get_threshold()[0] >= NODE_THRESHOLD:
        gc.collect(2 if old > DUE_COLLECTIONS else 1 if middle > DUE_COLLECTIONS else 0)


class BodyCounter:
    """For a router, which never has time to spare. It bounds the garbage by its size."""

    def __init__(self) -> None:
        self._num_bytes = 0

    def add(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > DUE_BYTES:
            self._num_bytes = 0
            gc.collect()
