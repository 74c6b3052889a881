"""KV reaches the decoder whole, layer by layer, and never in somebody else's pages."""

import functools
import threading
import time

import pytest
import torch

from tests.support.checkpoints import random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle

P = 16


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny())


@pytest.fixture(params=["local", "tcp"])
def start(request, tiny):
    return functools.partial(Nodes, tiny(), fabric=request.param, enable_prefix_caching=False)


def sent_pages(nodes):
    nodes.wait_until_clean()
    layout = nodes.decoder.engine.sizes.layout
    return nodes.metric(nodes.prefiller, "kv_sent_bytes_total") / (layout.layers * layout.page_bytes)


@pytest.mark.parametrize(
    ("length", "pages"), [(1, 0), (2, 1), (P, 1), (P + 1, 1), (P + 2, 2), (2 * P + 1, 2)]
)
def test_prompts_at_page_edges_send_just_their_pages(start, oracle, length, pages):
    with start() as nodes:
        nodes.generate(random_prompt(length), max_tokens=P + 2).check(oracle)
        assert sent_pages(nodes) == pages
        assert nodes.metric(nodes.decoder, "prompt_tokens_total") == 1


def test_a_page_that_a_chunk_leaves_half_full_is_sent_once_and_whole(start, oracle):
    with start(max_num_batched_tokens=24) as nodes:
        nodes.generate(random_prompt(100)).check(oracle)
        assert nodes.metric(nodes.prefiller, "steps_total") == 5
        assert sent_pages(nodes) == 7
        assert nodes.metric(nodes.decoder, "prompt_tokens_total") == 1


def test_layer_0_arrives_before_the_last_layer_is_computed(start, oracle):
    with start() as nodes:
        model, go_on = nodes.prefiller.engine.stages.target, threading.Event()
        bump = model.layer_done
        model.layer_done = lambda: (bump(), go_on.wait(30))
        reply = nodes.submit(random_prompt(3 * P + 1))
        source, target = nodes.prefiller.engine.pools[0], nodes.decoder.engine.pools[0]
        nodes.run_until(lambda: target[0, :3].isfinite().all())

        assert target[0, :3].equal(source[0, :3])
        assert source[-1, :3].isnan().all()
        assert not nodes.decoder.node.schedulers[0].running
        go_on.set()
        nodes.finish(reply)[0].check(oracle)
        assert nodes.metric(nodes.prefiller, "prompt_tokens_total") == 3 * P
        assert nodes.metric(nodes.decoder, "prompt_tokens_total") == 1


def test_the_forward_pass_does_not_wait_for_the_network(start, oracle):
    with start() as nodes:
        nodes.prefiller.engine.port.fabric.hold_from = 1
        reply = nodes.submit(random_prompt(40))
        nodes.run_until(lambda: nodes.prefiller.engine.counter.value == 3)
        assert nodes.prefiller.node.schedulers[0].pool.in_use
        assert not reply.tokens()
        nodes.prefiller.engine.port.fabric.release()
        nodes.finish(reply)[0].check(oracle)


def test_pages_of_a_cancelled_request_are_kept_until_its_writes_have_drained(start, oracle):
    with start(num_blocks=4) as nodes:
        gate = nodes.prefiller.engine.port.fabric
        gate.hold_from = 2
        first = nodes.submit(random_prompt(40))
        nodes.run_until(lambda: gate.writes == 3)
        nodes.cancel(first)
        second = nodes.submit(random_prompt(41), remote=False)
        until = time.monotonic() + 0.2
        nodes.run_until(lambda: time.monotonic() > until)
        assert not second.tokens()
        gate.release()
        nodes.finish(second)[0].check(oracle)


@pytest.mark.parametrize("write", [1, 3])
def test_a_failed_write_leads_to_a_local_prefill(start, oracle, write):
    with start() as nodes:
        nodes.prefiller.engine.port.fabric.fail_at = write
        nodes.generate(random_prompt(40)).check(oracle)
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 1
        assert nodes.metric(nodes.decoder, "prompt_tokens_total") == 40


def test_a_sender_that_never_drains_is_fenced_and_its_late_writes_harm_nothing(start, oracle):
    with start(transfer_timeout=0.3, prefiller={"transfer_timeout": 60}) as nodes:
        nodes.prefiller.engine.port.fabric.hold_from = 2
        reply = nodes.submit(random_prompt(40), max_tokens=100)
        nodes.run_until(reply.tokens)
        nodes.prefiller.engine.pools[0].fill_(1)
        nodes.prefiller.engine.port.fabric.release()
        nodes.finish(reply)[0].check(oracle)


@pytest.mark.parametrize("field", ["fingerprint", "KV dtype", "page size"])
def test_a_prefiller_that_differs_is_refused_by_name(tiny, start, oracle, caplog, field):
    other = {
        "fingerprint": {"model": str(tiny(seed=1))},
        "KV dtype": {"dtype": "bfloat16"},
        "page size": {"block_size": 8},
    }
    with start(prefiller=other[field]) as nodes:
        nodes.generate(random_prompt(40)).check(oracle)
        assert nodes.prefiller.engine.port.fabric.writes == 0
        is_same_model = nodes.prefiller.engine.identity == nodes.decoder.engine.identity
        assert is_same_model == (field != "fingerprint")
    assert field in caplog.text


