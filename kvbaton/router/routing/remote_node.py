"""One node as a router sees it: asked twice a second how it is, and given up when it falls silent."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import grpc

from kvbaton.core.errors import RequestError
from kvbaton.core.node_auth import NodeCredentials
from kvbaton.core.ports import KEEPALIVE
from kvbaton.router.routing.exchange import Exchange
from kvbaton.router.routing.policy import NodeLoad
from kvbaton.router.routing.prefixes import CacheEstimate
from kvbaton.wire.v1 import node_pb2, node_pb2_grpc, router_pb2

log = logging.getLogger(__name__)

DESCRIBE_SECONDS = 5.0
TICK_SECONDS = 0.25
SILENT_TICKS = 16
"""A node that sends nothing for this many ticks is frozen or cut off. Ticks are counted instead of time, so
that a router that was held up itself, as on a busy host, does not blame its nodes."""
_CHANNEL_OPTIONS = [
    *KEEPALIVE,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.max_send_message_length", 64 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_MISMATCHES = {
    grpc.StatusCode.UNIMPLEMENTED: "what answers there is not a kvbaton node",
    grpc.StatusCode.UNAUTHENTICATED: "give it and the router the same KVBATON_CLUSTER_SECRET",
}
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED: grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNIMPLEMENTED: grpc.StatusCode.FAILED_PRECONDITION,
}


class RemoteNode(NodeLoad):
    def __init__(
        self, role: str, address: str, config_digest: str, secret: bytes, on_change: Callable[[], None]
    ) -> None:
        super().__init__()
        self.role = self.given_role = role
        """What it is now, and what it was said to have been started as. Empty if that is not known."""
        self.address = address
        self.state = "unreachable"
        self.listed = True
        """False once its name no longer resolves to it."""
        self.awaits_swap = False
        """This router is about to have it swap its weights."""
        self.info = node_pb2.NodeInfo()
        self.exchange: Exchange | None = None
        self._config_digest = config_digest
        self._pass = NodeCredentials(secret)
        self._on_change = on_change
        self._reported = ("", "")
        self._silent_ticks = 0
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = node_pb2_grpc.NodeStub(self._channel)
        self._admin = node_pb2_grpc.NodeAdminStub(self._channel)
        self._tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._count_silence())]

    async def refresh(self) -> None:
        try:
            request = node_pb2.DescribeRequest(cache=self.cache.cursor)
            info = await self._call(self._stub.Describe, request, DESCRIBE_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() in _MISMATCHES:
                self._enter("incompatible", _MISMATCHES[error.code()])
            elif error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:  # Silence is judged by the ticks.
                self._enter("unreachable", f"{error.details()}")
            return
        self._take(info)

    @property
    def is_updating(self) -> bool:
        return self.awaits_swap or self.info.updating

    @property
    def takes_new_calls(self) -> bool:
        return not (self.info.paused or self.is_updating)

    async def set_role(self, role: str) -> None:
        await self._order("change its role", self._admin.SetRole, node_pb2.SetRoleRequest(role=role))

    async def set_paused(self, paused: bool) -> None:
        request = node_pb2.SetPausedRequest(paused=paused)
        await self._order("pause" if paused else "resume", self._admin.SetPaused, request)

    async def reset_prefix_cache(self) -> None:
        await self._order("reset its cache", self._admin.ResetPrefixCache, node_pb2.ResetPrefixCacheRequest())
        self.cache = CacheEstimate(self.cache.capacity)

    async def stage_weights(self, path: str) -> str:
        """Their identity. With no path, it drops what is staged."""
        request = node_pb2.StageWeightsRequest(path=path)
        timeout = None if path else DESCRIBE_SECONDS
        return (
            await self._order("load the weights", self._admin.StageWeights, request, timeout)
        ).staged_weights

    async def swap_weights(self, weights: str) -> None:
        request = node_pb2.SwapWeightsRequest(weights=weights)
        info = await self._order("swap its weights", self._admin.SwapWeights, request, timeout=None)
        if info.weights != weights:
            message = f"the node at {self.address} did not swap its weights: it is {info.state}"
            raise RequestError(message, grpc.StatusCode.UNAVAILABLE)

    async def _order(
        self,
        action: str,
        method: Callable[..., Any],
        request: object,
        timeout: float | None = DESCRIBE_SECONDS,
    ) -> node_pb2.NodeInfo:
        """An admin call. Without a timeout, it still ends when the node's connection falls silent."""
        failure = f"the node at {self.address} did not {action}"
        try:
            info = await self._call(method, request, timeout)
        except grpc.aio.AioRpcError as error:
            code = _REFUSALS.get(error.code(), grpc.StatusCode.UNAVAILABLE)
            raise RequestError(f"{failure}: {error.details()}", code) from error
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # Closing a channel cancels its calls, which must not end the task that made them.
            raise RequestError(f"{failure}: it has left", grpc.StatusCode.UNAVAILABLE) from None
        self._take(info)
        if info is None:
            raise RequestError(f"{failure}: it has another secret", grpc.StatusCode.FAILED_PRECONDITION)
        return info

    def _take(self, info: node_pb2.NodeInfo | None) -> None:
        self._silent_ticks = 0
        if info is None:
            self._enter("incompatible", _MISMATCHES[grpc.StatusCode.UNAUTHENTICATED])
            return
        capacity = (
            max(info.pages_total, info.host_pages_total) * info.page_size if info.caches_prefixes else 0
        )
        has_stayed_up = self.state == "ready" or self.state == info.state == "stopping"
        is_same = has_stayed_up and (info.pid, info.weights) == (self.info.pid, self.info.weights)
        if not is_same or capacity != self.cache.capacity:
            self.cache = CacheEstimate(capacity)  # It may have started again.
        if info.HasField("cache"):
            self.cache.take_report(info.cache)
        took_new_calls = self.takes_new_calls
        self.info = info
        self.max_num_seqs = info.max_num_seqs
        self.take_report(info.load)
        if self.given_role in ("", info.role):
            self.role = info.current_role or info.role
        if self.given_role not in ("", info.role):
            self._enter("incompatible", f"it says that it is a {info.role!r}; check --prefill and --decode")
        elif info.state == "ready" and info.config_digest != self._config_digest:
            self._enter(
                "incompatible", "its config_digest differs from the router's; give both the same MODEL"
            )
        elif info.state == "stalled":
            self._give_up("stalled", "has stalled")
        else:
            if self.role == "decoder" and info.state == "ready" and self.exchange is None:
                self.exchange = Exchange(self._channel, self._pass.show(), self._on_exchange_closed)
            self._enter(info.state)
        if self.takes_new_calls and not took_new_calls:
            self._on_change()

    def refused_work(self) -> None:
        """It has begun to drain since it was last asked."""
        self.info.state = "stopping"
        self._enter("stopping")

    def refused_call(self) -> None:
        """It has paused, or begun an update, since it was last asked. It gets nothing until the next time."""
        self.info.updating = True
        self.info.weights = ""

    def status(self) -> router_pb2.NodeStatus:
        state = "stopping" if self.state == "ready" and not self.listed else self.state
        if state == "ready" and not self.takes_new_calls:
            state = "updating" if self.is_updating else "paused"
        status = router_pb2.NodeStatus(role=self.role, address=self.address, state=state)
        if self.state != "unreachable" and self.info.pid:
            status.pid = self.info.pid
            status.metrics_url = f"http://{self.address.rpartition(':')[0]}:{self.info.http_port}/metrics"
            status.pages_in_use = self.info.pages_in_use
            if self.info.weights:
                status.weights = self.info.weights
            if self.info.version:
                status.version = self.info.version
            status.load.sequences = self.load
            status.load.max_num_seqs = self.max_num_seqs
            status.load.backlog_tokens = self.report.backlog_tokens
            status.load.fullness = self.report.fullness
        return status

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.state = "stopping"
        if self.exchange:
            self.exchange.close("was given up")
        await self._channel.close()

    async def _call(
        self, method: Callable[..., Any], request: object, timeout: float | None
    ) -> node_pb2.NodeInfo | None:
        """None if the node does not prove that it has the secret."""

        async def ask() -> node_pb2.NodeInfo | None:
            shown = self._pass.show()
            call = method(request, timeout=timeout, metadata=shown)
            info = await call
            return info if self._pass.believes(shown, await call.trailing_metadata()) else None

        try:
            return await ask()
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAUTHENTICATED:
                raise
            self._pass.renew(error.trailing_metadata())  # Each new connection has a new challenge.
            return await ask()

    async def _watch(self) -> None:
        while True:
            await self.refresh()
            is_steady = self.state in ("ready", "incompatible") and self.takes_new_calls
            await asyncio.sleep(0.5 if is_steady and not self.info.cache.has_more else 0.1)

    async def _count_silence(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._silent_ticks += 1
            if exchange := self.exchange:
                if exchange.heard:
                    exchange.heard = False
                    self._silent_ticks = 0
                if self.state != "ready" and not exchange.handlers:
                    exchange.close("is done")  # A decoder that has drained waits for this.
            if self._silent_ticks >= SILENT_TICKS and self.state != "incompatible":
                self._give_up("unreachable", f"has not answered for {SILENT_TICKS * TICK_SECONDS:g} s")

    def _give_up(self, state: str, why: str) -> None:
        self._enter(state, f"it {why}")
        if self.exchange:
            self.exchange.close(why)

    def _on_exchange_closed(self) -> None:
        self.exchange = None
        if self.state == "ready":  # Whatever listens there next has to be described before it is used.
            self._enter("unreachable", "its stream ended")

    def _enter(self, state: str, why: str = "") -> None:
        self.state = state
        if (self.role, state) != self._reported:
            self._reported = (self.role, state)
            level = logging.WARNING if why else logging.INFO
            log.log(
                level, "the %s at %s is %s%s", self.role or "node", self.address, state, why and f": {why}"
            )
            self._on_change()
