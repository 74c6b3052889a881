"""The device's tables of sequences, and how a sequence is loaded into its row before its first decode."""

from dataclasses import dataclass, field

import numpy as np
import torch
import xxhash

from kv_messenger import KvKind
from kvbaton.core.sampling import LogitBias
from kvbaton.core.sizes import Sizes
from kvbaton.core.speculation import MAX_DRAFTS
from kvbaton.kernels import columns
from kvbaton.kernels.kv_interface import Rows, first_page_column
from kvbaton.kernels.shapes import DeltaNetConfig
from kvbaton.kernels.stream import Stream
from kvbaton.scheduler.sequence import Sequence

SMALLEST_TOP_P = 1e-6
"""Top-p of zero means the likeliest token alone."""


def allocate_rows(
    sizes: Sizes, delta_net: DeltaNetConfig | None, dtype: torch.dtype, device: torch.device
) -> Rows:
    count = sizes.max_num_seqs + 1  # The last row pads batches.
    num_tables = 1 if sizes.padding_page(KvKind.WINDOW) is None else 2
    width = columns.PAGES + num_tables * sizes.layout.pages_for(sizes.max_model_len)
    table = torch.zeros(count, width, dtype=torch.int32, device=device)
    recent = None
    if delta_net:
        ring = delta_net.recent_shape(sizes.layout.tp, sizes.max_drafts)
        recent = table.new_zeros(len(delta_net.layers), count, *ring, dtype=dtype)
    return Rows(
        table=table,
        counts=table.new_empty(count, sizes.vocab_size),
        bias=table.new_empty(count, sizes.vocab_size, dtype=torch.float32),
        history=table.new_zeros(count, sizes.max_model_len) if sizes.keeps_history else None,
        recent=recent,
    )


@dataclass
class RowLoad:
    row: int
    state: np.ndarray
    prompt: np.ndarray | None = None
    output: list[int] = field(default_factory=list)
    """These two are given only where there are penalties."""
    bias: LogitBias | None = None
    history: np.ndarray | None = None
    window_pages: np.ndarray | None = None

    @classmethod
    def padding(cls, row: int, vocab_size: int, pages: list[int]) -> "RowLoad":
        """Greedy, unfiltered, and for ever at position zero."""
        state = np.array([0] * columns.PAGES + pages, np.int32)
        state[columns.TOP_K] = vocab_size
        state.view(np.float32)[columns.TOP_P] = 1
        return cls(row, state)

    @classmethod
    def of_all(cls, sequences: list[Sequence], sizes: Sizes) -> list["RowLoad"]:
        """The samples of a request come together and have the same tokens, which are converted once."""
        loads = []
        converted: list[int] = []
        array = np.array(converted, np.int32)
        for sequence in sequences:
            if (sizes.keeps_history or sequence.sampling.penalized) and sequence.tokens != converted:
                converted = sequence.tokens
                array = np.array(converted, np.int32)
            loads.append(cls._of(sequence, sizes, array))
        return loads

    @classmethod
    def _of(cls, sequence: Sequence, sizes: Sizes, array: np.ndarray) -> "RowLoad":
        sampling, tokens = sequence.sampling, sequence.tokens
        load = cls.padding(sequence.row, sizes.vocab_size, sequence.pages)
        state = load.state
        floats = state.view(np.float32)
        state[columns.LENGTH] = state[columns.START] = len(tokens) - 1
        if sequence.images:
            state[columns.ROPE_SHIFT] = sequence.images[-1].rope_shift
        if sequence.states:
            state[columns.STATE] = sequence.states[0]
        if sequence.window_pages:
            load.window_pages = np.array(sequence.window_pages, np.int32)
        state[columns.LAST] = sequence.max_length - 1
        latest = tokens[-1 - MAX_DRAFTS :]
        ring = state[columns.TOKENS :][: columns.RING]
        ring[:] = -1
        ring[np.arange(len(tokens) - len(latest), len(tokens)) % columns.RING] = latest
        if sizes.keeps_history:
            load.history = array
        seed = xxhash.xxh3_64_digest(f"{sampling.seed} {sequence.index}".encode())
        state[[columns.SEED_LOW, columns.SEED_HIGH]] = np.frombuffer(seed, np.int32)
        floats[columns.TEMPERATURE] = sampling.temperature
        if sampling.filtered:
            state[columns.TOP_K] = sampling.top_k or sizes.vocab_size
            floats[columns.TOP_P] = max(sampling.top_p, SMALLEST_TOP_P)
            floats[columns.MIN_P] = sampling.min_p
        if sampling.penalized:
            state[columns.PENALIZED] = True
            floats[columns.PRESENCE] = sampling.presence_penalty
            floats[columns.FREQUENCY] = sampling.frequency_penalty
            floats[columns.REPETITION] = sampling.repetition_penalty
            load.prompt = array[: sequence.prompt_length]
            load.output = tokens[sequence.prompt_length :]
        load.bias = sampling.logit_bias
        state[columns.BIASED] = bool(load.bias)
        return load

    def put(self, rows: Rows, stream: Stream) -> None:
        vocab_size = rows.counts.shape[1]
        if self.prompt is not None:
            counts = np.zeros(vocab_size, np.int32)
            counts[self.prompt] = 1
            np.add.at(counts, self.output, 2)
            stream.put(rows.counts[self.row], counts)
        if self.bias:
            bias = np.zeros(vocab_size, np.float32)
            bias[self.bias.ids] = self.bias.values
            stream.put(rows.bias[self.row], bias)
        if self.history is not None and rows.history is not None:
            stream.put(rows.history[self.row, : len(self.history)], self.history)
        stream.put(rows.table[self.row, : len(self.state)], self.state)
        if self.window_pages is not None:
            first = first_page_column(rows.table, KvKind.WINDOW)
            stream.put(rows.table[self.row, first:][: len(self.window_pages)], self.window_pages)
