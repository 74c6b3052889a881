"""Chooses each token's experts, and lists each expert's tokens: in one kernel, unless the tokens travel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import pdl, quantize
from kvbaton.kernels.cuda.quantize import QUANT_BLOCK
from kvbaton.kernels.cuda.router_gemm import router_logits
from kvbaton.kernels.interface import Activations, Choices, Experts, Quantized

PAIRS_PER_PROGRAM = tl.constexpr(128)
PIECE_BLOCKS = tl.constexpr(8)
TAKEN = tl.constexpr(1 - 2**31)
"""Below the key of any merit."""


class Routes(NamedTuple):
    """A pair is a token and one of its choices, numbered token * top_k + choice."""

    counts: Tensor
    """For each expert that is here, how many pairs it has."""
    pairs: Tensor
    """[expert, count]. Their order varies from run to run, but no result depends on it."""
    weights: Tensor
    """[token, choice]: zero if that expert is on another rank, or the token is all zeros."""

    def max_tiles(self, size: int) -> int:
        """Of that many pairs of one expert, under any routing."""
        num_pairs, (num_held, num_tokens) = self.weights.numel(), self.pairs.shape
        return min(num_pairs, num_pairs // size + num_held, num_held * triton.cdiv(num_tokens, size))


@triton.jit
def _enlist(
    counts: tl.tensor, pairs: tl.tensor, local: tl.tensor, pair: tl.tensor, here: tl.tensor, num_tokens: int
) -> None:
    index = tl.atomic_add(counts + local, 1, here, sem="relaxed")
    tl.store(pairs + local * num_tokens + index, pair, here)


@triton.jit
def _add_splits(first: tl.tensor, valid: tl.tensor, SPLITS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    total = tl.load(first, valid, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(first + split * STRIDE, valid, 0.0)
    return total


@triton.jit
def _quantize_piece(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, piece: tl.tensor, HIDDEN: tl.constexpr
) -> None:
    own = piece * PIECE_BLOCKS + tl.arange(0, PIECE_BLOCKS)
    valid = own < HIDDEN // QUANT_BLOCK
    block = tl.program_id(0).to(tl.int64) * (HIDDEN // QUANT_BLOCK) + own
    at = block[:, None] * QUANT_BLOCK + tl.arange(0, QUANT_BLOCK)[None, :]
    pdl.wait_for_inputs()
    scaled, scale = quantize.scale_blocks(tl.load(x + at, valid[:, None], 0.0).to(tl.float32))
    tl.store(values + at, scaled, valid[:, None])
    tl.store(scales + block, scale, valid)


@triton.jit(do_not_specialize=["first"])
def _route(
    x: tl.tensor,
    logits: tl.tensor,
    logit_bias: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    x_values: tl.tensor,
    x_scales: tl.tensor,
    first: int,
    HIDDEN: tl.constexpr,
    NUM_HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALING_FACTOR: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    SPLITS: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    """One token. Given `ids` it only chooses, and otherwise it enlists the token with its experts here.
    Given `x_values`, further programs quantize the token meanwhile."""
    if x_values is not None:  # noqa: SIM102 (Only the first is known when it is compiled.)
        if tl.program_id(1) > 0:
            _quantize_piece(x, x_values, x_scales, tl.program_id(1) - 1, HIDDEN)
            return
    token = tl.program_id(0)
    group = tl.arange(0, triton.next_power_of_2(GROUPS))
    member = tl.arange(0, triton.next_power_of_2(MEMBERS if MEMBERS > 32 else 32))[None, :]
    expert = group[:, None] * MEMBERS + member
    valid = (group[:, None] < GROUPS) & (member < MEMBERS)
    lift = 0.0 if logit_bias is None else tl.load(logit_bias + expert, valid, 0.0)
    pdl.wait_for_inputs()
    logits += token * SPLITS * NUM_LOGITS
    logit = tl.where(valid, _add_splits(logits + expert, valid, SPLITS, NUM_LOGITS), -float("inf"))
    shared_weight = 1.0
    if SHARED and NUM_LOGITS > GROUPS * MEMBERS:
        shared_weight = tl.sigmoid(_add_splits(logits + GROUPS * MEMBERS, True, SPLITS, NUM_LOGITS))
    content = tl.sum((valid & (logit != 0)).to(tl.int32))
    if logit_bias is not None:
        logit += lift
    if bias is None:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
        merit = score
    else:
        score = tl.sigmoid(logit)
        merit = score + tl.load(bias + expert, valid, 0.0)
    # A padding token may be NaN, and must still choose experts that exist.
    merit = tl.where(valid, tl.where(merit == merit, merit, 0.0), -float("inf"))
    if TOP_K_GROUPS < GROUPS:
        top = tl.max(merit, 1)
        winner = tl.min(tl.where(merit == top[:, None], member, MEMBERS), 1)
        worth = top + tl.max(tl.where(member == winner[:, None], -float("inf"), merit), 1)
        tied = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((worth[None, :] > worth[:, None]) | tied).to(tl.int32), 1)
        merit = tl.where(ahead[:, None] < TOP_K_GROUPS, merit, -float("inf"))
    choice = tl.full(expert.shape, -1, tl.int32)
    # Integers in the same order, since a warp finds the largest of those in one instruction.
    bits = merit.to(tl.int32, bitcast=True)
    key = tl.where(valid, bits ^ ((bits >> 31) & 0x7FFFFFFF), TAKEN)
    for turn in range(TOP_K):
        best = tl.min(tl.where(key == tl.max(key), expert, GROUPS * MEMBERS))
        choice = tl.where(valid & (expert == best), turn, choice)
        key = tl.where(choice < 0, key, TAKEN)

    chosen = choice >= 0
    local = expert - first
    pair = token * (TOP_K + SHARED) + choice
    if RENORMALIZE:
        score /= tl.sum(tl.where(chosen, score, 0.0)) + 1e-20
    # Zeros pad a DP rank to the longest. Experts make nothing of them, and all would crowd the same few.
    if content == 0:
        for start in range(0, HIDDEN, 1024):
            column = start + tl.arange(0, 1024)
            values = tl.load(x + token.to(tl.int64) * HIDDEN + column, column < HIDDEN, 0.0)
            content += tl.sum((values != 0).to(tl.int32))
    if ids is not None:
        tl.store(ids + pair, expert, chosen)
        tl.store(weights + pair, tl.where(content > 0, score * SCALING_FACTOR, 0.0), chosen)
    else:
        here = chosen & (local >= 0) & (local < NUM_HELD) & (content > 0)
        tl.store(weights + pair, tl.where(here, score * SCALING_FACTOR, 0.0), chosen)
        _enlist(counts, pairs, local, pair, here, tl.num_programs(0))
    if SHARED:  # No token travels then, so all experts are here.
        tl.static_assert(ids is None)
        last = token * (TOP_K + 1) + TOP_K
        tl.store(weights + last, tl.where(content > 0, shared_weight, 0.0))
        _enlist(counts, pairs, NUM_HELD - 1, last, content > 0, tl.num_programs(0))


@triton.jit(do_not_specialize=["first", "num_tokens"])
def _route_chosen(
    ids: tl.tensor,
    chosen_weights: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    first: int,
    num_tokens: int,
    NUM_HELD: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * PAIRS_PER_PROGRAM + tl.arange(0, PAIRS_PER_PROGRAM)
    valid = pair < num_tokens * TOP_K
    pdl.wait_for_inputs()
    local = tl.load(ids + pair, valid, 0) - first
    weight = tl.load(chosen_weights + pair, valid, 0.0)
    here = (local >= 0) & (local < NUM_HELD) & (weight != 0)
    tl.store(weights + pair, tl.where(here, weight, 0.0), valid)
    _enlist(counts, pairs, local, pair, here, num_tokens)


def choose_experts(x: Tensor, experts: Experts) -> Choices:
    ids = x.new_empty(len(x), experts.config.top_k, dtype=torch.int32)
    choices = Choices(ids, torch.empty_like(ids, dtype=torch.float32))
    _choose(x, experts, None, ids, None, None, choices.weights)
    return choices


def route(
    x: Activations,
    experts: Experts,
    counts: Tensor,
    choices: Choices | None = None,
    fp8: Quantized | None = None,
) -> Routes:
    """`counts` are zero so far. Without `choices`, it can also quantize the tokens into `fp8`."""
    num_held, top_k = len(experts.down.values), experts.num_choices
    routes = Routes(
        counts=counts,
        pairs=experts.load.new_empty(num_held, len(x), dtype=torch.int32),
        weights=experts.load.new_empty(len(x), top_k, dtype=torch.float32),
    )
    if choices:
        grid = (triton.cdiv(len(x) * top_k, PAIRS_PER_PROGRAM.value),)
        shape = (experts.first, len(x), num_held, top_k)
        _route_chosen[grid](*choices, *routes, *shape, launch_pdl=pdl.supported())
    else:
        assert isinstance(x, Tensor)
        _choose(x, experts, fp8, None, *routes)
    return routes


def _choose(x: Tensor, experts: Experts, fp8: Quantized | None, *outputs: Tensor | None) -> None:
    config = experts.config
    logits = router_logits(x, experts.router)
    rule = (config.top_k, config.renormalize, config.scaling_factor, config.top_k_groups)
    groups = (config.num_groups, config.num_experts // config.num_groups)
    shape = (
        experts.first,
        x.shape[1],
        len(experts.down.values),
        *rule,
        *groups,
        *logits.shape[1:],
        int(experts.has_shared),
    )
    tensors = (x, logits, experts.logit_bias, experts.bias, *outputs)
    narrow = (fp8.values, fp8.scales) if fp8 else (None, None)
    num_pieces = triton.cdiv(fp8.scales.shape[1], PIECE_BLOCKS.value) if fp8 else 0
    _route[len(x), 1 + num_pieces](*tensors, *narrow, *shape, num_warps=1, launch_pdl=pdl.supported())
