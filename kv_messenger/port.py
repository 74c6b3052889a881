"""One rank's end of the fabric: carries out actions on its pool, and reports what happens."""

from collections.abc import Callable

from fabric_lib import Accepted, Advanced, Arrived, Closed, Fabric, LayerCounter, Memory, Received, Written
from kv_messenger import actions as to
from kv_messenger.actions import Action, Link, Report

Checksum = Callable[[list[int], int, int], int]
"""(pages, the first head, how many heads) -> a checksum of them in all layers, below 2**63"""


class Port:
    def __init__(
        self,
        rank: int,
        fabric: Fabric,
        pool: Memory,
        counter: LayerCounter | None = None,
        checksum: Checksum | None = None,
    ) -> None:
        """The leaders of a sender's groups need their `counter`. `checksum` is for receivers that verify."""
        self.rank, self.fabric, self.region = rank, fabric, fabric.register(pool)
        self._counter, self._checksum = counter, checksum
        self._jobs: dict[int, dict[int, int]] = {}
        """By open link and write."""

    def execute(self, action: Action) -> Report | None:
        fabric = self.fabric
        match action:
            case to.Write(link, job, plan, region, tag) if link.number in self._jobs:
                write = fabric.write_pages(
                    link.number, plan.length, self.region, plan.source, region, plan.target, tag
                )
                self._jobs[link.number][write] = job
            case to.Send(link, payload):
                fabric.send(link.number, payload)
            case to.Expect(link, tag, count):
                fabric.expect(link.number, tag, count)
                return to.Armed(link, tag)
            case to.Forget(link, tag):
                fabric.forget(link.number, tag)
            case to.Fence(link, reason):
                fabric.fence(link.number, reason)
            case to.Watch(_, until):
                assert self._counter, "a sender's leaders need layer counters"
                fabric.watch(self._counter, until)
            case to.Connect(_, address, token):
                return to.Connected(token, Link(self.rank, fabric.connect(address)))
            case to.Digest(_, owner, route, pages, head, heads):
                assert self._checksum, "verifying needs a checksum function"
                return to.Digested(owner, route, self._checksum(pages, head, heads))
        return None

    def poll(self, timeout: float) -> list[Report]:
        reports: list[Report] = []
        for event in self.fabric.poll(timeout):
            match event:
                case Advanced(_, layers):
                    reports.append(to.Counted(self.rank, layers))
                case Written(link, write):
                    reports.append(to.Landed(self._jobs[link].pop(write)))
                case Arrived(link, tag):
                    reports.append(to.Filled(Link(self.rank, link), tag))
                case Received(link, payload):
                    reports.append(to.Heard(Link(self.rank, link), payload))
                case Accepted(link):
                    self._jobs[link] = {}
                    reports.append(to.Called(Link(self.rank, link)))
                case Closed(link, reason):
                    self._jobs.pop(link, None)
                    reports.append(to.Cut(Link(self.rank, link), reason))
        return reports
