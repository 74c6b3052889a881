"""What a sender and a receiver have in common: peers, their links, and knowing when one is gone.

A peer is another node. Messages go over one link between the first ranks, and writes over a link for each
pair of ranks that a route can join. When one link fails all are fenced, and the peer is lost once the last
is cut. Links are never reused, so nothing from a peer's earlier life counts for a later one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from kv_messenger.actions import Cut, Fence, Heard, Link, Send, Tick
from kv_messenger.messages import Beat, Goodbye, Hello, Message, ProtocolError, decode, encode

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 5.0
HANDSHAKE_SECONDS = 20.0
"""Beats keep the first link alive, so silence would not show that a further link never joins."""
CONTROL = (0, 0)


@dataclass(eq=False)
class Peer:
    heard_at: float
    links: dict[tuple[int, int], Link] = field(default_factory=dict)
    """By (the sender's rank, the receiver's rank)."""
    uncut: int = 0
    """Links that are open or being opened."""
    nonces: bytes = b""
    hello: Hello | None = None
    ready: bool = False
    fenced: str | None = None

    def __post_init__(self) -> None:
        self.met_at = self.heard_at

    @property
    def terms(self) -> Hello:
        assert self.hello
        return self.hello


class Side(ABC):
    """A state machine with no I/O and no clock: events in, actions and notices out."""

    def __init__(self, hello: Hello, timeout: float, secret: bytes) -> None:
        self._hello, self._timeout, self._secret = hello, timeout, secret
        self._by_link: dict[Link, Peer] = {}
        self._out: list[object] = []
        self._now = self._beat_at = 0.0

    def handle(self, event: object, now: float) -> list[object]:
        self._now = now
        match event:
            case Heard(link, payload):
                if (peer := self._by_link.get(link)) and peer.fenced is None:
                    self._hear(peer, link, payload)
            case Cut(link, reason):
                if peer := self._by_link.pop(link, None):
                    self._fence(peer, reason)
                    peer.uncut -= 1
                    if not peer.uncut:
                        self._lose(peer, peer.fenced or reason)
            case Tick():
                self._check_pulses()
                self._expire()
            case _:
                self._on(event)
        out, self._out = self._out, []
        return out

    @abstractmethod
    def _on(self, event: object) -> None: ...

    @abstractmethod
    def _greet(self, peer: Peer, link: Link, message: Message) -> None:
        """A message from a peer that is not ready yet."""

    @abstractmethod
    def _read(self, peer: Peer, message: Message) -> None: ...

    @abstractmethod
    def _lose(self, peer: Peer, reason: str) -> None:
        """Nothing can land from this peer any more, and it will count nothing of ours."""

    @abstractmethod
    def _expire(self) -> None: ...

    def _send(self, peer: Peer, message: Message) -> None:
        if peer.fenced is None and CONTROL in peer.links:
            self._out.append(Send(peer.links[CONTROL], encode(message)))

    def _fence(self, peer: Peer, reason: str) -> None:
        if peer.fenced is None:
            peer.fenced = reason
            self._out += [Fence(link, reason) for link, owner in self._by_link.items() if owner is peer]

    def _hear(self, peer: Peer, link: Link, payload: bytes) -> None:
        peer.heard_at = self._now
        try:
            match decode(payload):
                case Goodbye(reason):
                    self._fence(peer, f"the peer says: {reason:.500}")
                case Beat() if peer.hello:
                    pass
                case message if peer.ready:
                    self._read(peer, message)
                case message:
                    self._greet(peer, link, message)
        except ProtocolError as error:
            self._send(peer, Goodbye(str(error)))
            self._fence(peer, str(error))

    def _check_pulses(self) -> None:
        beat = self._now >= self._beat_at + BEAT_SECONDS
        if beat:
            self._beat_at = self._now
        for peer in dict.fromkeys(self._by_link.values()):
            if self._now > peer.heard_at + SILENCE_SECONDS:
                self._fence(peer, f"the peer has been silent for {SILENCE_SECONDS:g} s")
            elif not peer.ready and self._now > peer.met_at + HANDSHAKE_SECONDS:
                self._fence(peer, f"not every rank was linked within {HANDSHAKE_SECONDS:g} s")
            elif beat and peer.hello:
                self._send(peer, Beat())
