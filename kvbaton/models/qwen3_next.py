"""Qwen3-Next: three layers of Gated DeltaNet for each of gated attention, and a gated shared expert."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.core.errors import StartupError
from kvbaton.kernels.shapes import DeltaNetConfig
from kvbaton.models import qwen3_moe
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, find_layers, read_count, read_transformer, require
from kvbaton.models.config_keys import words

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

KEYS = qwen3_moe.EXPERT_KEYS | words("""
    layer_types full_attention_interval linear_num_key_heads linear_num_value_heads linear_key_head_dim
    linear_value_head_dim linear_conv_kernel_dim shared_expert_intermediate_size attn_output_gate
    num_nextn_predict_layers mtp_num_hidden_layers
""")
ASSUMED: Json = {"mamba_ssm_dtype": "float32", "mtp_use_dedicated_embeddings": False}


def parse(raw: Json) -> ModelConfig:
    return with_experts(read_hybrid(raw, "qwen3_next"), raw)


def read_hybrid(raw: Json, family: str) -> ModelConfig:
    require(raw, attn_output_gate=True)
    config = read_transformer(
        raw, family, default_head_dim=256, layer_types=["linear_attention"], rotary_share=0.25
    )
    period = read_count(raw, "full_attention_interval", 4)
    layers = find_layers(
        raw, "linear_attention", config.layers, by_default=lambda layer: (layer + 1) % period != 0
    )
    num_key_heads = read_count(raw, "linear_num_key_heads", 16)
    group, rest = divmod(read_count(raw, "linear_num_value_heads", 32), num_key_heads)
    if rest:
        raise StartupError("config.json: linear_num_value_heads must be a multiple of linear_num_key_heads")
    delta_net = DeltaNetConfig(
        layers=layers,
        num_key_heads=num_key_heads,
        group=group,
        key_dim=read_count(raw, "linear_key_head_dim", 128),
        value_dim=read_count(raw, "linear_value_head_dim", 128),
        conv_width=read_count(raw, "linear_conv_kernel_dim", 4, least=2),
    )
    return replace(
        config, qk_norm=True, attention_gates=True, norm_offset=1.0, delta_net=delta_net if layers else None
    )


def with_experts(config: ModelConfig, raw: Json) -> ModelConfig:
    moe = qwen3_moe.read_experts({"norm_topk_prob": True} | raw, config.layers)
    return replace(config, moe=replace(moe, shared_size=read_count(raw, "shared_expert_intermediate_size")))


def load_layer(blocks: "Blocks", by_head: bool = True) -> "Layer":
    attention = blocks.delta_net(by_head=by_head) if blocks.is_recurrent else blocks.gqa()
    if not blocks.is_sparse:
        return blocks.pre_norm(attention, blocks.mlp())
    return blocks.pre_norm(
        attention, blocks.moe(shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate")
    )
