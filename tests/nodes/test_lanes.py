"""Answers are right wherever a chunk ran. Chance picks the lanes here, to meet every change of lane."""

import random
import threading

import pytest

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from tests.support.checkpoints import GPU_SHAPE, random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle


def by_chance(nodes, share):
    rng = random.Random(0)
    nodes.decoder.lanes.beat_chunks = lambda prompts: rng.random() < share


def check_traffic(nodes, oracle, scale=1, **options):
    by_chance(nodes, 0.7)
    stem, rng, replies = random_prompt(50 * scale), random.Random(1), []
    for index in range(12):
        prompt = stem[: rng.choice((0, 40 * scale))] + random_prompt(scale * rng.randint(2, 90) + index)
        replies.append(nodes.submit(prompt, max_tokens=rng.randint(4, 40), n=rng.choice((1, 1, 2))))
        for _ in range(rng.randint(0, 4)):
            nodes.tick()
    for reply in nodes.finish(*replies):
        reply.check(oracle, **options)
    on_lane = nodes.metric(nodes.decoder, "lane_prompt_tokens_total")
    assert 0 < on_lane < nodes.metric(nodes.decoder, "prompt_tokens_total")


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "ministral", "qwen3_5_text"])
def test_chunks_forks_hits_and_preemptions_on_lanes_equal_transformers(tiny, family):
    model = tiny(family)
    with Nodes(model, prefiller=None, decode_sms=8, max_num_batched_tokens=24, num_blocks=24) as nodes:
        check_traffic(nodes, Oracle(model))


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_green_contexts_agree_with_transformers(tiny, enforce_eager):
    model = tiny("qwen3", **GPU_SHAPE)
    settings = {"device": "cuda", "max_num_batched_tokens": 256, "enforce_eager": enforce_eager}
    with Nodes(model, prefiller=None, decode_sms=48, **settings) as nodes:
        check_traffic(nodes, Oracle(model), scale=3, bf16=True)


def test_streams_go_on_while_the_lane_stands_and_a_cancel_keeps_its_pages(tiny):
    model = tiny("qwen3")
    with Nodes(model, prefiller=None, decode_sms=8) as nodes:
        stream = nodes.submit(random_prompt(10), max_tokens=30)
        nodes.run_until(stream.tokens)
        by_chance(nodes, 1)
        go_on = threading.Event()
        nodes.decoder.engine.lanes._prefill.stream.run(go_on.wait)
        try:
            cancelled = nodes.submit(random_prompt(100))
            nodes.finish(stream)[0].check(Oracle(model))
            nodes.cancel(cancelled)
            nodes.run_until(lambda: not nodes.tick())
            assert not cancelled.tokens() and nodes.decoder.node.pages_in_use == 7
        finally:
            go_on.set()


@pytest.mark.parametrize(
    "settings",
    [{"tensor_parallel_size": 2}, {"speculative_config": '{"method": "ngram", "num_speculative_tokens": 2}'}],
)
def test_lanes_are_refused_where_they_cannot_run(settings):
    with pytest.raises(StartupError, match="--decode-sms is for a node of one rank"):
        NodeConfig("model", decode_sms=48, **settings)
