"""How two nodes become peers. They may exchange KV only if they share a secret and it means the same on both.

receiver                    sender
Knock          ->
               <-  Challenge   proves the secret, before it is given any memory key
Terms          ->              proves the secret; the KV groups, and the pools' descriptors
               <-  Terms       the KV groups, and the ranks' addresses
Join           ->              on each further link
               <-  Ready       on that link

The receiver asks for KV once each further link has joined or failed. It does without those that failed, if
any transfer can, and dials them again from time to time.
"""

import hmac
import itertools
import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from fabric_lib import Accepted
from kv_messenger import planner
from kv_messenger.actions import Connect, Connected, Fence, Link, Polled, Send
from kv_messenger.layout import KvKind
from kv_messenger.messages import Challenge, Join, Knock, Message, ProtocolError, Ready, Terms, encode
from kv_messenger.peers import CONTROL, Hello, Peer, Side

NONCE_BYTES = 16
MAX_RANKS = 1024
REDIAL_SECONDS = 30.0


def check(ours: Terms, theirs: Terms) -> None:
    for layout in theirs.kv_groups:
        for name in ("pages", "heads", "tp", "dp", "replicas"):
            if (count := getattr(layout, name)) < 1:
                raise ProtocolError(f"handshake refused: the peer's layout has {name} = {count}")
        if layout.tp % layout.replicas:
            raise ProtocolError(
                f"handshake refused: {layout.replicas} replicas do not divide {layout.tp} ranks"
            )
        if not layout.tp * layout.dp == len(theirs.ranks) <= MAX_RANKS:
            raise ProtocolError(
                f"handshake refused: the peer must name each of its ranks, {MAX_RANKS} at most"
            )
    pagings = {(each.tp, each.page_size) for each in theirs.kv_groups}
    pools = {(each.kind, each.pages) for each in theirs.kv_groups}
    if len(pagings) > 1 or len(pools) > len(dict(pools)):
        raise ProtocolError("handshake refused: the peer's KV groups are not all paged and split alike")
    for (term, here), (_, there) in zip(_must_agree(ours), _must_agree(theirs), strict=True):
        if here != there:
            raise ProtocolError(f"handshake refused: {term} differs: {here!r} here, {there!r:.80} there")


def _must_agree(terms: Terms) -> Iterator[tuple[str, object]]:
    yield "KV group count (a draft's KV is a group: --speculative-config)", len(terms.kv_groups)
    for index, layout in enumerate(terms.kv_groups):
        where = f" in KV group {index}" if index else ""
        if index and layout.kind is KvKind.FULL:
            where += " (a draft's: --speculative-config)"
        yield f"KV dtype (--dtype, --kv-cache-dtype){where}", layout.dtype
        yield f"page size (--block-size){where}", layout.page_size
        yield f"kind and window{where}", (layout.kind.name, layout.window)
        yield f"layer count{where}", layout.layers
        yield f"KV head count{where}", layout.heads * layout.tp // layout.replicas
        yield f"head size{where}", (layout.vectors, layout.head_dim)
    yield "model fingerprint (config and weights)", terms.fingerprint


def _proof(secret: bytes, purpose: bytes, peer: Peer) -> bytes:
    return hmac.digest(secret, purpose + peer.nonces, "sha256")


def _ticket(secret: bytes, peer: Peer, ranks: tuple[int, int]) -> bytes:
    return _proof(secret, b"join %d %d " % ranks, peer)


