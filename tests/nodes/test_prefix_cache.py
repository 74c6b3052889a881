"""Pages are computed once and sent once."""

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.drafts import Eagle, Itself, Smaller, speculative_config
from tests.support.nodes import Nodes

PAGE = 16


def totals(nodes):
    """Pages sent, and the tokens that the prefiller computed."""
    nodes.wait_until_clean()
    sizes = nodes.prefiller.engine.sizes
    page_bytes = sum(each.bytes // each.pages for each in sizes.kv_groups)
    sent, computed = (
        nodes.metric(nodes.prefiller, f"{name}_total") for name in ("kv_sent_bytes", "prompt_tokens")
    )
    return sent / page_bytes, computed


def cached(reply):
    return reply.samples[0][0].cached_tokens


@pytest.mark.parametrize("kind", [None, Smaller, Eagle])
def test_the_second_turn_of_a_chat_sends_only_its_new_pages(pairs, kind):
    pair = pairs(kind or Itself)
    with Nodes(pair.target, speculative_config=kind and speculative_config(pair), verify_kv=True) as nodes:
        first = nodes.generate(random_prompt(70), max_tokens=30)
        assert (cached(first), totals(nodes)) == (0, (5, 69))
        second = nodes.generate(first.request.prompt + first.tokens() + random_prompt(25))
        # The decoder has the answer's pages too, and the prefiller pulls those.
        assert (cached(second), totals(nodes)) == (96, (5 + 2, 69 + 124 - 96))
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 0
        assert nodes.metric(nodes.decoder, "prefix_cache_hits_total") == 96
        assert nodes.metric(nodes.prefiller, "prefix_cache_hits_total") == 64
    second.check(pair.oracle)


@pytest.mark.parametrize("fabric", ["local", "tcp"])
def test_the_prefiller_has_more_cached_than_the_decoder(pairs, fabric):
    pair, prompt = pairs(Itself), random_prompt(5 * PAGE + 1)
    with Nodes(pair.target, fabric=fabric, num_blocks=7, prefiller={"num_blocks": 64}) as nodes:
        nodes.generate(prompt, max_tokens=2)
        for length, computed in ((len(prompt), 0), (len(prompt) - 3, PAGE - 3)):
            nodes.generate(
                random_prompt(5 * PAGE - 4, length), remote=False, max_tokens=2
            )  # Evicts all but two.
            before = totals(nodes)
            reply = nodes.generate(prompt[:length], max_tokens=2)
            reply.check(pair.oracle)
            assert cached(reply) == 2 * PAGE
            assert totals(nodes) == (before[0] + 3, before[1] + computed)


def test_a_decoder_that_lacks_little_asks_for_nothing(pairs):
    pair, prompt = pairs(Itself), random_prompt(100)
    with Nodes(pair.target, min_remote_prefill=32) as nodes:
        nodes.generate(prompt)
        before = totals(nodes)
        reply = nodes.generate(prompt + random_prompt(20), n=2)
        assert [tokens[0].cached_tokens for tokens in reply.samples.values()] == [96, 96]
        assert totals(nodes) == before
    reply.check(pair.oracle)


def test_what_keeps_requests_from_sharing(pairs):
    pair, prompt = pairs(Itself), random_prompt(3 * PAGE)
    with Nodes(pair.target) as nodes:
        assert [cached(nodes.generate(prompt, cache_salt=salt)) for salt in ("a", "b", "", "a")] == [
            0,
            0,
            0,
            32,
        ]
        assert nodes.metric(nodes.prefiller, "prefix_cache_hits_total") == 32
        assert cached(nodes.generate(prompt[PAGE:])) == 0  # The same page, after other tokens.
        scored = nodes.generate(prompt, prompt_logprobs=0)
        assert (cached(scored), len(scored.samples[0][0].prompt_logprobs)) == (0, len(prompt) - 1)
    with Nodes(pair.target, enable_prefix_caching=False) as nodes:
        assert [cached(nodes.generate(prompt)) for _ in range(2)] == [0, 0]
        assert totals(nodes) == (6, 2 * 47)


def test_pages_of_a_failed_or_cancelled_transfer_are_not_cached(pairs):
    pair, prompt = pairs(Itself), random_prompt(70)
    with Nodes(pair.target) as nodes:
        nodes.prefiller.engine.port.fabric.hold_from = 2
        doomed = nodes.submit(prompt)
        nodes.run_until(lambda: nodes.prefiller.engine.port.fabric.writes >= 2)
        nodes.cancel(doomed)
        nodes.prefiller.engine.port.fabric.release()
        nodes.wait_until_clean()
        nodes.generate(prompt[:20], remote=False)
        nodes.prefiller.engine.port.fabric.fail_at = nodes.prefiller.engine.port.fabric.writes + 2
        reply = nodes.generate(prompt)
        assert cached(reply) == PAGE
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 1
    reply.check(pair.oracle)
