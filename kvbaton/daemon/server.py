"""A node as a process: its ports, its health and its signals.

The ports are bound before torch is imported, so that one in use is reported at once and a router can see
that the node is loading.
"""

import gc
import importlib.metadata
import json
import logging
import math
import os
import select
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, Gauge, MetricsHandler, ProcessCollector

from kv_messenger import KvKind
from kvbaton.core.config import SWITCH_SECONDS, NodeConfig
from kvbaton.core.garbage import NODE_THRESHOLD, collect_rarely
from kvbaton.core.node_auth import NodeAuthInterceptor
from kvbaton.core.ports import EXCLUSIVE, KEEPALIVE, Ports, allow_many_sockets, grpc_connection_limits
from kvbaton.core.process import uncollected
from kvbaton.daemon.admin import AdminService
from kvbaton.daemon.doctor import DoctorService
from kvbaton.daemon.exchange import DecoderService
from kvbaton.daemon.http_server import HttpServer
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.wire.v1 import doctor_pb2_grpc, node_pb2, node_pb2_grpc

if TYPE_CHECKING:
    from kvbaton.daemon.runtime import NodeRuntime

GRPC_THREADS = 64
"""Each router's stream holds one for as long as it is connected."""
WATCH_SECONDS = 0.25
FLUSH_SECONDS = 2.0
"""For routers to read the last tokens of a drain."""
EXIT_SECONDS = 10.0
"""A node that has not ended this long after it was stopped is stuck."""
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
log = logging.getLogger(__name__)


