"""Reads the fields of a `config.json` that have several spellings, and refuses what kvbaton cannot run."""

from typing import Any

from kvbaton.core.errors import StartupError

FAMILIES = {
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "DeepseekV3ForCausalLM": "deepseek_v3",
}
FP8_BLOCK = 128
"""An FP8 matrix has a scale for each square of this size."""
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


def read_family(raw: dict[str, Any]) -> str:
    name = (raw.get("architectures") or [raw.get("model_type")])[0]
    family = FAMILIES.get(name, name)
    if family not in FAMILIES.values():
        raise StartupError(f"config.json: unknown architecture {name!r}; kvbaton runs {', '.join(FAMILIES)}")
    return family


def refuse_unsupported(raw: dict[str, Any], family: str) -> None:
    """Ignoring any of these would give wrong answers."""
    sliding = raw.get("use_sliding_window") or "sliding_attention" in (raw.get("layer_types") or ())
    rope = raw.get("rope_parameters") or {}
    quantization = raw.get("quantization_config") or {}
    block_fp8 = {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK] * 2, "activation_scheme": "dynamic"}
    fixed = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "attention_bias": False,
    }
    for what, present in {
        "quantized weights other than FP8 in blocks of 128 x 128 (quantization_config)": quantization
        and any(quantization.get(key) != value for key, value in block_fp8.items()),
        **{
            f"{key} = {raw.get(key)!r}": family == "deepseek_v3" and raw.get(key, value) != value
            for key, value in fixed.items()
        },
        "sliding-window attention": sliding,
        f"the activation {raw.get('hidden_act')!r}": raw.get("hidden_act", "silu") not in ("silu", "swish"),
        "a partial_rotary_factor": {**raw, **rope}.get("partial_rotary_factor") not in (None, 1),
    }.items():
        if present:
            raise StartupError(f"config.json asks for {what}, which kvbaton does not support")


def read_count(raw: dict[str, Any], key: str, default: int | None = None, least: int = 1) -> int:
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < least:
        raise StartupError(f"config.json: {key} must be an integer of at least {least}, not {value!r}")
    return value


def read_rope(raw: dict[str, Any], positions: int) -> dict[str, Any]:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    kind = rope["rope_type"] = rope.get("rope_type", rope.pop("type", "default"))
    rope["rope_theta"] = float(rope.get("rope_theta", raw.get("rope_theta") or 10000))
    if kind not in ROPE_KEYS:
        raise StartupError(f"config.json: unknown rope_type {kind!r}; kvbaton has {', '.join(ROPE_KEYS)}")
    if missing := [key for key in ROPE_KEYS[kind] if key not in rope]:
        raise StartupError(f"config.json: rope_type {kind!r} needs {', '.join(missing)}")
    if kind in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", positions)
    return rope
