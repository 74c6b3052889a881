"""Sampling on the GPU, with no sync. `plain_sampling.py` defines what it computes."""

import flashinfer
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from kvbaton.core.speculation import MAX_DRAFTS
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Rows

BLOCK = 2048


@triton.jit
def _real(state: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(state + column).to(tl.float32, bitcast=True)


@triton.jit
def _bits(state: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(state + column).to(tl.uint32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _score(
    logits: tl.tensor,
    scores: tl.tensor,
    decodes: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    bias: tl.tensor,
    masks: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line, token = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = token < VOCAB
    row = tl.load(decodes + line * columns.INPUT_WIDTH + columns.ROW)
    mask = tl.load(decodes + line * columns.INPUT_WIDTH + columns.MASK)
    state = table + row * WIDTH
    x = tl.load(logits + line * VOCAB + token, real, 0.0).to(tl.float32)
    if tl.load(state + columns.BIASED) != 0:
        x += tl.load(bias + row * VOCAB + token, real, 0.0)
    if tl.load(state + columns.PENALIZED) != 0:
        seen, repetition = tl.load(counts + row * VOCAB + token, real, 0), _real(state, columns.REPETITION)
        length = tl.load(state + columns.LENGTH)
        for ahead in range(tl.load(decodes + line * columns.INPUT_WIDTH + columns.OFFSET)):
            draft = tl.load(state + columns.TOKENS + (length + 1 + ahead) % columns.RING)
            seen += tl.where(token == draft, 2, 0)
        x = tl.where(seen > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= _real(state, columns.FREQUENCY) * (seen >> 1) + tl.where(
            seen > 1, _real(state, columns.PRESENCE), 0.0
        )
    if mask >= 0:
        words = tl.load(masks + mask * ((VOCAB + 31) // 32) + token // 32, real, 0)
        x = tl.where(((words >> (token % 32)) & 1) != 0, x, -float("inf"))
    temperature = _real(state, columns.TEMPERATURE)
    tl.store(scores + line * VOCAB + token, x / tl.where(temperature > 0, temperature, 1.0), real)


@triton.jit
def _draw(
    scores: tl.tensor,
    nucleus: tl.tensor,
    peaks: tl.tensor,
    decodes: tl.tensor,
    table: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The best of one block of a line's tokens. NaN counts as infinity, so that `_pick` sees it."""
    block, line = tl.program_id(0), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    state = table + tl.load(decodes + line * columns.INPUT_WIDTH + columns.ROW) * WIDTH
    x = tl.load(scores + line * VOCAB + token, token < VOCAB, -float("inf"))
    if _real(state, columns.TEMPERATURE) > 0:
        if nucleus is not None:
            peak = tl.load(peaks + line)
            dropped = x < peak + tl.log(_real(state, columns.MIN_P))
            if _real(state, columns.TOP_P) < 1:
                dropped |= (tl.load(nucleus + line * VOCAB + token, token < VOCAB, 0.0) == 0) & (x < peak)
            x = tl.where(peak != peak, peak, tl.where(dropped, -float("inf"), x))
        position = _bits(state, columns.LENGTH) + _bits(decodes + line * columns.INPUT_WIDTH, columns.OFFSET)
        first = _mix(_bits(state, columns.SEED_LOW) ^ _mix(position))
        bits = _mix(_mix(token.to(tl.uint32) ^ first) + _mix(_bits(state, columns.SEED_HIGH) + first))
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        x -= tl.log(-libdevice.log1p(-uniform))
    best, index = tl.max(tl.where(x != x, float("inf"), x), 0, return_indices=True)
    tl.store(best_scores + line * tl.num_programs(0) + block, best)
    tl.store(best_tokens + line * tl.num_programs(0) + block, tl.minimum(block * BLOCK + index, VOCAB - 1))


@triton.jit
def _pick(
    best_scores: tl.tensor, best_tokens: tl.tensor, out: tl.tensor, BLOCKS: tl.constexpr, LANES: tl.constexpr
) -> None:
    line, block = tl.program_id(0), tl.arange(0, LANES)
    candidates = tl.load(best_scores + line * BLOCKS + block, block < BLOCKS, -float("inf"))
    best, index = tl.max(candidates, 0, return_indices=True)
    token = tl.load(best_tokens + line * BLOCKS + index)
    tl.store(
        out + line * columns.RESULT_WIDTH + columns.SAMPLED, tl.where(tl.abs(best) == float("inf"), -1, token)
    )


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
    """One sequence, with a lane for each of its lines."""
    first, lane = tl.program_id(0) * width, tl.arange(0, LANES)
    row = tl.load(decodes + first * columns.INPUT_WIDTH + columns.ROW)
    state = table + row * WIDTH
    length = tl.load(state + columns.LENGTH)
    ahead = state + columns.TOKENS + (length + 1 + lane) % columns.RING
    drawn = tl.load(out + (first + lane) * columns.RESULT_WIDTH + columns.SAMPLED, lane < width, -1)
    ends = (drawn != tl.load(ahead)) | (drawn < 0) | (lane == width - 1)
    kept = tl.minimum(tl.min(tl.where(ends, lane, LANES)) + 1, tl.load(state + columns.LAST) - length)
    tokens = tl.maximum(drawn, 0)
    tl.debug_barrier()
    tl.store(ahead, tokens, lane < kept)
    tl.store(state + columns.TOKENS + (length + kept + 1 + lane) % columns.RING, -1, lane < LANES - 1)
    tl.store(state + columns.LENGTH, length + kept)
    tl.store(out + first * columns.RESULT_WIDTH + columns.KEPT, kept)
    if tl.load(state + columns.PENALIZED) != 0:
        tl.atomic_add(counts + row * VOCAB + tokens, 2, lane < kept, sem="relaxed")


def accept(decodes: Tensor, width: int, rows: Rows, out: Tensor) -> None:
    shape = (rows.table.shape[1], rows.counts.shape[1], MAX_DRAFTS + 1)
    _accept[(len(decodes) // width,)](decodes, rows.table, rows.counts, out, width, *shape, num_warps=1)


def draw(logits: Tensor, decodes: Tensor, rows: Rows, masks: Tensor, filtered: bool, out: Tensor) -> None:
    count, vocab = logits.shape
    table, blocks = rows.table, triton.cdiv(vocab, BLOCK)
    shape = (table.shape[1], vocab)
    scores = torch.empty_like(logits, dtype=torch.float32)
    _score[blocks, count](logits, scores, decodes, table, rows.counts, rows.bias, masks, *shape, BLOCK)
    nucleus = peaks = None
    if filtered:
        states = table[decodes[:, columns.ROW], : columns.TOKENS]
        peaks = scores.amax(1)
        scores = flashinfer.sampling.top_k_mask_logits(scores, states[:, columns.TOP_K].contiguous())
        top_p = states.view(torch.float32)[:, columns.TOP_P].contiguous()
        probabilities = flashinfer.sampling.softmax(scores).nan_to_num_(1 / vocab)
        nucleus = flashinfer.sampling.top_p_renorm_probs(probabilities, top_p, is_deterministic=True)
    best = scores.new_empty(count, blocks), table.new_empty(count, blocks)
    _draw[blocks, count](scores, nucleus, peaks, decodes, table, *best, *shape, BLOCK)
    _pick[(count,)](*best, out, blocks, triton.next_power_of_2(blocks), num_warps=1)
