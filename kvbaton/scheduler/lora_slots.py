"""Which adapter is in which slot on the device. One that nobody holds stays until its slot is needed."""

from collections import Counter, OrderedDict
from collections.abc import Hashable


class LoraSlots:
    def __init__(self, count: int) -> None:
        self._count = count
        self.unloaded: dict[int, Hashable] = {}
        """By slot: those that no step has taken to the device yet."""
        self._slots: dict[Hashable, int] = {}
        self._holders: Counter[Hashable] = Counter()
        self._idle: OrderedDict[Hashable, None] = OrderedDict()

    def has_room(self, adapter: Hashable) -> bool:
        return adapter in self._slots or len(self._slots) < self._count or bool(self._idle)

    def hold(self, adapter: Hashable) -> int:
        if adapter not in self._slots:
            full = len(self._slots) == self._count
            self._slots[adapter] = (
                self._slots.pop(self._idle.popitem(last=False)[0]) if full else len(self._slots)
            )
            self.unloaded[self._slots[adapter]] = adapter
        self._idle.pop(adapter, None)
        self._holders[adapter] += 1
        return self._slots[adapter]

    def release(self, adapter: Hashable) -> None:
        self._holders[adapter] -= 1
        if not self._holders[adapter]:
            del self._holders[adapter]
            self._idle[adapter] = None
