"""A real prefiller whose link a benchmark can slow down, and which reports on each prompt."""

import gc
import itertools
import math
import sys
import threading
import time
from collections import deque
from unittest import mock

from prometheus_client import CollectorRegistry

import fabric_lib
from fabric_lib import Advanced, Written, open_fabric
from kvbaton.core.config import SWITCH_SECONDS
from kvbaton.daemon.runtime import NodeRuntime
from kvbaton.models.checkpoint import Checkpoint

BYTES_PER_SECOND, AT_THE_END, PRETEND_SECONDS = range(3)
"""Indices of the shared settings. With the last one a pass takes that long and leaves the GPU alone."""


class PacedFabric:
    """A write goes on when a link of the given rate would have carried it."""

    def __init__(self, fabric, settings, reports):
        self._fabric, self._settings, self._reports = fabric, settings, reports
        self._numbers, self._queued, self._posted = itertools.count(), deque(), {}
        self._layer = self._until = self._free_at = self._began = self._computed = 0
        self._landed = []

    def __getattr__(self, name):
        return getattr(self._fabric, name)

    def watch(self, counter, until):
        self._began, self._until = self._began or time.perf_counter(), until
        self._fabric.watch(counter, until)

    def write_pages(self, link, length, source, pages, *rest):
        number, size = next(self._numbers), length * len(pages.indices)
        self._queued.append((time.perf_counter(), number, size, (link, length, source, pages, *rest)))
        return number

    def poll(self, timeout):
        events = self._fabric.poll(min(timeout, self._release()))
        for index, event in enumerate(events):
            if isinstance(event, Advanced):
                self._layer, self._computed = event.new, time.perf_counter()
            elif isinstance(event, Written):
                number, size = self._posted.pop(event.write)
                events[index] = Written(event.link, number)
                self._landed.append((time.perf_counter(), size))
        done = self._layer == self._until and not (self._queued or self._posted)
        if done and self._landed and not any(isinstance(event, Advanced) for event in events):
            self._report()
        return events

    def _release(self):
        """Returns the seconds until it should be called again."""
        at_the_end = self._settings[AT_THE_END]
        while self._queued and not (at_the_end and self._layer < self._until):
            ready, number, size, arguments = self._queued[0]
            start = max(ready, self._free_at, self._computed if at_the_end else 0)
            due = start + size / self._settings[BYTES_PER_SECOND]
            if (wait := due - time.perf_counter()) > 0:
                return wait
            self._queued.popleft()
            self._free_at, self._posted[self._fabric.write_pages(*arguments)] = due, (number, size)
        return 1.0

    def _report(self):
        early = sum(size for at, size in self._landed if at <= self._computed)
        self._reports.put(
            {
                "prefill_ms": 1000 * (self._computed - self._began),
                "tail_ms": 1000 * (self._landed[-1][0] - self._computed),
                "early_share": early / sum(size for _, size in self._landed),
            }
        )
        self._began, self._landed = 0, []


def run(config, settings, reports, stop):
    """In a thread or a process. Its first report is its address."""

    def open_paced(*arguments, **options):
        return PacedFabric(open_fabric(*arguments, **options), settings, reports)

    with mock.patch.object(fabric_lib, "open_fabric", open_paced):
        node = NodeRuntime(config, Checkpoint(config.model), CollectorRegistry(), "prefiller")
    engine = node.engine
    forward, layers = engine.stages.forward, engine.sizes.layout.layers

    sender = node.executor.duplex.sender
    gather_seconds = sender.gather_seconds

    def pretend(*arguments):
        # A slower link or another GPU stands for a network, over which every layer goes at once.
        is_local = settings[BYTES_PER_SECOND] == math.inf and not settings[PRETEND_SECONDS]
        sender.gather_seconds = gather_seconds * is_local
        if not settings[PRETEND_SECONDS]:
            forward(*arguments)
            return
        start = time.perf_counter()
        for layer in range(1, layers + 1):
            time.sleep(max(0, start + settings[PRETEND_SECONDS] * layer / layers - time.perf_counter()))
            engine.counter.bump()

    engine.stages.forward = pretend
    gc.freeze()
    sys.setswitchinterval(SWITCH_SECONDS)
    threading.Thread(target=lambda: (stop.wait(), node.stop()), daemon=True).start()
    reports.put(engine.port.fabric.address)
    node.run()
