"""A DP rank's host tier. Copies go layer by layer, at any pace, unless a step waits for them."""

from collections import deque

from kv_messenger import planner
from tests.simulation.clock import Channel


class HostMemory:
    def __init__(self, host, pools, copied):
        """`copied` gets the number of each copy that has ended."""
        self._host, self._pools, self._copied = host, pools, copied
        self._order = planner.layer_order(host.kv_groups)
        self._channels = [Channel(host.clock, host.clock.pace(), host) for _ in range(2)]
        self._stored = {}
        self._loads = deque()
        """The layers that are still to be loaded, in order."""

    def start(self, copy):
        channel = self._channels[copy.to_host]
        self._host.tally["stores in the host" if copy.to_host else "loads from the host"] += 1
        for place in range(len(self._order)):
            if copy.to_host:
                channel.put(self._copy, copy, place)
            else:
                self._loads.append((copy.number, place, copy))
                channel.put(self.wait, copy.number, place)
        channel.put(self._host.call, self._copied, copy.number)

    def store_at_once(self, copy):
        for place in range(len(self._order)):
            self._copy(copy, place)

    def wait(self, number, place):
        while self._loads and self._loads[0][:2] <= (number, place):
            _, own_place, copy = self._loads.popleft()
            self._copy(copy, own_place)

    def _copy(self, copy, place):
        group, layer = self._order[place]
        layout = self._host.kv_groups[group]
        for page, host_page in zip(copy.device_pages[layout.kind], copy.host_pages[layout.kind], strict=True):
            at = (
                planner.locate(self._host.kv_groups, group, layer, 0, [page]).offset
                + page * layout.page_bytes
            )
            for rank, pool in enumerate(self._pools):
                if copy.to_host:
                    self._stored[place, host_page, rank] = pool[at : at + layout.page_bytes]
                else:
                    pool[at : at + layout.page_bytes] = self._stored[place, host_page, rank]
