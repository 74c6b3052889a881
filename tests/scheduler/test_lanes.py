"""When a node takes to lanes, on a device whose step times are a formula."""

import heapq
import itertools
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from decoder.duty import Decoder
from decoder.request import Connection, Request, TokenOutput
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.core.sampling import Sampling
from kvbaton.node.lanes import FORGET_SECONDS, Lanes
from kvbaton.node.metrics import NodeMetrics
from kvbaton.node.node import Node, PromptInputs
from kvbaton.node.step_sizer import StepSizer
from kvbaton.node.tick import StepLoop
from kvbaton.scheduler.batch import StepOutput
from kvbaton.scheduler.scheduler import Scheduler
from prefiller.duty import Prefiller

DECODE, TOKEN = 0.005, 0.0001
"""Seconds on the whole device. So chunks of about 80 tokens meet a target of 15 ms, at 0.17 ms a token."""


class Timed:
    def __init__(self, target, decode_slowdown=2.0, prefill_slowdown=1.2):
        self.decode_slowdown, self.prefill_slowdown = decode_slowdown, prefill_slowdown
        self.now = self._lane_free_at = 0.0
        self.first_at, self._lane_steps, self._numbers = {}, [], itertools.count()
        self._registry = CollectorRegistry()
        metrics = NodeMetrics(self._registry)
        scheduler = Scheduler(num_pages=4096, page_size=16, max_num_seqs=8, max_num_batched_tokens=2048)
        node = Node([scheduler], metrics, driver=SimpleNamespace(post=None))
        sizer = StepSizer(target=target, max_tokens=2048, batch_sizes=[], chunk_lengths=[], metrics=metrics)
        self._lanes = Lanes(
            scheduler=scheduler, sizer=sizer, max_tokens=1024, first_slowdown=2.0, launch=self._launch
        )
        self._decoder = Decoder(node)
        self._loop = StepLoop(node, self._decoder, Prefiller(node), None, sizer, self._lanes)
        self._connection = Connection(self._receive)
        self.first_token_seconds(8, max_tokens=30_000)  # The stream.
        self.run_for(0.1)

    def count(self, name):
        return self._registry.get_sample_value(f"kvbaton_{name}_total")

    def first_token_seconds(self, length, max_tokens=1):
        number, began_at = next(self._numbers), self.now
        request = Request(
            connection=self._connection,
            number=number,
            prompt=[1] * length,
            sampling=Sampling(max_tokens=max_tokens),
            arrived_at=began_at,
            prefiller="",
            extras=PromptExtras(),
        )
        self._decoder.add(request, PromptInputs())
        while number not in self.first_at:
            self._step()
        return self.first_at[number] - began_at

    def share_on_lane(self, length):
        before = self.count("lane_prompt_tokens")
        self.first_token_seconds(length)
        return (self.count("lane_prompt_tokens") - before) / length

    def run_for(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self._step()

    def _step(self):
        while self._lane_steps and self._lane_steps[0][0] <= self.now:
            self._lanes.commit(heapq.heappop(self._lane_steps)[1])
        [batch] = batches = self._loop.schedule(self.now)
        assert not (batch.on_decode_lane and batch.chunks)
        self.now += DECODE * (self.decode_slowdown if batch.on_decode_lane else 1) + _chunk_seconds(batch)
        self._loop.update(batches, [StepOutput(finished_at=self.now, tokens=[[1]] * len(batch.decodes))])

    def _launch(self, batch):
        seconds = self.prefill_slowdown * (DECODE + _chunk_seconds(batch))
        self._lane_free_at = max(self._lane_free_at, self.now) + seconds
        heapq.heappush(self._lane_steps, (self._lane_free_at, seconds))

    def _receive(self, outputs):
        for output in outputs:
            if isinstance(output, TokenOutput):
                self.first_at.setdefault(output.request, self.now)


def _chunk_seconds(batch):
    return TOKEN * batch.num_chunk_tokens


def test_under_a_tight_target_lanes_are_sooner_and_miss_nothing():
    with_lanes, chunked = Timed(0.015), Timed(0.015)
    chunked._loop.lanes = None
    for node in (with_lanes, chunked):
        node.first_token_seconds(8000)
    assert with_lanes.first_token_seconds(8000) < 0.85 * chunked.first_token_seconds(8000)
    assert with_lanes.share_on_lane(8000) > 0.9
    assert with_lanes.share_on_lane(40) == 0, "it fits in one step"
    assert with_lanes.count("itl_target_misses") == 0


@pytest.mark.parametrize(
    "target, slowdowns",
    [(0.1, {}), (0.015, {"prefill_slowdown": 2.5}), (0.015, {"decode_slowdown": 4.0}), (0.009, {})],
    ids=["loose target", "slow prefill lane", "slow decode lane", "too tight for the decode lane"],
)
def test_lanes_are_left_where_they_do_not_pay(target, slowdowns):
    node = Timed(target, **slowdowns)
    node.first_token_seconds(8000)
    assert node.share_on_lane(8000) == 0


def test_lanes_that_were_slow_for_a_while_get_another_try():
    node = Timed(0.015, decode_slowdown=6.0, prefill_slowdown=4.0)
    node.first_token_seconds(8000)
    assert node.count("itl_target_misses") > 0
    node.decode_slowdown, node.prefill_slowdown = 2.0, 1.2
    assert node.share_on_lane(4000) == 0
    node.run_for(FORGET_SECONDS)
    assert node.share_on_lane(8000) > 0.9
