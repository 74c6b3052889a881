"""What the sender and the receiver ask of a rank's port, and what ports tell them."""

from dataclasses import dataclass

from kv_messenger.planner import PagedWrite


@dataclass(frozen=True)
class Link:
    rank: int
    """Ours."""
    number: int


@dataclass(frozen=True)
class OnLink:
    link: Link

    @property
    def rank(self) -> int:
        return self.link.rank


@dataclass(frozen=True)
class Connect:
    """Answered by `Connected`."""

    rank: int
    address: str
    token: int


@dataclass(frozen=True)
class Send(OnLink):
    payload: bytes


@dataclass(frozen=True)
class Write(OnLink):
    """Answered by `Landed`, unless the link closes first."""

    job: int
    write: PagedWrite
    region: bytes
    tag: int


@dataclass(frozen=True)
class Expect(OnLink):
    """Answered by `Armed`, and later by `Filled`."""

    tag: int
    count: int


@dataclass(frozen=True)
class Forget(OnLink):
    tag: int


@dataclass(frozen=True)
class Fence(OnLink):
    """Answered by `Cut`, unless that has come already."""

    reason: str


@dataclass(frozen=True)
class Watch:
    rank: int
    until: int


@dataclass(frozen=True)
class Digest:
    """A checksum of some heads of some pages, in all layers. Answered by `Digested`."""

    rank: int
    owner: int
    route: int
    pages: list[int]
    head: int
    heads: int


Action = Connect | Send | Write | Expect | Forget | Fence | Watch | Digest


@dataclass(frozen=True)
class Connected:
    token: int
    link: Link


@dataclass(frozen=True)
class Called:
    link: Link


@dataclass(frozen=True)
class Heard:
    link: Link
    payload: bytes


@dataclass(frozen=True)
class Landed:
    job: int


@dataclass(frozen=True)
class Armed:
    link: Link
    tag: int


@dataclass(frozen=True)
class Filled:
    link: Link
    tag: int


@dataclass(frozen=True)
class Cut:
    link: Link
    reason: str


@dataclass(frozen=True)
class Counted:
    """The value of a rank's layer counter."""

    rank: int
    layers: int


@dataclass(frozen=True)
class Digested:
    owner: int
    route: int
    value: int


Report = Connected | Called | Heard | Landed | Armed | Filled | Cut | Counted | Digested


@dataclass(frozen=True)
class Tick:
    """Time to look at deadlines."""
