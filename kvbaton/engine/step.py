"""Writes the scheduler's batches down as plain data that any rank can run, and reads their results."""

import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from kv_messenger import KvKind
from kvbaton.core.prompt_extras import PromptImage
from kvbaton.core.sampling import MAX_LOGPROBS, Sampling
from kvbaton.core.sizes import Sizes
from kvbaton.engine.row import RowLoad
from kvbaton.kernels import columns
from kvbaton.kernels.kv_interface import Span
from kvbaton.lora.cache import LoraWeights
from kvbaton.multimodal.encoder_cache import EncoderCacheIndex, EncoderWork
from kvbaton.scheduler.batch import Batch, Chunk, PageCopy, RowSnapshot, StepOutput, TokenLogprobs


@dataclass(kw_only=True)
class Prefill:
    """What makes a forward pass more than a batch of decodes."""

    spans: list[Span]
    scored: list[tuple[int, int]]
    """The ranges of the inputs that want prompt logprobs."""
    dp_max_tokens: int
    """The most tokens that any DP rank has in this step."""
    wants_hidden: bool
    """False if every DP rank runs the step for its KV alone."""
    counts_layers: bool = False
    dp_has_chunks: bool = False
    awaited_load: int = 0
    """As in `Batch`."""
    scored_as_logits: Collection[int] = ()
    """The starts of those ranges in `scored` that want logits."""
    graph_length: int = 0
    """Unless zero, every DP rank replays its graph of that many tokens."""


@dataclass(kw_only=True)
class Step:
    """One DP rank's part of a step."""

    inputs: np.ndarray
    """[token, column]: the decodes, padded to a graph's batch size, the spans, and then the draft's spans."""
    num_decode_tokens: int
    query_len: int
    num_drafts: int
    prefill: Prefill | None
    """None if the forward pass is a replay of a decode graph."""
    draft_spans: list[Span]
    """The chunks whose KV the draft must store."""
    loads: list[RowLoad]
    copies: list[PageCopy]
    row_snapshots: list[RowSnapshot]
    loras: dict[int, np.ndarray]
    """To load first, by slot."""
    images: EncoderWork | None
    filtered: bool
    """Whether some decode has top-k, top-p or min-p."""
    wants_logprobs: bool
    """Whether some decode wants the usual ones."""
    awaited_load: int = 0
    """A load from the host that must have ended before any of the step runs."""
    custom_logprobs: dict[str, np.ndarray] = field(default_factory=dict)
    """By mode, a row for each token that wants others: its place in `inputs`, then chosen ids or -1."""


def write_steps(batches: list[Batch], sizes: Sizes, indexes: list[EncoderCacheIndex]) -> list[Step]:
    """DP ranks exchange tokens in their MoE layers, so one that is idle runs padding to keep step."""
    dp_has_chunks = any(batch.chunks for batch in batches)
    replays = sizes.use_graphs and not dp_has_chunks
    counts = [len(batch.decodes) for batch in batches]
    if replays or sizes.has_draft_kv:
        counts = [max(counts)] * len(batches)
    decode_tokens = [sizes.padded(count) * batches[0].query_len for count in counts]
    chunk_tokens = [batch.num_chunk_tokens for batch in batches]
    dp_max_tokens = max(map(sum, zip(decode_tokens, chunk_tokens, strict=True)))
    wants_hidden = any(counts) or any(_scored_chunks(batch) for batch in batches)
    steps = []
    for dp_rank, batch in enumerate(batches):
        first = decode_tokens[dp_rank]
        inputs, spans, scored = _write_inputs(batch, first, sizes)
        prefill = None
        if not replays:
            prefill = Prefill(
                spans=spans[: len(spans) - len(batch.draft_chunks)],
                scored=scored,
                dp_max_tokens=dp_max_tokens,
                wants_hidden=wants_hidden,
                counts_layers=bool(batch.peer_chunks),
                dp_has_chunks=dp_has_chunks,
                awaited_load=batch.awaited_load,
                scored_as_logits=[
                    start
                    for chunk, (start, _) in zip(_scored_chunks(batch), scored, strict=True)
                    if chunk.sequence.sampling.logprobs_mode.endswith("logits")
                ],
            )
        with_logprobs = [each.sampling for each in batch.decodes if each.sampling.logprobs is not None]
        step = Step(
            inputs=inputs,
            num_decode_tokens=first,
            query_len=batch.query_len,
            num_drafts=batch.num_drafts,
            prefill=prefill,
            draft_spans=spans if sizes.has_draft_kv else [],
            loads=RowLoad.of_all(batch.new_decodes, sizes),
            copies=batch.copies,
            row_snapshots=list(batch.row_snapshots.values()),
            awaited_load=batch.awaited_load if batch.copies or replays else 0,
            loras={slot: cast(LoraWeights, lora).words for slot, lora in batch.loras.items()},
            images=indexes[dp_rank].assign(batch.chunks, inputs[first:])
            if indexes and batch.chunks
            else None,
            filtered=any(sequence.sampling.filtered for sequence in batch.decodes),
            wants_logprobs=not all(sampling.has_custom_logprobs for sampling in with_logprobs),
            custom_logprobs=_write_custom_logprobs(batch) if with_logprobs else {},
        )
        steps.append(step)
    return steps


