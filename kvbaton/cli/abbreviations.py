"""Keeps the meaning of a flag's abbreviations when a later flag begins with the same letters."""

import argparse

_SHORTEST = {
    "--allowed-media-domains": "--al",
    "--decoders": "--d",
    "--device": "--d",
    "--gpu-memory-utilization": "--g",
    "--grpc-port": "--g",
    "--help": "--h",
    "--kv-cache-dtype": "--k",
    "--log-format": "--log",
    "--no-enable-log-requests": "--n",
    "--no-enable-prefix-caching": "--no-",
    "--output": "--o",
    "--queue-timeout": "--q",
    "--served-model-name": "--se",
    "--speedup": "--sp",
    "--tool-call-parser": "--to",
}
"""The flags that had those letters first, each with the shortest form that some command took for it."""


def expand(argv: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """Writes out those abbreviations. argparse reads all others by itself."""
    known = parser._option_string_actions

    def in_full(word: str) -> str:
        given, equals, value = word.partition("=")
        meant = [
            flag
            for flag, shortest in _SHORTEST.items()
            if flag in known and flag.startswith(given) and given.startswith(shortest)
        ]
        return meant[0] + equals + value if len(meant) == 1 and given not in known else word

    end = argv.index("--") if "--" in argv else len(argv)
    return [*map(in_full, argv[:end]), *argv[end:]]
