"""Qwen2: Llama, with biases on the queries, keys and values."""

from dataclasses import replace

from kvbaton.models import llama
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_transformer

load_layer = llama.load_layer


def parse(raw: Json) -> ModelConfig:
    return replace(read_transformer(raw, "qwen2"), qkv_bias=True, output_bias=False)
