"""How a sequence is loaded into its row on the device, once, before its first decode."""

from dataclasses import dataclass, field

import numpy as np
import xxhash

from kvbaton.core.speculation import MAX_DRAFTS
from kvbaton.engine.sample import Sample
from kvbaton.engine.sizing import Sizes
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Rows
from kvbaton.kernels.stream import Stream

SMALLEST_TOP_P = 1e-6
"""Top-p of zero means the likeliest token alone."""


@dataclass
class Load:
    row: int
    state: np.ndarray
    prompt: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    """These two only where there are penalties."""
    bias: dict[int, float] = field(default_factory=dict)
    history: np.ndarray | None = None

    @classmethod
    def padding(cls, row: int, vocab_size: int, pages: list[int]) -> "Load":
        """Greedy, unfiltered, and for ever at position zero."""
        state = np.array([0] * columns.PAGES + pages, np.int32)
        state[columns.TOP_K] = vocab_size
        state.view(np.float32)[columns.TOP_P] = 1
        return cls(row, state)

    @classmethod
    def of(cls, sample: Sample, sizes: Sizes) -> "Load":
        vocab_size = sizes.vocab_size
        load, sampling, tokens = (
            cls.padding(sample.row, vocab_size, sample.pages),
            sample.sampling,
            sample.tokens,
        )
        state, real = load.state, load.state.view(np.float32)
        state[[columns.LENGTH, columns.LAST]] = len(tokens) - 1, sample.limit - 1
        ring, latest = state[columns.TOKENS :][: columns.RING], tokens[-1 - MAX_DRAFTS :]
        ring[:] = -1
        ring[np.arange(len(tokens) - len(latest), len(tokens)) % columns.RING] = latest
        if sizes.keeps_history:
            load.history = np.array(tokens, np.int32)
        seed = xxhash.xxh3_64_digest(f"{sampling.seed} {sample.index}".encode())
        state[[columns.SEED_LOW, columns.SEED_HIGH]] = np.frombuffer(seed, np.int32)
        real[columns.TEMPERATURE] = sampling.temperature
        if sampling.filtered:
            state[columns.TOP_K] = sampling.top_k or vocab_size
            real[columns.TOP_P], real[columns.MIN_P] = max(sampling.top_p, SMALLEST_TOP_P), sampling.min_p
        if sampling.penalized:
            real[columns.PRESENCE], real[columns.FREQUENCY] = (
                sampling.presence_penalty,
                sampling.frequency_penalty,
            )
            real[columns.REPETITION] = sampling.repetition_penalty
            load.prompt, load.output = tokens[: sample.prompt_length], tokens[sample.prompt_length :]
        load.bias = dict(sampling.logit_bias)
        state[columns.PENALIZED], state[columns.BIASED] = bool(load.prompt), bool(load.bias)
        return load

    def put(self, rows: Rows, stream: Stream) -> None:
        vocab_size = rows.counts.shape[1]
        if self.prompt:
            counts = np.zeros(vocab_size, np.int32)
            counts[self.prompt] = 1
            np.add.at(counts, self.output, 2)
            stream.put(rows.counts[self.row], counts)
        if self.bias:
            bias = np.zeros(vocab_size, np.float32)
            bias[list(self.bias)] = list(self.bias.values())
            stream.put(rows.bias[self.row], bias)
        if self.history is not None and rows.history is not None:
            stream.put(rows.history[self.row, : len(self.history)], self.history)
        stream.put(rows.table[self.row, : len(self.state)], self.state)
