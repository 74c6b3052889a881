"""A mixture of experts in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.interface import Experts


def route(x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's chosen experts, and their weights."""
    config = experts.config
    logits = functional.linear(x.float(), experts.router.float())
    if experts.bias is None:
        scores = merits = logits.softmax(1)
    else:
        scores = logits.sigmoid()
        # Only the best groups compete, and a group is as good as its two best experts.
        grouped = (scores + experts.bias).unflatten(1, (config.num_groups, -1))
        num_losers = config.num_groups - config.top_k_groups
        losers = grouped.topk(2).values.sum(2).topk(num_losers, largest=False)
        grouped[torch.arange(len(x))[:, None], losers.indices] = -torch.inf
        merits = grouped.flatten(1)
    chosen = merits.topk(config.top_k).indices
    weights = scores.gather(1, chosen)
    if config.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return chosen, weights * config.scaling_factor


def moe(x: Tensor, experts: Experts) -> Tensor:
    chosen, weights = route(x, experts)
    chosen -= experts.first
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        if 0 <= expert < len(experts.down.values):
            tokens, choices = torch.where(chosen == expert)
            gate, up = functional.linear(x[tokens], experts.gate_up.values[expert]).chunk(2, 1)
            y = functional.linear(functional.silu(gate) * up, experts.down.values[expert])
            out.index_add_(0, tokens, y * weights[tokens, choices, None])
    return out.to(x.dtype)
