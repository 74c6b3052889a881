"""Nodes that both send and receive, with real threads, ports and fabrics. Each of their ranks is a thread."""

import contextlib
import zlib
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

from fabric_lib import LayerCounter, allocate, open_fabric
from kv_messenger import (
    Abandon,
    Announce,
    Cached,
    Duplex,
    Fetch,
    Fetched,
    Layout,
    Messenger,
    Port,
    Progress,
    Refuse,
    Relay,
    Requested,
    Sent,
)

PAGE_SIZE = 4
TOKENS = list(range(100, 122))
PATIENCE = 20


class Rank:
    def __init__(self, number, fabric, kv_groups, rng):
        memory = allocate(sum(layout.bytes for layout in kv_groups), None)
        pool = np.frombuffer(memory.buffer, np.uint8)
        pool[:] = rng.integers(256, size=len(pool))
        parts = np.split(pool, np.cumsum([layout.bytes for layout in kv_groups[:-1]]))
        self.kv = [
            part.reshape(layout.layers, layout.pages, layout.heads, -1)
            for part, layout in zip(parts, kv_groups, strict=True)
        ]
        self.counter = LayerCounter(None)
        self.port = Port(number, open_fabric(fabric), memory, self.counter, self.checksum)
        self.spoils_checksums = False

    def checksum(self, pages, first_head, num_heads):
        heads = self.kv[0][:, pages, first_head : first_head + num_heads]
        return zlib.crc32(heads.tobytes()) + self.spoils_checksums


class Node:
    """Its three KV groups have 6 heads, 6 smaller ones, and one that every rank holds."""

    def __init__(self, fabric, tp, pages):
        model = Layout(3, pages, heads=6 // tp, page_size=PAGE_SIZE, head_dim=8, dtype="bfloat16", tp=tp)
        self.kv_groups = [
            model,
            replace(model, layers=1, head_dim=2, dtype="float32"),
            replace(model, layers=2, heads=1, vectors=1, replicas=tp),
        ]
        rng = np.random.default_rng(tp)
        self.ranks = [Rank(number, fabric, self.kv_groups, rng) for number in range(tp)]
        for rank in self.ranks:
            rank.kv[2][:] = self.ranks[0].kv[2]
        self.address = self.ranks[0].port.fabric.address
        duplex = Duplex(
            fingerprint="model",
            kv_groups=self.kv_groups,
            addresses=[rank.port.fabric.address for rank in self.ranks],
            descriptors=[rank.port.region.descriptor for rank in self.ranks],
            timeout=PATIENCE,
            secret=b"secret",
            verify=True,
        )
        self._notices = {kind: SimpleQueue() for kind in (Fetched, Requested, Sent)}
        messenger = Messenger(duplex, self.ranks[0].port, self._notify, self._forward)
        self.drivers = [messenger, *(Relay(rank.port, messenger.post) for rank in self.ranks[1:])]
        self.post = messenger.post

    def next(self, kind):
        return self._notices[kind].get(timeout=PATIENCE)

    def step(self, *chunks):
        self.post(Announce(list(chunks)))
        for _ in range(sum(layout.layers for layout in self.kv_groups)):
            self.ranks[0].counter.bump()

    def whole_kv(self):
        """For each KV group, `[layer, page, head, byte]` as if it were not split."""
        first = self.ranks[0]
        assert all(np.array_equal(rank.kv[2], first.kv[2]) for rank in self.ranks), "the replicas differ"
        split = [np.concatenate([rank.kv[group] for rank in self.ranks], axis=2) for group in (0, 1)]
        return [*split, first.kv[2].copy()]

    def _notify(self, notice):
        self._notices[type(notice)].put(notice)

    def _forward(self, action):
        self.drivers[action.rank].post(action)


@pytest.fixture(params=["local", "tcp"])
def start(request):
    with contextlib.ExitStack() as stack:

        def start(tp, pages=16):
            node = Node(request.param, tp, pages)
            for driver in node.drivers:
                driver.start()
                stack.callback(driver.close)
            return node

        yield start


def after_copying(source_kv, source_pages, target_kv, target_pages):
    wanted = [group.copy() for group in target_kv]
    for target, source in zip(wanted, source_kv, strict=True):
        target[:, target_pages] = source[:, source_pages]
    return wanted


def same(kv, wanted):
    return all(np.array_equal(*pair) for pair in zip(kv, wanted, strict=True))


@pytest.mark.parametrize(
    ("held", "end", "sent"),
    [(0, None, slice(0, 6)), (2, None, slice(2, 6)), (0, 12, slice(0, 3)), (2, 13, slice(2, 4))],
    ids=["whole", "tail", "head", "middle"],
)
def test_two_nodes_of_unequal_tp_fetch_a_range_from_each_other_at_once(start, held, end, sent):
    nodes = [start(tp=3), start(tp=2, pages=20)]
    source_pages, target_pages = [5, 0, 1, 2, 7, 3], [15, 9, 10, 8, 14, 12]
    before = [node.whole_kv() for node in nodes]
    for node, peer in (nodes, nodes[::-1]):  # Each node's transfer 0 meets its own job 0.
        node.post(Fetch(0, peer.address, TOKENS, target_pages, held=held, details=b"extras", end=end))
    asked = TOKENS if end is None else TOKENS[: end + 1]
    for node in nodes:
        assert node.next(Requested) == Requested(0, asked, 0, b"extras")
        node.post(Cached(0, source_pages[:1]))
    for computed in (10, len(asked) - 1):
        for node in nodes:
            node.step(Progress(0, computed, source_pages))
    for node, own, other in zip(nodes, before, before[::-1], strict=True):
        assert node.next(Fetched) == Fetched(0)
        assert node.next(Sent).computed_at is not None
        assert same(node.whole_kv(), after_copying(other, source_pages[sent], own, target_pages[sent]))


def test_a_node_fetches_from_its_own_address(start):
    node = start(tp=2)
    before = node.whole_kv()
    node.post(Fetch(0, node.address, TOKENS, [8, 9], end=8))
    node.step(Progress(node.next(Requested).job, 8, [3, 1]))
    assert node.next(Fetched) == Fetched(0)
    assert same(node.whole_kv(), after_copying(before, [3, 1], before, [8, 9]))


def test_a_checksum_that_differs_fails_the_fetch(start):
    node, peer = start(tp=1), start(tp=2)
    peer.ranks[1].spoils_checksums = True
    node.post(Fetch(0, peer.address, TOKENS, [8], end=4))
    peer.post(Cached(peer.next(Requested).job, [3]))
    assert "checksum" in node.next(Fetched).error


def test_a_refusal_one_way_and_an_abandoned_fetch_the_other_end_only_their_own_transfers(start):
    first, second = start(tp=1), start(tp=2)
    for node, peer in ((first, second), (second, first)):
        node.post(Fetch(0, peer.address, TOKENS, [8], end=4))
        assert peer.next(Requested).job == 0
    first.post(Refuse(0, "no room"))
    assert second.next(Fetched) == Fetched(0, "no room")
    first.post(Abandon(0))
    assert first.next(Fetched) == Fetched(0, "cancelled")
    assert first.next(Sent) == second.next(Sent) == Sent(0, 0, None)
