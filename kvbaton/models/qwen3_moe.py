"""Qwen3-MoE: Qwen3's attention, and experts chosen by a softmax."""

from kvbaton.models.config import ModelConfig
from kvbaton.models.llama import GroupedAttention
from kvbaton.models.mlp import DenseMlp, MixtureMlp
from kvbaton.models.transformer import Attention, Mlp
from kvbaton.models.weights import Weights


def layer(config: ModelConfig, weights: Weights, prefix: str, index: int) -> tuple[Attention, Mlp]:
    assert config.mixture
    mlp = MixtureMlp if index in config.mixture.layers else DenseMlp
    return GroupedAttention(config, weights, f"{prefix}.self_attn"), mlp(config, weights, f"{prefix}.mlp")
