"""The nodes behind a router: which of them can serve now, and which should take the next request."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable

import grpc

from kvbaton.errors import RequestError
from kvbaton.router.exchange import Exchange
from kvbaton.wire.v1 import node_pb2, node_pb2_grpc, router_pb2

log = logging.getLogger(__name__)

DESCRIBE_SECONDS = 5.0
SILENCE_SECONDS = 30.0
"""A decoder that answers nothing for this long is taken for frozen, and its requests fail."""
_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.max_send_message_length", 64 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


class Node:
    def __init__(self, role: str, address: str, config_digest: str, on_change: Callable[[], None]) -> None:
        self.role = role
        self.address = address
        self.state = "unreachable"
        self.info = node_pb2.NodeInfo()
        self.exchange: Exchange | None = None
        self.load = 0
        """This router's share: unfinished samples on a decoder, prompt tokens awaited from a prefiller."""
        self.last_turn = 0
        self._config_digest = config_digest
        self._on_change = on_change
        self._reported = ""
        self._answered_at = time.monotonic()
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = node_pb2_grpc.NodeStub(self._channel)
        self._watcher = asyncio.create_task(self._watch())

    async def refresh(self) -> None:
        try:
            self.info = await self._stub.Describe(node_pb2.DescribeRequest(), timeout=DESCRIBE_SECONDS)
        except grpc.aio.AioRpcError as error:
            if self.exchange and time.monotonic() - self._answered_at > SILENCE_SECONDS:
                self.exchange.close(f"has not answered for {SILENCE_SECONDS:.0f} s")
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self._enter("incompatible", "what answers there is not a kvbaton node")
            else:
                self._enter("unreachable", f"{error.details()}")
            return
        self._answered_at = time.monotonic()
        if self.info.role != self.role:
            self._enter(
                "incompatible", f"it says that it is a {self.info.role!r}; check --prefill and --decode"
            )
        elif self.info.state == "ready" and self.info.config_digest != self._config_digest:
            self._enter(
                "incompatible", "its config_digest differs from the router's; give both the same MODEL"
            )
        else:
            if self.role == "decoder" and self.info.state == "ready" and self.exchange is None:
                self.exchange = Exchange(self._channel, self.address, self._on_exchange_closed)
            self._enter(self.info.state)

    def status(self) -> router_pb2.NodeStatus:
        status = router_pb2.NodeStatus(role=self.role, address=self.address, state=self.state)
        if self.state != "unreachable" and self.info.pid:
            status.pid = self.info.pid
            status.metrics_url = f"http://{self.address.rpartition(':')[0]}:{self.info.http_port}/metrics"
            status.pages_in_use = self.info.pages_in_use
        return status

    async def close(self) -> None:
        self._watcher.cancel()
        self._enter("stopping")
        if self.exchange:
            self.exchange.close("was given up because the router is stopping")
        await self._channel.close()

    async def _watch(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(0.5 if self.state == "ready" else 0.1)

    def _on_exchange_closed(self) -> None:
        self.exchange = None
        if self.state == "ready":  # Whatever listens there next has to be described before it is used.
            self._enter("unreachable", "its stream ended")

    def _enter(self, state: str, why: str = "") -> None:
        self.state = state
        if state != self._reported:
            self._reported = state
            level = logging.WARNING if why else logging.INFO
            log.log(level, "the %s at %s is %s%s", self.role, self.address, state, why and f": {why}")
            self._on_change()


class Cluster:
    def __init__(self, config_digest: str) -> None:
        self.nodes: list[Node] = []
        self.changed = asyncio.Event()
        """Set when `ready` may have changed."""
        self._config_digest = config_digest
        self._turns = itertools.count(1)
        self._open = False

    def add(self, role: str, address: str) -> Node:
        self.nodes.append(node := Node(role, address, self._config_digest, self.changed.set))
        return node

    def open(self) -> None:
        """Lets requests in, whenever a decoder is ready."""
        self._open = True
        self.changed.set()

    @property
    def ready(self) -> bool:
        return self._open and bool(self._ready("decoder"))

    @property
    def max_model_len(self) -> int | None:
        """What every ready decoder accepts."""
        return min((node.info.max_model_len for node in self._ready("decoder")), default=None)

    def require_ready(self) -> None:
        if not self.ready:
            states = ", ".join(f"the {node.role} at {node.address} is {node.state}" for node in self.nodes)
            raise RequestError(
                f"the cluster cannot serve now ({states or 'its nodes are starting'}); try again shortly",
                grpc.StatusCode.UNAVAILABLE,
            )

    def choose(self, role: str, prompt_length: int) -> Node | None:
        """The least loaded node that can hold the prompt. Equals take turns."""
        able = [node for node in self._ready(role) if prompt_length <= node.info.max_model_len]
        node = min(able, key=lambda node: (node.load, node.last_turn), default=None)
        if node:
            node.last_turn = next(self._turns)
        return node

    async def describe(self) -> list[router_pb2.NodeStatus]:
        await asyncio.gather(*(node.refresh() for node in self.nodes))
        return [node.status() for node in self.nodes]

    async def close(self) -> None:
        self._open = False
        await asyncio.gather(*(node.close() for node in self.nodes))

    def _ready(self, role: str) -> list[Node]:
        return [node for node in self.nodes if node.role == role and node.state == "ready"]
