"""What a node and the messenger's threads do, with lanes for threads. All that decides is real."""

import zlib
from collections import deque

from kv_messenger import Hello, Port
from kv_messenger.actions import Action, Tick, Write
from kvbaton.scheduler.batch import Stage
from kvbaton.scheduler.pipeline import Pipeline
from kvbaton.scheduler.prefix import PageHashes
from kvbaton.scheduler.scheduler import Scheduler
from tests.simulation.clock import Lane, Process
from tests.simulation.device import Device, Step
from tests.simulation.fabric import Fabric

ACTIONS = frozenset(Action.__args__)
SEATS = 3
LINE_PACES = (0.0001, 0.005, 0.1)
"""Between the first rank and another. The slowest is outrun by a whole round trip to a peer."""


class Rank:
    def __init__(self, node, number):
        clock = node.clock
        self.node, self.number, self.group = node, number, number // node.layout.tp
        self.pool, self.job = bytearray(node.layout.bytes), None
        self.fabric = Fabric(node.network, f"{node.name}/{number}", self)
        self.port = Port(number, self.fabric, self.pool, counter=self, checksum=self._checksum)
        self._poll_pace = clock.pace() / 4
        if number:
            self.down, self._up = (Lane(clock, clock.rng.choice(LINE_PACES), node) for _ in range(2))

    def wake(self):
        self.node.clock.soon(self._poll_pace, self.node, self._poll)

    def execute(self, action):
        if type(action) is Write:
            self.job = action.job
        return self.port.execute(action)

    def relay(self, action):
        if report := self.execute(action):
            self._up.put(self.node.handle, report)

    def _poll(self):
        if self.number:
            self._up.put(self.node.handle, *self.port.poll(0))
        else:
            self.node.handle(*self.port.poll(0))

    def _checksum(self, pages, head, heads):
        layout, total = self.node.layout, 0
        for layer in range(layout.layers):
            for page in pages:
                start = layer * layout.layer_bytes + page * layout.page_bytes + head * layout.page_size
                total = zlib.crc32(self.pool[start : start + heads * layout.page_size], total)
        return total


