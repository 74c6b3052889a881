"""Sampling on the GPU, with no sync. `cpu/sampling.py` defines what it computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.core.speculation import MAX_DRAFTS
from kvbaton.kernels import columns
from kvbaton.kernels.cuda.nucleus import GROUP, noise, redraw, setting
from kvbaton.kernels.kv_interface import Rows

BLOCK = tl.constexpr(2048)


@triton.jit
def _score(
    logits: tl.tensor,
    decodes: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    bias: tl.tensor,
    masks: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    """Scores one block of a decode's logits, and draws among them as if there were no filters."""
    decode = tl.program_id(1)
    block = decode * tl.num_programs(0) + tl.program_id(0)
    entry = decodes + decode * columns.INPUT_WIDTH
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid = token < VOCAB
    row, mask = tl.load(entry + columns.ROW), tl.load(entry + columns.MASK)
    state = table + row * WIDTH
    x = tl.load(logits + decode * VOCAB + token, valid, 0.0).to(tl.float32)
    if tl.load(state + columns.BIASED) != 0:
        x += tl.load(bias + row * VOCAB + token, valid, 0.0)
    if tl.load(state + columns.PENALIZED) != 0:
        seen = tl.load(counts + row * VOCAB + token, valid, 0)
        repetition = setting(state, columns.REPETITION)
        length = tl.load(state + columns.LENGTH)
        for ahead in range(tl.load(entry + columns.OFFSET)):
            draft = tl.load(state + columns.TOKENS + (length + 1 + ahead) % columns.RING)
            seen += tl.where(token == draft, 2, 0)
        x = tl.where(seen > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        frequency, presence = setting(state, columns.FREQUENCY), setting(state, columns.PRESENCE)
        x -= frequency * (seen >> 1) + tl.where(seen > 1, presence, 0.0)
    if mask >= 0:
        words = tl.load(masks + mask * ((VOCAB + 31) // 32) + token // 32, valid, 0)
        x = tl.where(((words >> (token % 32)) & 1) != 0, x, -float("inf"))
    temperature = setting(state, columns.TEMPERATURE)
    x = tl.where(valid, x, -float("inf"))
    if temperature > 0:
        x /= temperature
        if scores is not None:
            tl.store(scores + block * BLOCK + tl.arange(0, BLOCK), x)
            group = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
            tl.store(peaks + group, tl.max(x.reshape(BLOCK // GROUP, GROUP), 1))
        x += noise(entry, state, token)
    # NaN counts as infinity, so that `_pick` sees it.
    best, index = tl.max(tl.where(x != x, float("inf"), x), 0, return_indices=True)
    tl.store(best_scores + block, best)
    tl.store(best_tokens + block, tl.program_id(0) * BLOCK + index)


@triton.jit
def _pick(
    decodes: tl.tensor,
    table: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    listed: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    """One decode: the best of its blocks' draws, unless its filters drop that."""
    BLOCKS: tl.constexpr = triton.cdiv(VOCAB, BLOCK)
    GROUPS: tl.constexpr = BLOCKS * BLOCK // GROUP
    decode = tl.program_id(0)
    block = tl.arange(0, triton.next_power_of_2(BLOCKS))
    candidates = tl.load(best_scores + decode * BLOCKS + block, block < BLOCKS, -float("inf"))
    best, index = tl.max(candidates, 0, return_indices=True)
    token = tl.where(tl.abs(best) == float("inf"), -1, tl.load(best_tokens + decode * BLOCKS + index))
    if scores is not None:
        entry = decodes + decode * columns.INPUT_WIDTH
        state = table + tl.load(entry + columns.ROW) * WIDTH
        if (token >= 0) & (setting(state, columns.TEMPERATURE) > 0):
            first, group = decode * GROUPS, tl.arange(0, triton.next_power_of_2(GROUPS))
            own_peaks = tl.load(peaks + first + group, group < GROUPS, -float("inf"))
            token = redraw(entry, state, scores + first * GROUP, listed + first, own_peaks, token, VOCAB)
    tl.store(out + decode * columns.RESULT_WIDTH + columns.SAMPLED, token)


@triton.jit(do_not_specialize=["width"])
def _accept(
    decodes: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    width: int,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One sequence, with a lane for each of its decodes."""
    first = tl.program_id(0) * width
    lane = tl.arange(0, LANES)
    row = tl.load(decodes + first * columns.INPUT_WIDTH + columns.ROW)
    state = table + row * WIDTH
    length = tl.load(state + columns.LENGTH)
    ahead = state + columns.TOKENS + (length + 1 + lane) % columns.RING
    drawn = tl.load(out + (first + lane) * columns.RESULT_WIDTH + columns.SAMPLED, lane < width, -1)
    ends = tl.where(drawn < 0, lane, tl.where(drawn != tl.load(ahead), lane + 1, width))
    kept = tl.minimum(tl.min(ends), tl.load(state + columns.LAST) - length)
    tokens = tl.maximum(drawn, 0)
    tl.debug_barrier()
    tl.store(ahead, tokens, lane < kept)
    tl.store(state + columns.TOKENS + (length + kept + 1 + lane) % columns.RING, -1, lane < LANES - 1)
    tl.store(state + columns.LENGTH, length + kept)
    tl.store(state + columns.PENDING, kept)
    tl.store(out + first * columns.RESULT_WIDTH + columns.KEPT, kept)
    if tl.load(state + columns.PENALIZED) != 0:
        tl.atomic_add(counts + row * VOCAB + tokens, 2, lane < kept, sem="relaxed")


def accept(decodes: Tensor, width: int, rows: Rows, out: Tensor) -> None:
    shape = (rows.table.shape[1], rows.counts.shape[1], MAX_DRAFTS + 1)
    _accept[(len(decodes) // width,)](decodes, rows.table, rows.counts, out, width, *shape, num_warps=1)


def draw(logits: Tensor, decodes: Tensor, rows: Rows, masks: Tensor, filtered: bool, out: Tensor) -> None:
    num_decodes, vocab_size = logits.shape
    table = rows.table
    num_blocks = triton.cdiv(vocab_size, BLOCK.value)
    shape = (table.shape[1], vocab_size)
    best = (
        table.new_empty(num_decodes, num_blocks, dtype=torch.float32),
        table.new_empty(num_decodes, num_blocks),
    )
    scores = peaks = listed = None
    if filtered:
        listed = table.new_empty(num_decodes, num_blocks * BLOCK.value // GROUP.value)
        peaks = torch.empty_like(listed, dtype=torch.float32)
        scores = peaks.new_empty(num_decodes, num_blocks * BLOCK.value)
    tables = (decodes, table, rows.counts, rows.bias, masks)
    _score[num_blocks, num_decodes](logits, *tables, *best, scores, peaks, *shape)
    num_warps = 8 if filtered else 1
    _pick[(num_decodes,)](decodes, table, *best, scores, peaks, listed, out, *shape, num_warps=num_warps)
