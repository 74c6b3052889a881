"""When nodes should change their roles. It goes by the nodes' reports alone, so all routers come to the same
conclusion about the same nodes. No I/O and no clock, so `kvbaton plan` runs it as it is.

Decoders prefill too, so all that a prefiller saves is the overhead of small steps, and only once its last
stream has left. So a decoder is made in a hurry, and a prefiller with care.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from kvbaton.router.routing.policy import T

SETTLE_SECONDS = 1.0
"""Loads are averaged over about this long, and no role changes for this long after any has."""
NODES_PER_CHANGE = 10
"""One node in this many can change at a time."""
CROWDED, ROOMY = 0.8, 0.6
"""Decoders that are fuller than the first get help. Some can be spared if the rest stay below the second."""
SLOW_SECONDS = 0.15
"""Prompts that wait this long on the decoders call for another prefiller."""
COSTLY_OVERHEAD = 0.2
"""With a lower `step_overhead`, decoders take chunks so large that they prefill as cheaply as prefillers."""
SPARE_BUSY, WANTED = 0.5, 0.3
"""Prefillers can be spared if the others would have work for at most the first share of the time. They
become decoders only if those are fuller than the second, so an idle cluster keeps its roles."""
BUSY_SECONDS = 4.0
"""A report says only whether a prefiller has work just then, so this average needs more of them."""


class RoleBalancer:
    def __init__(self) -> None:
        self._began_at: float | None = None
        self._at = self._quick_at = self._fullness = self._wait = self._busy = 0.0

    def advise(self, prefillers: Sequence[T], decoders: Sequence[T], now: float) -> list[T]:
        """The nodes that should take the other role. Every router must give the lists in one order."""
        if not decoders:
            return list(prefillers[:1])
        if self._began_at is None:
            self._began_at = self._at = self._quick_at = now
            self._busy = len(prefillers)
        self._observe(prefillers, decoders, now)
        ages = [node.report.role_seconds for node in (*prefillers, *decoders)]
        if (settled := min(now - self._began_at, *ages)) < SETTLE_SECONDS:
            return []
        count = max(1, len(ages) // NODES_PER_CHANGE)
        pays = max(node.report.step_overhead for node in decoders) > COSTLY_OVERHEAD
        is_idle = self._busy < SPARE_BUSY * max(0.2, len(prefillers) - count)
        is_spare = not pays or (is_idle and self._wait < SLOW_SECONDS / 2)
        if self._fullness > (WANTED if is_spare else CROWDED) * len(decoders):
            return list(prefillers[:count])
        if not (pays and self._wait > SLOW_SECONDS and self._fullness < ROOMY * (len(decoders) - count)):
            return []
        # One that is full of streams would have no room for a peer's prompt.
        chosen = [node for node in decoders if node.report.fullness < CROWDED][-count:]
        # The wait will likely go on for as long as it has, and so will their streams. Those cost a transfer
        # each if they move, and slow the new prefiller until they end if they cannot.
        if any(node.report.stream_seconds > min(settled, now - self._quick_at) for node in chosen):
            return []
        self._busy += len(chosen)
        return chosen

    def _observe(self, prefillers: Sequence[T], decoders: Sequence[T], now: float) -> None:
        weight, slow_weight = (
            1 - math.exp((self._at - now) / span) for span in (SETTLE_SECONDS, BUSY_SECONDS)
        )
        self._at = now
        reports = [node.report for node in decoders]
        waits = [min(each.backlog_tokens * each.token_seconds, 10 * SLOW_SECONDS) for each in reports]
        self._fullness += weight * (sum(each.fullness for each in reports) - self._fullness)
        self._wait += weight * (fmean(waits) - self._wait)
        self._busy += slow_weight * (sum(node.report.backlog_tokens > 0 for node in prefillers) - self._busy)
        if self._wait <= SLOW_SECONDS:
            self._quick_at = now