class Node(Process):
    def __init__(self, name, network, layout):
        self.name, self.network, self.layout = name, network, layout
        self.clock, self.tally, rng = network.clock, network.tally, network.clock.rng
        self.ranks = [Rank(self, number) for number in range(layout.tp * layout.dp)]
        step_tokens, min_remote = rng.randint(SEATS, 9), rng.choice((0, 0, 0, 4))
        self._caches = rng.random() < 0.8
        self.schedulers = [
            Scheduler(layout.pages, layout.page_size, SEATS, step_tokens, min_remote=min_remote)
            for _ in range(layout.dp)
        ]
        groups = [self.ranks[first : first + layout.tp] for first in range(0, len(self.ranks), layout.tp)]
        self._devices = [
            Device(layout, [rank.pool for rank in each], each[0].fabric.bump, scheduler.pool._hashes)
            for each, scheduler in zip(groups, self.schedulers, strict=True)
        ]
        self.sequences = [[] for _ in groups]
        self._pipeline, self._slots = Pipeline(self, rng.choice((1, 2, 2))), {}
        self._inbox, self._awake = [], False
        self._to_messenger = Lane(self.clock, self.clock.pace(), self)
        self._tick_pace, self._step_pace = self.clock.pace(), rng.choice((0, self.clock.pace(), None))
        """A step runs as it is launched, or layer by layer, or not until it is waited for."""
        self._page_bytes = layout.page_bytes
        self.clock.at(self.clock.now + rng.random(), self, self._pulse)

    def __repr__(self):
        return self.name

    def hello(self, ranks):
        return Hello("model", self.layout, ranks)

    def page_at(self, offset):
        return offset // self._page_bytes % self.layout.pages

    def post(self, command):
        self._to_messenger.put(self.handle, command)

    def handle(self, *events):
        events = deque(events)
        while events:
            for outcome in self.side.handle(events.popleft(), self.clock.now):
                if type(outcome) not in ACTIONS:
                    self.notice(outcome)
                elif (rank := self.ranks[outcome.rank]).number:
                    rank.down.put(rank.relay, outcome)
                elif report := rank.execute(outcome):
                    events.append(report)

    def call(self, work, *arguments):
        self._inbox.append((work, arguments))
        if not self._awake:
            self._awake = True
            self.clock.soon(self._tick_pace, self, self._tick)

    def remember(self, tokens):
        """As if it had served them before. Schedules are too short for caches to grow far apart."""
        size = self.layout.page_size
        hashes = PageHashes(size).extend(tokens, len(tokens) // size if self._caches else 0)
        for scheduler, device in zip(self.schedulers, self._devices, strict=True):
            device.store(pages := scheduler.pool.allocate(len(hashes)), tokens[: len(hashes) * size])
            for page, name in zip(pages, hashes, strict=True):
                scheduler.pool.cache(page, name)
            scheduler.pool.release(pages)

    def add(self, sequence):
        sequence.hashes = PageHashes(self.layout.page_size) if self._caches else None
        self.sequences[sequence.group] += [sequence, *sequence.siblings]
        self.schedulers[sequence.group].add(sequence)

    def launch(self, slot, batches):
        assert slot not in self._slots, "a slot was launched before its last step was read"
        steps = self._slots[slot] = [Step(batch) for batch in batches]
        for device, step in zip(self._devices, steps, strict=True):
            device.queue.append(step)
            if self._step_pace == 0:
                device.run(step, self.layout.layers)
            elif self._step_pace:
                for layer in range(self.layout.layers):
                    self.clock.soon(self._step_pace, self, device.run, step, layer + 1)

    def finalize(self, slot, batches):
        pass

    def commit(self, slot, batches):
        for group, step in enumerate(self._slots.pop(slot)):
            self._devices[group].run(step, self.layout.layers)
            self.committed(self.schedulers[group], batches[group], step.sampled)

    def unsettled(self):
        """What it still holds or waits for, if anything."""
        if self.held is not None or self._awake:
            return "it is frozen or busy"
        if any(each.stage is not Stage.FINALIZED for group in self.sequences for each in group):
            return "a sequence has not ended"
        if any(each.pool.in_use or each.load for each in self.schedulers):
            return "pages or seats have not come back"
        if any(end.counters for rank in self.ranks for end in rank.fabric.ends.values() if end.open):
            return "a counter is still armed"
        if not all(peer.ready and peer.fenced is None for peer in self.side._by_link.values()):
            return "a peer is neither ready nor gone"
        return None

    def _pulse(self):
        self.handle(Tick())
        self.clock.at(self.clock.now + 0.25 + self.clock.rng.random(), self, self._pulse)

    def _tick(self):
        inbox, self._inbox = self._inbox, []
        for work, arguments in inbox:
            work(*arguments)
        for scheduler in self.schedulers:
            for sequence in scheduler.admit():
                self.admitted(sequence)
        batches = [scheduler.plan() for scheduler in self.schedulers]
        self._awake = self._pipeline.tick(batches if any(batches) else None) or bool(self._inbox)
        if self._awake:
            self.clock.soon(self._tick_pace, self, self._tick)
        self._check_references()

    def _check_references(self):
        """After each tick, since no other event reaches a scheduler."""
        for group, scheduler in enumerate(self.schedulers):
            held = [0] * self.layout.pages
            for sequence in self.sequences[group]:
                for page in sequence.pages:
                    held[page] += 1
            for steps in self._slots.values():
                for source, _ in steps[group].copies:
                    held[source] += 1
            assert held == scheduler.pool._refs, "the reference counts do not add up"
            assert held.count(0) == scheduler.pool.free, "the free list and the reference counts disagree"
