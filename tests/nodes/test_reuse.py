"""KV from host memory and from peers, against transformers."""

import math
import threading
import time
from dataclasses import replace

import pytest

from kv_messenger import KvKind
from kvbaton.core.prompt_extras import Holder
from kvbaton.node import fetches
from kvbaton.router.routing.policy import NodeLoad, Policy
from kvbaton.router.routing.prefixes import HashedPrompt
from kvbaton.scheduler import host_tier, stream_snapshots
from tests.support.adapters import reference, save_adapter
from tests.support.checkpoints import GPU_SHAPES, random_prompt, retrain
from tests.support.drafts import FEW, Eagle, QwenMtp, Smaller, speculative_config
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle

SMALL = {"num_blocks": 16, "max_num_seqs": 4, "kv_offloading_size": 0.02, "max_num_batched_tokens": 64}
PROMPT = random_prompt(200)


def hosts(nodes):
    return [node.node.schedulers[0].cache.host for node in (nodes.decoder, nodes.prefiller) if node]


def push_out(nodes, **options):
    """Until the first prompt is only on the host."""
    for seed in range(1, 7):
        nodes.run_until(lambda: all(host.is_idle for host in hosts(nodes)))
        nodes.generate(random_prompt(200, seed), max_tokens=1, **options)


def holder(node, tokens):
    return Holder(node.engine.port.fabric.address, tokens)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "ministral", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize("remote", [False, True], ids=["on a decoder", "on a prefiller"])
def test_a_prompt_comes_back_from_the_host(tiny, family, remote):
    settings = SMALL | {"max_num_seqs": 2, "enable_prefix_caching": not remote}
    with Nodes(tiny(family), prefiller={"enable_prefix_caching": True}, **settings) as nodes:
        node = nodes.prefiller if remote else nodes.decoder
        node.node.schedulers[0].cache.host._token_seconds = float  # However fast this tiny model is.
        nodes.generate(PROMPT, remote=remote)
        nodes.run_until(lambda: node.node.schedulers[0].cache.host.is_idle)
        for pool in node.node.schedulers[0].pools.values():
            node.call(pool.clear_cache)
        before = nodes.metric(node, "prompt_tokens_total")
        reply = nodes.generate(PROMPT + [7] * 30, remote=remote, n=2, temperature=1, seed=0)
        assert nodes.metric(node, "prefix_cache_host_hits_total") >= 176
        assert nodes.metric(node, "prompt_tokens_total") - before <= 56
    reply.check(Oracle(tiny(family)), greedy=False)


@pytest.mark.parametrize("kind", [Smaller, Eagle, QwenMtp])
def test_a_drafts_kv_comes_back_too(pairs, kind):
    pair, options = pairs(kind), {"max_tokens": 30, "temperature": 2, "seed": 0, **FEW}
    with Nodes(pair.target, prefiller=None, speculative_config=speculative_config(pair), **SMALL) as nodes:
        hosts(nodes)[0]._token_seconds = float

        def accepted():
            before = nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total")
            nodes.generate(PROMPT, **options).check(pair.oracle, greedy=False)
            return nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total") - before

        first = accepted()
        push_out(nodes)
        assert accepted() == first > 0
        assert nodes.metric(nodes.decoder, "prefix_cache_host_hits_total") >= 176


def test_the_host_keeps_salts_adapters_and_weights_apart(tiny, tmp_path):
    adapted = save_adapter(tmp_path / "lora", tiny(), r=4, target_modules=["k_proj", "v_proj"])
    folders = {"lora_folder": str(tmp_path), "weights_folder": str(tmp_path)}
    with Nodes(tiny(), prefiller=None, **SMALL, **folders) as nodes:
        nodes.generate(PROMPT)
        push_out(nodes)
        nodes.generate(PROMPT, cache_salt="other")
        nodes.generate(PROMPT, adapter=reference(tmp_path, "lora", tiny())).check(adapted)
        nodes.update(retrain(tiny(), tmp_path / "trained"))
        assert nodes.metric(nodes.decoder, "kv_host_pages") == 0
        nodes.generate(PROMPT).check(Oracle(tmp_path / "trained"))
        assert nodes.metric(nodes.decoder, "prefix_cache_hits_total") == 0


