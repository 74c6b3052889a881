"""A fabric that keeps the promises of `fabric_lib.interface`, and no others.

The pages of a write land one by one, in any order, and are read only then. They go on landing after a fence,
and after the sender has closed or died, until the receiver's own `Closed`.
"""

import copy
import itertools
from dataclasses import dataclass

from fabric_lib import Accepted, Advanced, Arrived, Closed, Received, Region, Written
from tests.simulation.clock import Channel


class Network:
    def __init__(self, clock, tally):
        self.clock, self.tally = clock, tally
        self.listening, self.ends = {}, []
        self.message_pace, self.write_pace, self.close_pace = clock.pace(), clock.pace(), clock.pace()
        self.loss_rate = self.spoil_rate = self.mute_rate = self.cut_rate = 0.0
        self.fair_refusals = set()
        """The reasons given by nodes that had cause to refuse a peer."""


class End:
    """One side of a link. It is `open` until it is fenced, and `closed` once it has said so."""

    def __init__(self, fabric, number):
        network = fabric.network
        self.fabric, self.number, self.peer = fabric, number, None
        self.open, self.closed, self.counters = True, False, {}
        self.outward = Channel(network.clock, network.message_pace)
        self.mute = network.clock.rng.random() < network.mute_rate
        """Whether what it sends vanishes, even the news that it has closed."""
        network.ends.append(self)

    def __repr__(self):
        return f"{self.fabric.address}#{self.number}"

    def tell(self, event):
        if self.open:
            self.fabric.report(event)

    def fence(self, reason):
        if self.open:
            self.open, network = False, self.fabric.network
            network.clock.soon(network.close_pace, None, self._close, reason)

    def fail(self):
        self.fabric.network.tally["links cut"] += 1
        self.outward.put(self.fence, "the link failed")

    def hang_up(self):
        if self.peer and not self.mute:
            self.outward.put(self.peer.fence, "the peer closed the link")

    def _close(self, reason):
        self.closed = True
        self.fabric.report(Closed(self.number, reason))
        self.hang_up()


@dataclass
class Flight:
    end: End
    write: int
    job: int
    tag: int
    length: int
    left: int


class Fabric:
    def __init__(self, network, address, rank):
        self.network, self.address, self.rank = network, address, rank
        self.ends, self._events = {}, []
        self._numbers = itertools.count(1)
        self.layers = self._reported = self._until = 0
        network.listening[address] = self

    def register(self, memory):
        self.region = Region(memory, b"%d" % self.network.clock.rng.getrandbits(48))
        return self.region

    def connect(self, address):
        end, callee = self._open(), self.network.listening.get(address)
        if callee is None:
            end.fence("nobody listens there")
        else:
            end.peer = callee._open()
            end.peer.peer = end
            end.outward.put(end.peer.fabric.report, Accepted(end.peer.number))
            end.peer.outward = copy.copy(end.outward)  # Nothing happens there before it is accepted.
        return end.number

    def send(self, link, payload):
        end = self.ends[link]
        if end.open and not end.mute:
            end.outward.put(end.peer.tell, Received(end.peer.number, payload))

    def write_pages(self, link, length, source, source_pages, target, target_pages, tag):
        end, network = self.ends[link], self.network
        flight = Flight(end, next(self._numbers), self.rank.job, tag, length, len(source_pages.indices))
        assert target == end.peer.fabric.region.descriptor, "a write carries another pool's key"
        if end.open and not end.mute:
            for page, place in zip(source_pages.indices, target_pages.indices, strict=True):
                start = source_pages.offset + page * source_pages.stride
                goal = target_pages.offset + place * target_pages.stride
                if network.clock.rng.random() < network.loss_rate:
                    network.tally["pages lost"] += 1
                else:
                    network.clock.soon(network.write_pace, None, self._land, flight, start, goal)
        return flight.write

    def expect(self, link, tag, count):
        if (end := self.ends[link]).open:
            assert tag not in end.counters, "a tag was armed twice"
            end.counters[tag] = count

    def forget(self, link, tag):
        self.ends[link].counters.pop(tag, None)

    def fence(self, link, reason):
        self.ends[link].fence(reason)

    def watch(self, counter, until):
        self._until = until
        self._look()

    def bump(self):
        self.layers += 1
        self._look()

    def poll(self, timeout):
        events, self._events = self._events, []
        return events

    def wake(self):
        self.rank.wake()

    def report(self, event):
        self._events.append(event)
        self.wake()

    def _open(self):
        end = End(self, next(self._numbers))
        self.ends[end.number] = end
        return end

    def _look(self):
        if self._reported < min(self.layers, self._until):
            earlier = self._events.pop() if self._events and type(self._events[-1]) is Advanced else None
            if earlier:
                self._events.append(Advanced(earlier.old, self.layers))
            else:
                self.report(Advanced(self._reported, self.layers))
            self._reported = self.layers

    def _land(self, flight, start, goal):
        network, end, far, length = self.network, flight.end, flight.end.peer, flight.length
        if far.closed:
            return
        sender, receiver = self.rank.host, far.fabric.rank.host
        receiver.check_write(far.fabric.rank, sender.transfers[flight.job], goal)
        memory = far.fabric.region.memory
        if end.closed:
            memory[goal : goal + length] = bytes(length)
            network.tally["pages that landed after their sender closed"] += 1
            return
        sender.check_read(self.rank, flight.job, start)
        memory[goal : goal + length] = self.region.memory[start : start + length]
        has_checksum = goal < sum(
            each.bytes for each in receiver.sizes.target_groups
        )  # A draft's KV has none.
        if network.spoil_rate and has_checksum and network.clock.rng.random() < network.spoil_rate:
            memory[goal] ^= 0x55
        if network.cut_rate and network.clock.rng.random() < network.cut_rate:
            # With several ranks, this write's own link may outlive the one that fails.
            network.clock.rng.choice(
                [each for each in network.ends if each.fabric.rank.host is receiver]
            ).fail()
        if far.open:
            self._count(flight, far)

    def _count(self, flight, far):
        assert flight.tag in far.counters, "a write found no counter"
        far.counters[flight.tag] -= 1
        if not far.counters[flight.tag]:
            del far.counters[flight.tag]
            far.tell(Arrived(far.number, flight.tag))
            far.fabric.rank.host.race_with_arrival(far.fabric.rank, self.rank.host.transfers[flight.job])
        flight.left -= 1
        if not flight.left and not far.mute:
            end = flight.end
            self.network.clock.soon(
                self.network.write_pace, None, end.tell, Written(end.number, flight.write)
            )
