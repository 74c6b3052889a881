"""gpt-oss: attention with sinks, within a window in every other layer, and experts with a clamped SwiGLU."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.kernels.shapes import Activation, MoeConfig
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_count, read_transformer, require, with_window
from kvbaton.models.config_keys import words

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

KEYS = words("""
    sliding_window layer_types num_local_experts num_experts_per_tok experts_per_token swiglu_limit
    swiglu_alpha initial_context_length
""")
ASSUMED: Json = {}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
DEFAULTS: Json = {"attention_bias": True, "rms_norm_eps": 1e-5, "rope_theta": 150000, "rope_parameters": YARN}


def parse(raw: Json) -> ModelConfig:
    require(raw, swiglu_alpha=1.702)
    raw = DEFAULTS | {"sliding_window": 128} | raw
    config = read_transformer(raw, "gpt_oss", 131072, default_head_dim=64, layer_types=["sliding_attention"])
    moe = MoeConfig(
        layers=tuple(range(config.layers)),
        num_experts=read_count(raw, "num_local_experts"),
        top_k=read_count(raw, "num_experts_per_tok", raw.get("experts_per_token")),
        expert_size=config.intermediate_size,
        renormalize=True,
    )
    config = replace(config, moe=moe, activation=Activation("clamped", float(raw.get("swiglu_limit", 7))))
    return with_window(config, raw, by_default=lambda layer: layer % 2 == 0)


def load_layer(blocks: "Blocks") -> "Layer":
    return blocks.pre_norm(blocks.gqa(sinks=True), blocks.moe(router="mlp.router", biases=True))
