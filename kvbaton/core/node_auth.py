"""How a router and a node prove to each other that they hold the cluster secret, which never travels.

A node refuses a call without proof, and names a challenge that is good for that connection alone, so an
overheard proof is of no use on another. The router's calls carry a challenge too, which the node answers.
"""

import hmac
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import grpc

Metadata = tuple[tuple[str, str], ...]
_CHALLENGE, _PROOF = "kvbaton-challenge", "kvbaton-proof"
HEALTH_METHODS = "/grpc.health.v1.Health/"


def _prove(key: bytes, speaker: str, challenge: str) -> str:
    return hmac.new(key, f"kvbaton grpc {speaker} {challenge}".encode(), "sha256").hexdigest()


def _value(metadata: Iterable[Any] | None, key: str) -> str:
    return next((value for name, value in metadata or () if name == key), "")


def _proves(metadata: Iterable[Any] | None, expected: str) -> bool:
    return hmac.compare_digest(_value(metadata, _PROOF).encode(), expected.encode())


class NodeAuthInterceptor(grpc.ServerInterceptor):
    """The node's side. Health checks need no proof."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._incarnation = secrets.token_bytes(32)

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        handler = continuation(details)
        if handler is None or details.method.startswith(HEALTH_METHODS):
            return handler
        kind = "_".join(
            "stream" if many else "unary" for many in (handler.request_streaming, handler.response_streaming)
        )
        return getattr(grpc, f"{kind}_rpc_method_handler")(
            self._guarded(getattr(handler, kind)), handler.request_deserializer, handler.response_serializer
        )

    def _guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(request: Any, context: grpc.ServicerContext) -> Any:
            given = context.invocation_metadata()
            challenge = _prove(self._incarnation, "connection", context.peer())
            if not _proves(given, _prove(self._secret, "router", challenge)):
                context.set_trailing_metadata(((_CHALLENGE, challenge),))
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "this node wants proof of the cluster secret")
            context.set_trailing_metadata(
                ((_PROOF, _prove(self._secret, "node", _value(given, _CHALLENGE))),)
            )
            return method(request, context)

        return call


class NodeCredentials:
    """The router's side, for one node. With no secret it shows nothing and believes every node."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._proof = ""

    def show(self) -> Metadata:
        """The metadata for one call."""
        return ((_PROOF, self._proof), (_CHALLENGE, secrets.token_hex(16))) if self._secret else ()

    def renew(self, refusal: Iterable[Any] | None) -> None:
        """Answers the challenge in a refusal's trailing metadata."""
        self._proof = _prove(self._secret, "router", _value(refusal, _CHALLENGE))

    def believes(self, shown: Metadata, answer: Iterable[Any] | None) -> bool:
        return not self._secret or _proves(answer, _prove(self._secret, "node", _value(shown, _CHALLENGE)))
