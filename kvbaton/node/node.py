"""What a node's two duties share: a scheduler for each DP rank, the metrics, and the way to the outside.

One thread owns all of it. Time comes in as an argument, and slow work goes out through the `Driver`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import Holder, PromptExtras, PromptImage
from kvbaton.node.fetches import Fetches
from kvbaton.node.metrics import NodeMetrics
from kvbaton.scheduler.host_tier import HostCopy
from kvbaton.scheduler.prefix import PageHashes
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Pull, Sequence

MAX_WAITING = 4096
"""A node refuses requests while this many sequences wait, and fetches while it has this many jobs."""
Tiles = dict[bytes, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class PromptInputs:
    """What a prompt needs besides its pages. The driver prepares it on other threads."""

    extras: PromptExtras = field(default_factory=PromptExtras)
    hashes: PageHashes | None = None
    lora: Hashable | None = None
    images: list[PromptImage] = field(default_factory=list)
    priority: int = 0


class Driver(Protocol):
    """Whoever runs a node: the daemon, the fault simulation or `kvbaton plan`. No call may wait."""

    def post(self, command: object) -> None:
        """Hands a command to the messenger."""

    def copy(self, dp_rank: int, copy: HostCopy) -> None:
        """Starts a copy between the tiers. It calls `Scheduler.copied` later, on the node's thread."""

    def process_images(
        self, images: list[PromptImage], sequence: Sequence, done: Callable[[Tiles | RequestError], None]
    ) -> None:
        """Cuts images into tiles unless the sequence ends, and later calls `done` on the node's thread."""


@dataclass
class Node:
    schedulers: list[Scheduler]
    metrics: NodeMetrics
    driver: Driver
    address: str = ""
    """Where peers fetch from it."""
    draining: bool = False
    """Set, from any thread, to have both duties refuse new work."""

    def __post_init__(self) -> None:
        self.fetches = Fetches(self.schedulers, self.metrics, self.driver.post)

    @property
    def pages_in_use(self) -> int:
        return sum(pool.in_use for scheduler in self.schedulers for pool in scheduler.pools.values())

    def finish(self, sequence: Sequence) -> None:
        self.fetches.abandon(sequence)
        self.schedulers[sequence.dp_rank].finish(sequence)

    def pull_for(self, holder: Holder | None, num_tokens: int) -> Pull | None:
        """A holder that may have more than is known is asked for everything, and then says what it has."""
        if not holder or holder.address == self.address:
            return None
        return Pull(holder.tokens, num_tokens if holder.dp_rank is None else holder.tokens, holder.dp_rank)

    def dequeue(self, sequence: Sequence, now: float) -> bool:
        """The node starts on a sequence. Returns whether that is the first time."""
        if sequence.queued_at is None:
            return False
        self.metrics.queue_time.observe(now - sequence.queued_at)
        sequence.queued_at = None
        return True

    def process_images(self, sequence: Sequence, fail: Callable[[RequestError], None]) -> None:
        """Holds a sequence's prefill back until the images whose KV it lacks have been cut into tiles."""

        def done(tiles: Tiles | RequestError) -> None:
            if isinstance(tiles, RequestError):
                fail(tiles)
            else:
                sequence.tiles |= tiles
                sequence.num_pending_images -= 1

        if images := sequence.images_from(sequence.num_computed_tokens):
            sequence.num_pending_images += 1
            self.driver.process_images(images, sequence, done)
