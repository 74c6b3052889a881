"""Gemma 3's text: five layers with a window for each that sees all, and norms before and after each block."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.kernels.shapes import Activation
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_count, read_rope, read_transformer, require, with_window
from kvbaton.models.config_keys import words

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

KEYS = words("""
    hidden_activation query_pre_attn_scalar sliding_window sliding_window_pattern layer_types
    rope_local_base_freq final_logit_softcapping attn_logit_softcapping use_bidirectional_attention
    cache_implementation
""")
ASSUMED: Json = {}
DEFAULTS: Json = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
"""The published files leave these out."""


def parse(raw: Json) -> ModelConfig:
    require(raw, attn_logit_softcapping=None, use_bidirectional_attention=False)
    config = read_gemma(DEFAULTS | raw, "gemma3_text")
    return replace(config, attention_scale=raw.get("query_pre_attn_scalar", 256) ** -0.5, norm_offset=1.0)


def read_gemma(raw: Json, family: str, **full_layers: int) -> ModelConfig:
    """`full_layers` are the keys that differ in the layers without a window."""
    require(raw, hidden_activation="gelu_pytorch_tanh")
    ropes = raw.get("rope_parameters") or {}
    full: Json = raw | full_layers | {"hidden_act": "silu", "rope_parameters": ropes.get("full_attention")}
    full["rope_scaling"] = (full["rope_parameters"] or {}) | (raw.get("rope_scaling") or {})
    config = read_transformer(full, family, 131072, default_head_dim=256, layer_types=["sliding_attention"])
    local = {"rope_theta": raw.get("rope_local_base_freq"), "rope_parameters": ropes.get("sliding_attention")}
    period = read_count(raw, "sliding_window_pattern", 6)
    config = with_window(
        config,
        raw,
        by_default=lambda layer: (layer + 1) % period != 0,
        num_kv_heads=read_count(raw, "num_key_value_heads"),
        head_dim=read_count(raw, "head_dim", 256),
        rope=read_rope(local, config.max_positions),
    )
    return replace(
        config,
        qk_norm=True,
        activation=Activation("gelu_tanh"),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=float(raw.get("final_logit_softcapping") or 0),
    )


def load_layer(blocks: "Blocks") -> "Layer":
    return blocks.sandwich_norm(blocks.gqa(), blocks.mlp())
