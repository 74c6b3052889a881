"""Loads one rank's part of a model."""

import torch

from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.progress import Reported
from kvbaton.models.sources import Source, open_source
from kvbaton.models.transformer import Transformer
from kvbaton.models.weights import Weights, find_root


def load_model(
    checkpoint: Checkpoint, collectives: Collectives, dtype: torch.dtype, device: torch.device, dummy: bool
) -> tuple[Transformer, int]:
    """The model, and this rank's share of its fingerprint. The shares add up, modulo 2**64, to a number that
    depends on every weight and not on how the model is split."""
    return read_model(checkpoint, open_source(checkpoint, dtype, device, dummy), collectives, dtype, device)


def read_model(
    checkpoint: Checkpoint, source: Source, collectives: Collectives, dtype: torch.dtype, device: torch.device
) -> tuple[Transformer, int]:
    """As `load_model`, with the tensors of `source`."""
    config = checkpoint.config
    config.check_split(collectives.shard)
    reported = Reported(source, config.layers)
    weights = Weights(reported, collectives.shard, config.quantization, dtype, device, find_root(source))
    return Transformer(config, weights, collectives), int(weights.fingerprint)
