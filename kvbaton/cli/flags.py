"""The flags that routers and nodes share."""

import argparse
import math

from kvbaton.cli.vllm_flags import add_needless_arguments
from kvbaton.core.config import port


def seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds, 0 or more, not {text!r}")


def add_process_arguments(parser: argparse.ArgumentParser, http_port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port", type=port, default=http_port, help="for HTTP; 0 picks one (default: %(default)s)"
    )
    parser.add_argument(
        "--drain-timeout",
        metavar="SECONDS",
        type=seconds,
        default=25.0,  # Kubernetes kills after 30.
        help="how long requests may go on after SIGTERM (default: %(default)g)",
    )
    parser.add_argument(
        "--enable-log-requests",
        action=argparse.BooleanOptionalAction,
        help="log a line for each request, without its text",
    )
    add_needless_arguments(parser)
