"""A model's shape, read from any of the spellings of a Hugging Face `config.json`."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import xxhash

from kv_messenger import Layout
from kvbaton.errors import StartupError
from kvbaton.models.shard import Shard

FAMILIES = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: dict[str, Any]
    """As transformers' `rope_parameters`, always with `rope_type` and `rope_theta`."""
    max_positions: int
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    dtype: str

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "ModelConfig":
        family = _family(raw)
        _refuse_unsupported(raw)
        heads, hidden_size = _count(raw, "num_attention_heads"), _count(raw, "hidden_size")
        kv_heads = _count(raw, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise StartupError(
                f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly"
            )
        positions = _count(raw, "max_position_embeddings", 2048 if family == "llama" else 32768)
        rope = _rope(raw, positions)
        if rope["rope_type"] == "yarn":
            positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
        attention_bias = family != "qwen2" and bool(raw.get("attention_bias"))
        return cls(
            family=family,
            vocab_size=_count(raw, "vocab_size"),
            hidden_size=hidden_size,
            mlp_size=_count(raw, "intermediate_size"),
            layers=_count(raw, "num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=_count(raw, "head_dim", 128 if family == "qwen3" else hidden_size // heads),
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            rope=rope,
            max_positions=positions,
            tied_embeddings=bool(raw.get("tie_word_embeddings")),
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=attention_bias,
            mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
            qk_norm=family == "qwen3",
            dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
        )

    def page_layout(self, shard: Shard, page_size: int, dtype: str) -> Layout:
        """A pool of one page. Refuses a way of splitting that this model does not allow."""
        tp = shard.tp
        if self.heads % tp or (self.kv_heads % tp and tp % self.kv_heads):
            raise StartupError(
                f"{self.heads} heads and {self.kv_heads} KV heads cannot be split over {tp} ranks"
            )
        heads, replicas = max(1, self.kv_heads // tp), max(1, tp // self.kv_heads)
        return Layout(self.layers, 1, heads, page_size, self.head_dim, dtype, 2, tp, shard.dp, replicas)

    def activation_bytes(self, shard: Shard) -> int:
        """A bound on what a rank holds at once in a forward pass, for each token of its group's step."""
        split = 3 * self.mlp_size + (4 * self.heads + 2 * self.kv_heads) * self.head_dim
        return 2 * (4 * self.hidden_size + split // shard.tp)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(asdict(self), sort_keys=True).encode())


def _family(raw: dict[str, Any]) -> str:
    name = (raw.get("architectures") or [raw.get("model_type")])[0]
    family = FAMILIES.get(name, name)
    if family not in FAMILIES.values():
        raise StartupError(f"config.json: unknown architecture {name!r}; kvbaton runs {', '.join(FAMILIES)}")
    return family


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    """Ignoring any of these would give wrong answers."""
    sliding = raw.get("use_sliding_window") or "sliding_attention" in (raw.get("layer_types") or ())
    rope = raw.get("rope_parameters") or {}
    for what, present in {
        "quantized weights (quantization_config)": raw.get("quantization_config"),
        "sliding-window attention": sliding,
        f"the activation {raw.get('hidden_act')!r}": raw.get("hidden_act", "silu") not in ("silu", "swish"),
        "a partial_rotary_factor": {**raw, **rope}.get("partial_rotary_factor") not in (None, 1),
    }.items():
        if present:
            raise StartupError(f"config.json asks for {what}, which kvbaton does not support")


def _count(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < 1:
        raise StartupError(f"config.json: {key} must be a positive integer, not {value!r}")
    return value


def _rope(raw: dict[str, Any], positions: int) -> dict[str, Any]:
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
