"""AWQ in the layout that AutoAWQ calls GEMM. What it did to the activations is already in the weights."""

from typing import TYPE_CHECKING

from kvbaton.models.quant.scheme import Json, Quantization, choice, read_group

if TYPE_CHECKING:
    from kvbaton.models.quant.coded import Coded
    from kvbaton.models.quant.stored import StoredMatrix

KEYS = frozenset(
    {
        "bits",
        "w_bit",
        "group_size",
        "q_group_size",
        "zero_point",
        "version",
        "format",
        "checkpoint_format",
        "method",
        "backend",
        "do_fuse",
        "meta",
        "pack_dtype",
        "lm_head",
        "desc_act",
        "sym",
    }
)
SCALES: tuple[str, ...] = (".scales",)
ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
"""Which of eight outputs a word has, from its lowest bits on."""


def parse(raw: Json) -> Quantization:
    for key in ("bits", "w_bit"):
        choice(raw, key, 4)
    for key in ("version", "format"):
        choice(raw, key, "gemm")
    choice(raw, "pack_dtype", "int32")
    block = read_group(raw, "q_group_size" if "q_group_size" in raw else "group_size")
    return Quantization("awq", "int4", block, has_zeros=True)


def read(matrix: "StoredMatrix", scheme: Quantization, scales: str) -> "Coded":
    codes = matrix.nibbles(".qweight", along="outputs", order=ORDER, transposed=True)
    zeros = matrix.nibbles(".qzeros", scheme.block, along="outputs", order=ORDER, transposed=True)
    return matrix.coded(scheme, codes, matrix.table(scales, scheme.block, transposed=True), zeros)
