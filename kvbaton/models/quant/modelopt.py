"""FP8 as NVIDIA's Model Optimizer exports it."""

from typing import TYPE_CHECKING

from kvbaton.models.quant.scheme import (
    PER_BLOCK,
    PER_CHANNEL,
    PER_TENSOR,
    Json,
    Quantization,
    choice,
    unsupported,
)

if TYPE_CHECKING:
    from kvbaton.models.quant.coded import Coded
    from kvbaton.models.quant.stored import StoredMatrix

KEYS = frozenset(
    {
        "quant_algo",
        "quantization",
        "producer",
        "config_groups",
        "ignore",
        "kv_cache_scheme",
        "kv_cache_quant_algo",
        "exclude_modules",
        "group_size",
    }
)
SCALES: tuple[str, ...] = ("_scale",)
BLOCKS = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_CHANNEL, "FP8_PB_WO": PER_BLOCK}


def algorithm(raw: Json) -> str | None:
    """Its own file nests what `config.json` has at the top."""
    return _settings(raw).get("quant_algo")


def parse(raw: Json) -> Quantization:
    if not (block := BLOCKS.get(str(algorithm(raw)).upper())):
        raise unsupported(f"ModelOpt's {algorithm(raw)!r}")
    if block == PER_BLOCK:
        choice(_settings(raw), "group_size", PER_BLOCK[0])
    return Quantization("modelopt", "fp8", block)


def read(matrix: "StoredMatrix", scheme: Quantization, scales: str) -> "Coded":
    return matrix.fp8(scales, scheme.block)


def _settings(raw: Json) -> Json:
    return raw["quantization"] if isinstance(raw.get("quantization"), dict) else raw
