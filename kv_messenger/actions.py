"""What the sender and the receiver ask of the fabric, and the two events that only their driver makes."""

from dataclasses import dataclass

from kv_messenger.messages import Message
from kv_messenger.planner import PagedWrite


@dataclass(frozen=True)
class Connect:
    """Answered at once by `Connected`."""

    address: str


@dataclass(frozen=True)
class Send:
    link: int
    message: Message


@dataclass(frozen=True)
class Write:
    """Answered by `Landed`, unless the link closes first."""

    link: int
    job: int
    write: PagedWrite
    region: bytes
    tag: int


@dataclass(frozen=True)
class Expect:
    link: int
    tag: int
    count: int


@dataclass(frozen=True)
class Forget:
    link: int
    tag: int


@dataclass(frozen=True)
class Fence:
    link: int
    reason: str


@dataclass(frozen=True)
class Watch:
    until: int


@dataclass(frozen=True)
class Connected:
    address: str
    link: int


@dataclass(frozen=True)
class Landed:
    job: int


@dataclass(frozen=True)
class Tick:
    """Time to look at deadlines."""
