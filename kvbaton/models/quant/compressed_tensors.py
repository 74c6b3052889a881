"""compressed-tensors, which llm-compressor writes: FP8, and 4-bit integers with 16-bit activations."""

from typing import TYPE_CHECKING

from kvbaton.models.quant.scheme import (
    PER_BLOCK,
    PER_CHANNEL,
    PER_TENSOR,
    Json,
    Quantization,
    choice,
    read_group,
    unsupported,
)

if TYPE_CHECKING:
    from kvbaton.models.quant.coded import Coded
    from kvbaton.models.quant.stored import StoredMatrix

KEYS = frozenset(
    {
        "config_groups",
        "format",
        "ignore",
        "kv_cache_scheme",
        "quantization_status",
        "global_compression_ratio",
        "sparsity_config",
        "transform_config",
        "version",
    }
)
SCALES: tuple[str, ...] = ("_scale",)
FP8_BLOCKS = {"tensor": PER_TENSOR, "channel": PER_CHANNEL, "block": PER_BLOCK}


def parse(raw: Json) -> Quantization:
    if raw.get("transform_config"):
        raise unsupported("a transform_config")
    if (raw.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("a sparsity_config")
    groups = [each for each in (raw.get("config_groups") or {}).values() if each.get("weights")]
    schemes = {_parse_group(each, each.get("format") or raw.get("format")) for each in groups}
    if len(schemes) > 1:
        raise unsupported("config_groups of several schemes")
    if not schemes:  # Only its KV is quantized, so no matrix has scales.
        return Quantization("compressed-tensors", "plain", PER_TENSOR)
    return schemes.pop()


def _parse_group(group: Json, layout: str | None) -> Quantization:
    weights, inputs = group["weights"], group.get("input_activations")
    numbers = [f"{each.get('type', 'int')}{each.get('num_bits', 8)}" for each in (weights, inputs) if each]
    if set(numbers) == {"float8"} and layout in ("float-quantized", "naive-quantized"):
        choice(weights, "symmetric", True)
        block = FP8_BLOCKS[choice(weights, "strategy", *FP8_BLOCKS)]
        if block == PER_BLOCK:
            choice(weights, "block_structure", list(PER_BLOCK), "128x128")
        return Quantization("compressed-tensors", "fp8", block)
    if numbers != ["int4"] or layout != "pack-quantized":
        raise unsupported(
            f"{' weights and '.join(numbers)} {'activations' if inputs else 'weights'} as {layout}"
        )
    choice(weights, "actorder", False, "weight", "static")
    block = read_group(weights) if choice(weights, "strategy", "group", "channel") == "group" else PER_CHANNEL
    return Quantization("compressed-tensors", "int4", block, has_zeros=not weights.get("symmetric", True))


def read(matrix: "StoredMatrix", scheme: Quantization, scales: str) -> "Coded":
    if scheme.kind == "fp8":
        return matrix.fp8(scales, scheme.block)
    codes = matrix.nibbles("_packed", along="inputs")
    zeros = matrix.nibbles("_zero_point", scheme.block, along="outputs") if scheme.has_zeros else None
    return matrix.coded(scheme, codes, matrix.table(scales, scheme.block), zeros)