def test_a_load_that_would_be_slower_than_computing_is_not_made(tiny):
    with Nodes(tiny(), prefiller=None, **SMALL) as nodes:
        nodes.generate(PROMPT)
        push_out(nodes)
        hosts(nodes)[0]._byte_seconds = 1e-3
        nodes.generate(PROMPT).check(Oracle(tiny()))
        assert nodes.metric(nodes.decoder, "prefix_cache_hits_total") == 0


def test_steps_go_on_while_a_store_stands_and_what_was_evicted_meanwhile_is_dropped(tiny):
    with Nodes(tiny(), prefiller=None, **SMALL) as nodes:
        hosts(nodes)[0]._token_seconds = float
        go_on = threading.Event()
        nodes.decoder.engine.host_pool._storer.submit(go_on.wait)
        try:
            for seed in range(3):
                nodes.generate(random_prompt(200, seed))
        finally:
            go_on.set()
        push_out(nodes)
        nodes.generate(PROMPT).check(Oracle(tiny()))


def test_streams_go_on_while_a_load_stands_and_a_cancel_keeps_its_pages(tiny):
    with Nodes(tiny(), prefiller=None, **SMALL | {"num_blocks": 24}) as nodes:
        hosts(nodes)[0]._token_seconds = float
        nodes.generate(PROMPT)
        push_out(nodes)
        stream = nodes.submit([1, 2, 3], max_tokens=40)
        nodes.run_until(stream.tokens)
        go_on = threading.Event()
        nodes.decoder.engine.host_pool._loader.submit(go_on.wait)
        try:
            loading = nodes.submit(PROMPT)
            nodes.finish(stream)[0].check(Oracle(tiny()))
        finally:
            threading.Timer(0.1, go_on.set).start()
        nodes.cancel(loading)
        assert nodes.decoder.node.pages_in_use >= 12
        nodes.generate(PROMPT).check(Oracle(tiny()))


@pytest.mark.parametrize(("family", "most_again"), [("qwen3", 16), ("ministral", 16), ("qwen3_5_text", 66)])
def test_a_chat_computes_only_each_turns_new_tokens_and_the_end_of_the_last_answer(tiny, family, most_again):
    model, chat = tiny(family, max_position_embeddings=2048), []
    with Nodes(model, min_remote_prefill=None) as nodes:
        for turn in range(10):
            new = random_prompt(70 + turn, turn)
            chat += new
            before = sum(
                nodes.metric(node, "prompt_tokens_total") for node in (nodes.decoder, nodes.prefiller)
            )
            reply = nodes.generate(list(chat), max_tokens=90)
            computed = sum(
                nodes.metric(node, "prompt_tokens_total") for node in (nodes.decoder, nodes.prefiller)
            )
            assert computed - before <= len(new) + most_again
            chat += reply.tokens()
        assert nodes.metric(nodes.prefiller, "kv_pulled_tokens_total") > 9 * 64
        assert nodes.metric(nodes.prefiller, "kv_pulled_bytes_total") == nodes.metric(
            nodes.decoder, "kv_sent_bytes_total"
        )
    reply.check(Oracle(model))


@pytest.mark.parametrize("depth", [1, 2])
def test_a_streams_state_is_kept_however_soon_after_its_prompt_a_page_ends(tiny, depth):
    """The convolution's inputs then come partly from the prompt, and partly from the decodes."""
    model = tiny("qwen3_5_text")
    with Nodes(model, pipeline_depth=depth) as nodes:
        for length in range(76, 82):
            prompt = random_prompt(length, length)
            chat = prompt + nodes.generate(prompt, max_tokens=10).tokens()
            reply = nodes.generate(chat[:81], remote=False)
            assert reply.request.cached_tokens == 80
            reply.check(Oracle(model))


def test_each_samples_state_is_kept_while_drafts_are_verified(pairs):
    pair, options = pairs(QwenMtp), {"temperature": 2, "seed": 0, **FEW}
    with Nodes(pair.target, speculative_config=speculative_config(pair, 2)) as nodes:
        first = nodes.generate(PROMPT, n=2, max_tokens=150, **options)
        assert nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total") > 50
        for sample in range(2):
            reply = nodes.generate(PROMPT + first.tokens(sample), remote=False, **options)
            assert reply.request.cached_tokens > len(PROMPT) + 40
            reply.check(pair.oracle, greedy=False)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_stream_whose_drafts_are_all_accepted_still_leaves_its_state(tiny, depth):
    """Four tokens at a step would carry it over every boundary, from three starts in four."""
    model, options = tiny("qwen3_5_text"), {"logit_bias": {5: 100}, "remote": False}
    drafts = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": false}'
    with Nodes(model, prefiller=None, speculative_config=drafts, pipeline_depth=depth) as nodes:
        for length, num_tokens in zip(range(68, 76), [300] * 4 + [112] * 4, strict=True):
            prompt = random_prompt(length, length)
            before = nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total")
            first = nodes.generate(prompt, max_tokens=num_tokens, **options)
            first.check(Oracle(model), greedy=False)
            assert (
                nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total") - before
                > 0.65 * num_tokens
            )
            reply = nodes.generate(chat := prompt + first.tokens(), remote=False)
            assert len(chat) - reply.request.cached_tokens <= 96 + 2 * 4
            reply.check(Oracle(model))


