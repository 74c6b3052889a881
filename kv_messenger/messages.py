"""What a receiver and a sender say to each other. There is no "done": the receiver counts."""

import msgspec

from kv_messenger import planner
from kv_messenger.layout import KvKind, Layout

PROTOCOL = 4


class ProtocolError(Exception):
    """A peer said something that cannot be acted on."""


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Knock(_Message, frozen=True):
    nonce: bytes


class Challenge(_Message, frozen=True):
    nonce: bytes
    proof: bytes


class Terms(_Message, frozen=True):
    """What one side of a node tells its peers about itself."""

    fingerprint: str
    """Of the model's config and weights."""
    kv_groups: list[Layout]
    """They follow one another in the pool. The first is of the kind FULL, though it may have no layers."""
    ranks: list[bytes]
    """For each rank: a sender's fabric address, or the descriptor of a receiver's pool."""
    proof: bytes = b""

    @property
    def paging(self) -> Layout:
        """For what all KV groups have in common: `page_size`, `tp` and `dp`."""
        return self.kv_groups[0]


class Join(_Message, frozen=True):
    """The receiver's one message on a link between other ranks than the two first."""

    ticket: bytes
    rank: int


class Ready(_Message, frozen=True):
    """The answer to a `Join`, on its link."""


class Beat(_Message, frozen=True):
    pass


class Goodbye(_Message, frozen=True):
    reason: str


class RangeRequest(_Message, frozen=True):
    """Asks for the KV of the positions from the end of the `held` pages up to `end`, to go into `pages`."""

    transfer: int
    tag: int
    tokens: list[int]
    """From the first position, and one beyond the range: a draft head's KV depends on the next token."""
    pages: list[int]
    source_dp_rank: int
    target_dp_rank: int
    seed: int
    verify: bool
    held: int = 0
    details: bytes = b""
    traceparent: str = ""
    """A sender that does not know this field passes over it, as it would not over one in `details`."""
    window_pages: list[int] = []
    states: list[int] = []
    """Where the KV of those kinds goes: as many pages as `planner.pages_sent` says."""

    def targets(self, kind: KvKind) -> list[int]:
        return (self.pages, self.window_pages, self.states)[kind]

    @property
    def end(self) -> int:
        return len(self.tokens) - 1

    def routes(self, sender: Terms, receiver: Terms) -> list[list[planner.Route]]:
        """For each KV group."""
        return [
            planner.routes(source, target, self.source_dp_rank, self.target_dp_rank, self.seed)
            for source, target in zip(sender.kv_groups, receiver.kv_groups, strict=True)
        ]


class Checksums(_Message, frozen=True):
    """Of what was sent on each of `planner.checked_routes`, if the receiver asked."""

    transfer: int
    values: list[int]


class Working(_Message, frozen=True):
    """The sender has computed or written something since it last said so, and still owes these transfers."""

    transfers: list[int]


class Cancel(_Message, frozen=True):
    transfer: int


class Drained(_Message, frozen=True):
    """The sender gave up a transfer or was told to, and none of its writes can still land."""

    transfer: int
    reason: str
    held: int = 0
    dp_rank: int = 0
    """If it refused for lack of the whole range: the positions that it does hold, and where."""


_Greeting = Knock | Challenge | Terms | Join | Ready
Message = _Greeting | Beat | Goodbye | RangeRequest | Working | Checksums | Cancel | Drained


class _Envelope(msgspec.Struct, array_like=True):
    """Every version of the protocol sends an array that begins with its number."""

    protocol: int
    message: msgspec.Raw = msgspec.Raw()


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode((PROTOCOL, message))


def decode(payload: bytes) -> Message:
    try:
        envelope = _ENVELOPES.decode(payload)
        if envelope.protocol != PROTOCOL:
            raise ProtocolError(f"protocol version differs: {PROTOCOL} here, {envelope.protocol} there")
        return _MESSAGES.decode(envelope.message)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error!s:.200}") from error


_ENVELOPES = msgspec.msgpack.Decoder(_Envelope)
_MESSAGES = msgspec.msgpack.Decoder(Message)
