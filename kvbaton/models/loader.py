"""Loads one rank's part of a model."""

import torch

from kvbaton.core.shard import Shard
from kvbaton.models.checkpoint import Checkpoint, Folder
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.progress import Reported
from kvbaton.models.sources import open_source
from kvbaton.models.transformer import Transformer
from kvbaton.models.weights import Weights


def open_weights(
    folder: Folder, config: ModelConfig, shard: Shard, dtype: torch.dtype, device: torch.device, dummy: bool
) -> Weights:
    return Weights(open_source(folder, dtype, device, dummy), shard, config.fp8, dtype, device, "model.")


def load_model(
    checkpoint: Checkpoint, collectives: Collectives, dtype: torch.dtype, device: torch.device, dummy: bool
) -> tuple[Transformer, int]:
    """The model, and this rank's share of its fingerprint. The shares add up, modulo 2**64, to a number that
    depends on every weight and not on how the model is split."""
    config = checkpoint.config
    config.check_split(collectives.shard)
    source = Reported(open_source(checkpoint, dtype, device, dummy), config.layers)
    root = checkpoint.vision.text_prefix if checkpoint.vision else "model."
    weights = Weights(source, collectives.shard, config.fp8, dtype, device, root)
    return Transformer(config, weights, collectives), int(weights.fingerprint)
