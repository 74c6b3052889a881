"""Tells a request that kills decoders from those that only shared a batch with it.

A request that loses two decoders in a row, with hardly a token between, is a suspect. A decoder takes one
suspect at a time, and a few tokens clear it. A suspect that loses two more decoders is guilty.
"""

from dataclasses import dataclass

SUSPECT_AT = 2
GUILTY_AT = 4
CLEARING_STEPS = 8
MAX_LOSSES = 32
"""In all, whatever progress it makes between them."""


@dataclass(slots=True)
class Suspicion:
    losses: int = 0
    _in_a_row: int = 0
    _cleared_at: int = 0

    @property
    def guilty(self) -> bool:
        return self._in_a_row >= GUILTY_AT or self.losses >= MAX_LOSSES

    def suspect(self, tokens: int) -> bool:
        """`tokens` is how many the request has received so far."""
        return self._in_a_row >= SUSPECT_AT and tokens < self._cleared_at

    def lose(self, tokens: int, samples: int) -> None:
        self.losses += 1
        self._in_a_row = 1 if tokens >= self._cleared_at else self._in_a_row + 1
        self._cleared_at = tokens + CLEARING_STEPS * samples
