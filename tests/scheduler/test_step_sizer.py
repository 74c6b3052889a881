"""How much of the target a step may fill."""

import math

import pytest
from prometheus_client import CollectorRegistry

from kvbaton.core.sizes import chunk_lengths
from kvbaton.node.metrics import NodeMetrics
from kvbaton.node.step_cost import Work
from kvbaton.node.step_sizer import Measured, StepSizer

FIXED, TOKEN, TARGET = 0.004, 20e-6, 0.02


@pytest.mark.parametrize(("streams", "share"), [(1, 0.948), (50, 0.85), (200, 0.8)])
def test_a_step_leaves_time_to_deliver_its_tokens_but_never_most_of_the_target(streams, share):
    metrics = NodeMetrics(CollectorRegistry())
    sizer = StepSizer(
        target=TARGET,
        max_tokens=2048,
        batch_sizes=[],
        chunk_lengths=[],
        metrics=metrics,
        delivery_seconds=40e-6,
    )
    for tokens in (64, 256, 1024):
        sizer.learn(
            Measured(Work(), Work(tokens), has_chunks=True, has_streams=False), FIXED + TOKEN * tokens
        )
    sizer.decodes = Work(tokens=streams)
    count, _ = sizer.prefill_pace
    assert 0.94 * share < (FIXED + TOKEN * (streams + count)) / TARGET <= share


@pytest.mark.parametrize(("decode_tokens", "room"), [(64, 192), (224, 32), (225, 256), (300, 256)])
def test_prompts_keep_to_the_longest_graph_unless_decodes_and_drafts_fill_it(decode_tokens, room):
    sizer = StepSizer(
        target=math.inf,
        max_tokens=256,
        batch_sizes=[],
        chunk_lengths=chunk_lengths(256, dp=1),
        metrics=NodeMetrics(CollectorRegistry()),
    )
    sizer.decodes = Work(tokens=decode_tokens)
    assert sizer.prefill_pace[0] == room
