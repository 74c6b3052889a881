"""A mixture of experts in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.cpu.pointwise import activate
from kvbaton.kernels.interface import Activations, Choices, Experts, Quantized
from kvbaton.kernels.shapes import FP8_BLOCK


def choose_experts(x: Tensor, experts: Experts) -> Choices:
    config = experts.config
    logits, further = functional.linear(x.float(), experts.router.float()).tensor_split(
        [config.num_experts], 1
    )
    if experts.logit_bias is not None:
        logits = logits + experts.logit_bias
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
    weights *= config.scaling_factor
    if experts.has_shared:
        chosen = functional.pad(chosen, (0, 1), value=config.num_experts)
        gate = further[:, :1].sigmoid() if further.shape[1] else torch.ones_like(weights[:, :1])
        weights = torch.cat([weights, gate], 1)
    return Choices(chosen.int(), weights * x.any(1, keepdim=True))


def quantize(x: Tensor) -> Quantized:
    blocks = x.float().unflatten(1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(2).clamp(min=1e-10) / torch.finfo(torch.float8_e4m3fn).max
    return Quantized((blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales, len(x), x.dtype)


def moe(
    x: Activations, experts: Experts, choices: Choices | None = None, base: Tensor | None = None
) -> Tensor:
    assert isinstance(x, Tensor)  # FP8 weights are widened as they are loaded.
    ids, weights = choices or choose_experts(x, experts)
    chosen = (ids - experts.first).where(weights != 0, -1)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        if 0 <= expert < len(experts.down.values):
            tokens, ranks = torch.where(chosen == expert)
            biases = [
                None if each is None else each[expert] for each in (experts.gate_up_bias, experts.down_bias)
            ]
            gate_up = functional.linear(x[tokens], experts.gate_up.values[expert], biases[0])
            y = functional.linear(
                activate(gate_up, experts.activation), experts.down.values[expert], biases[1]
            )
            out.index_add_(0, tokens, y * weights[tokens, ranks, None])
            experts.load[expert : expert + 1] += len(tokens)
    return (out if base is None else out + base).to(x.dtype)
