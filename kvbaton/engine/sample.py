"""A sequence as the engine sees it, and how it is loaded into its row on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from kvbaton.engine.stream import Stream
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Rows
from kvbaton.sampling import Sampling
from kvbaton.scheduler.batch import Sequence

SMALLEST_TOP_P = 1e-6
"""Top-p of zero means the likeliest token alone."""


class Logprobs(NamedTuple):
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]

    @classmethod
    def read(cls, result: np.ndarray, alternatives: int) -> "Logprobs":
        real = result.view(np.float32)
        top = result[columns.TOP_IDS :][:alternatives], real[columns.TOP_LOGPROBS :][:alternatives]
        return cls(float(real[columns.LOGPROB]), top[0].tolist(), top[1].tolist())


@dataclass(eq=False, kw_only=True)
class Sample(Sequence):
    sampling: Sampling
    index: int = 0
    """Among the `n` samples of its request."""
    prompt_length: int
    scores_prompt: bool = False
    """Until its first token, if it is the sample of its request that computes prompt logprobs."""
    queued_at: float | None = None
    """Until the node starts on it."""

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def needs_mask(self) -> bool:
        """For the step that was planned last."""
        return (
            self.sampling.constraint is not None
            or self.launched - self.prompt_length < self.sampling.min_tokens
        )

    def load(self, rows: Rows, stream: Stream) -> None:
        sampling, vocab_size = self.sampling, rows.counts.shape[1]
        state = padding_state(vocab_size, self.pages)
        state[columns.LENGTH], state[columns.LAST_TOKEN] = len(self.tokens) - 1, self.tokens[-1]
        state[columns.STRIDE] = 1
        seed = xxhash.xxh3_64_digest(f"{sampling.seed} {self.index}".encode())
        state[[columns.SEED_LOW, columns.SEED_HIGH]] = np.frombuffer(seed, np.int32)
        real = state.view(np.float32)
        real[columns.TEMPERATURE] = sampling.temperature
        if sampling.filtered:
            state[columns.TOP_K] = sampling.top_k or vocab_size
            real[columns.TOP_P], real[columns.MIN_P] = max(sampling.top_p, SMALLEST_TOP_P), sampling.min_p
        if sampling.penalized:
            state[columns.PENALIZED] = 1
            real[columns.PRESENCE], real[columns.FREQUENCY] = (
                sampling.presence_penalty,
                sampling.frequency_penalty,
            )
            real[columns.REPETITION] = sampling.repetition_penalty
            counts = np.zeros(vocab_size, np.int32)
            counts[self.tokens[: self.prompt_length]] = 1
            np.add.at(counts, self.tokens[self.prompt_length :], 2)
            stream.put(rows.counts[self.row], counts)
        if sampling.logit_bias:
            state[columns.BIASED] = 1
            bias = np.zeros(vocab_size, np.float32)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            stream.put(rows.bias[self.row], bias)
        stream.put(rows.table[self.row, : len(state)], state)


def padding_state(vocab_size: int, pages: list[int]) -> np.ndarray:
    """A row that is greedy, unfiltered and stays at position zero."""
    state = np.array([0] * columns.PAGES + pages, np.int32)
    state[columns.TOP_K] = vocab_size
    state.view(np.float32)[columns.TOP_P] = 1
    return state