def test_stopping_at_page_boundaries_changes_no_answer(pairs, monkeypatch):
    pair, options = pairs(QwenMtp), {"max_tokens": 40, "temperature": 2, "seed": 0, **FEW}
    requests = [{"n": 2}, {"frequency_penalty": 0.1}, {"constraint": {"regex": "[ab]{50}"}}]

    def answers():
        drafts = speculative_config(pair)
        with Nodes(pair.target, prefiller=None, block_size=4, speculative_config=drafts) as nodes:
            replies = nodes.finish(*(nodes.submit(PROMPT, **options | each) for each in requests))
            accepted = nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total")
        for reply in replies:
            reply.check(pair.oracle, greedy=False)
        return [reply.tokens() for reply in replies], accepted

    expected, accepted = answers()
    monkeypatch.setattr(stream_snapshots, "OVERDUE_TOKENS", -stream_snapshots.SNAPSHOT_TOKENS)
    tokens, accepted_with_stops = answers()
    assert tokens == expected and accepted_with_stops < accepted


def test_an_answers_state_comes_back_from_the_host(tiny):
    model = tiny("qwen3_5_text")
    with Nodes(model, prefiller=None, **SMALL | {"num_blocks": 32}) as nodes:
        [host] = hosts(nodes)
        host._token_seconds = float
        chat = PROMPT + nodes.generate(PROMPT, max_tokens=100).tokens()
        nodes.run_until(lambda: host.is_idle and not nodes.decoder.node.pages_in_use)
        for pool in nodes.decoder.node.schedulers[0].pools.values():
            pool.clear_cache()
        nodes.generate(chat).check(Oracle(model))
        assert nodes.metric(nodes.decoder, "prefix_cache_host_hits_total") == 272


def test_long_answers_leave_the_state_of_earlier_prompts_in_the_cache(tiny):
    with Nodes(tiny("qwen3_5_text", max_position_embeddings=2048), prefiller=None, max_num_seqs=4) as nodes:
        nodes.generate(PROMPT, max_tokens=1)
        nodes.finish(*(nodes.submit([seed], max_tokens=400) for seed in range(4)))
        for seed in range(4, 16):
            nodes.generate([seed], max_tokens=70)
        assert nodes.generate(PROMPT).request.cached_tokens == 176


@pytest.mark.parametrize("evicted", [KvKind.STATE, KvKind.FULL])
def test_routers_credit_a_decoder_with_an_answer_only_while_it_can_go_on_from_there(tiny, evicted):
    policy, known = Policy(has_state=True), NodeLoad(10**5)
    with Nodes(tiny("qwen3_5_text")) as nodes:

        def credit(tokens):
            known.cache.take_report(nodes.decoder.cache_log.report(known.cache.cursor))
            return policy.decoder([known], HashedPrompt(tokens))[1]

        chat = PROMPT + nodes.generate(PROMPT, max_tokens=100, cache_scope=b"").tokens()
        nodes.wait_until_clean()
        assert [credit(PROMPT + [7] * 100), credit(chat)] == [0, 272]
        nodes.decoder.node.schedulers[0].pools[evicted].clear_cache()
        assert credit(chat) == 0


