"""`kvbaton prefiller`"""

import argparse

from fabric_lib import open_fabric
from kvbaton.daemon import Daemon, add_node_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_node_arguments(parser, http_port=8100, grpc_port=9100)


def run(arguments: argparse.Namespace) -> int:
    with Daemon("prefiller", arguments) as daemon:
        config, checkpoint = daemon.config, daemon.listen()
        from kvbaton.engine.engine import Engine
        from prefiller.node import Prefiller

        engine = Engine(config, checkpoint, decodes=False)
        fabric = open_fabric(config.fabric, host=arguments.host, device=engine.gpu)
        daemon.serve(Prefiller(config, checkpoint, engine, fabric, daemon.registry))
    return 0
