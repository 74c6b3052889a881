"""`kvbaton prefiller`"""

import argparse

from kvbaton.core.config import NodeConfig
from kvbaton.core.process import uncollected
from kvbaton.daemon.server import Daemon, add_node_arguments
from kvbaton.executor.host import run_host


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_node_arguments(parser, http_port=8100, grpc_port=9100)


def run(arguments: argparse.Namespace) -> int:
    if arguments.node_rank:
        return run_host(NodeConfig.from_arguments(arguments), decodes=False)
    with Daemon("prefiller", arguments) as daemon:
        config, checkpoint = daemon.config, daemon.listen()
        with uncollected():
            from prefiller.node import Prefiller

        prefiller = Prefiller(config, checkpoint, daemon.registry)
        daemon.timeline = prefiller.timelines.trace
        daemon.serve(prefiller)
    return 0
