"""Reads the fields of `config.json` that families share, and refuses what kvbaton cannot run."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from kvbaton.core.errors import StartupError
from kvbaton.models.config import ModelConfig, WindowConfig
from kvbaton.models.quant.registry import parse_quantization

Json = dict[str, Any]
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "proportional": (),
}


def read_transformer(
    raw: Json,
    family: str,
    default_positions: int = 32768,
    default_head_dim: int | None = None,
    *,
    layer_types: Collection[str] = (),
    rotary_share: float | None = None,
) -> ModelConfig:
    """A dense model with GQA, in which a family then replaces what is its own. It says which `layer_types` it
    has besides full attention, and its default `partial_rotary_factor` if it has that key."""
    _refuse_unsupported(raw, layer_types)
    num_heads = read_count(raw, "num_attention_heads")
    hidden_size = read_count(raw, "hidden_size")
    max_positions = read_count(raw, "max_position_embeddings", default_positions)
    rope = read_rope(raw, max_positions)
    share = rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) or rotary_share or 1
    if share != 1:
        if not (rotary_share or rope["rope_type"] == "proportional"):
            raise _unsupported("a partial_rotary_factor")
        if not 0 < share < 1:
            raise StartupError(f"config.json: partial_rotary_factor must be from 0 to 1, not {share!r}")
        rope["partial_rotary_factor"] = share
    if rope["rope_type"] == "yarn":
        max_positions = max(max_positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return ModelConfig(
        family=family,
        vocab_size=read_count(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_count(raw, "intermediate_size"),
        layers=read_count(raw, "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=read_count(raw, "num_key_value_heads", num_heads),
        head_dim=read_count(raw, "head_dim", default_head_dim or hidden_size // num_heads),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope=rope,
        max_positions=max_positions,
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
        quantization=parse_quantization(raw.get("quantization_config")),
        qkv_bias=bool(raw.get("attention_bias")),
        output_bias=bool(raw.get("attention_bias")),
    )


def find_layers(raw: Json, kind: str, num_layers: int, by_default: Callable[[int], bool]) -> tuple[int, ...]:
    """Those of that kind, by `layer_types` if there is such a list."""
    if not (types := raw.get("layer_types")):
        return tuple(filter(by_default, range(num_layers)))
    if len(types) != num_layers:
        raise StartupError(f"config.json: layer_types has {len(types)} entries, for {num_layers} layers")
    return tuple(layer for layer, each in enumerate(types) if each == kind)


def with_window(config: ModelConfig, raw: Json, by_default: Callable[[int], bool], **own: Any) -> ModelConfig:
    """`own` has the fields of `WindowConfig` in which those layers differ from the others."""
    has_size = raw.get("sliding_window") is not None
    layers = find_layers(
        raw, "sliding_attention", config.layers, lambda layer: has_size and by_default(layer)
    )
    if not layers:
        return config
    size = read_count(raw, "sliding_window", least=2)
    window = WindowConfig(layers, size, config.num_kv_heads, config.head_dim, config.rope)
    return replace(config, window=replace(window, **own))


def read_count(raw: Json, key: str, default: int | None = None, least: int = 1) -> int:
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < least:
        raise StartupError(f"config.json: {key} must be an integer of at least {least}, not {value!r}")
    return value


def require(raw: Json, **supported: object) -> None:
    """Each of these keys is absent, or has the only value that kvbaton implements."""
    for key, value in supported.items():
        if raw.get(key, value) != value:
            raise _unsupported(f"{key} = {raw[key]!r}")


def _refuse_unsupported(raw: Json, layer_types: Collection[str]) -> None:
    """Ignoring any of these would give wrong answers."""
    for key in ("compression_config", "quantization"):
        if raw.get(key):
            raise _unsupported(f"quantized weights that are described by {key}")
    for kind in raw.get("layer_types") or ["sliding_attention"] * bool(raw.get("use_sliding_window")):
        if kind not in ("full_attention", *layer_types):
            raise _unsupported(f"layers of the type {kind!r:.60} in this architecture")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _unsupported(f"the activation {raw['hidden_act']!r}")


def _unsupported(what: str) -> StartupError:
    return StartupError(f"config.json asks for {what}, which kvbaton does not support")


def read_rope(raw: Json, max_positions: int) -> Json:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope: Json = {key: value for key, value in given.items() if value is not None}
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    rope["rope_theta"] = float(rope["rope_theta"] if "rope_theta" in rope else raw.get("rope_theta") or 10000)
    if kind not in ROPE_KEYS:
        raise StartupError(f"config.json: unknown rope_type {kind!r}; kvbaton has {', '.join(ROPE_KEYS)}")
    if missing := [key for key in ROPE_KEYS[kind] if key not in rope]:
        raise StartupError(f"config.json: rope_type {kind!r} needs {', '.join(missing)}")
    for key in (*ROPE_KEYS[kind], "attn_factor"):
        if not isinstance(rope.get(key, 1), int | float):
            raise StartupError(f"config.json: {key} must be a number, not {rope[key]!r}")
    if kind in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", max_positions)
    return rope
