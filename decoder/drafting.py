"""The host's part in speculation: how many drafts each step verifies and makes, and how they fare."""

import time

import numpy as np

from kvbaton.core.speculation import Speculation
from kvbaton.daemon.runtime import S, Work
from kvbaton.engine.sample import Sample
from kvbaton.engine.sizing import Sizes
from kvbaton.kernels import columns
from kvbaton.node.metrics import NodeMetrics
from kvbaton.scheduler.batch import Batch, Stage
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.spec_decode.draft_length import AdaptiveDraftLength


class Drafting:
    def __init__(self, speculation: Speculation | None, sizes: Sizes, metrics: NodeMetrics) -> None:
        self._sizes = sizes
        self._pacer = AdaptiveDraftLength(sizes.draft_lengths, bool(speculation and speculation.adaptive))
        self._largest_batch = (speculation and speculation.disable_by_batch_size) or sizes.rows
        self._drafted = self._most = 0
        self._since = 0.0
        self._rounds = metrics.counter(
            "spec_decode_num_drafts", "Times that a sequence had drafts to verify."
        )
        self._offered = metrics.counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self._accepted = metrics.counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")

    def plan(self, schedulers: list[Scheduler[S]]) -> list[Batch[S]]:
        seats = max(1, *(each.seats for each in schedulers))
        fits = self._sizes.lines // self._sizes.padded(seats) - 1
        self._most = fits if max(len(each.running) for each in schedulers) <= self._largest_batch else 0
        drafts = self._pacer.choose(self._most)
        batches = [each.plan(1 + min(self._drafted, self._most), drafts) for each in schedulers]
        if any(batch.decodes for batch in batches):
            self._drafted = drafts
        return batches

    def read(self, batch: Batch[S], results: np.ndarray) -> list[int] | None:
        """Before the scheduler's commit: keeps the new drafts, and returns how many lines of each count."""
        if not self._sizes.most_drafts:
            return None
        firsts = results[: len(batch.decodes) * batch.width : batch.width]
        kept, made = firsts[:, columns.KEPT].tolist(), firsts[:, columns.DRAFTS :][:, : batch.drafts].tolist()
        offered = [_verified(sample, batch.width) for sample in batch.decodes]
        if total := sum(offered):
            self._rounds.inc(sum(map(bool, offered)))
            self._offered.inc(total)
            self._accepted.inc(
                sum(min(count - 1, most) for count, most in zip(kept, offered, strict=True) if most)
            )
        self._pacer.count(batch.width - 1, [] if batch.joins else kept)
        for sample, drafts in zip(batch.decodes, made, strict=True):
            sample.drafts = drafts[: drafts.index(-1)] if -1 in drafts else drafts
        return kept

    def time(self, works: list[Work[S]], launched_at: float) -> None:
        """A step has been committed."""
        began, self._since = max(self._since, launched_at), time.monotonic()
        batches = [work.batch for work in works]
        steady = not any(each.chunks or each.arrears or each.joins for each in batches)
        if self._sizes.most_drafts and steady and batches[0].width == batches[0].drafts + 1:
            sequences = max(len(each.decodes) for each in batches)
            self._pacer.time(sequences, batches[0].drafts, self._most, self._since - began)


def _verified(sample: Sample, width: int) -> int:
    """Its drafts in this step that could save it a step."""
    if sample.stage is Stage.FINALIZED:
        return 0
    return min(len(sample.drafts), width - 1, sample.limit - len(sample.tokens) - 1)
