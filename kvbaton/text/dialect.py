"""How a model reasons and calls tools. It is found by rendering an example conversation with its template.

What a template cannot show (the tools, or earlier calls and their results) is written into the messages.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvbaton.core.errors import RequestError, StartupError
from kvbaton.core.sampling import Constraint
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text.chat import ChatTemplate, Conversation, Message
from kvbaton.text.output_grammar import GrammarWriter
from kvbaton.text.output_parser import OutputForm, Thinking
from kvbaton.text.tokenizer import Tokenizer
from kvbaton.text.tools import FORMATS, HERMES, LLAMA, MARKERS, NO_PARAMETERS, THINK, THINK_END, ToolChoice

REASONING_PARSERS = ("qwen3", "deepseek_r1", "deepseek_v3")
"""vLLM's names. All three reason between the same tags, and the prompt says whether that has begun."""
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "probe_text",
        "parameters": {"type": "object", "properties": {}},
    },
}
_PROBE_USER = {"role": "user", "content": "a"}
_PROBE_CALL = ("probe", {"probe_key": "x"})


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
        self._tokenizer = tokenizer
        self._config = config
        self._marker_ids = tokenizer.added_ids(MARKERS)
        self.reasons = config.reasoning_parser in REASONING_PARSERS or (
            config.reasoning_parser == "auto" and any(tag in template.source for tag in (THINK, THINK_END))
        )
        self._shows_tools = "probe_text" in self._try([_PROBE_USER])
        self._needs_parameters = not self._try([_PROBE_USER], {"type": "function", "function": {"name": "a"}})
        self._call_style, shown = self._find_call_style()
        self.format_name = config.tool_call_parser
        if self.format_name == "auto":
            calls = {name: each.write([_PROBE_CALL]).removesuffix(each.end) for name, each in FORMATS.items()}
            found = [name for name, call in calls.items() if _squeezed(call) in shown]
            self.format_name = found[0] if found else "none" if shown or self._shows_tools else "hermes"
        self._format = FORMATS.get(self.format_name)
        if config.enable_auto_tool_choice and not self._format:
            raise StartupError(
                "--enable-auto-tool-choice needs the model's format of tool calls, and the chat template "
                "shows no known one; name it with --tool-call-parser"
            )

    def render(self, chat: Conversation) -> str:
        messages = self._with_calls(chat.messages)
        tools = chat.tools
        if tools and messages and not self._shows_tools:
            messages = self._with_tools(messages, tools)
            tools = ()
        elif self._needs_parameters:
            tools = [{**tool, "function": {"parameters": NO_PARAMETERS} | tool["function"]} for tool in tools]
        variables = {**self._config.template_kwargs, **self._effort(chat.reasoning_effort)}
        variables.update(chat.template_kwargs)
        return self._template.render(replace(chat, messages=messages, tools=tools, template_kwargs=variables))

    def plan(
        self, chat: Conversation, prompt: Sequence[int], choice: ToolChoice, content: Constraint | None
    ) -> tuple[OutputForm | None, str | None]:
        """How to parse the output, unless it is plain text, and a grammar to use in place of `content`."""
        if choice.tools and not (self._format or choice.required):
            raise RequestError(
                "this model's format of tool calls is not known; set tool_choice to required or to a "
                "function, or start the router with --tool-call-parser"
            )
        format = (self._format or LLAMA) if choice.tools else None
        held = choice.required or choice.narrowed or any(tool.strict for tool in choice.tools)
        thinking = self._thinking(chat, prompt)
        if thinking == "maybe" and (content or choice.required) and self._config.reasoning_parser == "auto":
            thinking = "no"  # As in vLLM without the flag: the asked-for form starts at once.
        if not format and thinking == "no":
            return None, None
        form = OutputForm(thinking, format, choice, self._marker_ids.values())
        return form, GrammarWriter(form, self._marker_ids).write(content) if content or held else None

    def _thinking(self, chat: Conversation, prompt: Sequence[int]) -> Thinking:
        if not self.reasons:
            return "no"
        end = b"".join(map(self._tokenizer.piece, prompt[-16:])).decode(errors="ignore").rstrip()
        begun = chat.messages[-1]["content"] if chat.continue_final_message else ""
        if end.endswith(THINK) or begun.rfind(THINK) > begun.rfind(THINK_END):
            return "begun"
        return "no" if begun or end.endswith(THINK_END) else "maybe"

    def _effort(self, effort: str | None) -> dict[str, Any]:
        known = self._template.variables
        if effort is None or (effort == "none" and not self.reasons):
            return {}
        if "reasoning_effort" in known:
            return {"reasoning_effort": effort}
        if effort == "none" and (switches := known & {"enable_thinking", "thinking"}):
            return dict.fromkeys(switches, False)
        raise RequestError(f"this model's chat template has no reasoning_effort {effort!r:.40}; leave it out")

    def _find_call_style(self) -> tuple[tuple[bool, str | None] | None, str]:
        """Templates differ in whether a call's arguments are JSON text, and in what no content is."""
        name, arguments = _PROBE_CALL
        call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": arguments}}
        for style in itertools.product((False, True), ("", None)):
            called = _in_style({"role": "assistant", "content": "", "tool_calls": [call]}, *style)
            result = {"role": "tool", "tool_call_id": call["id"], "content": "b"}
            text = self._try([_PROBE_USER, called, result])
            if "probe_key" in text and "'probe_key'" not in text:  # The second is Python's spelling.
                return style, _squeezed(text)
        return None, ""

    def _try(self, messages: list[Message], tool: Mapping[str, Any] = _PROBE_TOOL) -> str:
        try:
            return self._template.render(Conversation(messages, tools=[tool]))
        except RequestError:
            return ""

    def _with_calls(self, messages: Sequence[Message]) -> list[Message]:
        if self._call_style:
            return [_in_style(each, *self._call_style) if "tool_calls" in each else each for each in messages]
        written: list[Message] = []
        for role, run in itertools.groupby(messages, lambda message: message["role"]):
            if role == "tool":
                results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
                written.append({"role": "user", "content": "\n".join(results)})
            else:
                written += map(self._with_calls_as_text, run)
        return written

    def _with_calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        text = "\n".join(filter(None, [message["content"], (self._format or HERMES).write(calls)]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}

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


def _in_style(message: Message, as_text: bool, no_content: str | None) -> Message:
    calls = message["tool_calls"]
    if as_text:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [
            call | {"function": call["function"] | {"arguments": text}}
            for call, text in zip(calls, texts, strict=True)
        ]
    # A template that looks for calls only where there is no content would otherwise drop them.
    return {**message, "content": message["content"] if no_content == "" else None, "tool_calls": calls}


def _squeezed(text: str) -> str:
    return "".join(text.split())
