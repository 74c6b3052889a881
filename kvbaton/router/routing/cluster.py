"""The nodes behind a router: which of them there are, and which can serve now."""

import asyncio
from collections.abc import Callable

import grpc

from kvbaton.core.errors import RequestError
from kvbaton.router.routing.remote_node import RemoteNode
from kvbaton.wire.v1 import router_pb2

REPORT_SECONDS = 2.0
"""A node that takes longer to describe itself is reported as it was last seen."""


class Cluster:
    def __init__(self, config_digest: str, secret: bytes) -> None:
        self.nodes: list[RemoteNode] = []
        self.dismissed: set[str] = set()
        """The addresses that an admin has removed. Their nodes get nothing new."""
        self.watchers: list[Callable[[], None]] = []
        """Called when `ready`, or a node's state, may have changed."""
        self._config_digest = config_digest
        self._secret = secret
        self._shut = "its nodes are starting"

    def add(self, role: str, address: str) -> RemoteNode:
        node = RemoteNode(role, address, self._config_digest, self._secret, self.announce_change)
        self.nodes.append(node)
        return node

    async def remove(self, node: RemoteNode) -> None:
        if node in self.nodes:
            self.nodes.remove(node)
            await node.close()

    def find(self, address: str) -> RemoteNode | None:
        return next((node for node in self.nodes if node.address == address), None)

    def open(self) -> None:
        """Lets requests in, whenever a decoder is ready."""
        self._shut = ""
        self.announce_change()

    def shut(self) -> None:
        """Lets no more in. Those under way can still move among the nodes."""
        self._shut = "the router is stopping"
        self.announce_change()

    @property
    def is_open(self) -> bool:
        return not self._shut

    @property
    def ready(self) -> bool:
        return self.is_open and bool(self.ready_nodes("decoder"))

    @property
    def max_model_len(self) -> int | None:
        """What every ready decoder accepts."""
        return min((node.info.max_model_len for node in self.ready_nodes("decoder")), default=None)

    @property
    def max_num_seqs(self) -> int:
        """What the ready decoders run at once."""
        return sum(node.info.max_num_seqs for node in self.ready_nodes("decoder"))

    def require_ready(self) -> None:
        if not self.ready:
            states = [f"the {node.role or 'node'} at {node.address} is {node.state}" for node in self.nodes]
            if not any(node.role == "decoder" for node in self.nodes):
                states.append("no decoder is known")
            raise RequestError(
                f"the cluster cannot serve now ({', '.join(filter(None, [self._shut, *states]))}); "
                "try again shortly",
                grpc.StatusCode.UNAVAILABLE,
            )

    def ready_nodes(self, role: str, length: int = 0, weights: str | None = None) -> list[RemoteNode]:
        """The ready nodes that can hold this many tokens, and that have those weights if any are named.
        Unlisted ones count only if there is no other."""
        ready = [
            node
            for node in self.nodes
            if node.role == role and node.state == "ready" and length <= node.info.max_model_len
        ]
        if self.dismissed:
            ready = [node for node in ready if node.address not in self.dismissed]
        if weights is not None:
            ready = [node for node in ready if node.info.weights == weights]
        return [node for node in ready if node.listed] or ready

    def prefillers_for(self, decoder: RemoteNode, length: int) -> list[RemoteNode]:
        """Those whose KV this decoder can use, and can reach."""
        ready = self.ready_nodes("prefiller", length, decoder.info.weights)
        broken = decoder.info.broken_paths
        return [node for node in ready if not node.is_updating and node.info.fabric_address not in broken]

    def holders_for(self, decoder: RemoteNode) -> list[RemoteNode]:
        """The nodes from which a prompt on that decoder could be pulled. One that drains still serves."""
        return [
            node
            for node in self.nodes
            if decoder.info.pulls and node.info.pulls and node.state in ("ready", "stopping")
            if node.info.weights == decoder.info.weights and not node.is_updating
        ]

    def broken_paths(self, decoder: RemoteNode) -> dict[str, str]:
        """By the prefiller's address: why the decoder cannot fetch from it, though both are ready."""
        if not (
            decoder.state == "ready" and decoder.role == "decoder" and (reasons := decoder.info.broken_paths)
        ):
            return {}
        return {
            node.address: reasons[node.info.fabric_address]
            for node in self.ready_nodes("prefiller")
            if node.info.fabric_address in reasons
        }

    async def describe(self) -> list[router_pb2.NodeStatus]:
        asks = [asyncio.wait_for(node.refresh(), REPORT_SECONDS) for node in self.nodes]
        await asyncio.gather(*asks, return_exceptions=True)
        return list(map(self.status_of, self.nodes))

    def status_of(self, node: RemoteNode) -> router_pb2.NodeStatus:
        status = node.status()
        status.broken_paths.update(self.broken_paths(node))
        if node.address in self.dismissed:
            status.state = "stopping"
        return status

    async def close(self) -> None:
        await asyncio.gather(*(node.close() for node in self.nodes))

    def announce_change(self) -> None:
        for watcher in self.watchers:
            watcher()
