"""Renders a conversation with the checkpoint's chat template, as transformers does, in jinja2's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from kvbaton.errors import RequestError, StartupError
from kvbaton.models.checkpoint import Checkpoint

ROLES = ("system", "developer", "user", "assistant")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, str]]
    """Each has a `role` and a `content`, and maybe a `name`."""
    add_generation_prompt: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        source = _find_source(checkpoint)
        self._variables = {**checkpoint.special_tokens, "tools": None, "documents": None}
        self._knows_developer = bool(re.search("""["']developer["']""", source or ""))
        try:
            self._template = _environment().from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template in {checkpoint.folder} is broken at line {error.lineno}: {error.message}"
            ) from error

    def render(self, chat: Chat) -> str:
        if self._template is None:
            raise RequestError(
                "this checkpoint has no chat template; send a plain prompt instead of messages"
            )
        if not chat.messages:
            raise RequestError("messages is empty; send at least one")
        given = {
            "messages": [self._with_known_role(message) for message in chat.messages],
            "add_generation_prompt": chat.add_generation_prompt,
        }
        if taken := given.keys() & chat.template_kwargs.keys():
            raise RequestError(f"{min(taken)} cannot be a template variable; set it in the request itself")
        try:
            text = self._template.render({**self._variables, **chat.template_kwargs, **given})
            text.encode()  # The variables are the caller's, and may hold lone surrogates.
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template refused these messages: {error}") from error
        return text

    def _with_known_role(self, message: Mapping[str, str]) -> Mapping[str, str]:
        if message["role"] not in ROLES:
            raise RequestError(
                f"a message's role must be one of {', '.join(ROLES)}, not {message['role']!r:.40}"
            )
        # OpenAI's newer name for "system". Templates that predate it would drop or mislabel the message.
        if message["role"] == "developer" and not self._knows_developer:
            return {**message, "role": "system"}
        return message


def _find_source(checkpoint: Checkpoint) -> str | None:
    source: Any = (
        checkpoint.read_text("chat_template.jinja")
        or checkpoint.read_json("tokenizer_config.json").get("chat_template")
        or checkpoint.read_json("chat_template.json").get("chat_template")
    )
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
    if isinstance(source, dict):
        source = source.get("default")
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
