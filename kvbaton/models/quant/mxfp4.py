"""MXFP4 as gpt-oss ships its experts: 4-bit floats, of which each 32 share an exponent."""

from typing import TYPE_CHECKING

from kvbaton.kernels.shapes import MXFP4_GROUP
from kvbaton.models.quant.scheme import Json, Quantization

if TYPE_CHECKING:
    from kvbaton.models.quant.coded import Coded
    from kvbaton.models.quant.stored import StoredMatrix

KEYS = frozenset({"dequantize"})
SCALES: tuple[str, ...] = ("_scales",)


def parse(raw: Json) -> Quantization:
    return Quantization("mxfp4", "mxfp4", (1, MXFP4_GROUP))


def read(matrix: "StoredMatrix", scheme: Quantization, scales: str) -> "Coded":
    codes = matrix.nibbles_in_runs("_blocks", MXFP4_GROUP)
    return matrix.coded(scheme, codes, matrix.table(scales, scheme.block, "uint8"))
