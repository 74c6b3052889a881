"""The router's flags for chat templates, tool calls and reasoning, under vLLM's names."""

import argparse
import json
from pathlib import Path
from typing import Any

from kvbaton.core.errors import RequestError
from kvbaton.router.api.schema import parse_object
from kvbaton.text.dialect import REASONING_PARSERS, DialectConfig
from kvbaton.text.tools import FORMATS


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("chats")
    group.add_argument(
        "--chat-template", metavar="FILE", type=_template, help="a Jinja template in place of the model's own"
    )
    group.add_argument(
        "--default-chat-template-kwargs",
        metavar="JSON",
        type=_variables,
        default={},
        help="the template's variables, where a request does not set them",
    )
    for flag, names, what in (
        ("--tool-call-parser", FORMATS, "how the model writes tool calls"),
        ("--reasoning-parser", REASONING_PARSERS, "how the model marks its reasoning"),
    ):
        group.add_argument(
            flag,
            type=lambda text: text.replace("-", "_"),
            choices=["auto", "none", *names],
            default="auto",
            help=f"{what} (default: auto, as the chat template shows)",
        )
    group.add_argument(
        "--enable-auto-tool-choice",
        action="store_true",
        help="refuse to start if the format of tool calls is not known; when it is, they are always on",
    )


def read_chat_arguments(arguments: argparse.Namespace) -> DialectConfig:
    return DialectConfig(
        chat_template=arguments.chat_template,
        template_kwargs=arguments.default_chat_template_kwargs,
        tool_call_parser=arguments.tool_call_parser,
        reasoning_parser=arguments.reasoning_parser,
        enable_auto_tool_choice=arguments.enable_auto_tool_choice,
    )


def _template(text: str) -> str:
    if "{{" in text or "{%" in text:  # vLLM also takes the template itself.
        return text
    try:
        data = Path(text).expanduser().read_bytes()
        source = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from None
    if not source.strip():
        raise argparse.ArgumentTypeError(f"{text} is empty")
    return source


def _variables(text: str) -> dict[str, Any]:
    try:
        return parse_object(text.encode(errors="replace"), "it")
    except RequestError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