def read_output(batch: Batch, step: Step, results: np.ndarray, sizes: Sizes) -> StepOutput:
    """`results` has a row for each token of the step's inputs."""
    shape = (len(batch.decodes), batch.query_len, columns.RESULT_WIDTH)
    by_decode = results[: shape[0] * shape[1]].reshape(shape)
    tokens = by_decode[:, :, columns.SAMPLED].tolist()
    num_encoded = len(step.images.pixels) if step.images else 0
    output = StepOutput(finished_at=time.monotonic(), tokens=tokens, num_encoded_tiles=num_encoded)
    if sizes.max_drafts:
        kept = by_decode[:, 0, columns.KEPT].tolist()
        output.tokens = [own[: max(1, count)] for own, count in zip(tokens, kept, strict=True)]
        drafts = by_decode[:, 0, columns.DRAFTS :][:, : batch.num_drafts].tolist()
        output.drafts = [own[: own.index(-1)] if -1 in own else own for own in drafts]
    for index, sequence in enumerate(batch.decodes if step.wants_logprobs or step.custom_logprobs else ()):
        if sequence.sampling.logprobs is not None:
            kept_results = by_decode[index, : len(output.tokens[index])]
            output.logprobs[sequence] = _read_drawn_logprobs(kept_results, sequence.sampling)
    if step.prefill:
        for chunk, (start, end) in zip(_scored_chunks(batch), step.prefill.scored, strict=True):
            num_top = chunk.sequence.sampling.prompt_logprobs or 0
            output.prompt_logprobs[chunk] = _read_logprobs(results[start:end], num_top)
    return output


def padding_inputs(num_tokens: int, sizes: Sizes) -> np.ndarray:
    """As decodes they use the padding row, and as a span the padding page."""
    inputs = np.zeros((num_tokens, columns.INPUT_WIDTH), np.int32)
    inputs[:, columns.SLOT_MAPPING] = sizes.num_pages * sizes.layout.page_size
    inputs[:, columns.ROW] = sizes.max_num_seqs
    inputs[:, columns.PAGE] = sizes.num_pages
    inputs[:, columns.MASK] = -1
    if (page := sizes.padding_page(KvKind.WINDOW)) is not None:
        inputs[:, columns.WINDOW_SLOT_MAPPING] = page * sizes.layout.page_size
        inputs[:, columns.WINDOW_PAGE] = page
    return inputs


def padding_span(length: int, sizes: Sizes) -> Span:
    count, window_page = sizes.layout.pages_for(length), sizes.padding_page(KvKind.WINDOW)
    window_pages = None if window_page is None else [window_page] * count
    return Span(
        0, length, [sizes.num_pages] * count, window_pages, state=sizes.padding_page(KvKind.STATE) or 0
    )


def _scored_chunks(batch: Batch) -> list[Chunk]:
    return [chunk for chunk in batch.chunks if chunk.sequence.wants_prompt_logprobs]


def _write_inputs(
    batch: Batch, num_decode_tokens: int, sizes: Sizes
) -> tuple[np.ndarray, list[Span], list[tuple[int, int]]]:
    """Returns the inputs, a span for each chunk, and the ranges that want prompt logprobs."""
    chunks = [*batch.chunks, *batch.draft_chunks]
    if not chunks and not num_decode_tokens:
        return padding_inputs(1, sizes), [padding_span(1, sizes)], []
    inputs = padding_inputs(num_decode_tokens + sum(chunk.num_tokens for chunk in chunks), sizes)
    _write_decodes(inputs, batch)
    spans, scored = [], []
    start = num_decode_tokens
    for index, chunk in enumerate(chunks):
        end = start + chunk.num_tokens
        spans.append(_write_chunk(inputs[start:end], chunk, batch, sizes))
        if chunk.sequence.wants_prompt_logprobs and index < len(batch.chunks):
            scored.append((start, end))
        start = end
    return inputs, spans, scored


