"""Writes the scheduler's batches down as plain data, which any rank can run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np

from kvbaton.engine.row import Load
from kvbaton.engine.sample import Sample
from kvbaton.engine.sizing import Sizes
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Span
from kvbaton.lora.cache import LoraWeights
from kvbaton.scheduler.batch import Batch, Chunk

S = TypeVar("S", bound=Sample)


@dataclass
class Step:
    """One attention group's part of a step."""

    inputs: np.ndarray
    decodes: int
    """Lines of `inputs`, with the padding up to a graph's batch size. The spans' lines follow."""
    width: int
    drafts: int
    spans: list[Span]
    arrears: list[Span]
    """For the draft alone. Their lines come last."""
    scored: list[list[int]]
    """For each span, its first and its end line if it wants prompt logprobs, or else nothing."""
    loads: list[Load]
    copies: list[tuple[int, int]]
    adapters: dict[int, np.ndarray]
    """To load first, by slot."""
    masked: list[int]
    """The sequences that need masks, one for each of their lines."""
    filtered: bool
    logprobs: bool
    tiles: dict[int, np.ndarray] = field(default_factory=dict)
    """To encode first, by their places in the images' table."""
    dp_max_tokens: int = 0
    wants_hidden: bool = True
    replays: bool = True
    """Whether no group has a span. These last three are the same in all groups."""


def write_steps(batches: Sequence[Batch[S]], sizes: Sizes) -> list[Step]:
    """Groups exchange tokens in their expert layers, so one that is idle runs padding to keep step."""
    counts = [len(batch.decodes) for batch in batches]
    if sizes.draft or (sizes.graphs and not any(batch.chunks for batch in batches)):
        counts = [max(counts)] * len(batches)
    steps = [_write(batch, count, sizes) for batch, count in zip(batches, counts, strict=True)]
    dp_max_tokens = max(step.decodes + sum(span.end - span.start for span in step.spans) for step in steps)
    wants_hidden = any(step.decodes or any(step.scored) for step in steps)
    replays = sizes.graphs and not any(step.spans for step in steps)
    for step in steps:
        step.dp_max_tokens, step.wants_hidden, step.replays = dp_max_tokens, wants_hidden, replays
    return steps


def padding_inputs(lines: int, sizes: Sizes) -> np.ndarray:
    """As decodes they use the padding row, and as a span the padding page."""
    inputs = np.zeros((lines, columns.INPUT_WIDTH), np.int32)
    inputs[:, columns.SLOT_MAPPING] = sizes.pages * sizes.layout.page_size
    inputs[:, columns.ROW], inputs[:, columns.PAGE], inputs[:, columns.MASK] = sizes.rows, sizes.pages, -1
    return inputs


def _write(batch: Batch[S], count: int, sizes: Sizes) -> Step:
    decodes, width = batch.decodes, batch.width
    line = padded = sizes.padded(count) * width
    lines = padded + sum(chunk.end - chunk.start for chunk in (*batch.chunks, *batch.arrears))
    inputs = padding_inputs(max(lines, 1), sizes)
    own = inputs[: len(decodes) * width].reshape(len(decodes), width, columns.INPUT_WIDTH).transpose(2, 1, 0)
    own[columns.ROW] = [sample.row for sample in decodes]
    own[columns.OFFSET] = np.arange(width)[:, None]
    own[columns.ADAPTER] = [sample.adapter_slot + 1 for sample in decodes]
    own[columns.PAGE_INDEX] = [len(sample.pages) - 1 for sample in decodes]
    own[columns.PAGE] = [sample.pages[-1] for sample in decodes]
    if masked := [index for index, sample in enumerate(decodes) if sample.needs_mask]:
        own[columns.MASK][:, masked] = np.arange(len(masked) * width).reshape(-1, width).T
    spans, scored = [] if lines else [Span(0, 1, [sizes.pages])], []
    for chunk in (*batch.chunks, *batch.arrears):
        first, line = line, line + chunk.end - chunk.start
        spans.append(_write_chunk(inputs[first:line], chunk, sizes))
        scored.append([first, line] if chunk.sequence.scores_prompt else [])
    shared = len(spans) - len(batch.arrears)
    return Step(
        inputs=inputs,
        decodes=padded,
        width=width,
        drafts=batch.drafts,
        spans=spans[:shared],
        arrears=spans[shared:],
        scored=scored[:shared],
        loads=[Load.of(sample, sizes) for sample in batch.joins],
        copies=batch.copies,
        adapters={slot: cast(LoraWeights, adapter).words for slot, adapter in batch.adapters.items()},
        masked=masked,
        filtered=any(sample.sampling.filtered for sample in decodes),
        logprobs=any(sample.sampling.logprobs is not None for sample in decodes),
    )


def _write_chunk(inputs: np.ndarray, chunk: Chunk[S], sizes: Sizes) -> Span:
    size, sample = sizes.layout.page_size, chunk.sequence
    span = Span(chunk.start, chunk.end, sample.pages[: sizes.layout.pages_for(chunk.end)])
    tokens = np.array(sample.tokens[chunk.start : chunk.end + 1])
    positions = np.arange(chunk.start, chunk.end)
    inputs[:, columns.TOKEN], inputs[: len(tokens) - 1, columns.NEXT_TOKEN] = (
        tokens[: len(inputs)],
        tokens[1:],
    )
    inputs[:, columns.POSITION], inputs[:, columns.ADAPTER] = positions, sample.adapter_slot + 1
    inputs[:, columns.SLOT_MAPPING] = np.array(span.pages)[positions // size] * size + positions % size
    return span
