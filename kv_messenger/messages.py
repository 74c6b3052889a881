"""What a receiver and a sender say to each other. There is no "done": the receiver counts."""

from dataclasses import astuple, dataclass, fields
from typing import Any, get_origin

import msgpack

from kv_messenger.layout import Layout

PROTOCOL = 1


class ProtocolError(Exception):
    """A peer said something that cannot be acted on."""


@dataclass(frozen=True)
class Hello:
    """Each side's first message."""

    fingerprint: str
    """Of the model's config and weights."""
    layout: Layout
    region: bytes
    """The descriptor of the receiver's pool. Empty from a sender."""


@dataclass(frozen=True)
class Prefill:
    transfer: int
    tag: int
    tokens: list[int]
    pages: list[int]


@dataclass(frozen=True)
class Cancel:
    transfer: int


@dataclass(frozen=True)
class Drained:
    """The sender gave up a transfer or was told to, and none of its writes can still land."""

    transfer: int
    reason: str


Message = Hello | Prefill | Cancel | Drained
_KINDS: dict[str, type] = {kind.__name__: kind for kind in (Hello, Prefill, Cancel, Drained)}


def encode(message: Message) -> bytes:
    return msgpack.packb([PROTOCOL, type(message).__name__, list(vars(message).values())], default=astuple)


def decode(payload: bytes) -> Message:
    try:
        protocol, *rest = msgpack.unpackb(payload)
        if protocol != PROTOCOL:
            raise ProtocolError(f"protocol version differs: {PROTOCOL} here, {protocol!r} there")
        kind, values = rest
        return _build(_KINDS[kind], values)
    except (ValueError, TypeError, KeyError) as error:
        raise ProtocolError(f"malformed message: {error!r}") from error


def _build(kind: Any, value: Any) -> Any:
    if kind is Layout or kind in _KINDS.values():
        return kind(*(_build(field.type, item) for field, item in zip(fields(kind), value, strict=True)))
    if type(value) is not (get_origin(kind) or kind) or (
        type(value) is list and set(map(type, value)) - {int}
    ):
        raise TypeError(f"expected {kind}")
    return value
