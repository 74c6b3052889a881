"""How two nodes become peers. They may exchange KV only if they share a secret and it means the same on both.

receiver                    sender
Knock          ->
               <-  Challenge   proves the secret, before it is given any memory key
Hello          ->              proves the secret; the layout, and the pools' descriptors
               <-  Hello       the layout, and the ranks' addresses
Join           ->              on each further link
               <-  Ready
"""

import hmac
import itertools
import secrets
from abc import abstractmethod
from dataclasses import replace

from kv_messenger import planner
from kv_messenger.actions import Called, Connect, Connected, Fence, Link, Send
from kv_messenger.messages import Challenge, Hello, Join, Knock, Message, ProtocolError, Ready, encode
from kv_messenger.peers import CONTROL, Peer, Side

NONCE_BYTES = 16
MAX_RANKS = 1024


def check(ours: Hello, theirs: Hello) -> None:
    for layout in theirs.layouts:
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
    if len({(each.pages, each.tp, each.page_size, each.dtype) for each in theirs.layouts}) > 1:
        raise ProtocolError("handshake refused: the peer's draft is not paged and split as its model is")
    there = _terms(theirs)
    for term, value in _terms(ours).items():
        if there[term] != value:
            raise ProtocolError(
                f"handshake refused: {term} differs: {value!r} here, {there[term]!r:.80} there"
            )


def _terms(hello: Hello) -> dict[str, object]:
    layout, draft = hello.layout, hello.draft
    return {
        "KV dtype (--dtype, --kv-cache-dtype)": layout.dtype,
        "page size (--block-size)": layout.page_size,
        "layer count": layout.layers,
        "KV head count": layout.heads * layout.tp // layout.replicas,
        "head size": (layout.vectors, layout.head_dim),
        "draft's layers, heads and head size (--speculative-config)": draft
        and (draft.layers, draft.heads * draft.tp // draft.replicas, draft.vectors * draft.head_dim),
        "model fingerprint (config and weights)": hello.fingerprint,
    }


def _rank_pairs(sender: Hello, receiver: Hello) -> set[tuple[int, int]]:
    return set().union(*map(planner.rank_pairs, sender.layouts, receiver.layouts))


def _proof(secret: bytes, purpose: bytes, peer: Peer) -> bytes:
    return hmac.digest(secret, purpose + peer.nonces, "sha256")


def _verify(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise ProtocolError("handshake refused: the cluster secret (KVBATON_CLUSTER_SECRET) differs")


class Caller(Side):
    """The receiver's half."""

    def __init__(self, hello: Hello, timeout: float, secret: bytes) -> None:
        super().__init__(hello, timeout, secret)
        self._tokens = itertools.count()
        self._dialled: dict[int, tuple[Peer, tuple[int, int]]] = {}

    @abstractmethod
    def _welcome(self, peer: Peer) -> None:
        """The peer has become ready."""

    def _call(self, address: str) -> Peer:
        peer = Peer(self._now, nonces=secrets.token_bytes(NONCE_BYTES))
        self._dial(peer, CONTROL, address)
        return peer

    def _dial(self, peer: Peer, ranks: tuple[int, int], address: str) -> None:
        self._dialled[token := next(self._tokens)] = peer, ranks
        peer.uncut += 1
        self._out.append(Connect(ranks[1], address, token))

    def _on(self, event: object) -> None:
        match event:
            case Connected(token, link):
                peer, ranks = self._dialled.pop(token)
                peer.links[ranks], self._by_link[link] = link, peer
                first = (
                    Knock(peer.nonces)
                    if ranks == CONTROL
                    else Join(_proof(self._secret, b"join", peer), link.rank)
                )
                self._out.append(
                    Send(link, encode(first)) if peer.fenced is None else Fence(link, peer.fenced)
                )
            case Called(link):
                self._out.append(Fence(link, "this node receives KV and sends none"))

    def _greet(self, peer: Peer, link: Link, message: Message) -> None:
        challenged = len(peer.nonces) > NONCE_BYTES
        match message:
            case Challenge(nonce, proof) if not challenged and len(nonce) == NONCE_BYTES:
                peer.nonces += nonce
                _verify(proof, _proof(self._secret, b"sender", peer))
                self._send(peer, replace(self._hello, proof=_proof(self._secret, b"receiver", peer)))
            case Hello() if challenged and not peer.hello:
                check(self._hello, message)
                peer.hello = message
                for ranks in sorted(_rank_pairs(message, self._hello) - {CONTROL}):
                    self._dial(peer, ranks, message.ranks[ranks[0]].decode(errors="replace"))
            case Ready() if peer.hello and len(peer.links) == peer.uncut:
                peer.ready = True
                self._welcome(peer)
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__} in the handshake")


class Callee(Side):
    """The sender's half."""

    def _on(self, event: object) -> None:
        if isinstance(event, Called):
            self._by_link[event.link] = Peer(self._now, {CONTROL: event.link}, uncut=1)

    def _greet(self, peer: Peer, link: Link, message: Message) -> None:
        match message:
            case Knock(nonce) if not peer.nonces and not link.rank and len(nonce) == NONCE_BYTES:
                peer.nonces = nonce + (ours := secrets.token_bytes(NONCE_BYTES))
                self._send(peer, Challenge(ours, _proof(self._secret, b"sender", peer)))
            case Hello() if peer.nonces and not peer.hello:
                _verify(message.proof, _proof(self._secret, b"receiver", peer))
                check(self._hello, message)
                peer.hello = message
                self._send(peer, self._hello)
                self._count_links(peer)
            case Join(ticket, rank) if not peer.nonces:
                self._join(link, ticket, (link.rank, rank))
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__} in the handshake")

    def _join(self, link: Link, ticket: bytes, ranks: tuple[int, int]) -> None:
        for peer in dict.fromkeys(self._by_link.values()):
            joining = peer.hello and not peer.ready and peer.fenced is None
            if (
                joining
                and hmac.compare_digest(ticket, _proof(self._secret, b"join", peer))
                and ranks in self._missing(peer)
            ):
                peer.links[ranks], self._by_link[link] = link, peer
                peer.uncut += 1
                self._count_links(peer)
                return
        raise ProtocolError("no handshake waits for this link")

    def _missing(self, peer: Peer) -> set[tuple[int, int]]:
        return _rank_pairs(self._hello, peer.terms) - peer.links.keys()

    def _count_links(self, peer: Peer) -> None:
        if not self._missing(peer):
            peer.ready = True
            self._send(peer, Ready())
