"""The router's flags for images, under vLLM's names."""

import argparse
import json

from kvbaton.models.vision import MAX_EDGE
from kvbaton.router.media import MediaConfig


def add_media_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("images")
    group.add_argument(
        "--allowed-media-domains",
        metavar="HOST",
        nargs="+",
        default=[],
        help="hosts, with a port or without, that images may be fetched from (default: none)",
    )
    group.add_argument(
        "--limit-mm-per-prompt",
        metavar="JSON",
        type=lambda text: _number(text, ("image",), 0, 1024),
        default=MediaConfig.max_num_images,
        help='as {"image": N} (default: %(default)s)',
    )
    group.add_argument(
        "--mm-processor-kwargs",
        metavar="JSON",
        type=lambda text: _number(text, ("size", "longest_edge"), 1, MAX_EDGE),
        help='what images are scaled to, as {"size": {"longest_edge": N}} (default: the checkpoint\'s)',
    )


def read_media_arguments(arguments: argparse.Namespace) -> MediaConfig:
    return MediaConfig(
        arguments.allowed_media_domains, arguments.limit_mm_per_prompt, arguments.mm_processor_kwargs
    )


def _number(text: str, keys: tuple[str, ...], low: int, high: int) -> int:
    value = json.loads(text)
    for key in keys:
        value = value[key] if isinstance(value, dict) and list(value) == [key] else None
    if type(value) is not int or not low <= value <= high:
        raise argparse.ArgumentTypeError(
            f"must set only {'.'.join(keys)}, to an integer from {low} to {high}"
        )
    return value
