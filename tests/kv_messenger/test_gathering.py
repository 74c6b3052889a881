"""A sender that gathers layers posts them in groups, and holds none back beyond its batch."""

from dataclasses import replace

from kv_messenger import Announce, Progress
from kv_messenger.actions import Write
from tests.kv_messenger.wire import LAYOUT, Wire, advanced, hello


def test_layers_go_in_groups_and_the_end_of_a_batch_sends_the_rest():
    wire = Wire(*[hello(replace(LAYOUT, layers=6))] * 2).fetch()
    wire.sender.gather_seconds = 2.5
    for computed in (4, 5):
        wire.handle(wire.sender, Announce([Progress(0, computed, [0, 1])]))
    writes = []
    for layer in range(1, 13):
        wire.now += 1
        writes.append(sum(isinstance(each, Write) for each in wire.handle(wire.sender, advanced(0, layer))))
    assert writes == [1, 0, 0, 3, 0, 2, 0, 0, 3, 0, 0, 3]
