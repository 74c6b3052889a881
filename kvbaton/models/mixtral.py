"""Mixtral: Mistral's attention, and experts that a softmax chooses."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.kernels.shapes import MoeConfig
from kvbaton.models import mistral
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_count

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

KEYS = mistral.KEYS | {"num_local_experts", "num_experts_per_tok", "router_jitter_noise"}
"""The last counts only in training."""
ASSUMED: Json = {}


def parse(raw: Json) -> ModelConfig:
    config = mistral.parse({"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6} | raw)
    moe = MoeConfig(
        layers=tuple(range(config.layers)),
        num_experts=read_count(raw, "num_local_experts", 8),
        top_k=read_count(raw, "num_experts_per_tok", 2),
        expert_size=config.intermediate_size,
        renormalize=True,
    )
    return replace(config, family="mixtral", moe=moe)


def load_layer(blocks: "Blocks") -> "Layer":
    moe = blocks.moe(
        router="block_sparse_moe.gate", experts="block_sparse_moe.experts", projections=("w1", "w3", "w2")
    )
    return blocks.pre_norm(blocks.gqa(), moe)
