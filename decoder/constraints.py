"""What a request's samples may say next: its grammar, `allowed_token_ids` and `min_tokens`, as masks."""

from dataclasses import dataclass

import numpy as np

from kvbaton.core.sampling import Admission, Sampling
from kvbaton.text.grammar import mask_of, mask_without, narrow


@dataclass(frozen=True, kw_only=True)
class OutputConstraint:
    """The part that all samples share. Each has a matcher of its own for the grammar."""

    allowed: np.ndarray | None = None
    """The mask of `allowed_token_ids`."""
    min_tokens: int = 0
    without_stops: np.ndarray | None = None
    """The mask that holds until `min_tokens`."""
    eos_token_ids: frozenset[int] = frozenset()

    @classmethod
    def of(cls, sampling: Sampling, admission: Admission) -> "OutputConstraint":
        stops, vocab_size = sampling.stop_token_ids, admission.vocab_size
        if sampling.constraint:  # End-of-sequence completes a grammar even in a request that ignores it.
            stops |= admission.eos_token_ids
        return cls(
            allowed=mask_of(sampling.allowed_token_ids, vocab_size) if sampling.allowed_token_ids else None,
            min_tokens=sampling.min_tokens,
            without_stops=mask_without(stops, vocab_size) if sampling.min_tokens else None,
            eos_token_ids=admission.eos_token_ids,
        )

    def restrict(self, masks: np.ndarray, output_length: int) -> None:
        """`masks` are the grammar's: one for the next token, and one after each draft."""
        if self.allowed is not None:
            masks[:] = self.allowed
        if self.without_stops is not None:
            for mask in masks[: max(0, self.min_tokens - output_length)]:
                narrow(mask, self.without_stops)
