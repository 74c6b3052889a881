"""A role is only policy: any node decodes, and serves KV to any other in the same steps."""

import msgspec
import pytest

from kvbaton.core.prompt_extras import PromptExtras
from tests.support.checkpoints import GPU_SHAPE, random_prompt
from tests.support.cluster import wait_until
from tests.support.drafts import Eagle, Itself, Ngram, Smaller, speculative_config
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [None, Ngram, Smaller, Eagle])
def test_two_nodes_prefill_for_each_other_while_both_decode(tiny, pairs, kind, device):
    shape = {"gain": 1.0, **GPU_SHAPE} if device == "cuda" else {}
    model, settings = tiny(**shape), {}
    if kind:
        pair = pairs(kind, **shape)
        model, settings = pair.target, {"speculative_config": speculative_config(pair, 3)}
    with Nodes(model, device=device, max_num_batched_tokens=64, max_num_seqs=16, **settings) as nodes:
        both = (nodes.decoder, nodes.prefiller)
        streams = [nodes.submit(random_prompt(5), max_tokens=150, remote=False, to=node) for node in both]
        nodes.run_until(lambda: all(stream.tokens() for stream in streams))
        replies = [
            nodes.submit(random_prompt(length + index)[::-1], to=node)
            for length in (2, 18, 70, 150)
            for index, node in enumerate(both)
        ]
        nodes.finish(*streams, *replies)
        nodes.wait_until_clean()
        for node in both:
            assert nodes.metric(node, "kv_sent_bytes_total") > 0
            assert nodes.metric(node, "kv_wait_seconds_count") == 4
    oracle = Oracle(model)
    for reply in (*streams, *replies):
        reply.check(oracle, bf16=device == "cuda")


def test_decoding_counts_no_layers(tiny):
    with Nodes(tiny(), prefiller=None) as nodes:
        nodes.generate(random_prompt(40))
        assert nodes.decoder.engine.counter.value == 0


def test_two_full_nodes_do_not_wait_for_each_other(tiny, caplog):
    with Nodes(tiny(), num_blocks=4, transfer_timeout=1000) as nodes:
        first = nodes.submit(random_prompt(50))
        second = nodes.submit(random_prompt(51)[::-1], to=nodes.prefiller)
        wait_until(lambda: nodes.prefiller.node.schedulers[0].receiving, seconds=30)
        for reply in nodes.finish(first, second):
            reply.check(Oracle(tiny()))
    assert "waits for KV itself" in caplog.text


def test_a_slow_peer_does_not_stop_a_full_nodes_streams(tiny):
    with Nodes(tiny(), num_blocks=12, prefiller={"num_blocks": 64}) as nodes:
        older, younger = (nodes.submit(random_prompt(15 + n), remote=False, max_tokens=70) for n in (0, 1))
        nodes.tick()
        fabric = nodes.decoder.engine.port.fabric
        fabric.hold_from = 1
        served = nodes.submit(random_prompt(90)[::-1], to=nodes.prefiller)
        wait_until(lambda: nodes.decoder._inbox.qsize() >= 2, seconds=30)
        nodes.finish(older)
        assert fabric.writes and not served.tokens()
        fabric.release()
        for reply in nodes.finish(older, younger, served):
            reply.check(Oracle(tiny()))


def test_pages_that_a_resting_draft_left_gaps_in_are_computed_again_for_a_peer(pairs):
    pair = pairs(Itself)
    config = speculative_config(pair, 3, disable_by_batch_size=1)
    with Nodes(pair.target, speculative_config=config, poison=False) as nodes:
        first, _ = nodes.finish(
            *(nodes.submit(random_prompt(5 + n), remote=False, max_tokens=70) for n in (0, 1))
        )
        nodes.generate(first.request.prompt + first.tokens(), to=nodes.prefiller, max_tokens=30)
        accepted, drafted = (
            nodes.metric(nodes.prefiller, f"spec_decode_num_{kind}_tokens_total")
            for kind in ("accepted", "draft")
        )
        assert nodes.metric(nodes.decoder, "kv_sent_bytes_total") > 0
        assert accepted == drafted > 0


@pytest.mark.parametrize(
    "extras",
    [
        msgspec.msgpack.encode({"newer": 1}),
        b"\x81\xa1x" + b"\x91" * 100_000 + b"\0",
        b"\x81\xa1\xff\0",
        b"\xc1",
    ],
    ids=["unknown", "nested", "not text", "not msgpack"],
)
def test_a_fetch_with_extras_that_cannot_be_read_is_refused_alone(tiny, monkeypatch, caplog, extras):
    with Nodes(tiny()) as nodes:
        with monkeypatch.context() as patch:
            patch.setattr(PromptExtras, "encode", lambda _: extras)
            nodes.generate(random_prompt(40)).check(Oracle(tiny()))
        nodes.generate(random_prompt(41)[::-1]).check(Oracle(tiny()))
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 1
    assert "extras are malformed" in caplog.text
