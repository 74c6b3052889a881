"""Tells a poison request, which kills decoders, from those that only shared a batch with it.

A request that loses two decoders in a row, with hardly a token between, is a suspect. A decoder takes one
suspect at a time, and a few tokens clear it. A suspect that loses two more decoders is poison.
"""

from dataclasses import dataclass

SUSPECT_AT = 2
POISON_AT = 4
CLEARING_STEPS = 8
MAX_CRASHES = 32
"""In all, whatever progress it makes between them."""


@dataclass(slots=True)
class CrashRecord:
    """The decoders that were lost under one request. `num_tokens` is how many it has received so far."""

    total: int = 0
    _in_a_row: int = 0
    _cleared_at: int = 0

    @property
    def is_poison(self) -> bool:
        return self._in_a_row >= POISON_AT or self.total >= MAX_CRASHES

    def is_suspect(self, num_tokens: int) -> bool:
        return self._in_a_row >= SUSPECT_AT and num_tokens < self._cleared_at

    def add(self, num_tokens: int, num_sequences: int) -> None:
        self.total += 1
        self._in_a_row = 1 if num_tokens >= self._cleared_at else self._in_a_row + 1
        self._cleared_at = num_tokens + CLEARING_STEPS * num_sequences
