"""The side of a transfer that asks for KV.

Every `Fetch` gets exactly one `Fetched`, and only when nothing more can land in its pages: every count is
reached, the sender confirmed that it drained, or the peer is lost. A deadline alone frees nothing.

A transfer's deadline moves on whenever its sender reports progress. Fetches from a sender that was lost fail
at once, until a handshake in the background has shown that the path works again.
"""

import itertools
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from fabric_lib import TAG_LIMIT, Arrived
from kv_messenger import planner
from kv_messenger.actions import Armed, Digest, Digested, Expect, Forget, Link, Polled
from kv_messenger.handshake import Caller, describe_unlinked
from kv_messenger.layout import KvKind
from kv_messenger.messages import (
    Cancel,
    Checksums,
    Drained,
    Message,
    ProtocolError,
    RangeRequest,
    Terms,
    Working,
)
from kv_messenger.paths import BrokenPaths
from kv_messenger.peers import NEW_WEIGHTS, Hello, Peer

DRAIN_SECONDS = 2.0
"""How long a sender has to confirm a cancel before it is fenced."""
IDLE_SECONDS = 300.0
"""A sender that has had no transfer for this long is hung up on, which frees its NICs' queue pairs."""
OPENINGS = 1 << 14


@dataclass(frozen=True)
class Fetch:
    """Have the sender at `address` write the KV of `tokens`, from the `held` pages to `end`, into `pages`."""

    transfer: int
    """Never used before on this receiver."""
    address: str
    tokens: list[int]
    pages: list[int]
    group: int = 0
    """The dp_rank whose pages they are."""
    held: int = 0
    """How many of the first pages have their KV already."""
    details: bytes = b""
    """Whatever else the sender's node needs to know about the prompt."""
    end: int | None = None
    """The position at which the range stops: that of the last token at most, and by default.

    Whole pages are written, so the rest of the range's last page is overwritten too.
    """
    reports_progress: bool = False
    """Whether to give `Pending` notices for it."""
    traceparent: str = ""
    """For `Requested`: the span under which the sender\'s node may record its work."""
    window_pages: list[int] = field(default_factory=list)
    """From the first position, like `pages`. Only those of the last window are written."""
    states: list[int] = field(default_factory=list)
    """The first gets the state at `end`."""
    source_group: int | None = None
    """The sender's dp_rank, if it must be a certain one."""
    seconds: float | None = None
    """After which it is given up, whatever progress its sender reports."""

    def targets(self, kind: KvKind) -> list[int]:
        return (self.pages, self.window_pages, self.states)[kind]


@dataclass(frozen=True)
class Abandon:
    transfer: int


@dataclass(frozen=True)
class Pending:
    """These transfers are not over, but their sender is making progress."""

    transfers: list[int]


@dataclass(frozen=True)
class Fetched:
    transfer: int
    error: str | None = None
    held: int = 0
    group: int = 0
    """If the sender refused for lack of the whole range: the positions that it holds, and their dp_rank."""
    bytes: int = field(default=0, compare=False)
    timed_out: bool = field(default=False, compare=False)
    """Whether its deadline passed."""


@dataclass(eq=False)
class _Transfer:
    fetch: Fetch
    end: int
    peer: Peer
    tag: int
    deadline: float
    request: RangeRequest | None = None
    checked_routes: list[tuple[int, planner.Route]] = field(default_factory=list)
    unarmed: set[Link] = field(default_factory=set)
    awaited: set[Link] = field(default_factory=set)
    bytes: int = 0
    asked: bool = False
    cancelled: str | None = None
    timed_out: bool = False
    sent_sums: list[int] | None = None
    own_sums: dict[tuple[int, planner.Route], int] = field(default_factory=dict)


