"""DeepSeek-V3 and R1: latent attention, and experts chosen by biased sigmoids beside a shared one."""

import torch
from torch import Tensor

from kvbaton.kernels.interface import LATENT_NORM_EPS
from kvbaton.models.config import ModelConfig
from kvbaton.models.linear import GatedMlp, Linear
from kvbaton.models.mlp import DenseMlp, MixtureMlp
from kvbaton.models.model import ForwardBatch
from kvbaton.models.transformer import Attention, Mlp
from kvbaton.models.weights import OUTPUTS, Weights, dequantize


class LatentAttention:
    """A head's key is K c and its value V c, where c is a token's latent, and only c is stored.

    Neither is ever formed: q . (K c) = (K' q) . c, and a weighted sum of V c is V times that sum of c. RoPE
    would not commute with K, so positions come from a small rotary key beside c, which all heads share.
    """

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        assert config.latent
        sizes = self.sizes = config.latent
        hidden, whole, own_heads = config.hidden_size, weights.shard.whole, weights.shard.in_group()
        q = (config.heads * (sizes.plain_dim + sizes.rotary_dim), own_heads)
        first = {"q_a_proj": (sizes.query_rank, whole)} if sizes.query_rank else {"q_proj": q}
        self.down = Linear.by_outputs(
            weights, prefix, hidden, False, **first, kv_a_proj_with_mqa=(config.head_dim, whole)
        )
        if sizes.query_rank:
            self.query_norm = weights.take(f"{prefix}.q_a_layernorm.weight", sizes.query_rank)
            self.query_up = Linear.by_outputs(weights, prefix, sizes.query_rank, False, q_b_proj=q)
        self.latent_norm = weights.take(f"{prefix}.kv_a_layernorm.weight", sizes.rank)
        both = sizes.plain_dim + sizes.value_dim
        up = weights.matrix(f"{prefix}.kv_b_proj.weight", config.heads * both, sizes.rank, own_heads, OUTPUTS)
        by_head = dequantize(up, weights.dtype).unflatten(0, (-1, both))
        self.key_up, self.value_up = by_head.split([sizes.plain_dim, sizes.value_dim], 1)
        self.output = Linear.by_inputs(
            weights, f"{prefix}.o_proj", config.heads * sizes.value_dim, hidden, False
        )

    def store(self, step: ForwardBatch, x: Tensor, kv: Tensor) -> Tensor:
        kernels, sizes = step.kernels, self.sizes
        q, latent = self.down(step, x).tensor_split([-sizes.rank - sizes.rotary_dim], 1)
        if sizes.query_rank:
            q = self.query_up(step, kernels.rms_norm(q, self.query_norm, LATENT_NORM_EPS))
        plain, rotary = q.unflatten(1, (len(self.key_up), -1)).tensor_split([sizes.plain_dim], 2)
        queries = kernels.latent_store(rotary, latent, self.latent_norm, step.cos_sin, step.inputs, kv)
        _by_head(plain, self.key_up, out=queries[..., : sizes.rank])
        return queries

    def attend(self, step: ForwardBatch, queries: Tensor, kv: Tensor) -> Tensor:
        values = queries.new_empty(*queries.shape[:2], self.sizes.value_dim)
        _by_head(step.attend(queries, kv), self.value_up.mT, out=values)
        return self.output(step, values.flatten(1))


def _by_head(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    """[token, head, a] times [head, a, b] is [token, head, b]."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))


def layer(config: ModelConfig, weights: Weights, prefix: str, index: int) -> tuple[Attention, Mlp]:
    assert config.mixture
    attention, mlp = LatentAttention(config, weights, f"{prefix}.self_attn"), f"{prefix}.mlp"
    if index not in config.mixture.layers:
        return attention, DenseMlp(config, weights, mlp)
    # In 16 bits the bias would be coarser than the differences that it decides.
    bias = weights.take(f"{mlp}.gate.e_score_correction_bias", config.mixture.experts, dtype=torch.float32)
    size = config.mixture.shared_size
    shared = GatedMlp(weights, f"{mlp}.shared_experts", config.hidden_size, size) if size else None
    return attention, MixtureMlp(config, weights, mlp, bias, shared)
