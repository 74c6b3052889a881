"""A prefill lane: a second device on the same pool, which a node uses whenever chance says so."""

import itertools
from random import Random

from kvbaton.node.lanes import Lanes
from tests.simulation.clock import Channel
from tests.simulation.device import Executor, Step


class RandomLanes(Lanes):
    def __init__(self, host, sizer, rng):
        self._host, self._rng, self._numbers = host, rng, itertools.count()
        self._executor = Executor([host.make_device(0)], host.clock, host)
        self._thread = Channel(host.clock, host.clock.pace(), host)
        super().__init__(
            scheduler=host.node.schedulers[0],
            sizer=sizer,
            max_tokens=rng.randint(1, 6),
            first_slowdown=2,
            launch=self._launch,
        )

    @classmethod
    def maybe(cls, host, sizer):
        rng = Random(f"{host.clock.seed} {host.name}")
        return cls(host, sizer, rng) if rng.random() < 0.5 else None

    def steps(self):
        """Those that have not been committed."""
        return [Step(batch, counts_layers=False) for batch in self._in_flight]

    def beat_chunks(self, prompts):
        return self._rng.random() < 0.7

    def _launch(self, batch):
        self._host.tally["steps on a prefill lane"] += 1
        number = next(self._numbers)
        self._executor.launch(number, [batch])
        self._thread.put(self._end, number)

    def _end(self, number):
        self._executor.read(number)
        self._host.call(self.commit, 0.01)
