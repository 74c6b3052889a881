"""One rank: its pool, and the real port and messenger or relay on a simulated fabric and thread."""

import zlib

from kv_messenger import Port
from kv_messenger.actions import Write
from tests.simulation.fabric import Fabric


class Rank(Port):
    """A port that tells the fabric which job each write is for, so that the fabric can check it."""

    def __init__(self, host, number):
        self.host, self.dp_rank = host, number // host.layout.tp
        self.pool, self.job = bytearray(sum(layout.bytes for layout in host.kv_groups)), None
        self.driver = None
        """Its messenger or relay, which cannot be made before its port."""
        self._pace, self._woken = host.clock.pace() / 4, False
        fabric = Fabric(host.network, f"{host.name}/{number}", self)
        super().__init__(number, fabric, self.pool, counter=self, checksum=self._crc)

    def execute(self, action):
        if type(action) is Write:
            self.job = action.job
        return super().execute(action)

    def wake(self):
        if not self._woken:
            self._woken = True
            self.host.clock.soon(self._pace, self.host, self._turn)

    def _turn(self):
        self._woken = False
        self.driver.turn(0)

    def _crc(self, pages, first_head, num_heads, group=0):
        layout, total = self.host.kv_groups[group], 0
        offset = sum(each.bytes for each in self.host.kv_groups[:group])
        head_bytes = layout.page_bytes // layout.heads
        for layer in range(layout.layers):
            for page in pages:
                start = (
                    offset + layer * layout.layer_bytes + page * layout.page_bytes + first_head * head_bytes
                )
                total = zlib.crc32(self.pool[start : start + num_heads * head_bytes], total)
        return total
