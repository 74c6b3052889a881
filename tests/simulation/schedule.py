"""One schedule: two prefillers, two decoders, some requests and some faults, all drawn from a seed."""

from collections import Counter
from dataclasses import dataclass

from kv_messenger import Layout
from tests.simulation.clock import Clock
from tests.simulation.device import VOCABULARY
from tests.simulation.fabric import Network
from tests.simulation.roles import Decoder, Prefiller

LAYERS = 2
LONGEST_PROMPT = 8
PATIENCE = 300.0
"""Simulated seconds, after which a wait counts as endless."""
SPLITS = ((1, 1), (1, 1), (2, 1), (1, 2), (1, 2), (2, 2))
"""(tp, dp)"""


class Violation(AssertionError):
    pass


@dataclass(frozen=True)
class Weather:
    calm: bool
    """With no faults, no transfer may fail: a local prefill would hide that."""
    verify: bool
    timeout: float = 60.0
    cancel_rate: float = 0.0
    refusal_rate: float = 0.0


class Schedule:
    def __init__(self, seed, tally):
        self.clock, self.tally = Clock(seed), tally
        self.network, rng = Network(self.clock, tally), self.clock.rng
        self.rng, self.weather = rng, self._draw_weather(rng)
        self._heads, self._page_size, self._split = rng.choice((1, 2)), rng.choice((2, 3)), rng.random() < 0.5
        self.nodes, self._due = {}, 0
        self._stem = rng.choices(range(VOCABULARY), k=LONGEST_PROMPT)
        """What most prompts begin with."""
        for name in ("prefiller0", "prefiller1", "decoder0", "decoder1"):
            self._start(name)
        span = rng.choice((0.02, 0.3))
        self._bias = rng.choice((0.5, 0.9))
        """Towards the first node of each kind, so that requests meet."""
        for _ in range(rng.randint(2, 6)):
            self._plan(span * rng.random(), self._request)
        for _ in range(0 if self.weather.calm else rng.choice((0, 0, 1, 2))):
            self._plan(
                (span + 0.1) * rng.random(), rng.choice((self._crash, self._freeze, self._cut, self._mute))
            )

    def run(self, trace=None):
        while self._due or any(node.unsettled() for node in self.nodes.values()):
            if self.clock.now > PATIENCE:
                waits = {name: node.unsettled() for name, node in self.nodes.items()}
                raise AssertionError(f"a wait did not end: {waits}")
            self.clock.run(self.clock.now + 0.25, trace)
        self.tally["events"] += self.clock.events
        self.tally["preemptions"] += sum(
            each.preemptions for node in self.nodes.values() for each in node.schedulers
        )

    def _draw_weather(self, rng):
        verify = rng.random() < 0.2
        if rng.random() < 0.15:
            return Weather(calm=True, verify=verify)
        network = self.network
        self.clock.stall_rate = 0.01 * (rng.random() < 0.1)
        network.loss_rate = 0.05 * (rng.random() < 0.12)
        network.mute_rate = 0.1 * (rng.random() < 0.03)
        network.spoil_rate = 0.05 * verify
        return Weather(
            False, verify, rng.choice((0.1, 2.0, 2.0)), rng.choice((0, 0.3, 0.9)), rng.choice((0, 0.1))
        )

    def _start(self, name):
        """A node that restarts keeps its address, and may come back in another shape."""
        rng, size = self.rng, self._page_size
        tp, dp = rng.choice(SPLITS) if self._split else (1, 1)
        heads, replicas = max(1, self._heads // tp), max(1, tp // self._heads)
        pages = -(-LONGEST_PROMPT // size) + rng.randint(1, 5)
        layout = Layout(LAYERS, pages, heads, size, 1, "float8_e4m3fn", 1, tp, dp, replicas)
        role = Prefiller if name.startswith("prefiller") else Decoder
        self.nodes[name] = role(name, self.network, layout, self.weather)
        self.nodes[name].remember(self._stem[: rng.choice((0, 0, 3, LONGEST_PROMPT))])

    def _plan(self, delay, work, *arguments):
        self._due += 1
        self.clock.at(self.clock.now + delay, None, self._happen, work, *arguments)

    def _happen(self, work, *arguments):
        self._due -= 1
        work(*arguments)

    def _pick(self, role):
        return f"{role}{int(self.rng.random() > self._bias)}"

    def _request(self):
        rng = self.rng
        if decoder := self.nodes.get(self._pick("decoder")):
            prompt = rng.choices(range(VOCABULARY), k=rng.randint(1, LONGEST_PROMPT))
            shared = min(len(prompt), rng.choice((0, 3, 4, 6, LONGEST_PROMPT)))
            prompt[:shared] = self._stem[:shared]
            limit = min(len(prompt) + rng.choice((1, 2, 3, 7)), decoder.layout.pages * self._page_size)
            stop_tokens = frozenset(range(rng.choice((0, 15))))
            prefiller = f"{self._pick('prefiller')}/0" if rng.random() < 0.9 else ""
            decoder.call(decoder.submit, prompt, limit, stop_tokens, rng.choice((1, 1, 1, 1, 3)), prefiller)

    def _victim(self):
        node = self.nodes.get(self._pick(self.rng.choice(("prefiller", "decoder"))))
        return node if node and node.held is None else None

    def _crash(self):
        if node := self._victim():
            self.tally["crashes"] += 1
            node.held, quietly = [], self.rng.random() < 0.2
            del self.nodes[node.name]
            for rank in node.ranks:
                del self.network.listening[rank.fabric.address]
                for end in rank.fabric.ends.values():
                    end.mute |= quietly
                    end.hang_up()
            self._plan(self.clock.delay(0.05), self._start, node.name)
            self._plan(self.rng.choice((0.1, 2.5)), self._request)

    def _freeze(self):
        if node := self._victim():
            self.tally["freezes"] += 1
            node.held = []
            self._plan(self.rng.choice((0.3, 3, 8)) * self.rng.random(), self._thaw, node)

    def _thaw(self, node):
        held, node.held = node.held, None
        for work, arguments in held:
            work(*arguments)
        self._request()

    def _cut(self):
        if ends := [end for end in self.network.ends if end.peer]:
            self.tally["links cut"] += 1
            end = self.rng.choice(ends)
            end.outward.put(end.fence, "the link failed")

    def _mute(self):
        if self.network.ends:
            self.tally["links muted"] += 1
            self.rng.choice(self.network.ends).mute = True


def simulate(seeds, tally=None, trace=None):
    """Returns how often each kind of thing happened, or raises at the first rule that is broken."""
    tally = Counter() if tally is None else tally
    for seed in seeds:
        try:
            Schedule(seed, tally).run(trace)
        except Exception as error:
            replay = f"python -m tests.simulation --first {seed} --schedules 1 --trace"
            raise Violation(f"seed {seed}: {type(error).__name__}: {error}\nReplay: {replay}") from error
    return tally
