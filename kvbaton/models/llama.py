"""Llama: layers of GQA with RoPE and a gated MLP, each behind an RMS norm."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_transformer

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

KEYS = frozenset({"mlp_bias"})
ASSUMED: Json = {}


def parse(raw: Json) -> ModelConfig:
    config = read_transformer(raw, "llama", default_positions=2048)
    return replace(config, mlp_bias=bool(raw.get("mlp_bias")))


def load_layer(blocks: "Blocks") -> "Layer":
    return blocks.pre_norm(blocks.gqa(), blocks.mlp())
