"""What all fabrics share: a socket for each link, messages, counters, the layer watch and the poll loop.

A subclass moves the bytes of writes. The socket is also the link's lifeline: when it ends, so does the link.
"""

import itertools
import os
import select
import socket
import struct
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, TypeVar

from fabric_lib.channel import Channel
from fabric_lib.errors import FabricError, LinkError
from fabric_lib.interface import (
    MESSAGE_LIMIT,
    TAG_LIMIT,
    Accepted,
    Advanced,
    Arrived,
    Closed,
    Event,
    Pages,
    Received,
    Region,
)
from fabric_lib.memory import LayerCounter
from fabric_lib.pages import Offsets, locate

LINK_FAILURES = (LinkError, FabricError, OSError, struct.error)
NAP = 100e-6


class Frame(IntEnum):
    MESSAGE = 0
    SOURCE = 1
    COPY = 2
    COPIED = 3


State = TypeVar("State")


@dataclass(eq=False)
class Link(Generic[State]):
    number: int
    channel: Channel
    state: State
    awaited: dict[int, int] = field(default_factory=dict)  # pages still to come, by tag
    blocked: bool = False  # whether the poll loop waits for room in the socket


@dataclass(frozen=True)
class Write:
    number: int
    tag: int
    length: int
    source: Region
    source_offsets: Offsets
    target: bytes
    target_pages: Pages


