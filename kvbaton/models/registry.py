"""The model families that kvbaton runs. A new one is a file in this package, and a line in `FAMILIES`.

The router reads these files too, so they import no torch. A language model's file has the members of
`TextFamily`. A vision-language model's file has a class `Family`, which is a `Vision`.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from kvbaton.core.errors import StartupError
from kvbaton.models.vision import ReadJson, Vision, read_processor

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.config import ModelConfig
    from kvbaton.models.layers import Layer

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    architecture: str
    module: str
    has_vision: bool = False


WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Models whose language model can be served by itself, with its type if their `text_config` names none."""
INHERITED = ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
"""What a language model takes from the top of `config.json`."""

_QWEN_VISION = "kvbaton.models.qwen_vision"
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
    "qwen3_vl_text": Entry("Qwen3VLTextModel", "kvbaton.models.qwen3_vl"),
    "qwen3_vl_moe_text": Entry("Qwen3VLMoeTextModel", "kvbaton.models.qwen3_vl"),
    "qwen3_vl": Entry("Qwen3VLForConditionalGeneration", _QWEN_VISION, has_vision=True),
    "qwen3_vl_moe": Entry("Qwen3VLMoeForConditionalGeneration", _QWEN_VISION, has_vision=True),
    "qwen3_5": Entry("Qwen3_5ForConditionalGeneration", _QWEN_VISION, has_vision=True),
    "qwen3_5_moe": Entry("Qwen3_5MoeForConditionalGeneration", _QWEN_VISION, has_vision=True),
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


def find_vision(read_json: ReadJson) -> Vision | None:
    """None if only text is served."""
    raw = read_json("config.json")
    entry = FAMILIES.get(model_type := str(raw.get("model_type")))
    if not (entry and entry.has_vision):
        return None
    if model_type in WRAPPERS:
        if raw.get("language_model_only") or not raw.get("vision_config"):
            return None
        if not read_processor(read_json):
            log.warning("the checkpoint has no preprocessor_config.json, so it takes no images")
            return None
    return importlib.import_module(entry.module).Family(read_json)
