"""The decoder's side of a transfer.

Every `Fetch` gets exactly one `Fetched`, and only when nothing more can land in its pages: every count is
reached, the sender confirmed that it drained, or the peer is lost. A deadline alone frees nothing.
"""

import itertools
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from fabric_lib import TAG_LIMIT
from kv_messenger import planner
from kv_messenger.actions import Armed, Digest, Digested, Expect, Filled, Forget, Link
from kv_messenger.handshake import Caller
from kv_messenger.messages import Cancel, Checksums, Drained, Hello, Message, Prefill, ProtocolError
from kv_messenger.peers import Peer

DRAIN_SECONDS = 2.0
"""How long a sender has to confirm a cancel before it is fenced."""
REST_SECONDS = 2.0
"""How long fetches from an address fail at once after its peer was lost."""
OPENINGS = 1 << 14


@dataclass(frozen=True)
class Fetch:
    """Have the sender at `address` write the KV of all of `tokens` but the last into `pages`."""

    transfer: int
    """Never used before on this receiver."""
    address: str
    tokens: list[int]
    pages: list[int]
    group: int = 0
    held: int = 0
    """How many of the first pages have their KV already."""
    details: bytes = b""
    """Whatever else the sender's node needs to know about the prompt."""


@dataclass(frozen=True)
class Abandon:
    transfer: int


@dataclass(frozen=True)
class Fetched:
    transfer: int
    error: str | None = None


@dataclass(eq=False)
class _Transfer:
    fetch: Fetch
    peer: Peer
    tag: int
    deadline: float
    request: Prefill | None = None
    routes: list[planner.Route] = field(default_factory=list)
    unarmed: set[Link] = field(default_factory=set)
    unfilled: set[Link] = field(default_factory=set)
    asked: bool = False
    cancelled: str | None = None
    sent_sums: list[int] | None = None
    own_sums: dict[int, int] = field(default_factory=dict)


