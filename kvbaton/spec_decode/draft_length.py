"""Chooses how many tokens to draft, from the measured time of steps and the share of drafts accepted.

For each band of batch sizes it learns what a step costs at each draft length, relative to the other lengths,
by trying each for a few steps now and then. It picks the length with the most expected tokens for its cost.
"""

import itertools
from collections import defaultdict
from statistics import median

WINDOW = 6
"""Steps that are timed together."""
OPENING = 8
"""Windows at the greatest length, before any other is tried."""
TRIAL_EVERY = 40
"""Windows. A trial of a neighbouring length at half the speed then costs about 2%."""
MEMORY = 0.97
"""What a step keeps of the counts of acceptance."""


class AdaptiveDraftLength:
    def __init__(self, lengths: list[int], adaptive: bool) -> None:
        self._lengths = lengths
        self._adaptive = adaptive
        self._choice = lengths[-1]
        self._accepted = 1.0
        self._judged = 1.5
        self._costs: dict[int, dict[int, float]] = defaultdict(dict)
        self._windows = itertools.count(1 - OPENING)
        self._window: list[float] = []
        self._timing = (0, 0)
        """The band and the length that the window is of."""
        self._previous = (-1, 0, 0.0)
        """The same and the median, of the window before."""

    def choose(self, most: int) -> int:
        return max(length for length in self._lengths if length <= min(most, self._choice))

    def count(self, length: int, kept: list[int]) -> None:
        """A step verified `length` drafts for each sequence, and got that many tokens for each."""
        if length and kept:
            accepted = sum(kept) / len(kept) - 1
            self._accepted = MEMORY * self._accepted + accepted
            self._judged = MEMORY * self._judged + accepted + sum(each <= length for each in kept) / len(kept)

    def time(self, sequences: int, length: int, most: int, seconds: float) -> None:
        """A step that did nothing but verify `length` drafts and make as many, where `most` would fit."""
        band = sequences.bit_length()
        if (band, length) != self._timing:
            self._timing = (band, length)
            self._window = []
        self._window.append(seconds)
        if len(self._window) == WINDOW:
            if self._adaptive:
                self._decide(band, length, median(self._window), most)
            self._window = []

    def _decide(self, band: int, length: int, seconds: float, most: int) -> None:
        costs = self._costs[band]
        last_band, last_length, last_seconds = self._previous
        self._previous = band, length, seconds
        # Only neighbours in time compare: the batch and its contexts change from one minute to the next.
        if last_band == band and last_length != length and last_length in costs:
            cost = costs[last_length] * seconds / max(last_seconds, 1e-9)
            costs[length] = (costs.get(length, cost) * cost) ** 0.5
        elif not costs:
            costs[length] = 1.0
        if (window := next(self._windows)) < 0:
            return
        allowed = [each for each in self._lengths if each <= most]
        if untried := [each for each in allowed if each not in costs]:
            known = [each for each in allowed if each in costs]
            if not known:
                costs.clear()
            self._choice = untried[0] if length in costs or not known else known[0]
            return
        rate = self._accepted / self._judged
        best = max(allowed, key=lambda each: sum(rate**index for index in range(each + 1)) / costs[each])
        others = [each for at, each in enumerate(allowed) if abs(at - allowed.index(best)) == 1]
        turn, rest = divmod(window, TRIAL_EVERY)
        self._choice = best if rest or not others else others[turn % len(others)]
