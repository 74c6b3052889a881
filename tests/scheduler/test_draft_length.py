"""The pacer against a device whose step times and acceptance are made up, and noisy."""

import random

import pytest

from kvbaton.spec_decode.draft_length import AdaptiveDraftLength

LENGTHS = [0, 1, 3, 5]


def step_seconds(sequences, length):
    return max(1, sequences * (1 + length) / 64) + 0.08 * length


def best_rate(sequences, acceptance):
    return max(sum(acceptance**i for i in range(k + 1)) / step_seconds(sequences, k) for k in LENGTHS)


def run(pacer, rng, sequences, acceptance, steps, slowdown=1):
    """Tokens a second for each sequence."""
    tokens = seconds = 0
    for _ in range(steps):
        length = pacer.choose(most := 256 // sequences - 1)
        kept = [
            next(i for i in range(1, 7) if i > length or rng.random() > acceptance) for _ in range(sequences)
        ]
        took = step_seconds(sequences, length)
        pacer.count(length, kept)
        pacer.time(sequences, length, most, took * slowdown * rng.uniform(0.97, 1.03))
        tokens, seconds = tokens + sum(kept) / sequences, seconds + took
    return tokens / seconds


@pytest.mark.parametrize("seed", range(3))
def test_it_stays_near_the_best_length_as_the_batch_and_the_acceptance_change(seed):
    pacer, rng = AdaptiveDraftLength(LENGTHS, adaptive=True), random.Random(seed)
    for sequences, acceptance, slowdown in (
        (1, 0.8, 1),
        (1, 0.0, 3),
        (2, 0.9, 1),
        (24, 0.7, 1),
        (64, 0.5, 2),
        (200, 0.9, 1),
        (1, 0.8, 1),
    ):
        run(pacer, rng, sequences, acceptance, 600, slowdown)
        rate = run(pacer, rng, sequences, acceptance, 1000, slowdown)
        assert rate > 0.93 * best_rate(sequences, acceptance), (sequences, acceptance)
        assert rate > 0.97 / step_seconds(sequences, 0), "drafting cost throughput"


def test_unless_it_is_adaptive_it_drafts_all_that_fits():
    pacer = AdaptiveDraftLength(LENGTHS, adaptive=False)
    run(pacer, random.Random(0), 1, 0.0, 300)
    assert [pacer.choose(most) for most in (9, 4, 2, 0)] == [5, 3, 1, 0]
