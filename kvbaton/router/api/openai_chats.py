"""The conversation in a request's body: its messages, its tools, and which of those may be called."""

import re
from typing import Any

from kvbaton.core.errors import RequestError
from kvbaton.router.api.fields import Fields, parse_object
from kvbaton.text.chat import IMAGE_MARK, Conversation, ImageInput, Message
from kvbaton.text.tools import NO_PARAMETERS, Tool, ToolChoice

MAX_TOOLS = 512
_NAME = re.compile(r'[^\s<>"\\\x00-\x1f\x7f]{1,128}')
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""The types of a part that is text, and where each has it."""


def read_chat(fields: Fields) -> tuple[Conversation, ToolChoice]:
    messages = fields.require("messages", list)
    described = fields.take("tools", list, default=[])
    if len(described) > MAX_TOOLS:
        raise RequestError(f"tools has {len(described)} functions; the limit is {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for tool in (_tool(Fields(each, f"tools[{i}]")) for i, each in enumerate(described)):
        if tools.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"tools has two functions named {tool.name!r}; give each its own name")
    choice = _choice(fields, tools)
    continued = fields.flag("continue_final_message")
    images: list[ImageInput] = []
    chat = Conversation(
        [_message(Fields(message, f"messages[{i}]"), images) for i, message in enumerate(messages)],
        fields.flag("add_generation_prompt", not continued),
        fields.take("chat_template_kwargs", dict, default={}),
        continue_final_message=continued,
        tools=described if choice.tools else (),
        reasoning_effort=fields.take("reasoning_effort", str),
        images=images,
    )
    return chat, choice


def _function(fields: Fields) -> Fields:
    if (kind := fields.take("type", str, default="function")) != "function":
        raise RequestError(f"{fields.name('type')} must be function, not {kind!r:.40}")
    function = fields.nested("function")
    fields.finish("cache_control", "index")
    return function


def _tool(fields: Fields) -> Tool:
    function = _function(fields)
    if not _NAME.fullmatch(name := function.require("name", str)):
        raise RequestError(
            f"{function.name('name')} must be 1 to 128 characters with no spaces, quotes or angle brackets"
        )
    # The template gets the whole description, so no other field is ignored.
    return Tool(name, function.take("parameters", dict) or NO_PARAMETERS, function.flag("strict"))


def _choice(fields: Fields, tools: dict[str, Tool]) -> ToolChoice:
    def named(reference: Fields) -> Tool:
        if (name := _function(reference).require("name", str)) not in tools:
            raise RequestError(f"tool_choice names the function {name!r:.80}, which is not among the tools")
        return tools[name]

    mode, parallel = (
        fields.take("tool_choice", str, dict, default="auto"),
        fields.flag("parallel_tool_calls", True),
    )
    allowed = tools
    if isinstance(mode, dict):
        if mode.get("type") != "allowed_tools":
            return ToolChoice([named(Fields(mode, "tool_choice"))], required=True, parallel=False, named=True)
        subset = Fields(mode, "tool_choice").nested("allowed_tools")
        references = [Fields(each, subset.name("tools[]")) for each in subset.require("tools", list)]
        mode, allowed = subset.require("mode", str), {tool.name: tool for tool in map(named, references)}
    if mode not in ("none", "auto", "required"):
        raise RequestError(f"tool_choice must be none, auto, required or a function, not {mode!r:.40}")
    if mode == "required" and not allowed:
        raise RequestError("tool_choice is required, but there are no tools; give at least one")
    if mode == "none" or not allowed:
        return ToolChoice()
    return ToolChoice(
        list(allowed.values()), mode == "required", parallel, narrowed=len(allowed) < len(tools)
    )


def _message(fields: Fields, images: list[ImageInput]) -> Message:
    """Adds its images to `images`."""
    message: dict[str, Any] = {"role": (role := fields.require("role", str))}
    if role == "assistant":
        content = fields.take("content", str, list, default="")
        older, newer = fields.take("reasoning_content", str), fields.take("reasoning", str)
        if reasoning := older or newer:
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls := fields.take("tool_calls", list):
            message["tool_calls"] = [
                _call(Fields(call, fields.name(f"tool_calls[{i}]"))) for i, call in enumerate(calls)
            ]
    else:
        content = fields.require("content", str, list)
    for key in ("name", "tool_call_id") if role == "tool" else ("name",):
        if key in fields:
            message[key] = fields.take(key, str)
    # These come back when a client appends an earlier response's message as it is.
    fields.finish("annotations", "parsed", neutral={"tool_calls": ([],), "reasoning_content": ("",)})
    if isinstance(content, list):
        typed = ({"type": "text", "text": part} if isinstance(part, str) else part for part in content)
        parts = (Fields(part, fields.name(f"content[{i}]")) for i, part in enumerate(typed))
        texts = [_part(part, images) for part in parts]
        content = ("" if IMAGE_MARK in texts else "\n").join(texts)  # As vLLM joins them.
    return message | {"content": content}


def _call(fields: Fields) -> dict[str, Any]:
    call = {"id": fields.take("id", str, default=""), "type": "function"}
    function = _function(fields)
    name, arguments = function.require("name", str), function.take("arguments", str, dict, default={})
    if isinstance(arguments, str):
        arguments = parse_object(arguments.strip().encode() or b"{}", function.name("arguments"))
    function.finish("parsed_arguments")
    return call | {"function": {"name": name, "arguments": arguments}}


def _part(part: Fields, images: list[ImageInput]) -> str:
    if (kind := part.require("type", str)) not in (*_TEXT_KEYS, "image_url"):
        raise RequestError(f"{part.name('type')} is {kind!r:.40}, but only text and image_url are taken")
    if kind in _TEXT_KEYS:
        text = part.require(_TEXT_KEYS[kind], str)
    else:
        given = part.require("image_url", dict, str)
        image = Fields(given if isinstance(given, dict) else {"url": given}, part.name("image_url"))
        if (detail := image.take("detail", str, default="auto")) not in ("auto", "low", "high"):
            raise RequestError(f"{image.name('detail')} must be auto, low or high, not {detail!r:.40}")
        images.append(ImageInput(image.require("url", str), detail == "low"))
        image.finish()
        text = IMAGE_MARK
    part.finish("cache_control")
    return text