def _write_decodes(inputs: np.ndarray, batch: Batch) -> None:
    decodes, query_len = batch.decodes, batch.query_len
    shape = (len(decodes), query_len, columns.INPUT_WIDTH)
    own = inputs[: len(decodes) * query_len].reshape(shape).T  # [column, token of the sequence, sequence]
    own[columns.ROW] = [sequence.row for sequence in decodes]
    own[columns.OFFSET] = np.arange(query_len)[:, None]
    own[columns.ADAPTER] = [sequence.lora_slot + 1 for sequence in decodes]
    own[columns.PAGE_INDEX] = [len(sequence.pages) - 1 for sequence in decodes]
    own[columns.PAGE] = [sequence.pages[-1] for sequence in decodes]
    if decodes and decodes[0].window_pages:
        own[columns.WINDOW_PAGE] = [sequence.window_pages[-1] for sequence in decodes]
    if masked := set(batch.masked):
        indices = [index for index, sequence in enumerate(decodes) if sequence in masked]
        own[columns.MASK][:, indices] = np.arange(len(masked) * query_len).reshape(-1, query_len).T


def _write_custom_logprobs(batch: Batch) -> dict[str, np.ndarray]:
    rows = defaultdict[str, list[list[int]]](list)
    for index, sequence in enumerate(batch.decodes):
        if (sampling := sequence.sampling).has_custom_logprobs:
            chosen = [*sampling.logprob_token_ids, *[-1] * MAX_LOGPROBS][:MAX_LOGPROBS]
            places = range(index * batch.query_len, (index + 1) * batch.query_len)
            rows[sampling.logprobs_mode] += [[place, *chosen] for place in places]
    return {mode: np.array(own, np.int32) for mode, own in rows.items()}


def _write_chunk(inputs: np.ndarray, chunk: Chunk, batch: Batch, sizes: Sizes) -> Span:
    size, sequence = sizes.layout.page_size, chunk.sequence
    num_pages = sizes.layout.pages_for(chunk.end)
    span = Span(
        start=chunk.start,
        end=chunk.end,
        pages=sequence.pages[:num_pages],
        window_pages=sequence.window_pages[:num_pages] or None,
        state=sequence.states[0] if sequence.states else -1,
        snapshots=tuple(batch.snapshots.get(chunk, ())),
    )
    tokens = np.array(sequence.tokens[chunk.start : chunk.end + 1])
    positions = np.arange(chunk.start, chunk.end)
    inputs[:, columns.TOKEN] = tokens[: len(inputs)]
    inputs[: len(tokens) - 1, columns.NEXT_TOKEN] = tokens[1:]
    inputs[:, columns.POSITION] = positions
    _write_grids(inputs, positions, sequence.images)
    inputs[:, columns.ADAPTER] = sequence.lora_slot + 1
    for column, pages in zip(columns.SLOT_MAPPING_OF, (span.pages, span.window_pages), strict=True):
        if pages:
            inputs[:, column] = np.array(pages)[positions // size] * size + positions % size
    return span


def _write_grids(inputs: np.ndarray, positions: np.ndarray, images: list[PromptImage]) -> None:
    """M-RoPE's positions, for a chunk's tokens in and after the images."""
    shift = 0
    for image in (each for each in images if each.columns):
        first = image.positions[0]
        start, end = np.searchsorted(positions, [first, first + len(image.positions)])
        inputs[start:end, columns.POSITION] = first + shift
        row, column = np.divmod(positions[start:end] - first, image.columns)
        inputs[start:end, columns.GRID + 1] = row
        inputs[start:end, columns.GRID + 2] = column
        shift = image.rope_shift
        inputs[end:, columns.POSITION] = positions[end:] + shift


def _read_drawn_logprobs(results: np.ndarray, sampling: Sampling) -> list[TokenLogprobs]:
    if not (chosen := sampling.logprob_token_ids):
        return _read_logprobs(results, sampling.logprobs or 0)
    rows = []
    for drawn, row in zip(
        results[:, columns.SAMPLED].tolist(), _read_logprobs(results, len(chosen)), strict=True
    ):
        scores = {drawn: row.logprob} | dict(zip(chosen, row.top_logprobs, strict=True))
        rows.append(TokenLogprobs(row.logprob, list(scores), list(scores.values())))
    return rows


def _read_logprobs(results: np.ndarray, num_top: int) -> list[TokenLogprobs]:
    floats = results.view(np.float32)
    top_ids = results[:, columns.TOP_IDS :][:, :num_top].tolist()
    top_logprobs = floats[:, columns.TOP_LOGPROBS :][:, :num_top].tolist()
    return list(map(TokenLogprobs, floats[:, columns.LOGPROB].tolist(), top_ids, top_logprobs))
