"""Sampled frequencies against the distribution that transformers' own filters give."""

from collections import Counter

import pytest
import torch
import transformers

from tests.support.checkpoints import GPU_SHAPE, random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.4},
    {"temperature": 1.0, "min_p": 0.2},
    {"temperature": 0.8, "top_k": 30, "top_p": 0.7, "min_p": 0.05},
]


def chi_squared_p_value(counts, probabilities):
    observed = torch.tensor([counts[token] for token in range(len(probabilities))], dtype=torch.float64)
    expected = probabilities.double() * observed.sum()
    assert not observed[expected == 0].any(), "a filtered token was drawn"
    rare = expected < 5
    observed, expected = (torch.cat([each[~rare], each[rare].sum()[None]]) for each in (observed, expected))
    terms = ((observed - expected) ** 2 / expected)[expected > 0]
    return float(torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2))


def filtered(logits, settings):
    for name, value in settings.items():
        logits = WARPERS[name](value)(None, logits[None])[0]
    return logits.softmax(0)


def draw(nodes, prompt, settings):
    replies = nodes.finish(
        *(nodes.submit(prompt, n=128, seed=seed, max_tokens=1, **settings) for seed in range(24))
    )
    return Counter(reply.tokens(sample)[0] for reply in replies for sample in range(128))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_frequencies_across_seeds_and_samples(tiny, settings):
    prompt = random_prompt(5)
    with Nodes(tiny(), prefiller=None, poison=False, max_num_seqs=128) as nodes:
        counts = draw(nodes, prompt, settings)
    expected = filtered(Oracle(tiny()).logits(prompt)[-1], settings)
    assert chi_squared_p_value(counts, expected) > 0.001
    sharper = expected**2
    assert chi_squared_p_value(counts, sharper / sharper.sum()) < 0.001, (
        "the test could not tell a wrong temperature"
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_draws_of_one_seed_are_independent_across_positions(tiny, device):
    """At a temperature of 100 the model hardly matters, so pairs of four letters must be uniform."""
    model = tiny() if device == "cpu" else tiny(**GPU_SHAPE)
    with Nodes(model, prefiller=None, poison=False, device=device, max_num_seqs=4) as nodes:
        reply = nodes.generate(
            [1], constraint={"regex": "[a-d]{600}"}, temperature=100, seed=3, max_tokens=500, n=4
        )
    letters = [[token - min(reply.tokens()) for token in reply.tokens(sample)] for sample in range(4)]
    pairs = Counter(4 * a + b for each in letters for a, b in zip(each[::2], each[1::2], strict=True))
    assert chi_squared_p_value(pairs, torch.full([16], 1 / 16)) > 0.001
