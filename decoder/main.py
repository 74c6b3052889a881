"""`kvbaton decoder`"""

import argparse

from decoder.exchange import DecoderService
from fabric_lib import open_fabric
from kvbaton.daemon import Daemon, add_node_arguments
from kvbaton.wire.v1 import node_pb2_grpc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_node_arguments(parser, http_port=8200, grpc_port=9200)


def run(arguments: argparse.Namespace) -> int:
    with Daemon("decoder", arguments) as daemon:
        service = DecoderService()
        node_pb2_grpc.add_DecoderServicer_to_server(service, daemon.server)
        config, checkpoint = daemon.config, daemon.listen("kvbaton.v1.Decoder")
        from decoder.node import Decoder
        from kvbaton.engine.engine import Engine

        engine = Engine(config, checkpoint, decodes=True)
        fabric = open_fabric(config.fabric, host=arguments.host, device=engine.gpu)
        service.decoder = Decoder(config, checkpoint, engine, fabric, daemon.registry)
        daemon.serve(service.decoder)
    return 0
