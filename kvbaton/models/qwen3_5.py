"""Qwen3.5's text, dense or with experts: Qwen3-Next, with DeltaNet's projections stored apart."""

from typing import TYPE_CHECKING

from kvbaton.models import qwen3_next
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, require

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

KEYS = qwen3_next.KEYS
ASSUMED = qwen3_next.ASSUMED


def parse(raw: Json) -> ModelConfig:
    if "moe" not in str(raw.get("model_type")):
        return qwen3_next.read_hybrid(raw, "qwen3_5_text")
    require(raw, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    config = qwen3_next.read_hybrid({"intermediate_size": 1} | raw, "qwen3_5_moe_text")
    return qwen3_next.with_experts(config, raw)


def load_layer(blocks: "Blocks") -> "Layer":
    return qwen3_next.load_layer(blocks, by_head=False)
