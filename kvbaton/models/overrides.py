"""What flags change about a checkpoint's files: where they come from, and what they say."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from kvbaton.core.config import NodeConfig

Json = dict[str, Any]
ROPE_NAMES = ("rope_scaling", "rope_parameters")
"""transformers 4 and 5 keep the same thing under these."""


@dataclass(frozen=True, kw_only=True)
class Overrides:
    download_dir: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    config: Json = field(default_factory=dict)
    quantization: str | None = None
    generation_config: str = "auto"
    generation: Json = field(default_factory=dict)
    logprobs_mode: str | None = None

    @classmethod
    def of(cls, settings: NodeConfig) -> Self:
        config = json.loads(settings.hf_overrides or "{}")
        if settings.rope_scaling:
            config["rope_scaling"] = json.loads(settings.rope_scaling)
        if settings.rope_theta:
            config["rope_theta"] = settings.rope_theta
        if settings.language_model_only:
            config["language_model_only"] = True
        return cls(
            download_dir=settings.download_dir,
            tokenizer=settings.tokenizer,
            tokenizer_revision=settings.tokenizer_revision,
            config=config,
            quantization=settings.quantization,
            generation_config=settings.generation_config,
            generation=json.loads(settings.override_generation_config or "{}"),
            logprobs_mode=settings.logprobs_mode,
        )


def override_config(raw: Json, changes: Json) -> Json:
    """As in vLLM, a key's value is replaced whole, unless it is the config of a part of the model."""
    changed = raw | changes
    for part in ("text_config", "vision_config"):
        if isinstance(raw.get(part), dict) and isinstance(changes.get(part), dict):
            changed[part] = override_config(raw[part], changes[part])
    if changes.keys() & {*ROPE_NAMES, "rope_theta"}:
        changed |= _rope(raw, changes)
    return changed


def key_names(config: Json) -> set[str]:
    """At any depth."""
    return set(config).union(*(key_names(value) for value in config.values() if isinstance(value, dict)))


def _rope(raw: Json, changes: Json) -> Json:
    """A change wins whichever spelling the file has, and a new scaling keeps the file's theta."""
    old = _scaling(raw)
    new = _scaling(changes) if changes.keys() & ROPE_NAMES else old
    thetas = [each.get("rope_theta") for each in (changes, new, old, raw)]
    theta = next((each for each in thetas if each is not None), None)
    return {"rope_scaling": None, "rope_parameters": new | {"rope_theta": theta}, "rope_theta": theta}


def _scaling(config: Json) -> Json:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}
