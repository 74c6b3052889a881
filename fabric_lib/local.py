"""The fabric for one host. The receiver maps the sender's memory and carries out the posted copies.

A sender never touches its peer's memory, so closing the socket fences it, even while it is frozen.
"""

import os
import secrets
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from fabric_lib.errors import FabricError, LinkError
from fabric_lib.interface import Closed, Region, Written
from fabric_lib.links import LINK_FAILURES, NAP, Frame, Link, LinkedFabric, Write
from fabric_lib.memory import Memory, attach, share
from fabric_lib.pages import inside, locate
from fabric_lib.scatter import DeviceScatter, scatter_on_host

_KEY_SIZE = 16
_SOURCE = struct.Struct(f"<{_KEY_SIZE}sqq?")  # key, size, extent, whether on a GPU
_COPY = struct.Struct(f"<qqq{_KEY_SIZE}s{_KEY_SIZE}s")  # write, tag, length, source, target; then offsets
_COPIED = struct.Struct("<q")  # write
_COPY_PAGES = 1 << 20  # what one frame holds with room to spare


@dataclass
class _Mappings:
    shared: set[bytes] = field(default_factory=set)  # our regions that the peer has been handed
    sources: dict[bytes, Memory] = field(default_factory=dict)
    last_launch: int = 0


@dataclass(frozen=True)
class _Copy:
    link: Link[_Mappings]
    write: int
    tag: int
    pages: int
    launch: int


class LocalFabric(LinkedFabric[_Mappings]):
    def __init__(self, device: int | None) -> None:
        self._device = device
        self._gpu = None if device is None else DeviceScatter(device)
        self._regions: dict[bytes, Memory] = {}
        self._copies: deque[_Copy] = deque()
        self._closing: list[tuple[Link[_Mappings], str]] = []
        name = f"{os.getpid()}-{secrets.token_hex(8)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(_socket_name(name))
        listener.listen(1024)
        super().__init__("local", listener, name)

    def register(self, memory: Memory) -> Region:
        if memory.device not in (None, self._device):
            raise FabricError(f"the memory is on GPU {memory.device}: open the fabric with that device")
        key = secrets.token_bytes(_KEY_SIZE)
        self._regions[key] = memory
        return Region(memory, key)

    def close(self) -> None:
        super().close()
        if self._gpu is not None:
            self._gpu.drain()
            self._finish_copies()
            self._gpu.close()
            self._gpu = None

    def _dial(self, place: str) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if code := sock.connect_ex(_socket_name(place)):
            sock.close()
            raise LinkError(f"{os.strerror(code)}: the peer is gone, or on another host (try --fabric tcp)")
        return sock

    def _new_state(self, sock: socket.socket) -> _Mappings:
        # An abstract socket has no permissions of its own.
        _, user, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            raise LinkError("the peer belongs to another user")
        return _Mappings()

    def _post(self, link: Link[_Mappings], write: Write) -> None:
        key, memory = write.source.descriptor, write.source.memory
        targets = locate(write.target_pages, write.length, 1 << 62)
        if self._regions.get(key) is not memory:
            raise LinkError("the source region belongs to another fabric")
        if targets is None or len(write.target) != _KEY_SIZE:
            raise LinkError("a write points outside the peer's regions")
        if len(targets) > _COPY_PAGES:
            raise LinkError(f"a write holds more than {_COPY_PAGES:,} pages")
        if key not in link.state.shared:
            link.state.shared.add(key)
            fd, extent = share(memory)
            self._put(
                link, Frame.SOURCE, _SOURCE.pack(key, memory.size, extent, memory.device is not None), fd
            )
        header = _COPY.pack(write.number, write.tag, write.length, key, write.target)
        self._put(link, Frame.COPY, header + write.source_offsets.tobytes() + targets.tobytes())

    def _on_frame(self, link: Link[_Mappings], kind: int, body: bytes) -> None:
        if kind == Frame.COPY and len(body) % 16 == _COPY.size % 16:
            self._copy(link, body)
        elif kind == Frame.COPIED:
            self._events.append(Written(link.number, *_COPIED.unpack(body)))
        elif kind == Frame.SOURCE and link.channel.files:
            key, size, extent, on_gpu = _SOURCE.unpack(body)
            if on_gpu and self._device is None:
                raise LinkError("the local fabric cannot copy from a GPU to the host: use --fabric tcp")
            device = self._device if on_gpu else None
            link.state.sources[key] = attach(link.channel.files.popleft(), size, extent, device)
        else:
            raise LinkError("the peer does not speak the fabric's protocol")

    def _copy(self, link: Link[_Mappings], body: bytes) -> None:
        write, tag, length, source_key, target_key = _COPY.unpack_from(body)
        starts, ends = np.frombuffer(body, np.int64, offset=_COPY.size).reshape(2, -1)
        source, target = link.state.sources.get(source_key), self._regions.get(target_key)
        if source is None or target is None:
            raise LinkError("the peer wrote to a region that is not registered here")
        if length <= 0 or not inside(starts, length, source.size) or not inside(ends, length, target.size):
            raise LinkError("the peer wrote outside a region")
        if source.device != target.device:
            raise LinkError("the local fabric cannot copy between the host and a GPU: use --fabric tcp")
        self._check_awaited(link, tag, len(starts))
        if link.channel.hung_up():
            return
        if self._gpu is not None and target.device is not None:
            launch = self._gpu.launch(starts + source.address, ends + target.address, length)
            link.state.last_launch = launch
            self._copies.append(_Copy(link, write, tag, len(starts), launch))
            return
        if len(starts):
            scatter_on_host(source, starts, target, ends, length)
        self._confirm(link, write, tag, len(starts))

    def _confirm(self, link: Link[_Mappings], write: int, tag: int, pages: int) -> None:
        # A sender that has fenced us may have reused its pages while we were reading them.
        if not link.channel.hung_up():
            self._count(link, tag, pages)
            self._put(link, Frame.COPIED, _COPIED.pack(write))

    def _progress(self, timeout: float | None) -> list[tuple[int, int]]:
        if self._copies or self._silent_counter():
            if not (ready := self._epoll.poll(0)) and timeout != 0:
                time.sleep(NAP)
        else:
            ready = self._epoll.poll(timeout)
        self._finish_copies()
        return ready

    def _finish_copies(self) -> None:
        finished = 0 if self._gpu is None else self._gpu.finished.value
        while self._copies and self._copies[0].launch <= finished:
            copy = self._copies.popleft()
            if copy.link.number in self._links:
                try:
                    self._confirm(copy.link, copy.write, copy.tag, copy.pages)
                except LINK_FAILURES as error:
                    self.fence(copy.link.number, str(error))
        closing, self._closing = self._closing, []
        for link, reason in closing:
            self._release(link, reason)

    def _release(self, link: Link[_Mappings], reason: str) -> None:
        if self._gpu is not None and link.state.last_launch > self._gpu.finished.value:
            self._closing.append((link, reason))
            return
        for source in link.state.sources.values():
            source.close()
        self._events.append(Closed(link.number, reason))


def _socket_name(place: str) -> str:
    return f"\0fabric_lib-1-{place}"
