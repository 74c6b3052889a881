"""The formats that kvbaton reads. A new one is a file in this package, and a line in `FORMATS`.

The router reads these files too, so they import no torch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from kvbaton.core.config import QUANTIZATIONS
from kvbaton.core.errors import StartupError
from kvbaton.models.quant import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from kvbaton.models.quant.scheme import BLOCK_FP8, Json, Quantization, unsupported

if TYPE_CHECKING:
    from kvbaton.models.quant.coded import Coded
    from kvbaton.models.quant.stored import StoredMatrix


class Format(Protocol):
    KEYS: frozenset[str]
    """Those of `quantization_config` that it reads, or that say nothing of what the weights are."""
    SCALES: tuple[str, ...]
    """The suffixes that a matrix's scales may have. A matrix without them is not quantized."""

    def parse(self, raw: Json) -> Quantization: ...

    def read(self, matrix: "StoredMatrix", scheme: Quantization, scales: str) -> "Coded": ...


FORMATS: dict[str, Format] = {
    "fp8": fp8,
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
    "awq": awq,
    "gptq": gptq,
}
"""By `quant_method`."""
OWN_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Some quantizers write their config only there."""


def method_of(raw: Json) -> str:
    return str(raw.get("quant_method") or ("modelopt" if modelopt.algorithm(raw) else None)).lower()


def parse_quantization(raw: Json | None) -> Quantization | None:
    """From a `quantization_config`."""
    if not raw:
        return None
    if (method := method_of(raw)) not in FORMATS:
        raise unsupported(f"quant_method = {raw.get('quant_method')!r}")
    return FORMATS[method].parse(raw)


def find_quantization(
    configured: Quantization | None, read_json: Callable[[str], Json], flag: str | None = None
) -> Quantization | None:
    """What `config.json` says, or else a quantizer's own file, or else `--quantization`."""
    found = configured
    for file, method in OWN_FILES.items():
        raw = read_json(file)
        # Beside any config, ModelOpt's file may show that some of the weights are in yet another format.
        if modelopt.algorithm(raw) if method == "modelopt" else raw and not found:
            try:
                own = parse_quantization({"quant_method": method} | raw)
            except StartupError as error:
                raise StartupError(f"{file} says that {error}") from error
            found = found or own
    if not flag:
        return found
    if not found and "fp8" in QUANTIZATIONS[flag]:
        return replace(BLOCK_FP8, at_load=True)
    if not found or not {found.method, found.kind} & set(QUANTIZATIONS[flag]):
        actual = (
            f"is quantized with {found.method}" if found else "is not quantized, and only fp8 is done at load"
        )
        raise StartupError(f"--quantization {flag}: the checkpoint {actual}; leave the flag out")
    return found
