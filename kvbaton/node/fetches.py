"""The transfers that a node has asked for, for either duty.

A pull is one that takes only what its peer holds. If the peer has less, it says how much, and the sequence is
admitted again to pull that.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from kv_messenger import Abandon, Fetch, Fetched
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.node.metrics import NodeMetrics
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Sequence, Status

PULL_SECONDS, PULL_TOKEN_SECONDS = 2.0, 20e-6
"""A pull is given up after the first, and the second for each token. Computing would be done by then."""
SLOW_PEER_SECONDS = 30.0
"""After a pull has timed out, nothing is pulled from that peer for this long."""
OnFetched = Callable[[Sequence, str | None, float], None]
"""(the sequence, why the transfer failed if it did, the time)"""


@dataclass(frozen=True)
class _Transfer:
    sequence: Sequence
    address: str
    asked_at: float
    done: OnFetched


class Fetches:
    def __init__(
        self, schedulers: list[Scheduler], metrics: NodeMetrics, post: Callable[[object], None]
    ) -> None:
        self._schedulers = schedulers
        self._metrics = metrics
        self._post = post
        self._numbers = itertools.count()
        self.transfers: dict[int, _Transfer] = {}
        self._slow_until: dict[str, float] = {}
        """By address."""

    def start(
        self,
        sequence: Sequence,
        address: str,
        extras: PromptExtras,
        now: float,
        done: OnFetched,
        traceparent: str = "",
    ) -> None:
        """For a sequence that is RECEIVING. `done` follows, unless it is admitted again."""
        scheduler = self._schedulers[sequence.dp_rank]
        pull = sequence.pull
        if pull and address in self._slow_until and now < self._slow_until[address]:
            scheduler.received(sequence, complete=False)
            sequence.pull = None
            done(sequence, "a pull from that peer has lately timed out", now)
            return
        end = sequence.fetch_end(scheduler.page_size)
        if pull:
            images = tuple(image.file for image in sequence.images if image.positions[-1] < end)
            extras = structs.replace(extras, only_held=True, holder=None, images=images)
        fetch = Fetch(
            transfer=next(self._numbers),
            address=address,
            tokens=list(sequence.tokens),
            pages=list(sequence.pages),
            window_pages=list(sequence.window_pages),
            states=list(sequence.states),
            group=sequence.dp_rank,
            held=sequence.num_offered_pages,
            details=extras.encode(),
            end=end,
            reports_progress=not pull,
            traceparent=traceparent,
            source_group=pull.dp_rank if pull else None,
            seconds=PULL_SECONDS + end * PULL_TOKEN_SECONDS if pull else None,
        )
        self.transfers[fetch.transfer] = _Transfer(
            sequence=sequence, address=address, asked_at=now, done=done
        )
        self._post(fetch)

    def abandon(self, sequence: Sequence) -> None:
        if sequence.status is Status.RECEIVING:
            self._post(
                Abandon(next(key for key, each in self.transfers.items() if each.sequence is sequence))
            )

    def fetched(self, notice: Fetched, now: float) -> None:
        """The messenger says that nothing more can land in a transfer's pages."""
        transfer = self.transfers.pop(notice.transfer)
        sequence, metrics = transfer.sequence, self._metrics
        scheduler = self._schedulers[sequence.dp_rank]
        is_live, start = sequence.status is Status.RECEIVING, sequence.num_computed_tokens
        pull = sequence.pull
        if pull and notice.timed_out:
            self._slow_until = {address: until for address, until in self._slow_until.items() if now < until}
            self._slow_until[transfer.address] = now + SLOW_PEER_SECONDS
        if pull and is_live and notice.held and not pull.is_retry:
            sequence.pull = pull._replace(
                num_tokens=notice.held, end=notice.held, dp_rank=notice.group, is_retry=True
            )
            scheduler.admit_again(sequence)
            return
        scheduler.received(sequence, complete=notice.error is None)
        sequence.pull = None
        if not pull:
            if notice.error is None:
                metrics.kv_wait.observe(now - transfer.asked_at)
        elif notice.error is None:
            metrics.pulled_bytes.inc(notice.bytes)
            metrics.pulled_tokens.inc(max(0, sequence.num_computed_tokens - start))
        elif is_live:
            metrics.pull_misses.inc()
        transfer.done(sequence, notice.error, now)
