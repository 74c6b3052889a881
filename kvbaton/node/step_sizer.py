"""Sizes steps by the ITL target: while streams run, a step takes as many prompt tokens as keep it in time."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.core.sizes import round_up
from kvbaton.node.metrics import NodeMetrics
from kvbaton.node.step_cost import StepCost, Work
from kvbaton.scheduler.batch import Batch

DEFAULT_DECODE_STEPS = 8
"""Without `--itl-target`, the target is this many times the step that the streams would take alone."""
AIMS = (0.8, 0.95)
"""The least and the most of the target that a step may fill. The rest is for the way to the client."""
MARGIN_STEP, OVER_SHARE = 0.02, 0.01
"""Predictions are multiplied by a margin, which moves until this share of the full steps exceed them."""
MARGINS = (1.0, 4.0)
FIRST_CHUNK = 64
"""Before any chunk has been timed. After that, a step is at most twice as large as any before it."""
LEAST_CHUNK, STARVED_SECONDS = 32, 1.0
"""If the streams leave no room for this long, prompts get that much of each step all the same."""


class Measured(NamedTuple):
    """A step's work. DP ranks keep step, so it is that of the slowest."""

    decodes: Work
    """The streams' part."""
    work: Work
    has_chunks: bool
    has_streams: bool
    """Whether some sequence that has a token already waits for this step."""


@dataclass(eq=False, kw_only=True)
class StepSizer:
    target: float | None
    """In seconds."""
    max_tokens: int
    batch_sizes: list[int]
    """As in `Sizes`."""
    chunk_lengths: list[int]
    """A step with chunks is padded to the next of these, if there is one."""
    metrics: NodeMetrics
    delivery_seconds: float = 0.0
    """For each token of a step. They are passed on one by one, so a gap can grow by as much as all take."""

    _decode: StepCost = field(default_factory=StepCost)
    _mixed: StepCost = field(default_factory=StepCost)
    """Of steps with chunks."""
    _margin: float = 1.05
    decodes: Work | None = None
    """The streams' part of the latest step, on the DP rank that had most. None if there are no streams."""
    _now: float = 0.0
    _starved_since: float = 0.0
    _was_starved: bool = False

    def limit(self, batch: Batch, start: int) -> int:
        """The most tokens that one more chunk may add to the batch, from that position."""
        # One decode more, for a prompt that the chunk completes.
        decodes = self._work_of_decodes(batch, len(batch.decodes) + 1)
        work = _with_chunks(decodes, batch)
        count = self._room(decodes, work, start)
        if batch.chunks or count >= LEAST_CHUNK:
            return count
        self._relax_margin()
        self._was_starved = True
        return LEAST_CHUNK if self._now > self._starved_since + STARVED_SECONDS else count

    def begin(self, now: float, has_streams: bool) -> None:
        """A step is about to be scheduled."""
        self._now = now
        if not has_streams:
            self.decodes = None
        if not self._was_starved:
            self._starved_since = now
        self._was_starved = False

    def measure(self, batches: list[Batch]) -> Measured:
        decodes = [self._work_of_decodes(batch, len(batch.decodes)) for batch in batches]
        if any(batch.decodes for batch in batches):
            self.decodes = max(decodes, key=self._decode.seconds)
        has_chunks = any(batch.chunks for batch in batches)
        has_streams = any(len(batch.decodes) > len(batch.new_decodes) for batch in batches)
        work = max(decodes)
        if has_chunks:
            work = max(
                map(_with_chunks, decodes, batches), key=lambda each: (self._mixed.seconds(each), each)
            )
            work = work._replace(tokens=round_up(work.tokens, self.chunk_lengths))
        return Measured(max(decodes), work, has_chunks, has_streams)

    def count_miss(self, measured: Measured, seconds: float) -> None:
        if measured.has_streams and seconds > self._target_for(measured.decodes):
            self.metrics.itl_misses.inc()

    def learn(self, measured: Measured, seconds: float) -> None:
        """That step took this long on the whole device."""
        work = measured.work
        target = self._target_for(measured.decodes) if measured.has_streams else math.inf
        if not measured.has_chunks:
            self._decode.learn(work, seconds)
            return
        expected = self._mixed.seconds(work) * self._margin
        if expected > target / 2:
            self._relax_margin()
            if seconds > expected:
                self._margin = min(self._margin * (1 + MARGIN_STEP), MARGINS[1])
        self._mixed.learn(work, seconds)

    def expected_seconds(self, measured: Measured) -> float:
        return (self._mixed if measured.has_chunks else self._decode).seconds(measured.work)

    def decode_seconds(self, decodes: Work) -> float:
        return self._decode.seconds(decodes)

    def aim(self, target: float) -> float:
        """The longest that a step may take."""
        delivery = self.delivery_seconds * (self.decodes or Work()).tokens
        return max(AIMS[0] * target, AIMS[1] * target - delivery)

    @property
    def current_target(self) -> float:
        return self._target_for(self.decodes or Work(tokens=1))

    @property
    def decode_share(self) -> float:
        """From 0 for a lone stream to 1 if the streams alone fill the target, unless that cannot be met at
        all. This and the next are for any thread."""
        decodes, least = self.decodes, self._decode.seconds(Work(tokens=1))
        most = self.aim(self.target or 0) / AIMS[1]  # The target, less what delivery takes of it.
        if not (decodes and most > least):
            return 0.0
        return (self._decode.seconds(decodes) - least) / (most - least)

    @property
    def prefill_pace(self) -> tuple[int, float]:
        """The prompt tokens that a step has room for now, and the seconds for each, or 0 if unknown."""
        decodes, count = self.decodes, self.max_tokens
        if decodes:
            count = max(1, self._room(decodes, decodes, start=0))
        work = (decodes or Work())._replace(tokens=count + (decodes.tokens if decodes else 0))
        return count, self._mixed.seconds(work) / count

    def _target_for(self, decodes: Work) -> float:
        return self.target or DEFAULT_DECODE_STEPS * self._decode.seconds(decodes) or math.inf

    def _room(self, decodes: Work, work: Work, start: int) -> int:
        """`work` is the decodes and the chunks so far."""
        target = self._target_for(decodes)
        # With its padding, a step must still fit the longest graph, unless the decodes nearly fill that.
        is_bounded = self.chunk_lengths and decodes.tokens + LEAST_CHUNK <= self.max_tokens
        room = max(0, self.max_tokens - work.tokens) if is_bounded else self.max_tokens
        if target == math.inf:
            return room
        if not self._mixed.most_tokens:
            return 0 if work.pairs else min(FIRST_CHUNK, room)
        count = self._mixed.tokens_within(self.aim(target) / self._margin, work, start)
        most = max(2 * self._mixed.most_tokens, work.tokens + FIRST_CHUNK)
        total = _round_down(int(min(work.tokens + count, most)), self.chunk_lengths)
        return min(max(0, total - work.tokens), room)

    def _relax_margin(self) -> None:
        self._margin = max(self._margin * (1 - MARGIN_STEP * OVER_SHARE), MARGINS[0])

    def _work_of_decodes(self, batch: Batch, count: int) -> Work:
        context = sum([sequence.num_computed_tokens for sequence in batch.decodes])
        return Work(round_up(count, self.batch_sizes) * batch.query_len, context)


def _with_chunks(work: Work, batch: Batch) -> Work:
    for chunk in batch.chunks:
        work = work.with_chunk(chunk.start, chunk.num_tokens)
    return work


def _round_down(count: int, sizes: list[int]) -> int:
    if not sizes or count >= sizes[-1]:
        return count
    return sizes[index - 1] if (index := bisect_right(sizes, count)) else 0
