"""GLM-4.5 to 4.7: GQA that turns half of each head, and DeepSeek-V3's experts."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.models import deepseek_v3
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_transformer

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

KEYS = deepseek_v3.EXPERT_KEYS | {"use_qk_norm"}
ASSUMED: Json = {}
DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.0,
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "n_shared_experts"), 1),
}


def parse(raw: Json) -> ModelConfig:
    raw = DEFAULTS | raw
    config = read_transformer(raw, "glm4_moe", 131072, rotary_share=0.5)
    moe = deepseek_v3.read_experts(raw, config.layers)
    return replace(config, output_bias=False, qk_norm=bool(raw.get("use_qk_norm")), moe=moe)


def load_layer(blocks: "Blocks") -> "Layer":
    return blocks.pre_norm(blocks.gqa(), blocks.moe(score_bias=True) if blocks.is_sparse else blocks.mlp())