class Receiver(Caller):
    def __init__(
        self, hello: Terms | Hello, timeout: float, secret: bytes = b"", verify: bool = False
    ) -> None:
        super().__init__(hello, timeout, secret)
        self._verify = verify
        self._transfers: dict[int, _Transfer] = {}
        self._by_tag: dict[int, _Transfer] = {}
        self._tags = (number % TAG_LIMIT for number in itertools.count())
        self._peers: dict[str, Peer] = {}
        self._openings: OrderedDict[int, int] = OrderedDict()
        """The sender's dp_rank that each recent prompt went to."""
        self.broken_paths = BrokenPaths()

    def renew(self, fingerprint: str) -> list[object]:
        """What was learned of a path may have been about the old weights, so it is forgotten."""
        out = super().renew(fingerprint)
        for peer in self._peers.values():  # Also those whose handshakes are under way.
            self._fence(peer, NEW_WEIGHTS)
        self._peers.clear()
        self.broken_paths = BrokenPaths()
        return out + self._take_out()

    def _on(self, event: object) -> None:
        match event:
            case Fetch():
                self._fetch(event)
            case Armed(link, tag):
                self._count_armed(link, tag)
            case Polled(rank, Arrived(number, tag)):
                self._count_arrived(Link(rank, number), tag)
            case Digested(owner=number, route=route, value=value, group=group) if number in self._transfers:
                transfer = self._transfers[number]
                transfer.own_sums[group, route] = value
                self._compare(transfer)
            case Abandon(number) if number in self._transfers:
                self._cancel(self._transfers[number], "cancelled")
            case _:
                super()._on(event)

    def _fetch(self, fetch: Fetch) -> None:
        last = len(fetch.tokens) - 1
        if fetch.end is not None and not 0 <= fetch.end <= last:
            error = f"a range of {len(fetch.tokens)} tokens cannot end at position {fetch.end}"
            self._out.append(Fetched(fetch.transfer, error))
            return
        end = last if fetch.end is None else fetch.end
        # There is nothing to send, and a sender would drop the peer that asked for it.
        if self._terms.paging.pages_for(end) <= fetch.held:
            self._out.append(Fetched(fetch.transfer))
            return
        if (reason := self.broken_paths.refusal(fetch.address, self._now)) is not None:
            self._out.append(Fetched(fetch.transfer, reason))
            return
        if fetch.address not in self._peers:
            self._peers[fetch.address] = self._call(fetch.address)
        peer = self._peers[fetch.address]
        tag = next(tag for tag in self._tags if tag not in self._by_tag)
        transfer = _Transfer(
            fetch, end, peer, tag, deadline=self._now + min(self._timeout, fetch.seconds or math.inf)
        )
        self._transfers[fetch.transfer] = self._by_tag[tag] = transfer
        if peer.ready:
            self._arm(transfer)

    def _welcome(self, peer: Peer) -> None:
        peer.used_at = self._now
        self.broken_paths.clear(self._address_of(peer))
        for transfer in self._of(peer):
            self._arm(transfer)

    def _arm(self, transfer: _Transfer) -> None:
        fetch = transfer.fetch
        peer = transfer.peer
        tokens = fetch.tokens[: transfer.end + 1]
        # Scrambled, so that the choice of replicas cannot fall into step with that of dp_ranks.
        seed = fetch.transfer * 0x9E3779B1 % 2**32 >> 12
        if not (seeds := self._linked_seeds(peer, fetch.group, seed)):
            self._end(transfer, describe_unlinked(peer))
            return
        choices = [each for each in seeds if each == fetch.source_group] or list(seeds)
        source_dp_rank = self._choose_dp_rank(peer, choices, fetch.address, tokens, seed)
        kv_groups = self._terms.kv_groups
        targets = {}
        for layout in kv_groups:
            sent = planner.pages_sent(layout, fetch.held, transfer.end)
            targets[layout.kind] = fetch.targets(layout.kind)[sent.start : sent.stop]
        request = transfer.request = RangeRequest(
            transfer=fetch.transfer,
            tag=transfer.tag,
            tokens=tokens,
            pages=targets[KvKind.FULL],
            window_pages=targets.get(KvKind.WINDOW, []),
            states=targets.get(KvKind.STATE, []),
            source_dp_rank=source_dp_rank,
            target_dp_rank=fetch.group,
            seed=seeds[source_dp_rank],
            verify=self._verify,
            held=fetch.held,
            details=fetch.details,
            traceparent=fetch.traceparent,
        )
        routes = request.routes(peer.terms, self._terms)
        transfer.checked_routes = planner.checked_routes(kv_groups, routes)
        counts: Counter[Link] = Counter()
        for layout, group_routes in zip(kv_groups, routes, strict=True):
            for route in group_routes:
                link = peer.links[route.source_rank, route.target_rank]
                counts += {link: layout.layers * len(targets[layout.kind])}  # This keeps no count of zero.
                transfer.bytes += route.length * layout.layers * len(targets[layout.kind])
        transfer.unarmed = set(counts)
        transfer.awaited = set(counts)
        self._out += [Expect(link, transfer.tag, count) for link, count in counts.items()]

    def _choose_dp_rank(
        self, peer: Peer, choices: list[int], address: str, tokens: list[int], seed: int
    ) -> int:
        """The receiver chooses, because it arms its counters before the sender hears of the transfer. It
        takes the least loaded, but counts in its favour what a dp_rank should have cached."""
        if len(choices) == 1:
            return choices[0]
        first = seed // 1024 % len(choices)
        loads = dict.fromkeys(choices[first:] + choices[:first], 0)
        for other in self._of(peer):
            if other.request and other.request.source_dp_rank in loads:
                loads[other.request.source_dp_rank] += len(other.request.tokens)
        # A prompt is known by its longest opening whose length is a power of two.
        longest = 1 << len(tokens).bit_length() - 1
        keys = {length: hash((address, *tokens[:length])) for length in (longest, longest // 2)}
        for length, key in keys.items():
            if (known := self._openings.get(key, -1)) in loads:
                loads[known] -= length
                break
        self._openings.pop(keys[longest], None)
        dp_rank = self._openings[keys[longest]] = min(loads, key=loads.__getitem__)
        if len(self._openings) > OPENINGS:
            self._openings.popitem(last=False)
        return dp_rank

    def _count_armed(self, link: Link, tag: int) -> None:
        transfer = self._by_tag.get(tag)
        if transfer and link in transfer.unarmed:
            transfer.unarmed.remove(link)
            if not transfer.unarmed and transfer.request:  # Not sooner: a write would find no counter.
                transfer.asked = True
                self._send(transfer.peer, transfer.request)

    def _count_arrived(self, link: Link, tag: int) -> None:
        transfer = self._by_tag.get(tag)
        if transfer and link in transfer.awaited:
            transfer.awaited.remove(link)
            if not transfer.awaited:
                self._arrive(transfer)

    def _arrive(self, transfer: _Transfer) -> None:
        if not (request := transfer.request) or not request.verify:
            self._end(transfer, None)
            return
        for group, route in transfer.checked_routes:
            pages = request.targets(self._terms.kv_groups[group].kind)
            self._out.append(
                Digest(sending=False, owner=request.transfer, route=route, pages=pages, group=group)
            )

    def _compare(self, transfer: _Transfer) -> None:
        if transfer.sent_sums is not None and len(transfer.own_sums) == len(transfer.checked_routes):
            same = transfer.sent_sums == [transfer.own_sums[each] for each in transfer.checked_routes]
            self._end(transfer, None if same else "the checksum of the KV that arrived is not the sender's")

    def _read(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Working):
            self._extend(peer, message.transfers)
            return
        if not isinstance(message, Drained | Checksums):
            raise ProtocolError(f"a sender may not send {type(message).__name__}")
        transfer = self._transfers.get(message.transfer)
        if transfer is None or transfer.peer is not peer:  # It ended while the message travelled.
            return
        if isinstance(message, Drained):
            self._end(transfer, transfer.cancelled or f"{message.reason:.500}", message.held, message.dp_rank)
        else:
            transfer.sent_sums = message.values
            self._compare(transfer)

    def _extend(self, peer: Peer, numbers: list[int]) -> None:
        pending = []
        for number in numbers:
            transfer = self._transfers.get(number)
            if transfer and transfer.peer is peer and not (transfer.cancelled or transfer.fetch.seconds):
                transfer.deadline = self._now + self._timeout
                if transfer.fetch.reports_progress:
                    pending.append(number)
        if pending:
            self._out.append(Pending(pending))

    def _cancel(self, transfer: _Transfer, reason: str) -> None:
        if not transfer.asked:
            self._end(transfer, reason)
        elif not transfer.cancelled:
            transfer.cancelled = reason
            transfer.deadline = self._now + DRAIN_SECONDS
            self._send(transfer.peer, Cancel(transfer.fetch.transfer))

    def _expire(self) -> None:
        for address in self.broken_paths.take_due(self._now):
            self._peers[address] = self._call(address)
        for address, peer in list(self._peers.items()):
            idle = peer.ready and self._now >= peer.used_at + IDLE_SECONDS and not self._of(peer)
            if idle and peer.fenced is None:
                del self._peers[
                    address
                ]  # The next fetch calls anew, without waiting for these links to close.
                self._fence(peer, f"no transfer for {IDLE_SECONDS:g} s")
            else:
                self._redial(peer)
        for transfer in [each for each in self._transfers.values() if self._now >= each.deadline]:
            if transfer.cancelled:
                self._fence(transfer.peer, f"the sender did not drain within {DRAIN_SECONDS:g} s")
            else:
                transfer.timed_out = True
                seconds = transfer.fetch.seconds or self._timeout
                self._cancel(transfer, f"no KV, and no progress at its sender, within {seconds:g} s")

    def _lose(self, peer: Peer, reason: str) -> None:
        if peer in self._peers.values():  # Or this side hung up, and the path is sound.
            address = self._address_of(peer)
            del self._peers[address]
            self.broken_paths.mark(address, reason, self._now)
        for transfer in self._of(peer):
            self._end(transfer, reason)

    def _address_of(self, peer: Peer) -> str:
        return next(address for address, known in self._peers.items() if known is peer)

    def _of(self, peer: Peer) -> list[_Transfer]:
        return [transfer for transfer in self._transfers.values() if transfer.peer is peer]

    def _end(self, transfer: _Transfer, error: str | None, held: int = 0, group: int = 0) -> None:
        transfer.peer.used_at = self._now
        del self._transfers[transfer.fetch.transfer], self._by_tag[transfer.tag]
        self._out += [Forget(link, transfer.tag) for link in transfer.awaited]
        self._out.append(
            Fetched(transfer.fetch.transfer, error, held, group, transfer.bytes, timed_out=transfer.timed_out)
        )
