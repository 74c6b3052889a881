"""Bad words, thinking budgets and the modes of logprobs, against transformers, with and without drafts."""

import random

import pytest
import torch
import transformers

from tests.support.checkpoints import EOS, GPU_SHAPE, byte_tokenizer, random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import BF16_TOLERANCE, Oracle

PROMPT = random_prompt(21)
FEW = [10, 31, 32, 63]
"""With so few tokens, outputs repeat themselves, and so drafts are accepted."""
NGRAM = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": false}'


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny())


@pytest.fixture(scope="module", params=[None, NGRAM], ids=["plain", "drafts"])
def nodes(tiny, request):
    with Nodes(tiny(), prefiller=None, speculative_config=request.param) as nodes:
        yield nodes
        assert not request.param or nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total")


def steps(oracle, prompt, tokens):
    """For each token: the output before it, and the logits that it was drawn from."""
    logits = oracle.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
    return [(tokens[:place], token, logits[place]) for place, token in enumerate(tokens)]


def only(tokens, scores):
    kept = torch.full_like(scores, -torch.inf)
    kept[tokens] = scores[tokens]
    return kept


def runs(words):
    return [{"ids": word} for word in words]


def budget(num_tokens, start, end):
    return {
        "thinking_token_budget": num_tokens,
        "thinking_start": {"ids": start},
        "thinking_end": {"ids": end},
    }


@pytest.mark.parametrize("seed", range(2))
def test_bad_words_are_banned_as_in_transformers(nodes, oracle, seed):
    draw = random.Random(seed)
    free = nodes.generate(PROMPT, max_tokens=40, allowed_token_ids=FEW).tokens()
    words = [free[place : place + draw.randint(2, 5)] for place in draw.sample(range(35), 3)]
    words.append([FEW[seed]])
    tokens = nodes.generate(PROMPT, max_tokens=40, allowed_token_ids=FEW, bad_token_ids=runs(words)).tokens()
    ban = transformers.NoBadWordsLogitsProcessor(words)
    for before, token, logits in steps(oracle, PROMPT, tokens):
        assert token == only(FEW, ban(torch.tensor([[0] * 5 + before]), logits[None])[0]).argmax()
    assert len(tokens) == 40 and tokens != free


def test_bad_words_that_leave_no_token_fail_their_own_request(nodes, oracle):
    words = runs([byte_tokenizer().encode("ab").ids])
    stuck, sound = nodes.finish(
        nodes.submit(PROMPT, constraint={"regex": "abc"}, bad_token_ids=words, n=2),
        nodes.submit(PROMPT, max_tokens=20),
    )
    assert "bad_words forbids every token" in str(stuck.error)
    sound.check(oracle)


@pytest.mark.parametrize(
    ("opening", "end", "num_free"),
    [
        ([7], [8], 9),
        ([7, 5, 5], [8, 9, 8], 7),
        ([7, *[5] * 12], [8], 0),
        ([7, 5, 8], [8], None),
        ([7, 5, EOS], [8], None),
    ],
)
def test_reasoning_is_closed_at_its_budget(nodes, oracle, opening, end, num_free):
    prompt = [token for token in PROMPT if token not in (7, 8)] + opening
    bias = dict.fromkeys(FEW, 50)
    tokens = nodes.generate(prompt, max_tokens=20, logit_bias=bias, **budget(9, [7], end)).tokens()
    forced = {} if num_free is None else dict(enumerate(end, num_free))
    for before, token, logits in steps(oracle, prompt, tokens):
        assert token == forced.get(len(before), only(FEW, logits).argmax())


def test_each_sample_has_its_own_budget_and_words_also_when_it_is_resumed(nodes):
    start, end = FEW[0], 8
    settings = {"temperature": 2, "seed": 1, "max_tokens": 40, "logit_bias": dict.fromkeys(FEW, 50)}
    settings |= budget(3, [start], [end]) | {"bad_token_ids": runs([[31, 32], [63, 63, 63]])}
    reply = nodes.generate([5] * 9, n=4, **settings)
    for sample in range(4):
        tokens = reply.tokens(sample)
        letters = "".join({start: "<", end: ">", 31: "a", 32: "b", 63: "c"}[each] for each in tokens)
        *closed, last = letters.split(">")
        assert closed and all(len(each.partition("<")[2]) == 3 for each in closed)
        assert len(last.partition("<")[2]) <= 3 and "ab" not in letters and "ccc" not in letters
        cut = letters.index("<") + 1 + sample
        resumed = nodes.generate([5] * 9, first_sample=sample, output=tokens[:cut], **settings)
        assert resumed.tokens(sample) == tokens[cut:]


