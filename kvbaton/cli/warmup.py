"""`kvbaton warmup`: `serve` with random weights, stopped once it is ready, leaves the kernels compiled."""

import argparse
import time
from dataclasses import replace

from kvbaton.bench.private_cluster import private_cluster
from kvbaton.cli import serve
from kvbaton.core.config import NodeConfig

LAYOUT = ("prefillers", "decoders", "roles", "prefill_tp", "prefill_dp", "decode_tp", "decode_dp")
"""Besides the nodes' own flags, these decide their ranks and their pools, and so their kernels."""
add_arguments = serve.add_arguments


def run(arguments: argparse.Namespace) -> int:
    config = replace(NodeConfig.from_arguments(arguments), load_format="dummy", weights_path=None)
    given = {name: value for name in LAYOUT if (value := getattr(arguments, name)) is not None}
    layout = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    began_at = time.monotonic()
    with private_cluster([*config.to_argv(), *layout]):
        seconds = time.monotonic() - began_at
    print(f"The nodes were ready after {seconds:.0f} s, and their kernels are compiled.")
    return 0
