"""How a model reasons and calls tools. It is found by rendering an example conversation with its template.

Tools that a template cannot show are written into the messages.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvbaton.core.errors import RequestError, StartupError
from kvbaton.core.sampling import Constraint
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text import harmony
from kvbaton.text.chat import ChatTemplate, Conversation, Message
from kvbaton.text.formats import FORMATS, REASONING_FORMATS
from kvbaton.text.history import PROBE_CALL, PROBE_USER, History
from kvbaton.text.output_grammar import GrammarWriter
from kvbaton.text.output_parser import OutputForm
from kvbaton.text.reasoning import THINK_TAGS, ReasoningFormat, Thinking
from kvbaton.text.tokenizer import Tokenizer
from kvbaton.text.tools import HERMES, LLAMA, MARKERS, NO_PARAMETERS, ToolChoice

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_PROBE_FUNCTION = {
    "name": "probe",
    "description": "probe_text",
    "parameters": {"type": "object", "properties": {}},
}
_FUNCTION_DEFAULTS = {"description": "", "parameters": NO_PARAMETERS}
_SWITCHES = {"enable_thinking", "thinking"}


@dataclass(frozen=True)
class DialectConfig:
    chat_template: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    enable_auto_tool_choice: bool = False


class Dialect:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, config: DialectConfig) -> None:
        self._template = template = ChatTemplate(checkpoint, config.chat_template)
        self.tokenizer_config = checkpoint.read_json("tokenizer_config.json") | checkpoint.special_tokens
        self.tokenizer_config["chat_template"] = template.source or None
        self._tokenizer = tokenizer
        self._config = config
        self._shows_tools = "probe_text" in self._try([PROBE_USER])
        self._needed = {
            key: default
            for key, default in _FUNCTION_DEFAULTS.items()
            if not self._try(
                [PROBE_USER], {name: each for name, each in _PROBE_FUNCTION.items() if name != key}
            )
        }
        """What the template reads of every function."""
        self._history = History(self._try)
        self.format_name = (
            config.tool_call_parser if config.tool_call_parser != "auto" else self._find_format()
        )
        format = FORMATS.get(self.format_name)
        self._format = format and format.variant(self._history.example, tokenizer.added_ids(format.markers))
        found = self._find_reasoning()
        self.reasoning = found or THINK_TAGS
        # Harmony's calls cannot be read without its channels.
        self.reasons = bool(found) and (config.reasoning_parser != "none" or format == harmony.CALLS)
        self._efforts = self.reasoning.efforts or [
            effort for effort in EFFORTS if self._try([PROBE_USER], reasoning_effort=effort)
        ]
        markers = self.reasoning.markers if self.reasons else ()
        self.reasoning_ids = list(tokenizer.added_ids(markers).values())
        """They tell reasoning from the answer in a text that is not taken apart."""
        self._marker_ids = tokenizer.added_ids([*MARKERS, *markers, *(format.markers if format else ())])
        self.stop_ids = set(tokenizer.added_ids(format.stops if format else ()).values())
        self.stop_ids -= checkpoint.eos_token_ids
        if config.enable_auto_tool_choice and not self._format:
            raise StartupError(
                "--enable-auto-tool-choice needs the model's format of tool calls, and the chat template "
                "shows no known one; name it with --tool-call-parser"
            )

    def render(self, chat: Conversation) -> str:
        messages = list(chat.messages)
        tools = chat.tools
        if tools and messages and not self._shows_tools:
            messages = self._with_tools(messages, tools)
            tools = ()
        elif self._needed:
            tools = [{**tool, "function": self._completed(tool["function"])} for tool in tools]
        variables = {**self._config.template_kwargs, **self._effort(chat.reasoning_effort)}
        variables.update(chat.template_kwargs)
        chat = replace(chat, messages=messages, tools=tools, template_kwargs=variables)
        text = self._history.render(chat, self._format or HERMES, self._template.render)
        if chat.reasoning_effort == "none" and chat.add_generation_prompt:
            text += self.reasoning.closing(text, has_tools=bool(chat.tools))
        return text

    def plan(
        self, chat: Conversation, prompt: Sequence[int], choice: ToolChoice, content: Constraint | None
    ) -> tuple[OutputForm | None, str | None]:
        """How to parse the output, unless it is plain text, and a grammar to use in place of `content`."""
        if choice.tools and not (self._format or choice.required):
            raise RequestError(
                "this model's format of tool calls is not known; set tool_choice to required or to a "
                "function, or start the router with --tool-call-parser"
            )
        reasoning = self.reasoning if self.reasons else THINK_TAGS
        format = (self._format or LLAMA) if choice.tools else None
        thinking = self._thinking(chat, prompt)
        is_optional = thinking == "maybe" and reasoning == THINK_TAGS
        if is_optional and (content or choice.required) and self._config.reasoning_parser == "auto":
            thinking = "no"  # As in vLLM without the flag: the asked-for form starts at once.
        lead = "" if content or chat.continue_final_message else reasoning.lead
        if not (format or lead) and thinking == "no":
            return None, None
        form = OutputForm.of(thinking, format, choice, list(self._marker_ids.values()), reasoning)
        form = replace(form, lead=lead)
        writer = GrammarWriter(form, choice, self._marker_ids)
        return form, writer.write(content) if content or choice.is_held else None

    def _find_format(self) -> str:
        example = self._history.example
        calls = {
            name: each.sign or each.write([PROBE_CALL]).removesuffix(each.end)
            for name, each in FORMATS.items()
        }
        found = [name for name, call in calls.items() if call in example]  # GLM's two differ only in spaces.
        found += [name for name, call in calls.items() if _squeezed(call) in _squeezed(example)]
        return found[0] if found else "none" if example or self._shows_tools else "hermes"

    def _find_reasoning(self) -> ReasoningFormat | None:
        """By the flag, the template, or else the tokenizer. Harmony's calls and reasoning go together."""
        named = REASONING_FORMATS.get(self._config.reasoning_parser)
        is_harmony = self._format == harmony.CALLS
        if named and self._format and (named == harmony.REASONING) != is_harmony:
            raise StartupError(
                f"--reasoning-parser {self._config.reasoning_parser} does not go with calls in the format "
                f"{self.format_name}; openai_gptoss and --tool-call-parser openai go only with each other"
            )
        if named or is_harmony:
            return named or harmony.REASONING
        known = [each for each in REASONING_FORMATS.values() if each != harmony.REASONING or not self._format]
        found = [each for each in known if each.is_in(self._template.source)]
        found += [each for each in known if each.markers and self._has_tokens(each.markers)]
        return found[0] if found else None

    def _has_tokens(self, markers: Sequence[str]) -> bool:
        return len(self._tokenizer.added_ids(markers)) == len(markers)

    def _thinking(self, chat: Conversation, prompt: Sequence[int]) -> Thinking:
        if not self.reasons:
            return "no"
        end = b"".join(map(self._tokenizer.piece, prompt[-40:])).decode(errors="ignore").rstrip()
        return self.reasoning.state(end, chat.messages[-1]["content"] if chat.continue_final_message else "")

    def _effort(self, effort: str | None) -> dict[str, Any]:
        """A template with no levels may still have a switch. One with few levels gets the nearest."""
        known = self._template.variables
        if effort is None or (effort == "none" and not self.reasons):
            return {}
        has_levels = "reasoning_effort" in known
        if effort not in EFFORTS and (self.reasoning.efforts or not has_levels):
            raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.40}")
        switches = dict.fromkeys(known & _SWITCHES, effort != "none")
        if not has_levels:
            return switches
        levels = [each for each in self._efforts if each != "none"]
        if effort in self._efforts or effort not in EFFORTS or not levels:
            return {"reasoning_effort": effort}
        nearest = min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
        return {"reasoning_effort": nearest, **switches}

    def _completed(self, function: Mapping[str, Any]) -> dict[str, Any]:
        return {**function, **{key: each for key, each in self._needed.items() if function.get(key) is None}}

    def _try(
        self, messages: list[Message], function: Mapping[str, Any] = _PROBE_FUNCTION, **variables: str
    ) -> str:
        tools = [{"type": "function", "function": function}]
        try:
            return self._template.render(Conversation(messages, template_kwargs=variables, tools=tools))
        except RequestError:
            return ""

    def _with_tools(self, messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = (self._format or LLAMA).write([("FUNCTION_NAME", {"PARAMETER": "VALUE"})])
        text = (
            f"You can call these functions, whose parameters are given as JSON schemas:\n{listed}\n\n"
            f"When one is needed, write the call in exactly this form:\n{example}"
        )
        first, *rest = messages
        if first["role"] in ("system", "developer"):
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
        return [{"role": "system", "content": text}, *messages]


def _squeezed(text: str) -> str:
    return "".join(text.split())
