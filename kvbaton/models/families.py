"""Builds one rank's part of a model."""

import torch

from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.llama import Llama
from kvbaton.models.model import Model
from kvbaton.models.weights import DummyWeights, StoredWeights


def load_model(
    checkpoint: Checkpoint, collectives: Collectives, dtype: torch.dtype, device: torch.device, dummy: bool
) -> tuple[Model, int]:
    """The model, and this rank's share of its fingerprint. The shares add up, modulo 2**64, to a number that
    depends on every weight and not on how the model is split."""
    weights = DummyWeights(dtype, device) if dummy else StoredWeights(checkpoint, dtype, device)
    return Llama(checkpoint.config, weights), int(weights.digest, 16) % 2**64
