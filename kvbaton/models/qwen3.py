"""Qwen3: Llama, with a norm on each head's query and key."""

from dataclasses import replace

from kvbaton.models import llama, qwen2
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_transformer

KEYS = qwen2.KEYS
ASSUMED: Json = {"qkv_bias": False, "use_qk_norm": True}
load_layer = llama.load_layer


def parse(raw: Json) -> ModelConfig:
    config = read_transformer(raw, "qwen3", default_head_dim=128, layer_types=["sliding_attention"])
    return qwen2.with_late_window(replace(config, qk_norm=True), raw)
