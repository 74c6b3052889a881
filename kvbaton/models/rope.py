"""Rotary position angles, with the scalings that extend a model's context."""

import math
from typing import Any

import torch
from torch import Tensor

from kvbaton.kernels import columns


def cos_sin(rope: dict[str, Any], head_dim: int, num_positions: int) -> Tensor:
    """[position, cosines then sines], in float32."""
    frequency = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    kind = rope["rope_type"]
    if kind == "proportional":  # The slowest pairs do not turn at all.
        frequency[int(rope.get("partial_rotary_factor", 1) * head_dim // 2) :] = 0
        frequency /= rope.get("factor", 1)
    elif kind != "default":
        # Each scaling keeps a share of a frequency as it is, and slows the rest by the factor.
        kept: Tensor | float = 0.0
        if kind != "linear":
            kept = _llama3(rope, frequency) if kind == "llama3" else _yarn(rope, head_dim)
        frequency = frequency / rope["factor"] * (1 - kept) + frequency * kept
    angles = torch.arange(num_positions).float()[:, None] * frequency
    return torch.cat([angles.cos(), angles.sin()], 1) * (_yarn_gain(rope) if kind == "yarn" else 1.0)


def grid_columns(section: list[int], head_dim: int) -> Tensor:
    """M-RoPE: for each column of `cos_sin`, the column of the inputs that is added to its position.

    The pairs take frame, row and column in turn. Once row or column has had its section, the frame stands in.
    """
    axes = [pair % 3 if pair // 3 < section[pair % 3] else 0 for pair in range(head_dim // 2)]
    return columns.GRID + torch.tensor(axes * 2)


def _llama3(rope: dict[str, Any], frequency: Tensor) -> Tensor:
    turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return ((turns - low) / (high - low)).clamp(0, 1)


def _yarn(rope: dict[str, Any], head_dim: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low, high = pair_that_makes(rope.get("beta_fast") or 32), pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return 1 - ((torch.arange(head_dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if "attention_factor" in rope:
        return rope["attention_factor"]
    extra = rope.get("attn_factor", 1)  # vLLM's key, which transformers does not have.
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return extra * (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return extra * (1 + growth)
