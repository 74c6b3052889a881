"""What lets a command line of `vllm serve` run as it is: its other spellings, and its needless flags."""

import argparse
from collections.abc import Mapping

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
"""Each asks for what is so anyway, or allows what never happens."""


def add_needless_arguments(parser: argparse.ArgumentParser) -> None:
    for flag in NEEDLESS_SWITCHES:
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)


def respell(argv: list[str], flags: Mapping[str, argparse.Action]) -> list[str]:
    """Underscores in flags become hyphens, and `--model NAME` the MODEL that the command takes."""
    takes_model = "model" in flags and not flags["model"].option_strings
    end = argv.index("--") if "--" in argv else len(argv)
    words: list[str] = []
    for word in argv[:end]:
        flag, equals, value = word.partition("=")
        if takes_model and flag == "--model" and equals:
            words += [flag, value]
        elif flag.startswith("--") and (name := flag[2:].replace("_", "-")) in flags:
            words.append(f"--{name}{equals}{value}")
        else:
            words.append(word)
    if takes_model and "--model" in words[:-1]:
        place = words.index("--model")
        words = [words[place + 1], *words[:place], *words[place + 2 :]]
    return words + argv[end:]
