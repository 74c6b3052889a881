"""A real receiver and a real sender, joined by a wire that the test moves by hand."""

import itertools
from collections import deque

from kv_messenger import Fetch, Hello, Layout, Receiver, Sender
from kv_messenger.actions import Armed, Called, Connect, Connected, Expect, Fence, Heard, Link, Send, Tick
from kv_messenger.messages import decode, encode

LAYOUT = Layout(layers=2, pages=16, heads=2, page_size=4, head_dim=8, dtype="bfloat16")
SECRET = b"secret"
TIMEOUT = 10
ADDRESS = "0"
"""A sender's rank has its number for an address."""
FETCH = Fetch(0, ADDRESS, tokens=[1, 2, 3, 4, 5, 6], pages=[7, 9])


def hello(layout=LAYOUT, fingerprint="model"):
    return Hello(fingerprint, layout, [b"%d" % rank for rank in range(layout.tp * layout.dp)])


class Wire:
    """Carries links and messages and arms counters. Everything that either side puts out is kept."""

    def __init__(self, sending=None, receiving=None, secret=SECRET, verify=False):
        self.sender = Sender(sending or hello(), TIMEOUT, SECRET)
        self.receiver = Receiver(receiving or hello(), TIMEOUT, secret, verify)
        self.now, self.queue = 0.0, deque()
        self.outcomes = {self.sender: [], self.receiver: []}
        self.links = {self.sender: [], self.receiver: []}
        self.tamper = lambda message: message
        """Returns what arrives in a message's place, if anything."""
        self._far, self._numbers = {}, itertools.count()

    def handle(self, side, event):
        outcomes = side.handle(event, self.now)
        self.outcomes[side] += outcomes
        other = self.sender if side is self.receiver else self.receiver
        for outcome in outcomes:
            match outcome:
                case Connect(rank, address, token):
                    near = Link(rank, next(self._numbers))
                    far = Link(
                        int(address) if address.isascii() and address.isdigit() else 0, next(self._numbers)
                    )
                    self._far |= {near: far, far: near}
                    self.links[side].append(near)
                    self.links[other].append(far)
                    self.queue += [(other, Called(far)), (side, Connected(token, near))]
                case Send(link, payload) if link in self._far and (message := self.tamper(decode(payload))):
                    self.queue.append((other, Heard(self._far[link], encode(message))))
                case Expect(link, tag, _):
                    self.queue.append((side, Armed(link, tag)))
        return outcomes

    def run(self, events=1000):
        while self.queue and events:
            self.handle(*self.queue.popleft())
            events -= 1
        return self

    def fetch(self, fetch=FETCH):
        self.handle(self.receiver, fetch)
        return self.run()

    def say(self, side, message):
        """As if its peer had sent it."""
        return self.handle(side, Heard(self.links[side][0], encode(message)))

    def wait(self, seconds):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            for side in self.outcomes:
                self.handle(side, Tick())
            self.run()

    def seen(self, side, kind):
        return [outcome for outcome in self.outcomes[side] if isinstance(outcome, kind)]

    def said(self, side, kind):
        messages = (decode(send.payload) for send in self.seen(side, Send))
        return [message for message in messages if isinstance(message, kind)]

    def complaints(self, side):
        return " ".join(fence.reason for fence in self.seen(side, Fence))
