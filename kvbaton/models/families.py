"""Builds one rank's part of a model."""

import torch

from kvbaton.core.shard import Shard
from kvbaton.models import deepseek_v3, llama, qwen3_moe
from kvbaton.models.checkpoint import Checkpoint, Folder
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.sources import Dummies, Files, Nested, Pickle, Source
from kvbaton.models.transformer import Family, Transformer
from kvbaton.models.weights import Weights

LAYERS: dict[str, Family] = {
    "llama": llama.layer,
    "qwen2": llama.layer,
    "qwen3": llama.layer,
    "qwen3_moe": qwen3_moe.layer,
    "deepseek_v3": deepseek_v3.layer,
}


def open_weights(
    folder: Folder,
    config: ModelConfig,
    shard: Shard,
    dtype: torch.dtype,
    device: torch.device,
    dummy: bool,
    prefix: str = "",
) -> Weights:
    source: Source = (
        Dummies(dtype, device) if dummy else (Pickle if folder.pickled else Files)(folder, device)
    )
    return Weights(Nested(source, prefix) if prefix else source, shard, config.fp8, dtype, device)


def load_model(
    checkpoint: Checkpoint, collectives: Collectives, dtype: torch.dtype, device: torch.device, dummy: bool
) -> tuple[Transformer, int]:
    """The model, and this rank's share of its fingerprint. The shares add up, modulo 2**64, to a number that
    depends on every weight and not on how the model is split."""
    config = checkpoint.config
    config.check_split(collectives.shard)
    prefix = checkpoint.vision.text_prefix if checkpoint.vision else ""
    weights = open_weights(checkpoint, config, collectives.shard, dtype, device, dummy, prefix)
    return Transformer(LAYERS[config.family], config, weights, collectives), int(weights.fingerprint)
