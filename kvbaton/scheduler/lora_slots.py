"""Which adapter is in which slot on the device. One that nobody holds stays until its slot is needed."""

from collections import Counter, OrderedDict
from collections.abc import Hashable


class LoraSlots:
    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self.unloaded: dict[int, Hashable] = {}
        """By slot: the adapters that no step has taken to the device yet."""
        self._slots: dict[Hashable, int] = {}
        self._holders: Counter[Hashable] = Counter()
        self._idle: OrderedDict[Hashable, None] = OrderedDict()

    def has_room(self, lora: Hashable) -> bool:
        return lora in self._slots or len(self._slots) < self._num_slots or bool(self._idle)

    def hold(self, lora: Hashable) -> int:
        if lora not in self._slots:
            slot = len(self._slots)
            if slot == self._num_slots:
                evicted, _ = self._idle.popitem(last=False)
                slot = self._slots.pop(evicted)
            self._slots[lora] = slot
            self.unloaded[slot] = lora
        self._idle.pop(lora, None)
        self._holders[lora] += 1
        return self._slots[lora]

    def release(self, lora: Hashable) -> None:
        self._holders[lora] -= 1
        if not self._holders[lora]:
            del self._holders[lora]
            self._idle[lora] = None
