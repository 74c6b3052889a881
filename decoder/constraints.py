"""What a request's samples may say next, as masks: its grammar, `allowed_token_ids`, `bad_words`,
`thinking_token_budget` and `min_tokens`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from decoder.token_rules import BadWords, Thinking
from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import Admission, Sampling, count_mask_words
from kvbaton.scheduler.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class OutputConstraint:
    """The part that all samples share. Each has a matcher of its own for the grammar."""

    allowed: np.ndarray | None = None
    """The mask of `allowed_token_ids`."""
    min_tokens: int = 0
    without_stops: np.ndarray | None = None
    """The mask that holds until `min_tokens`."""
    eos_token_ids: frozenset[int] = frozenset()
    bad_words: BadWords | None = None
    thinking: Thinking | None = None

    @classmethod
    def of(cls, sampling: Sampling, admission: Admission, prompt: list[int]) -> "OutputConstraint":
        stops, vocab_size = sampling.stop_token_ids, admission.vocab_size
        if sampling.constraint:  # End-of-sequence completes a grammar even in a request that ignores it.
            stops |= admission.eos_token_ids
        budget = sampling.thinking
        return cls(
            allowed=_mask_of(sampling.allowed_token_ids, vocab_size) if sampling.allowed_token_ids else None,
            min_tokens=sampling.min_tokens,
            without_stops=_mask_without(stops, vocab_size) if sampling.min_tokens else None,
            eos_token_ids=admission.eos_token_ids,
            bad_words=BadWords(sampling.bad_token_ids) if sampling.bad_token_ids else None,
            thinking=Thinking(budget, prompt, admission.eos_token_ids) if budget else None,
        )

    def apply(self, masks: np.ndarray, sequence: Sequence) -> None:
        """`masks` are the grammar's: one for the next token, and one after each draft.

        Raises if they leave no next token."""
        if self.allowed is not None:
            masks[:] = self.allowed
        if self.bad_words:
            self.bad_words.forbid(masks, sequence)
            if not masks[0].any():
                raise RequestError("bad_words forbids every token that the output could go on with")
        if self.thinking:
            self.thinking.close(masks, sequence)
        if self.without_stops is not None:
            for mask in masks[: max(0, self.min_tokens - sequence.output_length)]:
                if (both := mask & self.without_stops).any():  # A grammar that is complete comes first.
                    mask[:] = both


@dataclass(frozen=True)
class GrammarMasks:
    """One sample's masks for its next token, and after each of the drafts that it had then."""

    masks: list[np.ndarray]
    drafts: list[int]

    def write(self, out: np.ndarray, drafts: list[int]) -> None:
        """`out` is empty, and stays so after a draft that is not allowed, or that has changed since."""
        for index, mask in enumerate(self.masks[: len(out)]):
            if index and drafts[:index] != self.drafts[:index]:
                break
            out[index] = mask


def _mask_of(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    return _mask_without((), vocab_size) ^ _mask_without(tokens, vocab_size)


def _mask_without(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    allowed = np.ones(32 * count_mask_words(vocab_size), np.bool_)
    allowed[list(tokens)] = allowed[vocab_size:] = False
    return np.packbits(allowed, bitorder="little").view(np.int32)