def test_the_budget_waits_for_a_grammar_to_allow_the_end(nodes):
    [start], [end] = (byte_tokenizer().encode(each).ids for each in "<>")
    reply = nodes.generate([5, start], constraint={"regex": "é{1,9}>!"}, **budget(1, [start], [end]))
    assert byte_tokenizer().decode(reply.tokens()) == "é>!"


def test_every_mode_of_logprobs_in_one_batch(nodes, oracle):
    modes = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")
    allowed, chosen = [*FEW, 100, 200, 250], [31, 299, 0]
    settings = {
        "allowed_token_ids": allowed,
        "logit_bias": {31: 1.5},
        "max_tokens": 24,
        "logprobs": 3,
        "n": 2,
    }
    settings |= {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.05, "seed": 3, "prompt_logprobs": 1}
    settings |= {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": -0.5}
    asked = [(mode, ids) for mode in modes for ids in ([], chosen)]
    replies = [
        nodes.submit(PROMPT, logprobs_mode=mode, logprob_token_ids=ids, **settings) for mode, ids in asked
    ]
    nodes.finish(*replies)
    process = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(5),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.05),
        ]
    )

    def processed(before, logits):
        seen = torch.tensor([PROMPT + before])
        scores = logits.clone()
        scores[31] += 1.5
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.1)(seen, scores[None])[0]
        counts = torch.tensor(before, dtype=torch.long).bincount(minlength=len(scores))
        return process(seen, only(allowed, scores - 0.1 * counts + 0.5 * (counts > 0))[None])[0]

    tokens = replies[0].tokens(1)
    drawn_from, of_prompt = steps(oracle, PROMPT, tokens), oracle.logits(PROMPT[:-1])
    for (mode, ids), reply in zip(asked, replies, strict=True):
        assert reply.tokens(1) == tokens
        finish = (
            (lambda scores: scores) if mode.endswith("logits") else (lambda scores: scores.log_softmax(-1))
        )
        for (before, token, logits), output in zip(drawn_from, reply.samples[1], strict=True):
            scores = finish(processed(before, logits) if mode.startswith("processed") else logits)
            got = output.logprobs
            assert [got.logprob, *got.top_logprobs] == pytest.approx(
                scores[[token, *got.top_token_ids]].tolist(), abs=5e-4
            )
            if ids:
                assert got.top_token_ids == list(dict.fromkeys([token, *ids]))
            else:
                assert got.top_logprobs == pytest.approx(scores.topk(3).values.tolist(), abs=5e-4)
        expected = finish(of_prompt)[range(len(PROMPT) - 1), PROMPT[1:]]
        assert [row.logprob for row in reply.samples[1][0].prompt_logprobs] == pytest.approx(
            expected, abs=5e-4
        )


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", [None, NGRAM], ids=["plain", "drafts"])
def test_the_modes_of_logprobs_on_a_gpu(tiny, speculation):
    model = tiny(**GPU_SHAPE)
    oracle = Oracle(model)
    settings = {"allowed_token_ids": FEW, "logprob_token_ids": FEW, "logprobs": 1, "max_tokens": 24}
    settings |= {"temperature": 2, "top_k": 3, "seed": 3}
    modes = ("raw_logits", "processed_logits", "processed_logprobs")
    with Nodes(model, prefiller=None, device="cuda", speculative_config=speculation) as nodes:
        replies = nodes.finish(*[nodes.submit(PROMPT, logprobs_mode=mode, **settings) for mode in modes])
    for mode, reply in zip(modes, replies, strict=True):
        for (*_, logits), output in zip(steps(oracle, PROMPT, reply.tokens()), reply.samples[0], strict=True):
            got = dict(zip(output.logprobs.top_token_ids, output.logprobs.top_logprobs, strict=True))
            kept = [token for token in FEW if got[token] > -1e3]
            expected = logits[kept] if mode == "raw_logits" else logits[kept] / 2
            expected = expected.log_softmax(0) if mode.endswith("logprobs") else expected
            assert [got[token] for token in kept] == pytest.approx(expected.tolist(), abs=BF16_TOLERANCE)
            assert output.token_id in kept
            if mode != "raw_logits":
                third = logits[FEW].topk(3).values[-1]
                assert len(kept) >= 3 and (logits[kept] > third - BF16_TOLERANCE).all()
