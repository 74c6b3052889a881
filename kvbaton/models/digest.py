"""The digest of a model's config. Routers compare it with their own, so it is the same in every release."""

import json
from dataclasses import fields, is_dataclass
from typing import Any

import xxhash

from kvbaton.models.quant.scheme import BLOCK_FP8

FIRST_RELEASE_NAMES = {
    "intermediate_size": "mlp_size",
    "num_heads": "heads",
    "num_kv_heads": "kv_heads",
    "moe": "mixture",
    "num_experts": "experts",
    "top_k": "chosen",
    "renormalize": "normalized",
    "scaling_factor": "gain",
    "num_groups": "groups",
    "top_k_groups": "chosen_groups",
    "mla": "latent",
    "q_lora_rank": "query_rank",
    "kv_lora_rank": "rank",
    "qk_nope_head_dim": "plain_dim",
    "qk_rope_head_dim": "rotary_dim",
    "v_head_dim": "value_dim",
    "rope_interleave": "interleaved",
}
ALWAYS_HASHED = {*FIRST_RELEASE_NAMES, "mlp_bias", "qk_norm", "shared_size"}
"""The first release hashed its fields even at their defaults. Later ones count only where they differ."""


def config_digest(config: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(_hashed(config), sort_keys=True).encode())


def _hashed(config: Any) -> dict[str, Any]:
    hashed = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if field.name == "quantization":  # The first release had one format, and a flag for it.
            hashed["fp8"] = value == BLOCK_FP8
            if value in (None, BLOCK_FP8):
                continue
        if field.name in ALWAYS_HASHED or value != field.default:
            key = FIRST_RELEASE_NAMES.get(field.name, field.name)
            hashed[key] = _hashed(value) if is_dataclass(value) else value
    return hashed