def _verify(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise ProtocolError("handshake refused: the cluster secret (KVBATON_CLUSTER_SECRET) differs")


def describe_unlinked(peer: Peer) -> str:
    (theirs, ours), reason = min(peer.unlinked.items())
    others = f", nor can {len(peer.unlinked) - 1} more pairs be linked" if len(peer.unlinked) > 1 else ""
    return f"rank {ours} cannot reach the sender's rank {theirs} ({reason}){others}"


class Caller(Side):
    """The receiver's half."""

    def __init__(self, hello: Terms | Hello, timeout: float, secret: bytes) -> None:
        super().__init__(hello, timeout, secret)
        self._attempts = itertools.count()
        self._dialled: dict[int, tuple[Peer, tuple[int, int]]] = {}

    @abstractmethod
    def _welcome(self, peer: Peer) -> None:
        """The peer has become ready."""

    def _call(self, address: str) -> Peer:
        peer = Peer(met_at=self._now, received_at=self._now, nonces=secrets.token_bytes(NONCE_BYTES))
        self._dial(peer, CONTROL, address)
        return peer

    def _dial_further(self, peer: Peer, pairs: Iterable[tuple[int, int]]) -> None:
        peer.dialled_at = self._now
        for ranks in sorted(pairs):
            self._dial(peer, ranks, peer.terms.ranks[ranks[0]].decode(errors="replace"))

    def _redial(self, peer: Peer) -> None:
        due = peer.ready and peer.fenced is None and self._now >= peer.dialled_at + REDIAL_SECONDS
        if due and peer.num_open == len(peer.links):
            self._dial_further(peer, peer.unlinked)

    def _close(self, link: Link, reason: str) -> None:
        peer = self._by_link.get(link)
        if peer is None or peer.fenced is not None or link not in peer.joining:
            super()._close(link, reason)
            return
        del self._by_link[link]
        peer.unlinked[peer.joining.pop(link)] = reason
        peer.num_open -= 1
        self._finish_handshake(peer)

    def _finish_handshake(self, peer: Peer) -> None:
        if peer.ready or peer.num_open > len(peer.links):
            return
        if any(self._linked_seeds(peer, dp_rank, 0) for dp_rank in range(self._terms.paging.dp)):
            peer.ready = True
            self._welcome(peer)
        else:
            self._fence(peer, describe_unlinked(peer))

    def _linked_seeds(self, peer: Peer, dp_rank: int, seed: int) -> dict[int, int]:
        """The sender's dp_ranks that can write to ours, and the seed to give each."""
        if not peer.unlinked:
            return dict.fromkeys(range(peer.terms.paging.dp), seed)
        return planner.linked_seeds(peer.terms.kv_groups, self._terms.kv_groups, peer.links, dp_rank, seed)

    def _dial(self, peer: Peer, ranks: tuple[int, int], address: str) -> None:
        attempt = next(self._attempts)
        self._dialled[attempt] = (peer, ranks)
        peer.num_open += 1
        self._out.append(Connect(rank=ranks[1], address=address, attempt=attempt))

    def _on(self, event: object) -> None:
        match event:
            case Connected(attempt, link):
                peer, ranks = self._dialled.pop(attempt)
                self._by_link[link] = peer
                if peer.fenced is not None:
                    self._out.append(Fence(link, peer.fenced))
                elif ranks == CONTROL:
                    peer.links[CONTROL] = link
                    self._send(peer, Knock(peer.nonces))
                else:
                    peer.joining[link] = ranks
                    ticket = _ticket(self._secret, peer, ranks)
                    self._out.append(Send(link, encode(Join(ticket, link.rank))))
            case Polled(rank, Accepted(number)):
                self._out.append(Fence(Link(rank, number), "this node receives KV and sends none"))

    def _greet(self, peer: Peer, link: Link, message: Message) -> None:
        challenged = len(peer.nonces) > NONCE_BYTES
        match message:
            case Challenge(nonce, proof) if not challenged and len(nonce) == NONCE_BYTES:
                peer.nonces += nonce
                _verify(proof, _proof(self._secret, b"sender", peer))
                self._send(peer, replace(self._terms, proof=_proof(self._secret, b"receiver", peer)))
            case Terms() if challenged and not peer.accepted:
                check(self._terms, message)
                peer.accepted = message
                self._dial_further(
                    peer, planner.rank_pairs(message.kv_groups, self._terms.kv_groups) - {CONTROL}
                )
                self._finish_handshake(peer)
            case Ready() if link in peer.joining:
                ranks = peer.joining.pop(link)
                peer.links[ranks] = link
                peer.unlinked.pop(ranks, None)
                self._finish_handshake(peer)
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__} in the handshake")


class Callee(Side):
    """The sender's half."""

    def _on(self, event: object) -> None:
        match event:
            case Polled(rank, Accepted(number)):
                link = Link(rank, number)
                peer = Peer(met_at=self._now, received_at=self._now, links={CONTROL: link}, num_open=1)
                self._by_link[link] = peer

    def _greet(self, peer: Peer, link: Link, message: Message) -> None:
        match message:
            case Knock(nonce) if not peer.nonces and not link.rank and len(nonce) == NONCE_BYTES:
                ours = secrets.token_bytes(NONCE_BYTES)
                peer.nonces = nonce + ours
                self._send(peer, Challenge(ours, _proof(self._secret, b"sender", peer)))
            case Terms() if peer.nonces and not peer.accepted:
                _verify(message.proof, _proof(self._secret, b"receiver", peer))
                check(self._terms, message)
                peer.accepted = message
                peer.ready = True
                self._send(peer, self._terms)
            case Join(ticket, rank) if not peer.nonces:
                self._join(link, ticket, (link.rank, rank))
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__} in the handshake")

    def _join(self, link: Link, ticket: bytes, ranks: tuple[int, int]) -> None:
        for peer in dict.fromkeys(self._by_link.values()):
            has_ticket = hmac.compare_digest(ticket, _ticket(self._secret, peer, ranks))
            if has_ticket and peer.ready and peer.fenced is None and ranks in self._missing(peer):
                peer.links[ranks] = link
                self._by_link[link] = peer
                peer.num_open += 1
                self._out.append(Send(link, encode(Ready())))
                return
        raise ProtocolError("no handshake waits for this link")

    def _missing(self, peer: Peer) -> set[tuple[int, int]]:
        return planner.rank_pairs(self._terms.kv_groups, peer.terms.kv_groups) - peer.links.keys()
