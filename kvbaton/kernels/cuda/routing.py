"""Chooses each token's experts, and lists each expert's tokens, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda import overlap
from kvbaton.kernels.cuda.overlap import wait_for_inputs
from kvbaton.kernels.interface import Experts


class Routes(NamedTuple):
    """A pair is a token and one of its choices, numbered token * choices + choice."""

    counts: Tensor
    """For each expert that is here, how many pairs it has."""
    pairs: Tensor
    """[expert, count]. Their order varies from run to run, but no result depends on it."""
    weights: Tensor
    """[token, choice]: zero if that expert is on another rank, or the token is all zeros."""


@triton.jit(do_not_specialize=["first"])
def _route(
    x: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    first: int,
    HIDDEN: tl.constexpr,
    HELD: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
    GAIN: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    MEMBER_LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One token."""
    token, group, member = tl.program_id(0), tl.arange(0, GROUP_LANES), tl.arange(0, MEMBER_LANES)[None, :]
    expert, real = group[:, None] * MEMBERS + member, (group[:, None] < GROUPS) & (member < MEMBERS)
    wait_for_inputs(OVERLAP)
    logit = tl.load(logits + token * GROUPS * MEMBERS + expert, real, -float("inf"))
    if bias is None:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
        merit = score
    else:
        score = tl.sigmoid(logit)
        merit = score + tl.load(bias + expert, real, 0.0)
    # A padding line may be NaN, and must still choose experts that exist.
    merit = tl.where(real, tl.where(merit == merit, merit, 0.0), -float("inf"))
    if CHOSEN_GROUPS < GROUPS:
        top = tl.max(merit, 1)
        winner = tl.min(tl.where(merit == top[:, None], member, MEMBERS), 1)
        worth = top + tl.max(tl.where(member == winner[:, None], -float("inf"), merit), 1)
        tied = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((worth[None, :] > worth[:, None]) | tied).to(tl.int32), 1)
        merit = tl.where(ahead[:, None] < CHOSEN_GROUPS, merit, -float("inf"))
    choice = tl.full(expert.shape, -1, tl.int32)
    for turn in range(CHOSEN):
        best = tl.min(tl.where(real & (choice < 0) & (merit == tl.max(merit)), expert, GROUPS * MEMBERS))
        choice = tl.where(real & (expert == best), turn, choice)
        merit = tl.where(choice < 0, merit, -float("inf"))

    chosen, local, pair = choice >= 0, expert - first, token * CHOSEN + choice
    if NORMALIZED:
        score /= tl.sum(tl.where(chosen, score, 0.0)) + 1e-20
    # Zeros pad a group to the longest one. Experts make nothing of them, and all would crowd the same few.
    content = tl.sum((real & (logit != 0)).to(tl.int32))
    if content == 0:
        for start in range(0, HIDDEN, 1024):
            column = start + tl.arange(0, 1024)
            values = tl.load(x + token.to(tl.int64) * HIDDEN + column, column < HIDDEN, 0.0)
            content += tl.sum((values != 0).to(tl.int32))
    here = chosen & (local >= 0) & (local < HELD) & (content > 0)
    tl.store(weights + pair, tl.where(here, score * GAIN, 0.0), chosen)
    place = tl.atomic_add(counts + local, 1, here, sem="relaxed")
    tl.store(pairs + local * tl.num_programs(0) + place, pair, here)


def route(x: Tensor, experts: Experts) -> Routes:
    mixture, held = experts.mixture, len(experts.down.values)
    routes = Routes(
        x.new_zeros(held, dtype=torch.int32),
        x.new_empty(held, len(x), dtype=torch.int32),
        x.new_empty(len(x), mixture.chosen, dtype=torch.float32),
    )
    logits = torch.mm(x, experts.router.T, out_dtype=torch.float32)
    groups, members = mixture.groups, mixture.experts // mixture.groups
    rule = (mixture.chosen, mixture.normalized, mixture.gain, mixture.chosen_groups, groups, members)
    lanes = (triton.next_power_of_2(groups), max(32, triton.next_power_of_2(members)))
    shape = (x.shape[1], held, *rule, *lanes)
    _route[(len(x),)](
        x, logits, experts.bias, *routes, experts.first, *shape, num_warps=1, **overlap.options()
    )
    return routes
