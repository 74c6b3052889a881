"""What a receiver and a sender say to each other. There is no "done": the receiver counts."""

from dataclasses import astuple, dataclass, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

import msgpack

from kv_messenger.layout import Layout

PROTOCOL = 2


class ProtocolError(Exception):
    """A peer said something that cannot be acted on."""


@dataclass(frozen=True)
class Knock:
    nonce: bytes


@dataclass(frozen=True)
class Challenge:
    nonce: bytes
    proof: bytes


@dataclass(frozen=True)
class Hello:
    fingerprint: str
    """Of the model's config and weights."""
    layout: Layout
    ranks: list[bytes]
    """For each rank: a sender's fabric address, or the descriptor of a receiver's pool."""
    proof: bytes = b""
    draft: Layout | None = None
    """Of a draft's KV, which has the same page numbers and follows the model's in the pool."""

    @property
    def layouts(self) -> list[Layout]:
        return [self.layout, self.draft] if self.draft else [self.layout]


@dataclass(frozen=True)
class Join:
    """The one message on a link between other ranks than the two first."""

    ticket: bytes
    rank: int


@dataclass(frozen=True)
class Ready:
    """Every link has joined."""


@dataclass(frozen=True)
class Beat:
    pass


@dataclass(frozen=True)
class Goodbye:
    reason: str


@dataclass(frozen=True)
class Prefill:
    transfer: int
    tag: int
    tokens: list[int]
    pages: list[int]
    source_group: int
    target_group: int
    seed: int
    verify: bool
    held: int = 0
    """Pages that the receiver has already. `pages` are for those after them."""
    details: bytes = b""


@dataclass(frozen=True)
class Checksums:
    """Of what was sent on each route, if the receiver asked."""

    transfer: int
    values: list[int]


@dataclass(frozen=True)
class Cancel:
    transfer: int


@dataclass(frozen=True)
class Drained:
    """The sender gave up a transfer or was told to, and none of its writes can still land."""

    transfer: int
    reason: str


Message = Knock | Challenge | Hello | Join | Ready | Beat | Goodbye | Prefill | Checksums | Cancel | Drained
_KINDS: dict[str, type] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return msgpack.packb([PROTOCOL, type(message).__name__, list(vars(message).values())], default=astuple)


def decode(payload: bytes) -> Message:
    try:
        protocol, *rest = msgpack.unpackb(payload)
        if _build(int, protocol) != PROTOCOL:
            raise ProtocolError(f"protocol version differs: {PROTOCOL} here, {protocol} there")
        kind, values = rest
        return _build(_KINDS[kind], values)
    except (ValueError, TypeError, KeyError) as error:
        raise ProtocolError(f"malformed message ({type(error).__name__})") from error


def _build(kind: Any, value: Any) -> Any:
    if isinstance(kind, UnionType):
        return None if value is None else _build(get_args(kind)[0], value)
    if is_dataclass(kind) and isinstance(kind, type) and type(value) is list:
        return kind(*(_build(field.type, item) for field, item in zip(fields(kind), value, strict=True)))
    if type(value) is not (get_origin(kind) or kind):
        raise TypeError(f"expected {kind}")
    if type(value) is list and set(map(type, value)) - set(get_args(kind)):
        raise TypeError(f"expected {kind}")
    return value
