"""Sampling, one row at a time in numpy: the CPU's sampler, and the definition that the GPU's follows.

The token with the highest score plus Gumbel noise is an exact draw from the softmax of the scores. The noise
is a hash of (seed, position, token), so nothing else in the batch can change it.
"""

import numpy as np
from torch import Tensor

from kvbaton.core.speculation import MAX_DRAFTS
from kvbaton.kernels import columns
from kvbaton.kernels.kv_interface import Rows


def draw(logits: Tensor, decodes: Tensor, rows: Rows, masks: Tensor, filtered: bool, out: Tensor) -> None:
    table, counts, bias = rows.table.numpy(), rows.counts.numpy(), rows.bias.numpy()
    for given, decode, result in zip(logits.float().numpy(), decodes.tolist(), out.numpy(), strict=False):
        row, mask, offset = decode[columns.ROW], decode[columns.MASK], decode[columns.OFFSET]
        state, seen = table[row], counts[row]
        if offset and state[columns.PENALIZED]:
            drafts = state[_ahead(state, offset)]
            seen = seen + 2 * np.bincount(drafts[drafts >= 0], minlength=len(seen))
        scores = score(given, state, seen, bias[row], masks[mask].numpy() if mask >= 0 else None)
        if state.view(np.float32)[columns.TEMPERATURE] and np.isfinite(scores.max()):
            kept = likeliest(scores, state)
            token = kept[(scores[kept] + noise(state, offset, kept)).argmax()]
        else:
            token = scores.argmax()
        result[columns.SAMPLED] = token if np.isfinite(scores[token]) else -1


def accept(decodes: Tensor, width: int, rows: Rows, out: Tensor) -> None:
    table, counts = rows.table.numpy(), rows.counts.numpy()
    for index, row in enumerate(decodes[::width, columns.ROW].tolist()):
        state = table[row]
        own = out.numpy()[index * width :][:width]
        drawn = own[:, columns.SAMPLED]
        kept = 0
        for token, draft in zip(drawn, state[_ahead(state, width)], strict=True):
            if token < 0:
                break
            kept += 1
            if token != draft:
                break
        kept = own[0, columns.KEPT] = min(kept, state[columns.LAST] - state[columns.LENGTH])
        tokens = state[_ahead(state, kept)] = drawn[:kept]
        if state[columns.PENALIZED]:
            np.add.at(counts[row], tokens, 2)
        state[columns.LENGTH] += kept
        state[columns.PENDING] = kept
        state[_ahead(state, MAX_DRAFTS)] = -1


def _ahead(state: np.ndarray, num_positions: int) -> np.ndarray:
    """The columns of that many positions after the row's newest token."""
    return columns.TOKENS + (state[columns.LENGTH] + 1 + np.arange(num_positions)) % columns.RING


def score(
    logits: np.ndarray, state: np.ndarray, counts: np.ndarray, bias: np.ndarray, allowed: np.ndarray | None
) -> np.ndarray:
    floats = state.view(np.float32)
    scores = logits + bias if state[columns.BIASED] else logits
    if state[columns.PENALIZED]:
        seen = np.flatnonzero(counts > 0)
        own, drawn = scores[seen], (counts[seen] >> 1).astype(np.float32)
        own = np.where(own > 0, own / floats[columns.REPETITION], own * floats[columns.REPETITION])
        scores = scores.copy()
        scores[seen] = own - floats[columns.FREQUENCY] * drawn - floats[columns.PRESENCE] * (drawn > 0)
    if allowed is not None:
        bits = np.unpackbits(allowed.view(np.uint8), count=len(scores), bitorder="little")
        scores = np.where(bits, scores, -np.inf)
    return scores / floats[columns.TEMPERATURE] if floats[columns.TEMPERATURE] else scores


def likeliest(scores: np.ndarray, state: np.ndarray) -> np.ndarray:
    """The tokens that top-k, then top-p among those, and then min-p keep, and those that tie with one."""
    top_k = state[columns.TOP_K]
    top_p, min_p = state.view(np.float32)[[columns.TOP_P, columns.MIN_P]]
    floor = scores.max() + np.log(min_p) if min_p else -np.inf
    if top_k < len(scores) or top_p < 1:
        costs = np.partition(-scores, top_k - 1)[:top_k] if top_k < len(scores) else -scores
        costs.sort()
        mass = np.exp(costs[0] - costs).astype(np.float64).cumsum()
        floor = max(floor, -costs[np.searchsorted(mass, top_p * mass[-1]) if top_p < 1 else -1])
    return np.flatnonzero(scores >= floor)


def noise(state: np.ndarray, offset: int, tokens: np.ndarray) -> np.ndarray:
    low, high, position = state.view(np.uint32)[[columns.SEED_LOW, columns.SEED_HIGH, columns.LENGTH], None]
    first = _mix(low ^ _mix(position + np.uint32(offset)))
    bits = _mix(_mix(tokens.astype(np.uint32) ^ first) + _mix(high + first))
    # Winners come from uniforms near zero, where a float keeps all 32 bits. The cap keeps the others finite.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * np.float32(2.0**-32), np.float32(1 - 2.0**-24))
    return -np.log(-np.log1p(-uniform))


def _mix(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's 32-bit finalizer, in place."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x ^= x >> shift
        x *= np.uint32(factor)
    x ^= x >> 16
    return x
