"""The real sender and receivers over a simulated fabric that reorders, delays and cuts."""

import itertools
from collections import defaultdict, deque

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_lib import Advanced, Arrived, Closed, Received
from kv_messenger import (
    Abandon,
    Announce,
    Fetch,
    Fetched,
    Hello,
    Layout,
    Progress,
    Receiver,
    Requested,
    Sender,
    Sent,
)
from kv_messenger.actions import Connect, Connected, Expect, Fence, Forget, Landed, Send, Tick, Watch, Write
from kv_messenger.messages import Prefill, ProtocolError, decode, encode

LAYOUT = Layout(layers=3, pages=400, heads=1, page_size=4, head_dim=1, dtype="float32")
HELLO = Hello("model", LAYOUT, b"pool")
SENDER = "sender"


class World:
    """Two receivers, which pick the same transfer numbers, and one sender."""

    def __init__(self, rng):
        self.rng, self.now = rng, 0.0
        self.sides = {SENDER: Sender(HELLO, 10), "a": Receiver(HELLO, 10), "b": Receiver(HELLO, 10)}
        self.numbers = {name: itertools.count() for name in "ab"}
        self.links, self.closed = [], set()
        self.queues = defaultdict(deque)  # Events, in order for each (side, link).
        self.writes, self.counters = [], {}
        self.pools = defaultdict(dict)
        self.free = {name: rng.sample(range(LAYOUT.pages), LAYOUT.pages) for name in self.sides}
        self.fetches, self.results, self.jobs = {}, [], {}
        self.layers, self.counter = deque(), 0

    def handle(self, side, event):
        for action in self.sides[side].handle(event, self.now):
            match action:
                case Connect(address):
                    self.links.append(side)
                    self.handle(side, Connected(address, len(self.links) - 1))
                case Send(link, message) if link not in self.closed:
                    peer = self.links[link] if side == SENDER else SENDER
                    self.queues[peer, link].append(Received(link, encode(message)))
                case Write(link, job, plan, _, tag) if link not in self.closed:
                    places = [
                        [pages.offset + i * pages.stride for i in pages.indices]
                        for pages in (plan.source, plan.target)
                    ]
                    self.writes.append((link, job, tag, list(zip(*places, strict=True))))
                case Expect(link, tag, count):
                    self.counters[link, tag] = count
                case Forget(link, tag):
                    del self.counters[link, tag]
                case Fence(link, _):
                    self.cut(link)
                case Requested(job, tokens):
                    self.jobs[job] = Progress(job, 0, self.take(SENDER, tokens)), tokens
                case Sent(job):
                    self.give_back(SENDER, self.jobs.pop(job)[0].pages)
                case Fetched(transfer, error):
                    self.fetched(side, self.fetches.pop((side, transfer)), error)
                case _:
                    assert isinstance(action, Watch | Send | Write)

    def take(self, side, tokens):
        return [self.free[side].pop() for _ in range(LAYOUT.pages_for(len(tokens)))]

    def give_back(self, side, pages):
        for layer, page in itertools.product(range(LAYOUT.layers), pages):
            self.pools[side].pop(layer * LAYOUT.layer_bytes + page * LAYOUT.page_bytes, None)

    def fetched(self, side, fetch, error):
        self.results.append(error)
        if error is None:
            for layer, (place, content) in itertools.product(
                range(LAYOUT.layers), pages_of(fetch.tokens[:-1], fetch.pages)
            ):
                assert self.pools[side][layer * LAYOUT.layer_bytes + place] == (layer, content)
        self.give_back(side, fetch.pages)

    def cut(self, link):
        if link not in self.closed:
            self.closed.add(link)
            self.writes = [write for write in self.writes if write[0] != link]
            for side in (SENDER, self.links[link]):
                self.queues[side, link].append(Closed(link, "cut"))

    def fetch(self):
        side = self.rng.choice("ab")
        tokens = self.rng.choices(range(1000), k=self.rng.randint(2, 20))
        fetch = Fetch(next(self.numbers[side]), SENDER, tokens, self.take(side, tokens))
        self.fetches[side, fetch.transfer] = fetch
        self.handle(side, fetch)

    def moves(self):
        """Everything that could happen next without a fault."""
        yield from (
            lambda key=key: self.handle(key[0], self.queues[key].popleft())
            for key, q in self.queues.items()
            if q
        )
        yield from (lambda write=write: self.land(write) for write in self.writes)
        if self.layers:
            yield self.compute
        if any(progress.computed < len(tokens) - 1 for progress, tokens in self.jobs.values()):
            yield self.announce

    def announce(self):
        chunks = []
        for job, (progress, tokens) in self.jobs.items():
            if progress.computed < len(tokens) - 1:
                end = min(len(tokens) - 1, progress.computed + self.rng.randint(1, 9))
                self.jobs[job] = Progress(job, end, progress.pages), tokens
                chunks.append(self.jobs[job])
        self.layers += [(layer, chunks) for layer in range(LAYOUT.layers)]
        self.queues[SENDER, "inbox"].append(Announce([progress for progress, _ in chunks]))

    def compute(self):
        count = self.rng.randint(1, len(self.layers))
        for layer, chunks in (self.layers.popleft() for _ in range(count)):
            for progress, tokens in chunks:
                for place, content in pages_of(tokens[: progress.computed], progress.pages):
                    self.pools[SENDER][layer * LAYOUT.layer_bytes + place] = (layer, content)
        self.counter += count
        self.queues[SENDER, "counter"].append(Advanced(self.counter - count, self.counter))

    def land(self, write):
        link, job, tag, places = write
        side = self.links[link]
        source, target = places.pop(self.rng.randrange(len(places)))
        reserved = {
            page for (owner, _), fetch in self.fetches.items() if owner == side for page in fetch.pages
        }
        assert target % LAYOUT.layer_bytes // LAYOUT.page_bytes in reserved, "a write landed in a freed page"
        assert target not in self.pools[side], "a page was sent twice"
        self.pools[side][target] = self.pools[SENDER][source]
        self.counters[link, tag] -= 1
        if not self.counters[link, tag]:
            self.queues[side, link].append(Arrived(link, tag))
        if not places:
            self.writes.remove(write)
            self.queues[SENDER, link].append(Landed(job))

    def fault(self):
        kind = self.rng.random()
        if kind < 0.6 and self.fetches:
            side, transfer = self.rng.choice(list(self.fetches))
            self.handle(side, Abandon(transfer))
        elif kind < 0.7 and self.links:
            self.cut(self.rng.randrange(len(self.links)))
        else:
            self.now += self.rng.uniform(0, 6)
            for side in self.sides:
                self.handle(side, Tick())


