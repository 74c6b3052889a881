"""A program written against the first release's `kv_messenger` and `fabric_lib` still moves its pages."""

from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np
import pytest

from fabric_lib import LayerCounter, allocate, open_fabric
from kv_messenger import (
    Abandon,
    Announce,
    Cached,
    Fetch,
    Fetched,
    Hello,
    Layout,
    Messenger,
    Port,
    Progress,
    Receiver,
    Refuse,
    Requested,
    Sender,
    Sent,
)

LAYOUT = Layout(3, 16, 2, 4, 8, "bfloat16")
DRAFT = Layout(layers=1, pages=16, heads=1, page_size=4, head_dim=16, dtype="bfloat16")
TOKENS = list(range(100, 115))
SOURCE, TARGET = [5, 2, 11, 6], [7, 9, 0, 3]
SECONDS = 30


class End:
    def __init__(self, stack, side, draft):
        layouts = [LAYOUT, draft] if draft else [LAYOUT]
        self.layers = sum(layout.layers for layout in layouts)
        memory = allocate(sum(layout.bytes for layout in layouts), None)
        stack.callback(memory.close)
        self.pool = np.frombuffer(memory.buffer, np.uint8)
        parts = np.split(self.pool, [LAYOUT.bytes])
        self.parts = [
            part.reshape(layout.layers, layout.pages, layout.page_bytes)
            for part, layout in zip(parts, layouts, strict=False)
        ]
        self.counter, self.notices = LayerCounter(None), SimpleQueue()
        port = Port(0, open_fabric("local"), memory, self.counter if side is Sender else None)
        self.address = port.fabric.address
        ranks = [self.address.encode() if side is Sender else port.region.descriptor]
        hello = Hello("weights", LAYOUT, ranks, draft=draft) if draft else Hello("weights", LAYOUT, ranks)
        assert (hello.layout, hello.draft, hello.layouts) == (LAYOUT, draft, layouts)
        messenger = Messenger(side(hello, SECONDS, b"secret"), port, self.notices.put)
        messenger.start()
        stack.callback(messenger.close)
        self.post = messenger.post

    def notice(self, kind):
        notice = self.notices.get(timeout=SECONDS)
        assert isinstance(notice, kind), notice
        return notice

    def compute(self, job, computed):
        self.post(Announce([Progress(job, computed, SOURCE)]))
        for _ in range(self.layers):
            self.counter.bump()


@pytest.fixture(params=[None, DRAFT], ids=["plain", "with a draft"])
def ends(request):
    with ExitStack() as stack:
        sender, receiver = End(stack, Sender, request.param), End(stack, Receiver, request.param)
        sender.pool[:] = np.random.default_rng(0).integers(1, 256, len(sender.pool))
        yield sender, receiver


def check_arrival(sender, receiver, job, held=0):
    assert receiver.notice(Fetched) == Fetched(1, None)
    sent = sender.notice(Sent)
    assert (sent.job, sent.bytes) == (job, np.count_nonzero(receiver.pool))
    assert sent.computed_at is not None
    for ours, theirs in zip(sender.parts, receiver.parts, strict=True):
        expected = np.zeros_like(theirs)
        expected[:, TARGET[held:]] = ours[:, SOURCE[held:]]
        assert np.array_equal(theirs, expected)


def test_pages_move_chunk_by_chunk(ends):
    sender, receiver = ends
    receiver.post(Fetch(1, sender.address, TOKENS, TARGET))
    request = sender.notice(Requested)
    assert (request.tokens, request.group, request.details) == (TOKENS, 0, b"")
    sender.compute(request.job, 6)
    sender.compute(request.job, len(TOKENS) - 1)
    check_arrival(sender, receiver, request.job)


def test_held_pages_stay_and_cached_ones_go_at_once(ends):
    sender, receiver = ends
    receiver.post(Fetch(1, sender.address, TOKENS, TARGET, group=0, held=1, details=b"salt"))
    request = sender.notice(Requested)
    assert request.details == b"salt"
    sender.post(Cached(request.job, SOURCE[:2]))
    sender.compute(request.job, len(TOKENS) - 1)
    check_arrival(sender, receiver, request.job, held=1)


def test_either_end_can_give_up(ends):
    sender, receiver = ends
    receiver.post(Fetch(1, sender.address, TOKENS, TARGET))
    sender.post(Refuse(sender.notice(Requested).job, "no room"))
    assert receiver.notice(Fetched) == Fetched(1, "no room")
    assert sender.notice(Sent).computed_at is None

    receiver.post(Fetch(2, sender.address, TOKENS, TARGET))
    sender.notice(Requested)
    receiver.post(Abandon(2))
    assert receiver.notice(Fetched) == Fetched(2, "cancelled")
    assert sender.notice(Sent).computed_at is None
    assert not receiver.pool.any()
