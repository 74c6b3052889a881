"""The model families that kvbaton runs. A new one is a file in this package, and a line in `FAMILIES`.

The router reads these files too, so they import no torch. A language model's file has the members of
`TextFamily`. A vision-language model's file has a class `Family`, which is a `Vision`.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from kvbaton.core.errors import StartupError
from kvbaton.models.vision import Vision

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.config import ModelConfig
    from kvbaton.models.layers import Layer


class Entry(NamedTuple):
    architecture: str
    module: str
    has_vision: bool = False


WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Models of which only the language model is served, with its type if their `text_config` names none."""
INHERITED = ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
"""What a language model takes from the top of `config.json`."""


FAMILIES = {
    "llama": Entry("LlamaForCausalLM", "kvbaton.models.llama"),
    "qwen2": Entry("Qwen2ForCausalLM", "kvbaton.models.qwen2"),
    "qwen3": Entry("Qwen3ForCausalLM", "kvbaton.models.qwen3"),
    "qwen3_moe": Entry("Qwen3MoeForCausalLM", "kvbaton.models.qwen3_moe"),
    "deepseek_v3": Entry("DeepseekV3ForCausalLM", "kvbaton.models.deepseek_v3"),
    "glm4_moe": Entry("Glm4MoeForCausalLM", "kvbaton.models.glm4_moe"),
    "mistral": Entry("MistralForCausalLM", "kvbaton.models.mistral"),
    "ministral": Entry("MinistralForCausalLM", "kvbaton.models.mistral"),
    "mixtral": Entry("MixtralForCausalLM", "kvbaton.models.mixtral"),
    "gpt_oss": Entry("GptOssForCausalLM", "kvbaton.models.gpt_oss"),
    "gemma3_text": Entry("Gemma3ForCausalLM", "kvbaton.models.gemma3"),
    "gemma4_text": Entry("Gemma4ForCausalLM", "kvbaton.models.gemma4"),
    "qwen3_next": Entry("Qwen3NextForCausalLM", "kvbaton.models.qwen3_next"),
    "qwen3_5_text": Entry("Qwen3_5ForCausalLM", "kvbaton.models.qwen3_5"),
    "qwen3_5_moe_text": Entry("Qwen3_5MoeForCausalLM", "kvbaton.models.qwen3_5"),
    "idefics3": Entry("Idefics3ForConditionalGeneration", "kvbaton.models.smolvlm", has_vision=True),
}
"""By the `model_type` of `config.json`."""


class TextFamily(Protocol):
    KEYS: frozenset[str]
    """The keys of `config.json` that it reads, beyond those that all families do."""
    ASSUMED: dict[str, Any]
    """Keys that it does not read, with the values that say what it does anyway."""

    def parse(self, raw: dict[str, Any]) -> "ModelConfig": ...

    def load_layer(self, blocks: "Blocks") -> "Layer": ...


def find_family(name: str) -> TextFamily:
    """By its architecture or its `model_type`."""
    for model_type, entry in FAMILIES.items():
        if name in (model_type, entry.architecture) and not entry.has_vision:
            return importlib.import_module(entry.module)
    known = ", ".join(entry.architecture for entry in FAMILIES.values())
    raise StartupError(f"config.json: unknown architecture {name!r}; kvbaton has {known}")


def language_config(raw: dict[str, Any]) -> dict[str, Any]:
    """A whole `config.json`, or its language model's part."""
    if not (model_type := WRAPPERS.get(str(raw.get("model_type")))) or "text_config" not in raw:
        return raw
    inherited = {key: raw[key] for key in INHERITED if raw.get(key) is not None}
    return {"model_type": model_type} | raw["text_config"] | inherited | {"architectures": None}


def find_vision(read_json: Callable[[str], dict[str, Any]]) -> Vision | None:
    entry = FAMILIES.get(str(read_json("config.json").get("model_type")))
    return importlib.import_module(entry.module).Family(read_json) if entry and entry.has_vision else None
