"""Mistral and Ministral: Llama, where some or all layers may attend only within a window."""

from kvbaton.models import llama
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_transformer, with_window

KEYS = frozenset({"sliding_window", "layer_types"})
ASSUMED: Json = {}
load_layer = llama.load_layer


def parse(raw: Json) -> ModelConfig:
    raw = {"sliding_window": 4096} | raw
    config = read_transformer(raw, "mistral", default_positions=131072, layer_types=["sliding_attention"])
    return with_window(config, raw, by_default=lambda layer: True)