def test_a_prompt_too_long_for_the_prefiller_is_prefilled_on_the_decoder(start, oracle, caplog):
    with start(prefiller={"num_blocks": 2}) as nodes:
        nodes.generate(random_prompt(40)).check(oracle)
    assert "this prefiller's limit is 32" in caplog.text


@pytest.mark.parametrize(("head", "fetched"), [(15, 0), (16, 16), (40, 32), (64, 64), (999, 64)])
def test_a_prompt_is_shared_at_the_last_page_boundary_within_its_head(start, oracle, head, fetched):
    with start() as nodes:
        nodes.generate(random_prompt(65), head=head, n=2).check(oracle)
        assert nodes.metric(nodes.prefiller, "prompt_tokens_total") == fetched
        assert nodes.metric(nodes.decoder, "prompt_tokens_total") == 64 - fetched + 2


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2]), ("priority", [2, 1, 0])])
def test_priorities_count_only_under_their_policy(start, oracle, policy, order):
    with start(scheduling_policy=policy, max_num_seqs=1) as nodes:
        replies = [nodes.submit(random_prompt(20, seed), priority=-seed) for seed in range(3)]
        for index in order:
            nodes.finish(replies[index])[0].check(oracle)
            assert [each.done for each in replies].count(True) == order.index(index) + 1


def test_short_prompts_stay_on_the_decoder(start, oracle):
    with start(min_remote_prefill=20) as nodes:
        nodes.generate(random_prompt(19)).check(oracle)
        assert sent_pages(nodes) == 0
        nodes.generate(random_prompt(20)).check(oracle)
        assert sent_pages(nodes) == 2


@pytest.mark.parametrize("length", [1, P + 1, P + 5])
def test_three_samples_share_one_transfer_and_differ(start, oracle, length):
    with start() as nodes:
        reply = nodes.generate(random_prompt(length), n=3, temperature=1, seed=1, max_tokens=20)
        reply.check(oracle, greedy=False)
        assert len({tuple(reply.tokens(sample)) for sample in range(3)}) == 3
        assert sent_pages(nodes) == -(-(length - 1) // P)
        assert nodes.metric(nodes.prefiller, "prompt_tokens_total") == length - 1


def test_a_prefiller_without_the_cluster_secret_is_given_no_memory_key(start, oracle, caplog):
    with start(secret=b"ours", prefiller={"secret": b"theirs"}) as nodes:
        sent, send = [], nodes.decoder.engine.port.fabric.send
        nodes.decoder.engine.port.fabric.send = lambda link, payload: (
            sent.append(payload),
            send(link, payload),
        )
        nodes.generate(random_prompt(40)).check(oracle)
        assert sent
        assert not any(nodes.decoder.engine.port.region.descriptor in payload for payload in sent)
    assert "KVBATON_CLUSTER_SECRET" in caplog.text


@pytest.mark.parametrize("damaged", [False, True])
def test_verify_kv_notices_one_flipped_bit(start, oracle, caplog, damaged):
    with start(verify_kv=True) as nodes:
        nodes.prefiller.engine.port.fabric.hold_from = 3
        reply, arrived = nodes.submit(random_prompt(2 * P + 1)), nodes.decoder.engine.pools[0][1, :2]
        nodes.run_until(lambda: arrived.isfinite().all())
        arrived.view(torch.int32)[1, 1, 0, 5, 3] ^= int(damaged)
        nodes.prefiller.engine.port.fabric.release()
        nodes.finish(reply)[0].check(oracle)
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == damaged
    assert ("checksum" in caplog.text) == damaged


def test_fp8_pages_halve_the_transfer(start):
    sent = []
    for kv_cache_dtype in ("auto", "fp8"):
        with start(dtype="bfloat16", kv_cache_dtype=kv_cache_dtype, poison=False) as nodes:
            tokens = [nodes.generate(random_prompt(40), remote=remote).tokens() for remote in (True, False)]
            assert tokens[0] == tokens[1]
            sent.append(nodes.metric(nodes.prefiller, "kv_sent_bytes_total"))
    assert sent[0] == 2 * sent[1] > 0


def test_a_zombies_last_step_cannot_overwrite_kv_that_arrives(start, oracle):
    """The pool has room for one request, and the zombie's step runs as late as the pipeline lets it."""
    with start(num_blocks=2) as nodes:
        stages, prompt = nodes.decoder.engine.stages, random_prompt(20)
        forward = stages.forward
        stages.forward = lambda *arguments: (time.sleep(0.05), forward(*arguments))
        zombie = nodes.submit(prompt, stop_token_ids=oracle.greedy(prompt, 1))
        newcomer = nodes.submit(random_prompt(28), max_tokens=4)
        nodes.finish(zombie, newcomer)[1].check(oracle)
        assert nodes.metric(nodes.decoder, "zombie_tokens_total") == 1
