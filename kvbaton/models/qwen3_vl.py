"""Qwen3-VL's text, dense or with experts: Qwen3 and Qwen3-MoE, with other defaults."""

from kvbaton.models import qwen3, qwen3_moe
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, require

KEYS = qwen3_moe.KEYS
ASSUMED = qwen3_moe.ASSUMED
load_layer = qwen3_moe.load_layer
DEFAULTS = {"rope_theta": 500_000, "max_position_embeddings": 128_000, "norm_topk_prob": True}


def parse(raw: Json) -> ModelConfig:
    require(raw, norm_topk_prob=True, use_sliding_window=False)
    return (qwen3_moe if "moe" in str(raw.get("model_type")) else qwen3).parse(DEFAULTS | raw)
