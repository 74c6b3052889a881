"""Reads and checks a PEFT LoRA adapter. No torch, so that the router can."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

from kvbaton.core.errors import StartupError
from kvbaton.models.checkpoint import Folder
from kvbaton.models.config import ModelConfig

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config"),
)
PLAIN_STARTS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""Other ways to start an adapter, such as PiSSA, also rewrite the model under it."""
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?((?:language_model\.model|model(?:\.text_model|\.language_model)?)\."
    r"(layers\.\d+\.\w+\.\w+))\.lora_([AB])\.weight"
)


@dataclass(frozen=True)
class Term:
    """What an adapter adds to a projection: scale * B A x. A and B are as safetensors reads them."""

    a: dict[str, Any]
    b: dict[str, Any]
    scale: float


def projections(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """(outputs, inputs) of all that an adapter may change: GQA, and MLPs without experts."""
    hidden = config.hidden_size
    found: dict[str, tuple[int, int]] = {}
    for layer in range(config.layers):
        prefix = f"model.layers.{layer}"
        if not config.mla and (shape := config.attention.get(config.kv_place(layer)[0])):
            found |= {
                f"{prefix}.self_attn.{name}": (size, hidden) for name, size in config.qkv_sizes(layer).items()
            }
            found[f"{prefix}.self_attn.o_proj"] = (hidden, shape.num_heads * shape.head_dim)
        if config.has_mlp(layer):
            inner = config.mlp_size(layer)
            mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
            found |= {f"{prefix}.mlp.{name}_proj": sizes for name, sizes in mlp.items()}
    return found


def read_adapter(name: str, model: ModelConfig, max_rank: int) -> tuple[dict[str, Term], str]:
    """From a folder or the hub: its terms by projection, and a digest of them. Raises StartupError."""
    folder = Folder(name, weights=True, kind="adapter_")
    shapes = projections(model)
    config = folder.read_json(CONFIG)
    _refuse_unsupported(config)
    pairs: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
    for key, tensor in _read_tensors(folder.folder / WEIGHTS, 4 * max_rank * sum(map(sum, shapes.values()))):
        match = _TENSOR.fullmatch(key)
        if not match or f"model.{match[2]}" not in shapes:
            raise StartupError(
                f"the adapter has {key:.200}, but only the projections of this model's "
                "grouped attention and dense MLPs can be adapted"
            )
        pairs.setdefault((f"model.{match[2]}", match[1]), {})[match[3]] = tensor
    if not pairs:
        raise StartupError(f"{WEIGHTS} has no tensors")
    terms = {}
    digest = hashlib.sha256()
    for (projection, module), pair in sorted(pairs.items()):
        if len(pair) < 2:
            raise StartupError(f"the adapter has only one of lora_A and lora_B for {projection}")
        a, b = pair["A"], pair["B"]
        outputs, inputs = shapes[projection]
        rank = next(iter(a["shape"]), 0)
        if not rank or (a["shape"], b["shape"]) != ([rank, inputs], [outputs, rank]):
            raise StartupError(
                f"the adapter is for another model: {projection} is {outputs} x {inputs} here, "
                f"and its terms are {b['shape']} and {a['shape']}"
            )
        if rank > max_rank:
            raise StartupError(f"the adapter has rank {rank}, above --max-lora-rank {max_rank}")
        if odd := {a["dtype"], b["dtype"]} - DTYPES.keys():
            raise StartupError(f"the adapter's {projection} is {odd.pop()}; use one of {', '.join(DTYPES)}")
        scale = _scale(config, module, rank)
        terms[projection] = Term(a, b, scale)
        digest.update(f"{projection} {rank} {a['dtype']} {b['dtype']} {scale}".encode())
        digest.update(a["data"])
        digest.update(b["data"])
    return terms, digest.hexdigest()


def _read_tensors(path: Path, max_bytes: int) -> list[tuple[str, dict[str, Any]]]:
    try:
        size = path.stat().st_size
        if size > max_bytes + (16 << 20):
            raise StartupError(f"{WEIGHTS} has {size} bytes, more than any adapter within --max-lora-rank")
        return safetensors.deserialize(path.read_bytes())
    except FileNotFoundError as error:
        raise StartupError(f"the adapter has no {WEIGHTS}; save it with safe_serialization=True") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"{WEIGHTS} is cut short or damaged ({error})") from error


def _refuse_unsupported(config: dict[str, Any]) -> None:
    """Ignoring any of these would give wrong answers."""
    refused = [key for key in UNSUPPORTED if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        refused.append("peft_type")
    if str(config.get("init_lora_weights")).lower() not in PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        key = refused[0]
        raise StartupError(f"{CONFIG}: {key} = {config[key]!r:.80} is not supported; use plain LoRA")


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    try:
        special = (config.get("alpha_pattern") or {}).items()
        alphas = [alpha for pattern, alpha in special if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        alpha = float(alphas[0] if alphas else config["lora_alpha"])
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"{CONFIG}: lora_alpha or alpha_pattern is missing or not valid") from error
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
