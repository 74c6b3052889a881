"""The flags that `kvbaton router` and `kvbaton serve` share, under vLLM's names."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import msgspec

from kvbaton.cli.flags import add_process_arguments, seconds
from kvbaton.core.config import API_KEY_VARIABLE, port, positive, whole
from kvbaton.core.errors import RequestError
from kvbaton.models.vision import SizeLimits
from kvbaton.router.api.cors import Cors
from kvbaton.router.api.schema import parse_object
from kvbaton.router.limits import MIN_QUEUE, QUEUED_PER_SEQUENCE, Limits
from kvbaton.router.media import MediaConfig
from kvbaton.router.routing.policy import POLICIES
from kvbaton.text.formats import FORMATS, REASONING_FORMATS

GRPC_PORT = 50051


def add_front_door_arguments(parser: argparse.ArgumentParser) -> None:
    add_process_arguments(parser, 8000)
    add = parser.add_argument
    add("--grpc-port", type=port, help=f"0 picks one (default: {GRPC_PORT}, if it is free)")
    add("--served-model-name", metavar="NAME", nargs="+", help="what clients call the model (default: MODEL)")
    add(
        "--policy",
        type=lambda text: text.replace("_", "-"),
        choices=POLICIES,
        default=POLICIES[0],
        help="how nodes are chosen (default: %(default)s)",
    )
    text = "with auto, nodes change between prefiller and decoder as the load does (default: %(default)s)"
    add("--roles", choices=("fixed", "auto"), default="fixed", help=text)
    add(
        "--ignore-request-fields",
        metavar="NAME",
        nargs="+",
        default=[],
        help="unknown fields of requests and messages to pass over, which would otherwise get a 400",
    )
    add("--seed", metavar="N", type=whole, help="makes the seeds of requests without one repeatable")
    add("--root-path", metavar="PATH", default="", help="the prefix that a proxy puts before every route")

    add = parser.add_argument_group("browsers (CORS)").add_argument
    for flag, usual, text in (
        ("--allowed-origins", Cors.origins, "sites whose pages may call the API (default: none)"),
        ("--allowed-methods", Cors.methods, "(default: all)"),
        ("--allowed-headers", Cors.headers, "(default: all)"),
    ):
        add(flag, metavar="LIST", type=_words, default=usual, help=f'as ["a", "b"] or a,b; {text}')
    add("--allow-credentials", action="store_true", help="those pages may send cookies")

    add = parser.add_argument_group("chats").add_argument
    add(
        "--chat-template", metavar="FILE", type=_template, help="a Jinja template in place of the model's own"
    )
    add(
        "--default-chat-template-kwargs",
        metavar="JSON",
        type=_variables,
        default={},
        help="the template's variables, where a request does not set them",
    )
    for flag, names, what in (
        ("--tool-call-parser", FORMATS, "how the model writes tool calls"),
        ("--reasoning-parser", REASONING_FORMATS, "how the model marks its reasoning"),
    ):
        add(
            flag,
            type=lambda text: text.replace("-", "_"),
            choices=["auto", "none", *names],
            default="auto",
            help=f"{what} (default: auto, as the chat template shows)",
        )
    add(
        "--enable-auto-tool-choice",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="refuse to start if the format of tool calls is not known; when it is, they are always on",
    )

    add = parser.add_argument_group("images").add_argument
    add(
        "--allowed-media-domains",
        metavar="HOST",
        nargs="+",
        default=[],
        help="hosts, with a port or without, that images may be fetched from (default: none)",
    )
    add(
        "--limit-mm-per-prompt",
        metavar="JSON",
        type=_image_limit,
        default=MediaConfig.max_num_images,
        help='as {"image": N} (default: %(default)s)',
    )
    add(
        "--mm-processor-kwargs",
        metavar="JSON",
        type=_size_limits,
        help='what images are scaled to, as {"size": {"longest_edge": N}}, or for Qwen as '
        '{"min_pixels": N, "max_pixels": N} (default: the checkpoint\'s)',
    )

    add = parser.add_argument_group("access").add_argument
    add("--api-key", metavar="KEY", nargs="+", help=f"clients must send one (default: ${API_KEY_VARIABLE})")
    add(
        "--admin-key",
        metavar="KEY",
        help="admin routes want it (default: $KVBATON_ADMIN_KEY, or they are off)",
    )
    add("--ssl-certfile", metavar="PEM", type=Path, help="serve both ports over TLS")
    add("--ssl-keyfile", metavar="PEM", type=Path, help="(default: the certificate's file)")

    add = parser.add_argument_group("limits").add_argument
    add(
        "--max-queued-requests",
        metavar="N",
        type=positive,
        help="prompts that may wait for a first token "
        f"(default: {QUEUED_PER_SEQUENCE} times the decoders' --max-num-seqs, and at least {MIN_QUEUE})",
    )
    for flag, default, text in (
        ("--queue-timeout", Limits.queue_timeout, "how long a prompt with no token may make no progress"),
        ("--resume-timeout", Limits.resume_timeout, "how long a request may wait for another decoder"),
    ):
        add(flag, metavar="SECONDS", type=seconds, default=default, help=f"{text} (default: {default:g})")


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


def _words(text: str) -> list[str]:
    if not text.lstrip().startswith("["):
        return text.replace(",", " ").split()
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        raise argparse.ArgumentTypeError(f'must be a list such as ["a", "b"], not {text!r}') from None


def _variables(text: str) -> dict[str, Any]:
    try:
        return parse_object(text.encode(errors="replace"), "it")
    except RequestError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _image_limit(text: str) -> int:
    """vLLM's older form is `image=2,video=0`. Video and audio are refused whatever their limits."""
    if re.fullmatch(r"\w+=[0-9]+(,\w+=[0-9]+)*", text):
        given = {kind: int(count) for kind, count in re.findall(r"(\w+)=([0-9]+)", text)}
    else:
        given = _variables(text)
    given = {kind: count for kind, count in given.items() if kind not in ("video", "audio")}
    count = given.pop("image", MediaConfig.max_num_images)
    if given or type(count) is not int or not 0 <= count <= 1024:
        raise argparse.ArgumentTypeError("must set only image, to an integer from 0 to 1024")
    return count


def _size_limits(text: str) -> SizeLimits:
    """What range they may have is for the model's family to say."""
    given = _variables(text)
    size = given.pop("size", {})
    names = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    if isinstance(size, dict) and given.keys() <= names.keys() and size.keys() <= set(names.values()):
        size |= {names[key]: value for key, value in given.items()}
        if all(type(value) is int and value > 0 for value in size.values()):
            return SizeLimits(**size)
    raise argparse.ArgumentTypeError(
        "must set only size.shortest_edge, size.longest_edge, min_pixels or max_pixels, to positive integers"
    )
