"""The connection between a node's first rank and one of the others, and what they say on it."""

import contextlib
import socket
import threading
from multiprocessing.connection import Connection
from typing import Any, get_args

import msgspec
import numpy as np

from fabric_lib import Event
from fabric_lib.interface import DataPath
from kv_messenger.actions import Action, Polled, Report
from kvbaton.engine.step import Step
from kvbaton.executor.path_probe import ProbeAnswer, ProbeOrder
from kvbaton.scheduler.host_tier import HostCopy


class Present(msgspec.Struct, frozen=True):
    rank: int
    terms: dict[str, str]
    """What all ranks must agree on."""
    gpu: str
    """Its UUID, or nothing on a CPU."""


class Welcome(msgspec.Struct, frozen=True):
    store_port: int
    shares_gpus: bool
    """Whether some GPU has several of the node's ranks."""


class Probed(msgspec.Struct, frozen=True):
    """The rank has taken part in a first collective."""

    transports: list[str]
    bytes_per_second: float


class Opened(msgspec.Struct, frozen=True):
    """The rank is loaded."""

    address: str
    descriptor: bytes
    path: DataPath


class Launch(msgspec.Struct, frozen=True):
    buffer: int
    step: Step


class Finalize(msgspec.Struct, frozen=True):
    buffer: int
    masks: np.ndarray | None


class Commit(msgspec.Struct, frozen=True):
    """The first rank of each dp_rank answers with the step's results."""

    buffer: int


class Copied(msgspec.Struct, frozen=True):
    """The rank has made its part of a `HostCopy`."""

    number: int


class ExpertLoads(msgspec.Struct, frozen=True):
    """Sent unasked, from time to time."""

    by_layer: dict[int, list[int]]


class Stage(msgspec.Struct, frozen=True):
    """Read these weights beside the steps, or drop those that were staged if there is no path."""

    path: str


class Staged(msgspec.Struct, frozen=True):
    shares: dict[str, int] = {}
    error: str = ""


class Swap(msgspec.Struct, frozen=True):
    """The rank sends it back when the staged weights are in place."""


class Stop(msgspec.Struct, frozen=True):
    pass


def _encode_array(array: np.ndarray) -> tuple[tuple[int, ...], bool, memoryview]:
    """Pixels are bytes, and everything else is int32."""
    return array.shape, array.dtype == np.uint8, np.ascontiguousarray(array).data


def _decode_array(_: type, encoded: tuple[list[int], bool, bytes]) -> np.ndarray:
    shape, is_bytes, data = encoded
    return np.frombuffer(bytearray(data), np.uint8 if is_bytes else np.int32).reshape(shape)


# A message travels behind the name of its class, and an event of the fabric behind that of the event.
_START_UP = Present | Welcome | Probed | Opened
_STEPS = Launch | Finalize | Commit | HostCopy | Copied | ExpertLoads | Stop | np.ndarray
_WEIGHTS = Stage | Staged | Swap
_MESSAGES = _START_UP | _STEPS | _WEIGHTS | Action | Report | ProbeOrder | ProbeAnswer
_KINDS = {kind.__name__: kind for kind in get_args(_MESSAGES) if kind is not Polled}
_KINDS |= {event.__name__: Polled[event] for event in get_args(Event)}  # type: ignore[valid-type]
_DECODERS = {name: msgspec.msgpack.Decoder(kind, dec_hook=_decode_array) for name, kind in _KINDS.items()}
_ENVELOPES = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw])


def encode(message: object) -> bytes:
    kind = type(message.event if isinstance(message, Polled) else message)
    return msgspec.msgpack.encode((kind.__name__, message), enc_hook=_encode_array)


def decode(data: bytes) -> Any:
    name, message = _ENVELOPES.decode(data)
    return _DECODERS[name].decode(message)


class RankChannel:
    """Any thread may send. `receive` raises EOFError or OSError when the other rank is gone."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as twin:
            twin.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A host that vanishes closes nothing, so ask after it.
            twin.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
                twin.setsockopt(socket.IPPROTO_TCP, option, 3)

    def send(self, message: object) -> None:
        """Bytes are taken to be encoded already. A broken channel is for `receive` to report."""
        data = message if isinstance(message, bytes) else encode(message)
        with self._lock, contextlib.suppress(OSError):
            self._connection.send_bytes(data)

    def receive(self) -> Any:
        # Never `Connection.recv`, which unpickles.
        return decode(self._connection.recv_bytes())
