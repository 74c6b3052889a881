"""Every known format of tool calls and of reasoning, by vLLM's names. Detection tries them in this order."""

from kvbaton.text import deepseek, gemma, glm, harmony, mistral
from kvbaton.text.reasoning import THINK_TAGS, ReasoningFormat
from kvbaton.text.tools import HERMES, LLAMA, ToolFormat
from kvbaton.text.xml_arguments import QWEN3_CODER

FORMATS: dict[str, ToolFormat] = {
    "hermes": HERMES,
    "qwen3_coder": QWEN3_CODER,
    "qwen3_xml": QWEN3_CODER,
    "deepseek_v3": deepseek.V3,
    "deepseek_v31": deepseek.V31,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "mistral": mistral.CALLS,
    "openai": harmony.CALLS,
    "gemma4": gemma.CALLS,
    "glm45": glm.CALLS_45,
    "glm47": glm.CALLS_47,
}
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "glm45": glm.REASONING,
    "glm47": glm.REASONING,
    "qwen3": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "deepseek_v3": THINK_TAGS,
    "openai_gptoss": harmony.REASONING,
    "gemma4": gemma.REASONING,
    "mistral": mistral.REASONING,
}
