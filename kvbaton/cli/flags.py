"""The flags that routers and nodes share."""

import argparse
import math

from kvbaton.core.config import flag_type, port

NEEDLESS_SWITCHES = (
    "--async-scheduling",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-chunked-prefill",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
    "--trust-remote-code",
)
"""These let a `vllm serve` command run as it is. Each asks for what is so, or allows what never happens."""
seconds = flag_type(float, "a number of seconds, 0 or more", lambda text: 0 <= float(text) < math.inf)


def add_process_arguments(parser: argparse.ArgumentParser, http_port: int) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=port, default=http_port, help="for HTTP; 0 picks one (default: %(default)s)")
    add(
        "--drain-timeout",
        metavar="SECONDS",
        type=seconds,
        default=25.0,  # Kubernetes kills after 30.
        help="how long requests may go on after SIGTERM (default: %(default)g)",
    )
    add(
        "--enable-log-requests",
        action=argparse.BooleanOptionalAction,
        help="log a line for each request, without its text",
    )
    for flag in NEEDLESS_SWITCHES:
        add(flag, action="store_true", help=argparse.SUPPRESS)
