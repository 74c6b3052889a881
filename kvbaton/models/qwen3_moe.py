"""Qwen3-MoE: Qwen3's attention, and experts that a softmax chooses."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.kernels.shapes import MoeConfig
from kvbaton.models import qwen3
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_count, read_transformer
from kvbaton.models.config_keys import words

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

EXPERT_KEYS = words("""
    decoder_sparse_step mlp_only_layers num_experts num_local_experts num_experts_per_tok
    moe_intermediate_size norm_topk_prob
""")
KEYS = qwen3.KEYS | EXPERT_KEYS
ASSUMED = qwen3.ASSUMED | {"shared_expert_intermediate_size": 0}


def parse(raw: Json) -> ModelConfig:
    config = read_transformer(raw, "qwen3_moe")
    return replace(config, qk_norm=True, moe=read_experts(raw, config.layers))


def read_experts(raw: Json, num_layers: int) -> MoeConfig:
    step = read_count(raw, "decoder_sparse_step", 1)
    dense_layers = raw.get("mlp_only_layers") or ()
    return MoeConfig(
        layers=tuple(index for index in range(step - 1, num_layers, step) if index not in dense_layers),
        num_experts=read_count(raw, "num_experts", raw.get("num_local_experts")),
        top_k=read_count(raw, "num_experts_per_tok"),
        expert_size=read_count(raw, "moe_intermediate_size"),
        renormalize=bool(raw.get("norm_topk_prob")),
    )


def load_layer(blocks: "Blocks") -> "Layer":
    return blocks.pre_norm(blocks.gqa(), blocks.moe() if blocks.is_sparse else blocks.mlp())