class Receiver(Caller):
    def __init__(self, hello: Hello, timeout: float, secret: bytes = b"", verify: bool = False) -> None:
        super().__init__(hello, timeout, secret)
        self._verify = verify
        self._transfers: dict[int, _Transfer] = {}
        self._by_tag: dict[int, _Transfer] = {}
        self._tags = (number % TAG_LIMIT for number in itertools.count())
        self._peers: dict[str, Peer] = {}
        self._openings: OrderedDict[int, int] = OrderedDict()
        """The sender's group that each recent prompt went to."""
        self._resting: dict[str, tuple[float, str]] = {}

    def _on(self, event: object) -> None:
        match event:
            case Fetch():
                self._fetch(event)
            case Armed(link, tag) if (transfer := self._by_tag.get(tag)) and link in transfer.unarmed:
                transfer.unarmed.remove(link)
                if not transfer.unarmed and transfer.request:  # Not sooner: a write would find no counter.
                    transfer.asked = True
                    self._send(transfer.peer, transfer.request)
            case Filled(link, tag) if (transfer := self._by_tag.get(tag)) and link in transfer.unfilled:
                transfer.unfilled.remove(link)
                if not transfer.unfilled:
                    self._arrive(transfer)
            case Digested(number, route, value) if transfer := self._transfers.get(number):
                transfer.own_sums[route] = value
                self._compare(transfer)
            case Abandon(number) if transfer := self._transfers.get(number):
                self._cancel(transfer, "cancelled")
            case _:
                super()._on(event)

    def _fetch(self, fetch: Fetch) -> None:
        # Nothing to send, and a sender would drop the peer that asked for it.
        if planner.pages_sent(self._hello.layout, len(fetch.tokens)) <= fetch.held:
            self._out.append(Fetched(fetch.transfer))
            return
        until, reason = self._resting.get(fetch.address, (self._now, ""))
        if self._now < until:
            self._out.append(Fetched(fetch.transfer, reason))
            return
        peer = self._peers[fetch.address] = self._peers.get(fetch.address) or self._call(fetch.address)
        tag = next(tag for tag in self._tags if tag not in self._by_tag)
        transfer = _Transfer(fetch, peer, tag, self._now + self._timeout)
        self._transfers[fetch.transfer] = self._by_tag[tag] = transfer
        if peer.ready:
            self._arm(transfer)

    def _welcome(self, peer: Peer) -> None:
        for transfer in self._of(peer):
            self._arm(transfer)

    def _arm(self, transfer: _Transfer) -> None:
        fetch, peer, ours = transfer.fetch, transfer.peer, self._hello.layout
        theirs = peer.terms.layout
        # Scrambled, so that the choice of replicas cannot fall into step with that of groups.
        seed = fetch.transfer * 0x9E3779B1 % 2**32 >> 12
        group = self._choose_group(peer, fetch, seed)
        pages = fetch.pages[fetch.held : planner.pages_sent(ours, len(fetch.tokens))]
        transfer.request = Prefill(
            fetch.transfer,
            transfer.tag,
            fetch.tokens,
            pages,
            group,
            fetch.group,
            seed,
            self._verify,
            fetch.held,
            fetch.details,
        )
        transfer.routes = planner.routes(theirs, ours, group, fetch.group, seed)
        counts: Counter[Link] = Counter()
        for source, target in zip(peer.terms.layouts, self._hello.layouts, strict=True):
            for route in planner.routes(source, target, group, fetch.group, seed):
                link = peer.links[route.source_rank, route.target_rank]
                counts[link] += planner.expected_count(target, len(fetch.tokens), fetch.held)
        transfer.unarmed, transfer.unfilled = set(counts), set(counts)
        self._out += [Expect(link, transfer.tag, count) for link, count in counts.items()]

    def _choose_group(self, peer: Peer, fetch: Fetch, seed: int) -> int:
        """The receiver chooses, because it arms its counters before the sender hears of the transfer. It
        takes the least loaded, but counts in its favour what a group should have cached."""
        if (groups := peer.terms.layout.dp) == 1:
            return 0
        loads = dict.fromkeys([(seed // 1024 + offset) % groups for offset in range(groups)], 0)
        for other in self._of(peer):
            if other.request:
                loads[other.request.source_group] += len(other.request.tokens)
        # A prompt is known by its longest opening whose length is a power of two.
        longest = 1 << len(fetch.tokens).bit_length() - 1
        keys = {length: hash((fetch.address, *fetch.tokens[:length])) for length in (longest, longest // 2)}
        for length, key in keys.items():
            if (known := self._openings.get(key, -1)) in loads:
                loads[known] -= length
                break
        self._openings.pop(keys[longest], None)
        group = self._openings[keys[longest]] = min(loads, key=loads.__getitem__)
        if len(self._openings) > OPENINGS:
            self._openings.popitem(last=False)
        return group

    def _arrive(self, transfer: _Transfer) -> None:
        if not (transfer.request and transfer.request.verify):
            self._end(transfer, None)
            return
        number, pages = transfer.fetch.transfer, transfer.request.pages
        for index, route in enumerate(transfer.routes):
            self._out.append(Digest(route.target_rank, number, index, pages, route.target_head, route.heads))

    def _compare(self, transfer: _Transfer) -> None:
        if transfer.sent_sums is not None and len(transfer.own_sums) == len(transfer.routes):
            same = dict(enumerate(transfer.sent_sums)) == transfer.own_sums
            self._end(transfer, None if same else "the checksum of the KV that arrived is not the sender's")

    def _read(self, peer: Peer, message: Message) -> None:
        if not isinstance(message, Drained | Checksums):
            raise ProtocolError(f"a sender may not send {type(message).__name__}")
        transfer = self._transfers.get(message.transfer)
        if transfer is None or transfer.peer is not peer:  # It ended while the message travelled.
            return
        if isinstance(message, Drained):
            self._end(transfer, transfer.cancelled or f"{message.reason:.500}")
        else:
            transfer.sent_sums = message.values
            self._compare(transfer)

    def _cancel(self, transfer: _Transfer, reason: str) -> None:
        if not transfer.asked:
            self._end(transfer, reason)
        elif not transfer.cancelled:
            transfer.cancelled, transfer.deadline = reason, self._now + DRAIN_SECONDS
            self._send(transfer.peer, Cancel(transfer.fetch.transfer))

    def _expire(self) -> None:
        self._resting = {address: rest for address, rest in self._resting.items() if self._now < rest[0]}
        for transfer in [each for each in self._transfers.values() if self._now >= each.deadline]:
            if transfer.cancelled:
                self._fence(transfer.peer, f"the sender did not drain within {DRAIN_SECONDS:g} s")
            else:
                self._cancel(transfer, f"no KV within {self._timeout:g} s")

    def _lose(self, peer: Peer, reason: str) -> None:
        [address] = [address for address, known in self._peers.items() if known is peer]
        del self._peers[address]
        self._resting[address] = (self._now + REST_SECONDS, reason)
        for transfer in self._of(peer):
            self._end(transfer, reason)

    def _of(self, peer: Peer) -> list[_Transfer]:
        return [transfer for transfer in self._transfers.values() if transfer.peer is peer]

    def _end(self, transfer: _Transfer, error: str | None) -> None:
        del self._transfers[transfer.fetch.transfer], self._by_tag[transfer.tag]
        self._out += [
            *(Forget(link, transfer.tag) for link in transfer.unfilled),
            Fetched(transfer.fetch.transfer, error),
        ]
