"""The decoder's side of a transfer, as a state machine with no I/O and no clock.

Every `Fetch` gets exactly one `Fetched`, and only when nothing more can land in its pages: the count is
reached, the sender confirmed that it drained, or the link is closed. A deadline alone frees nothing.
"""

import itertools
from dataclasses import dataclass

from fabric_lib import TAG_LIMIT, Accepted, Arrived, Closed, Received
from kv_messenger import handshake, planner
from kv_messenger.actions import Connect, Connected, Expect, Fence, Forget, Send, Tick
from kv_messenger.messages import Cancel, Drained, Hello, Prefill, ProtocolError, decode

DRAIN_SECONDS = 2.0
"""How long a sender has to confirm a cancel before it is fenced."""
REST_SECONDS = 2.0
"""How long fetches from an address fail at once after its link closed."""


@dataclass(frozen=True)
class Fetch:
    """Have the sender at `address` write the KV of all of `tokens` but the last into `pages`."""

    transfer: int
    """Never used before on this receiver."""
    address: str
    tokens: list[int]
    pages: list[int]


@dataclass(frozen=True)
class Abandon:
    transfer: int


@dataclass(frozen=True)
class Fetched:
    transfer: int
    error: str | None = None


@dataclass
class _Transfer:
    fetch: Fetch
    deadline: float
    link: int = -1
    tag: int = -1
    cancelled: str | None = None


class Receiver:
    def __init__(self, hello: Hello, timeout: float) -> None:
        self._hello = hello
        self._timeout = timeout
        self._transfers: dict[int, _Transfer] = {}
        self._by_tag: dict[int, _Transfer] = {}
        self._tags = (number % TAG_LIMIT for number in itertools.count())
        self._links: dict[str, int] = {}
        self._resting: dict[str, tuple[float, str]] = {}

    def handle(self, event: object, now: float) -> list[object]:
        match event:
            case Fetch():
                return self._fetch(event, now)
            case Connected(address, link):
                self._links[address] = link
                waiting = [each for each in self._transfers.values() if each.tag < 0]
                return [Send(link, self._hello), *(action for each in waiting for action in self._ask(each))]
            case Arrived(link, tag) if tag in self._by_tag and self._by_tag[tag].link == link:
                return [self._end(self._by_tag[tag], None)]
            case Abandon(number) if number in self._transfers:
                return self._cancel(self._transfers[number], "cancelled", now)
            case Received(link, payload):
                try:
                    return self._read(link, payload)
                except ProtocolError as error:
                    return [Fence(link, str(error))]
            case Accepted(link):
                return [Fence(link, "this node receives KV and sends none")]
            case Closed(link, reason):
                for address in [address for address, known in self._links.items() if known == link]:
                    del self._links[address]
                    self._resting[address] = (now + REST_SECONDS, reason)
                return [
                    self._end(each, reason) for each in list(self._transfers.values()) if each.link == link
                ]
            case Tick():
                return self._expire(now)
        return []

    def _fetch(self, fetch: Fetch, now: float) -> list[object]:
        until, reason = self._resting.get(fetch.address, (now, ""))
        if now < until:
            return [Fetched(fetch.transfer, reason)]
        transfer = self._transfers[fetch.transfer] = _Transfer(fetch, now + self._timeout)
        return self._ask(transfer) if fetch.address in self._links else [Connect(fetch.address)]

    def _ask(self, transfer: _Transfer) -> list[object]:
        fetch, layout = transfer.fetch, self._hello.layout
        transfer.link = self._links[fetch.address]
        transfer.tag = next(tag for tag in self._tags if tag not in self._by_tag)
        self._by_tag[transfer.tag] = transfer
        pages = fetch.pages[: planner.pages_sent(layout, len(fetch.tokens))]
        return [
            Expect(transfer.link, transfer.tag, planner.expected_count(layout, len(fetch.tokens))),
            Send(transfer.link, Prefill(fetch.transfer, transfer.tag, fetch.tokens, pages)),
        ]

    def _read(self, link: int, payload: bytes) -> list[object]:
        match decode(payload):
            case Hello() as theirs:
                handshake.check(self._hello, theirs)
                return []
            case Drained(number, reason):
                transfer = self._transfers.get(number)
                if transfer is None or transfer.link != link:  # Its count filled while the cancel travelled.
                    return []
                return [Forget(link, transfer.tag), self._end(transfer, transfer.cancelled or reason)]
            case other:
                raise ProtocolError(f"a sender may not send {type(other).__name__}")

    def _cancel(self, transfer: _Transfer, reason: str, now: float) -> list[object]:
        if transfer.cancelled:
            return []
        transfer.cancelled, transfer.deadline = reason, now + DRAIN_SECONDS
        return [Send(transfer.link, Cancel(transfer.fetch.transfer))]

    def _expire(self, now: float) -> list[object]:
        self._resting = {address: rest for address, rest in self._resting.items() if now < rest[0]}
        actions: list[object] = []
        for transfer in self._transfers.values():
            if now < transfer.deadline:
                continue
            if transfer.cancelled:
                actions.append(Fence(transfer.link, f"the sender did not drain within {DRAIN_SECONDS:g} s"))
            else:
                actions += self._cancel(transfer, f"no KV within {self._timeout:g} s", now)
        return actions

    def _end(self, transfer: _Transfer, error: str | None) -> Fetched:
        del self._transfers[transfer.fetch.transfer], self._by_tag[transfer.tag]
        return Fetched(transfer.fetch.transfer, error)