@pytest.mark.parametrize("family", ["qwen3", "ministral", "qwen3_5_text"])
@pytest.mark.parametrize("from_host", [False, True])
def test_a_peer_says_how_much_it_holds_and_sends_that(tiny, family, from_host):
    with Nodes(tiny(family), **SMALL | {"num_blocks": 32}) as nodes:
        source = nodes.prefiller.node.schedulers[0]
        source.cache.host._token_seconds = float
        nodes.generate(PROMPT, to=nodes.prefiller, remote=False)
        nodes.run_until(lambda: source.cache.host.is_idle and not source.load)
        for pool in source.pools.values() if from_host else ():
            nodes.prefiller.call(pool.clear_cache)
        before = nodes.metric(nodes.prefiller, "prompt_tokens_total")
        reply = nodes.generate(PROMPT + [7] * 60, remote=False, holder=holder(nodes.prefiller, 64), n=2)
        assert nodes.metric(nodes.decoder, "kv_pulled_tokens_total") >= 176
        assert nodes.metric(nodes.prefiller, "prompt_tokens_total") == before
    reply.check(Oracle(tiny(family)))


@pytest.mark.parametrize("fault", ["miss", "slow", "broken"])
def test_a_pull_that_fails_costs_only_time(tiny, monkeypatch, fault):
    monkeypatch.setattr(fetches, "PULL_SECONDS", 0.2)
    monkeypatch.setattr("kv_messenger.receiver.DRAIN_SECONDS", 0.1)
    with Nodes(tiny()) as nodes:
        if fault != "miss":
            nodes.generate(PROMPT, to=nodes.prefiller, remote=False)
        fabric = nodes.prefiller.engine.port.fabric
        setattr(fabric, "hold_from" if fault == "slow" else "fail_at", 2)
        nodes.generate(PROMPT, remote=False, holder=holder(nodes.prefiller, 192)).check(Oracle(tiny()))
        assert nodes.metric(nodes.decoder, "kv_pull_misses_total") == 1
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 0
        fabric.release()


def test_a_pull_that_is_asked_for_again_is_looked_up_once_and_times_the_holders_link(tiny):
    with Nodes(tiny()) as nodes:
        nodes.generate(PROMPT, to=nodes.prefiller, remote=False)
        nodes.generate([*PROMPT[:32], 7], remote=False)
        holders_duty = nodes.prefiller.prefiller
        assert holders_duty.link_token_seconds(time.monotonic()) == 0
        nodes.generate(PROMPT + [7] * 60, remote=False, holder=holder(nodes.prefiller, 64))
        assert nodes.metric(nodes.decoder, "kv_pulled_tokens_total") == 192 - 32
        assert nodes.metric(nodes.decoder, "prefix_cache_queries_total") == 33 + 260
        assert nodes.metric(nodes.decoder, "prefix_cache_hits_total") == 32
        nodes.run_until(lambda: holders_duty.link_token_seconds(time.monotonic()) > 0, seconds=5)
        assert holders_duty._link_tokens == 192 - 32


def test_a_peer_whose_pull_timed_out_is_left_alone_for_a_while(tiny, monkeypatch):
    monkeypatch.setattr("kv_messenger.receiver.DRAIN_SECONDS", 30)
    prompts = [random_prompt(200, seed) for seed in range(3)]
    with Nodes(tiny()) as nodes:

        def pull(prompt):
            return nodes.submit(prompt, remote=False, holder=holder(nodes.prefiller, 192))

        for prompt in prompts:
            nodes.generate(prompt, to=nodes.prefiller, remote=False)
        fabric = nodes.prefiller.engine.port.fabric
        fabric.hold_from = 1
        with monkeypatch.context() as patch:
            patch.setattr(fetches, "PULL_SECONDS", 0.2)
            threading.Timer(1.5, fabric.release).start()  # The link is slow, but sound.
            nodes.finish(pull(prompts[0]))
        pulled, writes = nodes.metric(nodes.decoder, "kv_pulled_tokens_total"), fabric.writes
        nodes.finish(pull(prompts[1]))[0].check(Oracle(tiny()))
        assert fabric.writes == writes
        slow_until = nodes.decoder.node.fetches._slow_until
        slow_until[fabric.address] -= fetches.SLOW_PEER_SECONDS
        nodes.finish(pull(prompts[2]))
        assert nodes.metric(nodes.decoder, "kv_pulled_tokens_total") == pulled + 192


