"""Gemma 4's text: Gemma 3, with wider heads in the layers that see all, and a norm on the values.

The small models give each layer an embedding of its own, and their last layers read earlier layers' KV. The
large ones use their keys as values where there is no window, and one has experts beside its MLP.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.core.errors import StartupError
from kvbaton.kernels.shapes import MoeConfig
from kvbaton.models import gemma3
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_count, require
from kvbaton.models.config_keys import words

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

KEYS = gemma3.KEYS | words("""
    global_head_dim num_global_key_value_heads per_layer_config attention_k_eq_v num_kv_shared_layers
    use_double_wide_mlp hidden_size_per_layer_input vocab_size_per_layer_input enable_moe_block num_experts
    top_k_experts moe_intermediate_size expert_intermediate_size
""")
ASSUMED: Json = {}
FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
DEFAULTS: Json = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "rope_parameters": {"full_attention": FULL_ROPE},
}


def parse(raw: Json) -> ModelConfig:
    raw = DEFAULTS | raw
    if raw.get("use_bidirectional_attention") != "vision":
        require(raw, use_bidirectional_attention=None)
    num_layers = read_count(raw, "num_hidden_layers")
    types = raw.get("layer_types") or [
        ("sliding_attention", "full_attention")[index % 6 == 5] for index in range(num_layers)
    ]
    raw["layer_types"] = [*types[:-1], "full_attention"]
    config = gemma3.read_gemma(raw, "gemma4_text", **_read_full_layers(raw))
    moe = None
    if raw.get("enable_moe_block"):
        moe = MoeConfig(
            layers=tuple(range(num_layers)),
            num_experts=read_count(raw, "num_experts"),
            top_k=read_count(raw, "top_k_experts"),
            expert_size=read_count(raw, "moe_intermediate_size", raw.get("expert_intermediate_size")),
            renormalize=True,
            beside_mlp=True,
        )
    if per_layer_input_size := read_count(raw, "hidden_size_per_layer_input", 256, least=0):
        require(raw, vocab_size_per_layer_input=config.vocab_size)
    return replace(
        config,
        attention_scale=1.0,
        moe=moe,
        keys_are_values=bool(raw.get("attention_k_eq_v")),
        num_kv_shared_layers=read_count(raw, "num_kv_shared_layers", 0, least=0),
        doubles_shared_mlps=bool(raw.get("use_double_wide_mlp")),
        per_layer_input_size=per_layer_input_size,
    )


def _read_full_layers(raw: Json) -> dict[str, int]:
    """Published files have two keys for those layers' heads, and transformers writes them for each layer."""
    if "per_layer_config" not in raw:
        own = {"head_dim": read_count(raw, "global_head_dim", 512)}
        if raw.get("attention_k_eq_v") and raw.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = raw["num_global_key_value_heads"]
        return own
    given = {int(index): each for index, each in (raw["per_layer_config"] or {}).items()}
    own = given.get(len(raw["layer_types"]) - 1, {})
    expected = {
        index: own for index, kind in enumerate(raw["layer_types"]) if own and kind == "full_attention"
    }
    if given != expected or own.keys() - {"head_dim", "num_key_value_heads"}:
        raise StartupError(
            "config.json: kvbaton supports a per_layer_config only if it gives all layers of full attention "
            "the same head_dim and num_key_value_heads"
        )
    return own


def load_layer(blocks: "Blocks") -> "Layer":
    layer = blocks.sandwich_norm(blocks.gqa(norms_values=True), blocks.mlp())
    return blocks.with_scale(blocks.with_per_layer_input(blocks.with_experts_beside(layer)))
