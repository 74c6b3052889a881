"""The connection between a node's first rank and one of the others, and what they say on it."""

import contextlib
import socket
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, get_args

import msgpack
import numpy as np

from fabric_lib import Pages
from kv_messenger.actions import Action, Link, Report
from kv_messenger.planner import PagedWrite
from kvbaton.engine.row import Load
from kvbaton.engine.step import Step
from kvbaton.kernels.interface import Span


@dataclass(frozen=True)
class Present:
    rank: int
    terms: dict[str, str]
    """What all ranks must agree on."""


@dataclass(frozen=True)
class Welcome:
    store_port: int
    backend: str


@dataclass(frozen=True)
class Opened:
    """The rank is loaded."""

    address: str
    descriptor: bytes


@dataclass(frozen=True)
class Launch:
    buffer: int
    step: Step


@dataclass(frozen=True)
class Finalize:
    buffer: int
    masks: np.ndarray | None


@dataclass(frozen=True)
class Commit:
    """A group's leader answers with the step's results."""

    buffer: int


@dataclass(frozen=True)
class Stop:
    pass


_KINDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(Present, Welcome, Opened, Launch, Finalize, Commit, Stop, Step, Span, Load),
        *(*get_args(Action), *get_args(Report), Link, PagedWrite, Pages),
    )
}


def encode(message: object) -> bytes:
    return msgpack.packb(message, default=_flatten)


class RankChannel:
    """Any thread may send. `receive` raises EOFError or OSError when the other rank is gone."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as twin:
            twin.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A host that vanishes closes nothing, so ask after it.
            twin.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
                twin.setsockopt(socket.IPPROTO_TCP, option, 3)

    def send(self, message: object) -> None:
        """Bytes are taken to be encoded already. A broken line is for `receive` to report."""
        data = message if isinstance(message, bytes) else encode(message)
        with self._lock, contextlib.suppress(OSError):
            self._connection.send_bytes(data)

    def receive(self) -> Any:
        # Never `Connection.recv`, which unpickles.
        return msgpack.unpackb(self._connection.recv_bytes(), object_hook=_rebuild, strict_map_key=False)


def _flatten(value: object) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"": "int32", "shape": value.shape, "data": value.tobytes()}
    return {"": type(value).__name__, **vars(value)}


def _rebuild(fields: dict[Any, Any]) -> Any:
    kind = fields.pop("", None)
    if kind == "int32":
        return np.frombuffer(bytearray(fields["data"]), np.int32).reshape(fields["shape"])
    return fields if kind is None else _KINDS[kind](**fields)
