"""Renders a conversation with the checkpoint's chat template, as transformers does, in jinja2's sandbox."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, NoReturn, get_args

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from kvbaton.core.errors import RequestError, StartupError
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text.tools import ToolChoice

Role = Literal["system", "developer", "user", "assistant", "tool"]
ROLES = get_args(Role)
_OPEN_END = "KVBATON_OPEN_END"
IMAGE_MARK = secrets.token_hex(16)
"""Where an image stands in a message's text. No client can know it."""
Message = Mapping[str, Any]


class ImageInput(NamedTuple):
    source: str | bytes
    """A URL, or the file."""
    low_detail: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    """In OpenAI's shape, with `content` as text and a call's `arguments` as an object."""
    add_generation_prompt: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: ToolChoice | None = None
    """Set if the output is to be taken apart into reasoning, content and calls."""
    reasoning_effort: str | None = None
    images: Sequence[ImageInput] = ()


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, source: str | None = None) -> None:
        """`source` replaces the checkpoint's own."""
        origin = "given with --chat-template" if source else f"in {checkpoint.folder}"
        for_tools = None if source else _find_source(checkpoint, "tool_use")
        self.source = source = source or _find_source(checkpoint, "default") or ""
        self._variables = {**checkpoint.special_tokens, "tools": None, "documents": None}
        self._knows_developer = bool(re.search("""["']developer["']""", source))
        try:
            environment = _environment()
            self._template = self._tool_template = environment.from_string(source) if source else None
            if for_tools and for_tools != source:
                self._tool_template = environment.from_string(for_tools)
            self.variables = {name.name for name in environment.parse(source).find_all(jinja2.nodes.Name)}
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template {origin} is broken at line {error.lineno}: {error.message}"
            ) from error
        self._needs_parts = checkpoint.vision is not None and not self._shows_text()

    def render(self, chat: Conversation) -> str:
        uses_tools = chat.tools or any("tool_calls" in message for message in chat.messages)
        if (template := self._tool_template if uses_tools else self._template) is None:
            raise RequestError(
                "this checkpoint has no chat template; send a plain prompt instead of messages"
            )
        if not chat.messages:
            raise RequestError("messages is empty; send at least one")
        messages = [self._with_known_role(message) for message in chat.messages]
        if chat.continue_final_message:
            if chat.add_generation_prompt:
                raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
            messages[-1] = {**messages[-1], "content": f"{messages[-1]['content'] or ''}{_OPEN_END} "}
        messages = list(map(self._with_parts, messages))
        given: dict[str, Any] = {"messages": messages, "add_generation_prompt": chat.add_generation_prompt}
        if chat.tools:
            given["tools"] = chat.tools
        if taken := given.keys() & chat.template_kwargs.keys():
            raise RequestError(f"{min(taken)} cannot be a template variable; set it in the request itself")
        try:
            text = template.render({**self._variables, **chat.template_kwargs, **given})
            text.encode()  # The variables are the caller's, and may hold lone surrogates.
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template refused these messages: {error}") from error
        return _left_open(text) if chat.continue_final_message else text

    def _shows_text(self) -> bool:
        """Whether it takes content as a string, and not only as parts."""
        messages = [{"role": "user", "content": "probe_text"}]
        with suppress(Exception):
            return bool(
                self._template and "probe_text" in self._template.render(self._variables, messages=messages)
            )
        return False

    def _with_parts(self, message: Message) -> Message:
        """Only where they are needed: Qwen3-VL's template writes a line break after an empty part."""
        content = message.get("content") or ""
        if isinstance(content, str) and (self._needs_parts or IMAGE_MARK in content):
            return {**message, "content": _parts(content)}
        return message

    def _with_known_role(self, message: Message) -> Message:
        if message["role"] not in ROLES:
            raise RequestError(
                f"a message's role must be one of {', '.join(ROLES)}, not {message['role']!r:.40}"
            )
        # OpenAI's newer name for "system". Templates that predate it would drop or mislabel the message.
        if message["role"] == "developer" and not self._knows_developer:
            return {**message, "role": "system"}
        return message


def _parts(content: str) -> list[dict[str, str]]:
    pieces = [each for each in re.split(f"({IMAGE_MARK})", content) if each] or [""]
    return [{"type": "image"} if each == IMAGE_MARK else {"type": "text", "text": each} for each in pieces]


def _left_open(text: str) -> str:
    before, found, after = text.rpartition(_OPEN_END)
    if not found:
        raise RequestError("the chat template leaves out the final message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()  # The template trims its messages.


def _find_source(checkpoint: Checkpoint, name: str) -> str | None:
    source: Any = (
        checkpoint.read_text(f"additional_chat_templates/{name}.jinja")
        or checkpoint.read_text("chat_template.jinja")
        or checkpoint.read_json("tokenizer_config.json").get("chat_template")
        or checkpoint.read_json("chat_template.json").get("chat_template")
    )
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
    if isinstance(source, dict):
        source = source.get(name)
    if not isinstance(source, str | None):
        raise StartupError(
            f"the chat_template in {checkpoint.folder} must be text or a list of named templates"
        )
    return source


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # jinja2's own escapes HTML

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
