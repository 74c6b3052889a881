"""A role is only policy: any node decodes, and serves KV to any other in the same steps."""

import pytest

from tests.support.checkpoints import GPU_SHAPE, random_prompt
from tests.support.cluster import wait_until
from tests.support.drafts import Eagle, Ngram, Smaller, speculative_config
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
