"""What the sender and the receiver ask of a rank's port, and what ports report to them."""

from typing import Generic, TypeVar

from msgspec import Struct

from fabric_lib import Event
from kv_messenger.planner import ListedPages, Route

E = TypeVar("E", bound=Event, covariant=True)


class _Record(Struct, frozen=True, array_like=True):
    """It may travel between the ranks of a node."""


class Link(_Record, frozen=True):
    rank: int
    """Ours."""
    number: int


class OnLink(_Record, frozen=True):
    link: Link

    @property
    def rank(self) -> int:
        return self.link.rank


class Connect(_Record, frozen=True):
    """Answered by `Connected`."""

    rank: int
    address: str
    attempt: int


class Send(OnLink, frozen=True):
    payload: bytes


class Write(OnLink, frozen=True):
    """Answered by `JobWritten`, unless the link closes first."""

    job: int
    length: int
    source: ListedPages
    target: ListedPages
    region: bytes
    tag: int


class Expect(OnLink, frozen=True):
    """Answered by `Armed`, and later by the fabric's `Arrived`."""

    tag: int
    count: int


class Forget(OnLink, frozen=True):
    tag: int


class Fence(OnLink, frozen=True):
    """Answered by the fabric's `Closed`, unless that has come already."""

    reason: str


class Watch(_Record, frozen=True):
    """Answered by the fabric's `Advanced`, as the rank's layer counter rises."""

    rank: int
    until: int


class Digest(_Record, frozen=True):
    """A checksum of a route's heads of some pages, in a KV group's layers. Answered by `Digested`."""

    sending: bool
    owner: int
    """A job when `sending`, and otherwise a transfer. The two are numbered apart."""
    route: Route
    pages: list[int]
    group: int = 0

    @property
    def rank(self) -> int:
        return self.route.source_rank if self.sending else self.route.target_rank


Action = Write | Watch | Connect | Send | Expect | Forget | Fence | Digest


class Polled(_Record, Generic[E], frozen=True):
    """An event of the fabric, and the rank at which it happened."""

    rank: int
    event: E


class JobWritten(_Record, frozen=True):
    """The fabric's `Written`, for one of this job's writes."""

    job: int


class Connected(_Record, frozen=True):
    attempt: int
    link: Link


class Armed(_Record, frozen=True):
    link: Link
    tag: int


class Digested(_Record, frozen=True):
    sending: bool
    owner: int
    route: Route
    value: int
    group: int = 0


Report = JobWritten | Polled | Connected | Armed | Digested


class Tick:
    """Time to look at deadlines."""
