"""One schedule: a few nodes, some requests and some faults, all drawn from a seed."""

import json
import logging
from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

from kv_messenger import KvKind, Layout
from kvbaton.core.sampling import Sampling
from kvbaton.scheduler import stream_snapshots
from tests.simulation.client import Client
from tests.simulation.clock import PACES, Clock
from tests.simulation.device import NO_ADAPTER, VOCABULARY
from tests.simulation.fabric import Network
from tests.simulation.host import Host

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
    late_cancels: bool = False
    """Whether requests are cancelled just as their KV arrives, and only then."""
    slow_steps: bool = False
    """Whether a sequence decodes for as long as a transfer takes."""


class Schedule:
    def __init__(self, seed, tally):
        self.clock, self.tally = Clock(seed), tally
        self.network, rng = Network(self.clock, tally), self.clock.rng
        self._kind = KvKind(max(0, seed % 5 - 2))
        """Of the model's second KV group, if it has one."""
        self._symmetric = rng.random() < 0.35
        """Whether any node asks any other, or now and then itself. Their pools are then smaller."""
        self._heads, self._page_size, self._split = rng.choice((1, 2)), rng.choice((2, 3)), rng.random() < 0.5
        self.rng, self.weather = rng, replace(self._draw_weather(rng), slow_steps=self._symmetric)
        self._draft_method = rng.choice((None, None, None, "ngram", "draft_model", "eagle3"))
        self._adapters = rng.choice(([NO_ADAPTER], [NO_ADAPTER], [NO_ADAPTER, 1], [NO_ADAPTER, 1, 1, 2, 3]))
        self.nodes, self._due = {}, 0
        self._stem = rng.choices(range(VOCABULARY), k=LONGEST_PROMPT)
        """What most prompts begin with."""
        if self._symmetric:
            self._prefillers = self._decoders = ["node0", "node1", "node2"][: rng.choice((2, 2, 3))]
        else:
            self._prefillers, self._decoders = ["prefiller0", "prefiller1"], ["decoder0", "decoder1"]
            if rng.random() < 0.3:
                self._plan(rng.choice((0.02, 0.3)) * rng.random(), self._swap_roles)
        for name in dict.fromkeys(self._prefillers + self._decoders):
            self._start(name)
        span = rng.choice((0.02, 0.3))
        self._bias = rng.choice((0.5, 0.9))
        """Towards the first node of each role, so that requests meet."""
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
            each.num_preemptions for host in self.nodes.values() for each in host.node.schedulers
        )

    def _draw_weather(self, rng):
        verify = rng.random() < 0.2
        if rng.random() < 0.2:
            return Weather(calm=True, verify=verify)
        if rng.random() < 0.06:
            return Weather(calm=False, verify=verify, late_cancels=True)
        network = self.network
        self.clock.stall_rate = 0.01 * (rng.random() < 0.1)
        network.loss_rate = 0.05 * (rng.random() < 0.15)
        if self._split and rng.random() < 0.25:  # Links fail under writes that are slow to land.
            network.cut_rate, network.write_pace, network.close_pace = 0.2, PACES[-1], PACES[-1]
        network.mute_rate = 0.1 * (rng.random() < 0.03)
        network.spoil_rate = 0.05 * verify
        return Weather(
            False, verify, rng.choice((0.1, 2.0, 2.0)), rng.choice((0, 0.3, 0.9)), rng.choice((0, 0.1))
        )

    def _draw_speculative_config(self, rng):
        config = {
            "method": self._draft_method,
            "model": "draft",
            "num_speculative_tokens": rng.randint(1, self._page_size - 1),
            "disable_by_batch_size": rng.choice((None, 1, 2)),  # So that a draft model rests now and then.
        }
        return json.dumps(config) if self._draft_method else None

    def _start(self, name):
        """A node that restarts keeps its address, and may come back in another shape."""
        rng, size = self.rng, self._page_size
        tp, dp = rng.choice(SPLITS) if self._split else (1, 1)
        if self.weather.late_cancels:  # Every transfer then waits for news from a second rank.
            tp, dp = 2, 1
        heads, replicas = max(1, self._heads // tp), max(1, tp // self._heads)
        num_spare = rng.randint(0, 4) if self._symmetric else rng.randint(1, 5)
        pages = -(-LONGEST_PROMPT // size) + num_spare + 1  # The last one is for padding.
        kv_groups = [Layout(LAYERS, pages, heads, size, 1, "float8_e4m3fn", 1, tp, dp, replicas)]
        draft = replace(kv_groups[0], layers=1, heads=1, replicas=tp)
        if self._kind:  # Its layer comes between the others.
            own = {"pages": rng.choice((3, 4, 6, 12))}
            if self._kind is KvKind.WINDOW:
                own = {"window": 3, "pages": rng.randint(pages + 1, 3 * pages)}
            bounded = replace(kv_groups[0], kind=self._kind, layers=1, order=(1,), **own)
            kv_groups = [replace(kv_groups[0], order=(0, 2)), bounded]
        if self._draft_method in ("draft_model", "eagle3"):
            kv_groups.append(draft)
        drafting = self._draw_speculative_config(rng)
        self.nodes[name] = Host(name, self.network, self.weather, kv_groups, drafting, self._keep_busy)
        longest = LONGEST_PROMPT if name in self._prefillers else 4
        self.nodes[name].remember(self._stem[: rng.choice((0, 0, 4, longest, longest))])

    def _plan(self, delay, work, *arguments):
        self._due += 1
        self.clock.at(self.clock.now + delay, None, self._happen, work, *arguments)

    def _happen(self, work, *arguments):
        self._due -= 1
        work(*arguments)

    def _pick(self, names):
        return self.rng.choice(names) if self._symmetric else names[self.rng.random() > self._bias]

    def _request(self):
        if host := self.nodes.get(self._pick(self._decoders)):
            self._submit(host, remote_rate=0.9)

    def _swap_roles(self):
        """A role is only where routers send work, so each of the two goes on with what it has."""
        self._prefillers[0], self._decoders[0] = self._decoders[0], self._prefillers[0]
        self.tally["role changes"] += 2
        self._request()

    def _keep_busy(self, host):
        """A peer has asked it for KV. Left to chance, its own requests would seldom decode just then."""
        if self._symmetric and self.rng.random() < 0.4:
            self._submit(host, remote_rate=0.3)

    def _submit(self, host, remote_rate):
        rng = self.rng
        length = min(rng.randint(1, LONGEST_PROMPT), host.sizes.max_model_len - 1)
        prompt = rng.choices(range(VOCABULARY), k=length)
        shared = min(length, rng.choice((0, 3, 4, 6, LONGEST_PROMPT)))
        prompt[:shared] = self._stem[:shared]
        max_tokens = rng.choice((2, 7, 12) if self._symmetric else (1, 2, 3, 7))
        sampling = Sampling(
            max_tokens=min(max_tokens, host.sizes.max_model_len - length),
            n=rng.choice((1, 1, 1, 1, 3)),
            stop_token_ids=frozenset(range(rng.choice((0, 15)))),
        )
        prefiller = self._pick(self._prefillers)
        while prefiller == host.name and rng.random() < 0.9:
            prefiller = self._pick(self._prefillers)
        address = f"{prefiller}/0" if rng.random() < remote_rate else ""
        if address and prefiller == host.name:
            self.tally["requests that name their own node"] += 1
        client = Client(prompt, sampling, rng.choice(self._adapters), self.tally)
        holder = f"{rng.choice(self._prefillers + self._decoders)}/0" if rng.random() < 0.4 else ""
        if holder and rng.random() < 0.5:
            address = ""
            client.prefetches = sampling.n == 1 and rng.random() < 0.3
        host.call(host.submit, client, address, holder)

    def _victim(self):
        node = self.nodes.get(self._pick(self.rng.choice((self._prefillers, self._decoders))))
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
            self.rng.choice(ends).fail()

    def _mute(self):
        if self.network.ends:
            self.tally["links muted"] += 1
            self.rng.choice(self.network.ends).mute = True


# Its answers are a few tokens long.
@mock.patch.multiple(stream_snapshots, SNAPSHOT_TOKENS=2, LINGER_TOKENS=2)
def simulate(seeds, tally=None, trace=None):
    """Returns how often each kind of thing happened, or raises at the first rule that is broken."""
    tally = Counter() if tally is None else tally
    for seed in seeds:
        logging.disable(logging.WARNING)  # Every failed transfer is logged.
        try:
            Schedule(seed, tally).run(trace)
        except Exception as error:
            replay = f"python -m tests.simulation --first {seed} --schedules 1 --trace"
            raise Violation(f"seed {seed}: {type(error).__name__}: {error}\nReplay: {replay}") from error
        finally:
            logging.disable(logging.NOTSET)
    return tally
