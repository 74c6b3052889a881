"""One rank's end of the fabric: carries out actions on its pool, and reports what happens."""

from collections.abc import Callable

from fabric_lib import Accepted, Closed, Fabric, LayerCounter, Memory, Written
from kv_messenger import actions
from kv_messenger.actions import Action, Armed, Connected, Digested, JobWritten, Link, Polled, Report

Checksum = Callable[..., int]
"""(pages, the first head, how many heads) -> their checksum over the first KV group's layers, below 2**63.
For a window or state group it also gets that group's index."""


class Port:
    def __init__(
        self,
        rank: int,
        fabric: Fabric,
        pool: Memory,
        counter: LayerCounter | None = None,
        checksum: Checksum | None = None,
    ) -> None:
        """To send, the first rank of each dp_rank needs its `counter`. To verify, all need a `checksum`."""
        self.rank = rank
        self.fabric = fabric
        self.region = fabric.register(pool)
        self._counter = counter
        self._checksum = checksum
        self._jobs: dict[int, dict[int, int]] = {}
        """By accepted link and write."""

    def execute(self, action: Action) -> Report | None:
        fabric = self.fabric
        match action:
            case actions.Write(link, job, length, source, target, region, tag) if link.number in self._jobs:
                write = fabric.write_pages(link.number, length, self.region, source, region, target, tag)
                self._jobs[link.number][write] = job
            case actions.Send(link, payload):
                fabric.send(link.number, payload)
            case actions.Expect(link, tag, count):
                fabric.expect(link.number, tag, count)
                return Armed(link, tag)
            case actions.Forget(link, tag):
                fabric.forget(link.number, tag)
            case actions.Fence(link, reason):
                fabric.fence(link.number, reason)
            case actions.Watch(_, until):
                assert self._counter, "sending needs a layer counter"
                fabric.watch(self._counter, until)
            case actions.Connect(_, address, attempt):
                return Connected(attempt, Link(self.rank, fabric.connect(address)))
            case actions.Digest(sending, owner, route, pages, group):
                assert self._checksum, "verifying needs a checksum function"
                first_head = route.source_head if sending else route.target_head
                value = self._checksum(pages, first_head, route.heads, *[group] if group else [])
                return Digested(sending, owner, route, value, group)
        return None

    def poll(self, timeout: float) -> list[Report]:
        reports: list[Report] = []
        for event in self.fabric.poll(timeout):
            if isinstance(event, Written):
                reports.append(JobWritten(self._jobs[event.link].pop(event.write)))
                continue
            if isinstance(event, Accepted):
                self._jobs[event.link] = {}
            elif isinstance(event, Closed):
                self._jobs.pop(event.link, None)
            reports.append(Polled(self.rank, event))
        return reports
