"""`kvbaton warmup`: starts and stops a node with random weights, which leaves its kernels compiled."""

import argparse
import time
from dataclasses import replace

from kvbaton.bench.private_cluster import private_cluster
from kvbaton.core.config import NodeConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    NodeConfig.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    config = replace(NodeConfig.from_arguments(arguments), load_format="dummy", weights_path=None)
    began_at = time.monotonic()
    with private_cluster([*config.to_argv(), "--prefillers", "0"]):
        seconds = time.monotonic() - began_at
    print(f"A node was ready after {seconds:.0f} s. Others with these flags will find its kernels compiled.")
    return 0