class LinkedFabric(ABC, Generic[State]):
    def __init__(self, kind: str, listener: socket.socket, place: str) -> None:
        self._kind = kind
        self._address = f"{kind}://{place}"
        self._listener = listener
        self._links: dict[int, Link[State]] = {}
        self._by_fd: dict[int, Link[State]] = {}
        self._link_numbers = itertools.count(1)
        self._write_numbers = itertools.count(1)
        self._events: list[Event] = []
        self._counter: LayerCounter | None = None
        self._seen = self._until = 0
        self._woken = False
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._bell_lock = threading.RLock()  # so that a late `wake` cannot write to a reused descriptor
        self._epoll = select.epoll()
        listener.setblocking(False)
        self._epoll.register(listener, select.EPOLLIN)
        self._epoll.register(self._bell, select.EPOLLIN)

    @abstractmethod
    def _dial(self, place: str) -> socket.socket: ...

    @abstractmethod
    def _new_state(self, sock: socket.socket) -> State:
        """Raise `LinkError` to refuse the peer."""

    @abstractmethod
    def _post(self, link: Link[State], write: Write) -> None: ...

    @abstractmethod
    def _on_frame(self, link: Link[State], kind: int, body: bytes) -> None: ...

    @abstractmethod
    def _progress(self, timeout: float | None) -> list[tuple[int, int]]:
        """Move writes along and wait up to `timeout`. Returns the ready descriptors, as epoll does."""

    @abstractmethod
    def _release(self, link: Link[State], reason: str) -> None:
        """The socket is closed. Report `Closed`, now or later, once nothing from the peer can land."""

    @property
    def address(self) -> str:
        return self._address

    def connect(self, address: str) -> int:
        number = next(self._link_numbers)
        kind, _, place = address.partition("://")
        try:
            if kind != self._kind:
                raise LinkError(f"this node uses the {self._kind} fabric: give both nodes the same --fabric")
            self._adopt(number, self._dial(place))
        except (*LINK_FAILURES, ValueError) as error:
            self._events.append(Closed(number, f"cannot connect to {address}: {error}"))
        return number

    def send(self, link: int, payload: bytes) -> None:
        if len(payload) > MESSAGE_LIMIT:
            raise FabricError(f"a message of {len(payload):,} bytes is over the limit of {MESSAGE_LIMIT:,}")
        if found := self._links.get(link):
            try:
                self._put(found, Frame.MESSAGE, payload)
            except LINK_FAILURES as error:
                self.fence(link, str(error))

    def write(
        self,
        link: int,
        length: int,
        source: Region,
        source_offset: int,
        target: bytes,
        target_offset: int,
        tag: int,
    ) -> int:
        source_page, target_page = Pages([0], 0, source_offset), Pages([0], 0, target_offset)
        return self.write_pages(link, length, source, source_page, target, target_page, tag)

    def write_pages(
        self,
        link: int,
        length: int,
        source: Region,
        source_pages: Pages,
        target: bytes,
        target_pages: Pages,
        tag: int,
    ) -> int:
        _check_tag(tag)
        if length <= 0:
            raise FabricError(f"cannot write pages of {length} bytes")
        if len(source_pages.indices) != len(target_pages.indices):
            raise FabricError("a write needs as many target pages as source pages")
        offsets = locate(source_pages, length, source.memory.size)
        if offsets is None:
            raise FabricError("a source page lies outside its region")
        number = next(self._write_numbers)
        if found := self._links.get(link):
            try:
                self._post(found, Write(number, tag, length, source, offsets, target, target_pages))
            except LINK_FAILURES as error:
                self.fence(link, str(error))
        return number

    def expect(self, link: int, tag: int, count: int) -> None:
        _check_tag(tag)
        if count < 0:
            raise FabricError(f"cannot expect {count} pages")
        if found := self._links.get(link):
            if tag in found.awaited:
                raise FabricError(f"tag {tag} is already armed on link {link}")
            if count:
                found.awaited[tag] = count
            else:
                self._events.append(Arrived(link, tag))

    def forget(self, link: int, tag: int) -> None:
        if found := self._links.get(link):
            found.awaited.pop(tag, None)

    def fence(self, link: int, reason: str) -> None:
        if found := self._links.pop(link, None):
            fd = found.channel.socket.fileno()
            del self._by_fd[fd]
            self._epoll.unregister(fd)
            found.channel.close()
            self._release(found, reason)

    def watch(self, counter: LayerCounter, until: int) -> None:
        if self._counter not in (None, counter):
            raise FabricError("a fabric watches one counter")
        self._counter = counter
        counter._wake = self._ring
        self._until = max(self._until, until)

    def poll(self, timeout: float | None) -> list[Event]:
        if self._epoll.closed:
            raise FabricError("the fabric is closed")
        deadline = None if timeout is None else time.monotonic() + timeout
        wait: float | None = 0.0 if self._events or self._woken or self._layers_ahead() else timeout
        while True:
            for fd, ready in self._progress(wait):
                self._on_ready(fd, ready)
            if ahead := self._layers_ahead():
                self._events.append(Advanced(self._seen, self._seen + ahead))
                self._seen += ahead
            if deadline is not None:
                wait = deadline - time.monotonic()
            if self._events or self._woken or (wait is not None and wait <= 0):
                self._woken = False
                events, self._events = self._events, []
                return events

    def wake(self) -> None:
        self._woken = True
        self._ring()

    def close(self) -> None:
        if self._epoll.closed:
            return
        for number in list(self._links):
            self.fence(number, "the fabric was closed")
        self._listener.close()
        self._epoll.close()
        with self._bell_lock:
            os.close(self._bell)
            self._bell = -1

    def _ring(self) -> None:
        with self._bell_lock:
            if self._bell >= 0:
                os.eventfd_write(self._bell, 1)

    def _layers_ahead(self) -> int:
        return 0 if self._counter is None else max(0, min(self._counter.value, self._until) - self._seen)

    def _silent_counter(self) -> LayerCounter | None:
        """The counter, if a GPU may bump it now. That rings no bell, so a wait has to keep looking."""
        if self._counter is not None and self._counter.device is not None and self._seen < self._until:
            return self._counter
        return None

    def _adopt(self, number: int, sock: socket.socket) -> Link[State]:
        try:
            link = Link(number, Channel(sock), self._new_state(sock))
        except BaseException:
            sock.close()
            raise
        self._links[number] = self._by_fd[sock.fileno()] = link
        self._epoll.register(sock, select.EPOLLIN)
        return link

    def _put(self, link: Link[State], kind: Frame, body: bytes, fd: int | None = None) -> None:
        link.channel.put(kind, body, fd)
        self._await_room(link)

    def _await_room(self, link: Link[State]) -> None:
        if link.blocked != bool(link.channel.backlog):
            link.blocked = not link.blocked
            self._epoll.modify(link.channel.socket, select.EPOLLIN | (select.EPOLLOUT * link.blocked))

    def _on_ready(self, fd: int, ready: int) -> None:
        if fd == self._bell:
            os.eventfd_read(fd)
        elif fd == self._listener.fileno():
            try:
                link = self._adopt(next(self._link_numbers), self._listener.accept()[0])
            except LINK_FAILURES:
                return
            self._events.append(Accepted(link.number))
        elif found := self._by_fd.get(fd):
            try:
                self._exchange(found, ready)
            except LINK_FAILURES as error:
                self.fence(found.number, str(error))

    def _exchange(self, link: Link[State], ready: int) -> None:
        if ready & select.EPOLLOUT:
            link.channel.flush()
            self._await_room(link)
        if ready & ~select.EPOLLOUT:
            for kind, body in link.channel.take():
                if kind == Frame.MESSAGE:
                    self._events.append(Received(link.number, body))
                else:
                    self._on_frame(link, kind, body)

    def _check_awaited(self, link: Link[State], tag: int, pages: int) -> None:
        if pages > link.awaited.get(tag, 0):
            raise LinkError(f"the peer wrote pages for tag {tag} that no counter awaits")

    def _count(self, link: Link[State], tag: int, pages: int) -> None:
        self._check_awaited(link, tag, pages)
        if pages:
            link.awaited[tag] -= pages
            if not link.awaited[tag]:
                del link.awaited[tag]
                self._events.append(Arrived(link.number, tag))


def _check_tag(tag: int) -> None:
    if not 0 <= tag < TAG_LIMIT:
        raise FabricError(f"tag {tag} is not between 0 and {TAG_LIMIT - 1}")
