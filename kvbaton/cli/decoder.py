"""`kvbaton decoder`"""

import argparse

from kvbaton.core.config import NodeConfig
from kvbaton.core.process import uncollected
from kvbaton.daemon.exchange import DecoderService
from kvbaton.daemon.server import Daemon, add_node_arguments
from kvbaton.executor.host import run_host
from kvbaton.wire.v1 import node_pb2_grpc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_node_arguments(parser, http_port=8200, grpc_port=9200)


def run(arguments: argparse.Namespace) -> int:
    if arguments.node_rank:
        return run_host(NodeConfig.from_arguments(arguments), decodes=True)
    with Daemon("decoder", arguments) as daemon:
        service = DecoderService()
        node_pb2_grpc.add_DecoderServicer_to_server(service, daemon.server)
        config, checkpoint = daemon.config, daemon.listen("kvbaton.v1.Decoder")
        with uncollected():
            from decoder.node import Decoder

        service.decoder = Decoder(config, checkpoint, daemon.registry)
        daemon.serve(service.decoder)
    return 0
