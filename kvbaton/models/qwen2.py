"""Qwen2: Llama, with biases on the queries, keys and values."""

from dataclasses import replace

from kvbaton.models import llama
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_transformer, with_window

KEYS = frozenset({"sliding_window", "max_window_layers", "layer_types"})
ASSUMED: Json = {"qkv_bias": True}
load_layer = llama.load_layer


def parse(raw: Json) -> ModelConfig:
    config = read_transformer(raw, "qwen2", layer_types=["sliding_attention"])
    return with_late_window(replace(config, qkv_bias=True, output_bias=False), raw)


def with_late_window(config: ModelConfig, raw: Json) -> ModelConfig:
    """With `use_sliding_window`, the layers from `max_window_layers` on have one."""
    size = raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None
    first = raw.get("max_window_layers", 28)
    return with_window(config, raw | {"sliding_window": size}, by_default=lambda layer: layer >= first)
