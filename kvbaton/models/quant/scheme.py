"""What a checkpoint's config says of its quantization, in the same terms for every format."""

from dataclasses import dataclass
from typing import Any, Literal

from kvbaton.core.errors import StartupError
from kvbaton.kernels.shapes import FP8_BLOCK

Json = dict[str, Any]
Kind = Literal["plain", "fp8", "int4", "mxfp4"]
Block = tuple[int, int]
"""How many outputs and inputs share a scale. Zero means all of them."""
PER_TENSOR, PER_CHANNEL, PER_BLOCK = (0, 0), (1, 0), (FP8_BLOCK, FP8_BLOCK)


@dataclass(frozen=True)
class Quantization:
    """Which projections it applies to shows in the tensors themselves."""

    method: str
    """Its key in `FORMATS`."""
    kind: Kind
    block: Block
    has_zeros: bool = False
    """Without them, the zero of a 4-bit integer is 8."""
    lowers_zeros: bool = False
    """As the first version of GPTQ's format does, by one."""
    at_load: bool = False
    """The checkpoint is not quantized, and its weights are as they are read."""


BLOCK_FP8 = Quantization("fp8", "fp8", PER_BLOCK)


def unsupported(what: str) -> StartupError:
    return StartupError(
        f"the checkpoint is quantized with {what:.200}, which kvbaton does not support; "
        "docs/quantization.md lists what it does"
    )


def choice(raw: Json, key: str, *supported: Any) -> Any:
    """The value of a key, which is the first of those supported if it is absent."""
    value = supported[0] if raw.get(key) is None else raw[key]
    if (folded := value.lower() if isinstance(value, str) else value) not in supported:
        raise unsupported(f"{key} = {value!r}")
    return folded


def read_group(raw: Json, key: str = "group_size") -> Block:
    """Of 4-bit integers."""
    size = raw.get(key, 128)
    if size == -1:
        return PER_CHANNEL
    if not isinstance(size, int) or size <= 0 or size % 32:
        raise unsupported(f"{key} = {size!r}")
    return 1, size