def pages_of(tokens, pages):
    size = LAYOUT.page_size
    return [
        (pages[at // size] * LAYOUT.page_bytes, tokens[at : at + size]) for at in range(0, len(tokens), size)
    ]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True), st.sampled_from([0, 0.02, 0.2]))
def test_a_transfer_ends_once_with_the_right_pages_or_an_error_and_nothing_lands_later(rng, fault_rate):
    world, left = World(rng), 8
    while (moves := list(world.moves())) or left:
        if left and (not moves or rng.random() < 0.1):
            world.fetch()
            left -= 1
        elif rng.random() < fault_rate:
            world.fault()
        else:
            rng.choice(moves)()
    assert (len(world.results), world.fetches, world.jobs) == (8, {}, {})
    assert fault_rate or not any(world.results)


def test_a_deadline_alone_frees_nothing():
    receiver = Receiver(HELLO, timeout=10)
    receiver.handle(Fetch(0, SENDER, [1, 2], [7]), 0)
    receiver.handle(Connected(SENDER, 5), 0)
    assert [type(action) for now in (9, 11, 12, 14) for action in receiver.handle(Tick(), now)] == [
        Send,
        Fence,
    ]
    assert receiver.handle(Closed(5, "fenced"), 14) == [Fetched(0, "fenced")]


@pytest.mark.parametrize("pages", [[], [1, 2], [-1], [LAYOUT.pages]])
def test_page_numbers_that_do_not_fit_close_the_link(pages):
    sender = Sender(HELLO, timeout=10)
    sender.handle(Received(1, encode(HELLO)), 0)
    assert [
        type(action) for action in sender.handle(Received(1, encode(Prefill(0, 0, [1, 2], pages))), 0)
    ] == [Fence]


def test_another_protocol_version_is_refused_by_name():
    [fence] = Sender(HELLO, timeout=10).handle(Received(1, msgpack.packb([2, "anything"])), 0)
    assert "protocol version" in fence.reason


values = st.recursive(
    st.none() | st.integers(-5, 5) | st.text(max_size=2) | st.binary(max_size=2), st.lists, max_leaves=12
)


@settings(derandomize=True)
@given(
    st.binary()
    | st.tuples(st.just(1), st.sampled_from(["Hello", "Prefill", "Cancel"]), values).map(msgpack.packb)
)
def test_any_payload_is_a_message_or_a_protocol_error(payload):
    try:
        message = decode(payload)
    except ProtocolError:
        return
    assert decode(encode(message)) == message
