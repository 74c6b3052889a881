"""Where a fabric listens for links, and how it calls a peer: within a host, or over TCP."""

import errno
import fcntl
import ipaddress
import os
import secrets
import socket
import struct
from pathlib import Path
from typing import Protocol

from fabric_lib.errors import FabricError, LinkError

_SIOCGIFADDR = 0x8915
_SILENT_SECONDS = 15


class Listener(Protocol):
    sock: socket.socket
    place: str  # a fabric's address, less its scheme

    def dial(self, place: str) -> socket.socket: ...

    def admit(self, sock: socket.socket) -> None:
        """Prepare either end's socket, or raise `LinkError` to refuse the peer."""


class UnixListener:
    """An abstract socket, so no file is left behind."""

    def __init__(self) -> None:
        self.place = f"{os.getpid()}-{secrets.token_hex(8)}"
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.bind(f"\0fabric_lib-1-{self.place}")
        self.sock.listen(1024)

    def dial(self, place: str) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if code := sock.connect_ex(f"\0fabric_lib-1-{place[:64]}"):
            sock.close()
            raise LinkError(f"{os.strerror(code)}: the peer is gone, or on another host (try --fabric tcp)")
        return sock

    def admit(self, sock: socket.socket) -> None:
        # An abstract socket has no permissions of its own.
        _, user, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            raise LinkError("the peer belongs to another user")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)


class TcpListener:
    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self.sock = socket.create_server((host, 0), family=family, backlog=1024)
        except OSError as error:
            raise FabricError(f"cannot listen on {host}: {error.strerror}") from error
        port = self.sock.getsockname()[1]
        self.place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def dial(self, place: str) -> socket.socket:
        host, _, port = place.rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise LinkError("the address has no port")
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if (code := sock.connect_ex(address)) not in (0, errno.EINPROGRESS):
            sock.close()
            raise LinkError(os.strerror(code))
        return sock

    def admit(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that loses power or its cable says nothing, so the kernel has to ask.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENT_SECONDS * 1000)


def resolve(host: str) -> str:
    """The numeric address that `host` stands for."""
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise FabricError(f"cannot resolve the host {host!r}: {error}") from error
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def reachable(address: str) -> str:
    """An address to tell peers. For a wildcard: the default route's interface, or else the first with one."""
    if not ipaddress.ip_address(address).is_unspecified:
        return address
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for interface, *_ in sorted(routes, key=lambda route: route[1] != "00000000"):
            try:
                reply = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            except OSError:
                continue
            return socket.inet_ntoa(reply[20:24])
    return "127.0.0.1"
