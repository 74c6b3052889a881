"""A router that follows a node's reports knows what the node's pools hold."""

import random

import pytest

from kvbaton.core.blocks import Block
from kvbaton.router.routing import prefixes
from kvbaton.router.routing.prefixes import CacheEstimate, HashedPrompt
from kvbaton.scheduler import cache_log
from kvbaton.scheduler.cache_log import CacheLog
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.prefix import PageHashes


def follow(log, estimate):
    while (report := log.report(estimate.cursor)).has_more:
        assert len(report.changes) <= cache_log.REPORT_CHANGES
        estimate.take_report(report)
    estimate.take_report(report)


@pytest.mark.parametrize("page_size", [4, 16, 24, 64])
def test_routers_agree_with_the_pools_however_late_they_start(monkeypatch, page_size):
    monkeypatch.setattr(cache_log, "REPORT_CHANGES", 7)
    rng, log = random.Random(page_size), CacheLog()
    pools, steady = [PagePool(1500 // page_size, log) for _ in range(2)], CacheEstimate()
    prompts = []
    for _ in range(60):
        tokens = rng.choice([[], *prompts])[: rng.randrange(500)] + rng.choices(
            range(9), k=rng.randrange(1, 400)
        )
        prompts.append(tokens)
        hashes, pool = PageHashes(page_size, block=Block.root(b"scope")), rng.choice(pools)
        hashes.of_prompt(tokens[: rng.randrange(len(tokens))] or tokens)  # The rest comes as it is decoded.
        names = hashes.of_prompt(tokens)
        pool.retain(pages := pool.match(names))
        pages += pool.allocate(len(names) - len(pages))
        for index, page in enumerate(pages):
            pool.cache(page, names[index], hashes.labels.get(index))
        pool.release(pages)
        if rng.random() < 0.05:
            pool.clear_cache()
        repeated = log.report(steady.cursor)
        follow(log, steady)
        if repeated.start.offset:
            steady.take_report(repeated)
        follow(log, fresh := CacheEstimate())
        for each in prompts[-8:]:
            names, prompt = PageHashes(page_size).of_prompt(each), HashedPrompt(each, b"scope")
            held = page_size * max(len(pool.match(names)) for pool in pools)
            whole_blocks = max((end for _, end in prompt.blocks if end <= held), default=0)
            # A block can also end inside a page that goes on in another way.
            assert whole_blocks <= steady.match(prompt) == fresh.match(prompt) < held + page_size
            assert not steady.match(HashedPrompt(each, b"another"))
    assert steady.cursor.log > 1


def test_a_guess_that_no_report_confirms_is_dropped():
    estimate, log, prompt = CacheEstimate(1000), CacheLog(), HashedPrompt(list(range(100)))
    estimate.add(prompt)
    for _ in range(prefixes.GUESS_REPORTS):
        follow(log, estimate)
    assert estimate.match(prompt) == 96
    follow(log, estimate)
    assert estimate.match(prompt) == 0
