"""FP8 as DeepSeek and Qwen publish it, in blocks, and as AutoFP8 and Mistral do, with one scale a tensor."""

from typing import TYPE_CHECKING

from kvbaton.models.quant.scheme import PER_BLOCK, PER_TENSOR, Json, Quantization, choice

if TYPE_CHECKING:
    from kvbaton.models.quant.coded import Coded
    from kvbaton.models.quant.stored import StoredMatrix

KEYS = frozenset(
    {"weight_block_size", "activation_scheme", "ignored_layers", "dequantize", "fmt", "kv_cache_scheme"}
)
SCALES: tuple[str, ...] = ("_scale_inv", "_scale")
"""Despite its name, the first multiplies too."""


def parse(raw: Json) -> Quantization:
    choice(raw, "fmt", "e4m3")
    choice(raw, "activation_scheme", "dynamic", "static")
    has_blocks = choice(raw, "weight_block_size", None, list(PER_BLOCK))
    return Quantization("fp8", "fp8", PER_BLOCK if has_blocks else PER_TENSOR)


def read(matrix: "StoredMatrix", scheme: Quantization, scales: str) -> "Coded":
    return matrix.fp8(scales, scheme.block)