@pytest.mark.parametrize("family", ["qwen3", "ministral", "qwen3_5_text"])
@pytest.mark.parametrize("is_held", [True, False])
def test_a_prefetch_is_whole_only_if_the_stream_will_find_its_kv(tiny, family, is_held):
    with Nodes(tiny(family)) as nodes:
        salt = "" if is_held else "other"
        output = nodes.generate(
            PROMPT, to=nodes.prefiller, remote=False, max_tokens=12, cache_salt=salt
        ).tokens()
        options = {"remote": False, "output": output, "max_tokens": 20}
        prefetch = nodes.generate(PROMPT, holder=holder(nodes.prefiller, 212), prefetches=True, **options)
        assert prefetch.is_whole is is_held
        resumed = nodes.generate(PROMPT, **options)
        assert nodes.metric(nodes.decoder, "prefix_cache_hits_total") == (208 if is_held else 0)
    Oracle(tiny(family)).check(PROMPT + output, resumed.tokens(), resumed.logprobs())


def test_a_streams_window_can_still_be_pulled_some_steps_later(tiny):
    with Nodes(tiny("ministral", max_position_embeddings=2048), prefiller=None, max_num_seqs=2) as nodes:
        scheduler = nodes.decoder.node.schedulers[0]
        pool = scheduler.pools[KvKind.WINDOW]
        for page in (pages := pool.allocate(pool.total)):  # So that each new page evicts one.
            pool.cache(page, name=page)
        pool.release(pages)
        reply = nodes.submit(random_prompt(100), max_tokens=200)
        for length in range(40, 190, 10):
            nodes.run_until(lambda: len(reply.tokens()) >= length)  # noqa: B023
            [stream] = reply.request.sequences
            earlier = replace(stream, tokens=stream.tokens[:-40])
            assert len(scheduler.match(earlier)) == (len(earlier.tokens) - 1) // 16
        nodes.finish(reply)


@pytest.mark.parametrize("step_tokens", [64, 256])
@pytest.mark.parametrize("least_store_bytes", [0, host_tier.LEAST_STORE_BYTES])
def test_the_host_evicts_a_prompt_from_its_end(tiny, monkeypatch, step_tokens, least_store_bytes):
    monkeypatch.setattr(host_tier, "LEAST_STORE_BYTES", least_store_bytes)
    with Nodes(tiny(), prefiller=None, **SMALL | {"max_num_batched_tokens": step_tokens}) as nodes:
        [host] = hosts(nodes)
        [sequence] = nodes.generate(PROMPT, max_tokens=1).request.sequences
        nodes.run_until(lambda: host.is_idle)
        pool = host.pools[KvKind.FULL]
        pool.allocate(pool.total - 5)
        assert len(pool.match(sequence.hashes.values)) == 5


def test_a_full_node_still_serves_a_pull(tiny):
    with Nodes(tiny(), prefiller={"max_num_seqs": 1}) as nodes:
        nodes.generate(PROMPT, to=nodes.prefiller, remote=False)
        busy = nodes.submit([1], to=nodes.prefiller, remote=False, max_tokens=500)
        nodes.run_until(busy.tokens)
        nodes.generate(PROMPT, remote=False, holder=holder(nodes.prefiller, 192), max_tokens=1)
        assert nodes.metric(nodes.decoder, "kv_pulled_tokens_total") == 192 and not busy.done
        nodes.finish(busy)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_loads_and_pulls_hold_on_the_gpu(tiny, family, enforce_eager):
    model = tiny(family, gain=0.8, **GPU_SHAPES[family])
    settings = SMALL | {"num_blocks": 32, "kv_offloading_size": 0.25, "itl_target": math.inf}
    with Nodes(model, device="cuda", enforce_eager=enforce_eager, **settings) as nodes:
        nodes.generate(PROMPT, remote=False)
        nodes.generate(PROMPT[::-1], to=nodes.prefiller, remote=False)
        nodes.run_until(lambda: all(host.is_idle for host in hosts(nodes)))
        for node in (nodes.decoder, nodes.prefiller):
            node.node.schedulers[0].cache.host._token_seconds = float
            for pool in node.node.schedulers[0].pools.values():
                node.call(pool.clear_cache)
        replies = [
            nodes.generate(PROMPT + [7] * 30, remote=False, max_tokens=20),
            nodes.generate(PROMPT[::-1] + [7] * 30, remote=False, holder=holder(nodes.prefiller, 64)),
        ]
        assert nodes.metric(nodes.decoder, "prefix_cache_host_hits_total") >= 176
        assert nodes.metric(nodes.decoder, "kv_pulled_tokens_total") >= 176
        replies.append(nodes.generate((replies[0].request.prompt + replies[0].tokens())[:241], remote=False))
        assert replies[-1].request.cached_tokens == 240
    for reply in replies:
        reply.check(Oracle(model), bf16=True)