class NodeServer(node_pb2_grpc.NodeServicer):
    def __init__(self, config: NodeConfig, role: str, ports: Ports, drain_seconds: float) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        self.config = config
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.runtime: NodeRuntime | None = None
        """None while the model loads."""
        self._role = self._current_role = role
        self._role_since = time.monotonic()
        roles = Gauge("kvbaton_role", "1 for the node's role now.", ["current_role"], registry=self.registry)
        roles.labels("prefiller").set_function(lambda: self._current_role == "prefiller")
        roles.labels("decoder").set_function(lambda: self._current_role == "decoder")
        self._phase = "loading"
        self._version = importlib.metadata.version("kvbaton")
        self._drain_seconds = drain_seconds
        self._flush_seconds = 0.0
        allow_many_sockets()
        ports.check_free()
        if ports.exposed and not self.config.secret:
            log.warning(
                "whoever reaches %s can use this node and write into its memory; set KVBATON_CLUSTER_SECRET",
                ports.host,
            )
        self._http = HttpServer(ports.bind_http(), self._http_handler())
        self._grpc = grpc.server(
            ThreadPoolExecutor(GRPC_THREADS, "grpc"),
            interceptors=[NodeAuthInterceptor(self.config.secret)] if self.config.secret else [],
            options=[
                EXCLUSIVE,
                *KEEPALIVE,
                *grpc_connection_limits(),
                ("grpc.max_receive_message_length", 64 << 20),
            ],
        )
        self._ports = Ports(ports.host, self._http.socket.getsockname()[1], ports.bind_grpc(self._grpc))
        self._health = health.HealthServicer()
        self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)

    @property
    def state(self) -> str:
        return "stalled" if self._phase == "ready" and self.runtime and self.runtime.stalled else self._phase

    def run(self) -> None:
        try:
            self._listen()
            self._checkpoint = Checkpoint.for_node(self.config)
            with uncollected():
                from kvbaton.daemon.runtime import NodeRuntime
                from kvbaton.executor.metrics import RankCollector

            runtime = NodeRuntime(self.config, self._checkpoint, self.registry, self._role)
            self.registry.register(RankCollector(runtime.executor))
            self._serve(runtime)
        finally:
            self._grpc.stop(self._flush_seconds).wait()

    def _listen(self) -> None:
        node_pb2_grpc.add_NodeServicer_to_server(self, self._grpc)
        node_pb2_grpc.add_NodeAdminServicer_to_server(AdminService(self), self._grpc)
        node_pb2_grpc.add_DecoderServicer_to_server(DecoderService(lambda: self.runtime), self._grpc)
        doctor_pb2_grpc.add_DoctorServicer_to_server(DoctorService(lambda: self.runtime), self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = ["kvbaton.v1.Node", "kvbaton.v1.NodeAdmin", "kvbaton.v1.Decoder", "kvbaton.v1.Doctor"]
        names += [health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._grpc)
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, name="http", daemon=True).start()
        print(self._ports.announcement, flush=True)

    def _serve(self, runtime: "NodeRuntime") -> None:
        """Runs the node on this thread. SIGTERM drains it; SIGINT, or a second signal, stops it at once."""
        if self._role == "decoder":
            runtime.grammars.warm_up()
        gc.collect()
        collect_rarely(NODE_THRESHOLD)
        sys.setswitchinterval(SWITCH_SECONDS)
        # Python runs handlers on this thread, which a stuck step would keep from them.
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        self._health.set("", health_pb2.HealthCheckResponse.SERVING)
        self.runtime = runtime
        self._phase = "ready"
        threading.Thread(target=self._watch, args=(runtime, signals), name="watch", daemon=True).start()
        runtime.run()

    def Describe(self, request: node_pb2.DescribeRequest, context: grpc.ServicerContext) -> node_pb2.NodeInfo:
        info = self.describe()
        if self.runtime and request.HasField("cache"):
            info.cache.CopyFrom(self.runtime.cache_log.report(request.cache))
        return info

    def describe(self) -> node_pb2.NodeInfo:
        info = node_pb2.NodeInfo(
            role=self._role,
            current_role=self._current_role,
            state=self.state,
            pid=os.getpid(),
            http_port=self._ports.http,
            version=self._version,
        )
        if self.runtime:
            sizes = self.runtime.engine.sizes
            info.fabric_address = self.runtime.engine.port.fabric.address
            info.config_digest = self._checkpoint.config.digest
            info.max_model_len = sizes.max_model_len
            info.max_num_seqs = sizes.max_num_seqs * self.config.data_parallel_size
            info.pages_total = sizes.num_pages * self.config.data_parallel_size
            info.pages_in_use = self.runtime.node.pages_in_use
            info.host_pages_total = sizes.host_pages.get(KvKind.FULL, 0) * self.config.data_parallel_size
            info.pulls = True
            info.page_size = self.config.block_size
            info.caches_prefixes = self.config.enable_prefix_caching
            info.load.CopyFrom(self.runtime.report_load(time.monotonic() - self._role_since))
            info.fixes_placement = self.config.min_remote_prefill is not None
            info.paused = self.runtime.gate.is_paused
            info.updating = self.runtime.gate.is_updating
            info.has_requests = self.runtime.has_requests
            info.weights = self.runtime.engine.identity
            if staged := self.runtime.updater.staged:
                info.staged_weights = staged.identity
            info.broken_paths.update(self.runtime.executor.duplex.receiver.broken_paths.reasons)
        return info

    def set_role(self, role: str) -> None:
        if role != self._current_role:
            self._current_role = role
            self._role_since = time.monotonic()
            log.info("it is a %s now", role)
            if self.runtime and role == "decoder":
                self.runtime.grammars.warm_up()

    def _watch(self, runtime: "NodeRuntime", signals: int) -> None:
        """Keeps gRPC's health true, and acts on signals."""
        statuses = health_pb2.HealthCheckResponse
        reported, stop_at = "", math.inf
        while time.monotonic() < stop_at:
            if (state := self.state) != reported:
                reported = state
                log.log(logging.ERROR if state == "stalled" else logging.INFO, state)
                self._health.set("", statuses.SERVING if state == "ready" else statuses.NOT_SERVING)
            if not select.select([signals], [], [], WATCH_SECONDS)[0]:
                continue
            number = os.read(signals, 1)[0]
            if number == signal.SIGTERM and self.state == "ready":
                self._phase = "stopping"
                self._flush_seconds = FLUSH_SECONDS
                stop_at = time.monotonic() + self._drain_seconds
                runtime.drain()
            elif number in _STOP_SIGNALS:
                break
        self._phase = "stopping"
        self._flush_seconds = 0.0
        self._health.set("", statuses.NOT_SERVING)
        runtime.stop()
        time.sleep(WATCH_SECONDS if runtime.stalled else EXIT_SECONDS)
        log.error("the node is stuck, so it exits without cleaning up")
        os._exit(1)

    def _timeline(self, query: str) -> dict[str, Any] | None:
        request_id = dict(parse_qsl(query)).get("request_id")
        if not (request_id and self.runtime):
            return None
        return self.runtime.prefiller.timelines.trace(request_id, time.time() - time.monotonic())

    def _http_handler(self) -> type[MetricsHandler]:
        node = self

        class Handler(MetricsHandler):
            registry = node.registry

            def do_GET(self) -> None:
                path, _, query = self.path.partition("?")
                if path == "/metrics":
                    super().do_GET()
                elif path == "/timeline" and (trace := node._timeline(query)):
                    self.send_response(200)
                    self.send_header("Content-Type", "application/json")
                    self.end_headers()
                    self.wfile.write(json.dumps(trace).encode())
                else:
                    health_status = 200 if node.state == "ready" else 503
                    self.send_response(health_status if path == "/health" else 404)
                    self.end_headers()

        return Handler
