"""A node as a process: its ports, its health and its signals.

The ports are bound before torch is imported, so that one in use is reported at once and a router can see
that the node is loading.
"""

import argparse
import gc
import logging
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from kvbaton.config import NodeConfig, port
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.ports import EXCLUSIVE, Ports
from kvbaton.wire.v1 import node_pb2, node_pb2_grpc

if TYPE_CHECKING:
    from kvbaton.node import Node

GRPC_THREADS = 64
"""Each router's stream holds one for as long as it is connected."""
SWITCH_SECONDS = 0.0002
"""How long the node's thread may have to wait for the GIL. Python's 5 ms are several decode steps."""
log = logging.getLogger(__name__)


def add_node_arguments(parser: argparse.ArgumentParser, http_port: int, grpc_port: int) -> None:
    NodeConfig.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port", type=port, default=http_port, help="for /metrics and /health (default: %(default)s)"
    )
    parser.add_argument(
        "--grpc-port", type=port, default=grpc_port, help="for routers (default: %(default)s)"
    )


class Daemon(node_pb2_grpc.NodeServicer):
    def __init__(self, role: str, arguments: argparse.Namespace) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        self.config = NodeConfig.from_arguments(arguments)
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.node: Node[Any] | None = None
        self._role, self._state = role, "loading"
        ports = Ports(arguments.host, arguments.port, arguments.grpc_port)
        ports.check_free()
        self._http = self._serve_http(ports.bind_http())
        options = [EXCLUSIVE, ("grpc.max_receive_message_length", 64 << 20)]
        self.server = grpc.server(ThreadPoolExecutor(GRPC_THREADS, "grpc"), options=options)
        self._ports = Ports(ports.host, self._http.socket.getsockname()[1], ports.bind_grpc(self.server))
        self._health = health.HealthServicer()
        self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)

    def listen(self, *services: str) -> Checkpoint:
        """Starts answering, with `services` added to `server` by the caller, and fetches the checkpoint."""
        node_pb2_grpc.add_NodeServicer_to_server(self, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = ["kvbaton.v1.Node", *services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)
        self.server.start()
        threading.Thread(target=self._http.serve_forever, name="http", daemon=True).start()
        print(self._ports.announcement, flush=True)
        self._checkpoint = Checkpoint(self.config.model, weights=self.config.load_format != "dummy")
        return self._checkpoint

    def serve(self, node: "Node[Any]") -> None:
        """Runs the node on this thread until SIGTERM or SIGINT."""
        gc.collect()
        gc.freeze()  # A full collection over torch's objects would stall a step for tens of milliseconds.
        sys.setswitchinterval(SWITCH_SECONDS)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: node.stop())
        self.node, self._state = node, "ready"
        self._health.set("", health_pb2.HealthCheckResponse.SERVING)
        log.info("ready")
        node.run()

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *_: object) -> None:
        self._state = "stopping"
        self.server.stop(0).wait()

    def Describe(self, request: node_pb2.DescribeRequest, context: grpc.ServicerContext) -> node_pb2.NodeInfo:
        info = node_pb2.NodeInfo(
            role=self._role, state=self._state, pid=os.getpid(), http_port=self._ports.http
        )
        if self.node:
            sizes = self.node.engine.sizes
            info.fabric_address = self.node.fabric.address
            info.config_digest = self._checkpoint.config.digest
            info.max_model_len, info.max_num_seqs = sizes.max_model_len, sizes.rows
            info.pages_total, info.pages_in_use = sizes.pages, self.node.scheduler.pool.in_use
        return info

    def _serve_http(self, listener: socket.socket) -> ThreadingHTTPServer:
        daemon = self

        class Handler(MetricsHandler):
            registry = daemon.registry

            def do_GET(self) -> None:
                path = self.path.partition("?")[0]
                if path == "/metrics":
                    super().do_GET()
                    return
                self.send_response(404 if path != "/health" else 200 if daemon._state == "ready" else 503)
                self.end_headers()

        server = ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        return server
