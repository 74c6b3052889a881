"""What a decoder generates, under every setting and under pressure."""

import json
import random
import re
import shutil

import pytest
import torch
import transformers

from kvbaton.core.errors import RequestError
from kvbaton.wire.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tests.support.checkpoints import EOS, byte_tokenizer, edit_json, random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle
from tests.support.workload import SCHEMA, run_mixed_workload

PROMPT = random_prompt(21)


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny())


@pytest.fixture(scope="module")
def shared_nodes(tiny):
    with Nodes(tiny(), max_num_batched_tokens=48) as nodes:
        yield nodes


@pytest.fixture
def nodes(shared_nodes):
    yield shared_nodes
    shared_nodes.wait_until_clean()


def text(reply, sample=0):
    return byte_tokenizer().decode(reply.tokens(sample))


def fits_schema(name, size):
    return isinstance(name, str) and len(name) <= 6 and size in (1, 20, None)


def reasons(reply):
    return [token.finish_reason for token in reply.samples[0]]


@pytest.mark.parametrize("seed", range(3))
def test_depths_1_and_2_agree_with_grammars_cancels_and_preemption(tiny, oracle, seed):
    outputs = []
    for depth in (1, 2):
        with Nodes(tiny(), pipeline_depth=depth, num_blocks=14, max_num_batched_tokens=24) as nodes:
            replies = run_mixed_workload(nodes, seed)
            assert nodes.metric(nodes.decoder, "num_preemptions_total") > 0
            if depth == 2:
                assert nodes.metric(nodes.decoder, "zombie_tokens_total")
        for reply in replies:
            reply.check(oracle, greedy=False)
        outputs.append(
            [[reply.tokens(index) for index in range(reply.request.sampling.n)] for reply in replies]
        )
    assert outputs[0] == outputs[1]


def test_the_first_token_can_be_the_end(nodes):
    reply = nodes.generate(PROMPT, ignore_eos=False, logit_bias={EOS: 100})
    assert (reply.tokens(), reasons(reply)) == ([EOS], [FINISH_REASON_STOP])
    assert reply.samples[0][0].is_stop_token


def test_max_tokens_of_one_takes_one_step(nodes, oracle):
    steps = nodes.metric(nodes.decoder, "steps_total")
    reply = nodes.generate(PROMPT, max_tokens=1)
    assert (reply.tokens(), reasons(reply)) == (oracle.greedy(PROMPT, 1), [FINISH_REASON_LENGTH])
    assert nodes.metric(nodes.decoder, "steps_total") == steps + 1


def test_a_stop_token_ends_the_output(nodes, oracle):
    expected = oracle.greedy(PROMPT, 8)
    reply = nodes.generate(PROMPT, stop_token_ids=[expected[4]])
    assert reply.tokens() == expected[: expected.index(expected[4]) + 1]


def test_min_tokens_holds_off_the_end_for_exactly_that_long(nodes):
    reply = nodes.generate(PROMPT, ignore_eos=False, logit_bias={EOS: 100}, min_tokens=5)
    assert reply.tokens().index(EOS) == 5


@pytest.mark.parametrize("speculation", [None, '{"method": "ngram", "num_speculative_tokens": 3}'])
def test_only_allowed_tokens_are_drawn(tiny, oracle, speculation):
    allowed, expected = [0, 31, 32, 299], []
    for _ in range(30):
        expected.append(allowed[oracle.logits(PROMPT + expected)[-1, allowed].argmax()])
    with Nodes(tiny(), prefiller=None, speculative_config=speculation) as nodes:
        held, free, ending = nodes.finish(
            nodes.submit(PROMPT, max_tokens=30, allowed_token_ids=allowed),
            nodes.submit(PROMPT, max_tokens=30),
            nodes.submit(
                PROMPT, allowed_token_ids=[7, EOS], logit_bias={EOS: 100}, min_tokens=3, ignore_eos=False
            ),
        )
    assert (held.tokens(), ending.tokens()) == (expected, [7, 7, 7, EOS])
    free.check(oracle)


def test_a_request_can_fill_the_whole_pool(tiny, oracle):
    with Nodes(tiny(), num_blocks=3) as nodes:
        nodes.generate(PROMPT, max_tokens=27, n=3, temperature=1).check(oracle, greedy=False)
        with pytest.raises(RequestError, match="maximum context length is 48"):
            nodes.submit(PROMPT, max_tokens=28)


def test_a_seed_gives_the_same_draws_alone_and_in_a_busy_batch(nodes):
    settings = {"temperature": 1.2, "top_k": 50, "max_tokens": 24}
    alone = nodes.generate(PROMPT, seed=7, **settings)
    crowd = [nodes.submit(random_prompt(5 + 7 * i), temperature=1, max_tokens=30) for i in range(12)]
    among, other, *_ = nodes.finish(
        nodes.submit(PROMPT, seed=7, remote=False, **settings),
        nodes.submit(PROMPT, seed=8, **settings),
        *crowd,
    )
    assert among.tokens() == alone.tokens() != other.tokens()


def test_penalties_and_bias_follow_their_definitions(nodes, oracle):
    bias = dict.fromkeys(PROMPT[:4], 4.0)
    settings = {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": -0.9,
        "logit_bias": bias,
    }
    tokens = nodes.generate(PROMPT, max_tokens=40, **settings).tokens()
    repetition = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for step, scores in enumerate(oracle.logits(PROMPT + tokens[:-1])[len(PROMPT) - 1 :]):
        scores[list(bias)] += 4
        scores = repetition(torch.tensor([PROMPT + tokens[:step]]), scores[None])[0]
        counts = torch.tensor(tokens[:step], dtype=torch.long).bincount(minlength=len(scores))
        assert tokens[step] == (scores - 0.4 * counts + 0.9 * (counts > 0)).argmax()


def test_top_and_prompt_logprobs_equal_transformers(nodes, oracle):
    prompt = random_prompt(130)
    other = nodes.submit(random_prompt(9), max_tokens=20)
    reply = nodes.generate(prompt, logprobs=3, prompt_logprobs=3, n=2, temperature=0.7, top_k=5)
    nodes.finish(other)
    for sample, outputs in reply.samples.items():
        tokens = prompt + reply.tokens(sample)
        reported = outputs[0].prompt_logprobs + [output.logprobs for output in outputs]
        for token, expected, got in zip(
            tokens[1:], oracle.logits(tokens[:-1]).log_softmax(1), reported, strict=True
        ):
            assert got.top_token_ids == expected.topk(3).indices.tolist()
            assert [got.logprob, *got.top_logprobs] == pytest.approx(
                expected[[token, *got.top_token_ids]], abs=2e-4
            )


def test_defaults_come_from_the_generation_config(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "generation_config.json", lambda config: config.update(top_k=1, temperature=0.6))
    with Nodes(folder, prefiller=None) as nodes:
        default, own = (
            nodes.generate(PROMPT, temperature=None, seed=0, **more) for more in ({}, {"top_k": 0})
        )
        assert default.request.sampling.temperature == 0.6
        assert default.tokens() == nodes.generate(PROMPT).tokens() != own.tokens()


def test_scores_that_are_not_finite_fail_their_own_request_only(tiny, oracle):
    with Nodes(tiny(), prefiller=None) as nodes:
        broken, sound = (
            nodes.submit(PROMPT, max_tokens=30, temperature=1),
            nodes.submit(PROMPT, max_tokens=30),
        )
        nodes.run_until(broken.tokens)
        nodes.decoder.engine.pools[0][:, nodes.decoder.node.schedulers[0].running[0].pages[0]] = torch.nan
        nodes.finish(broken, sound)
        assert "not finite" in str(broken.error)
        sound.check(oracle)


@pytest.mark.parametrize(
    ("constraint", "valid"),
    [
        (
            {"json_schema": json.dumps(SCHEMA)},
            lambda out: fits_schema(**json.loads(out)),
        ),
        ({"json_object": True}, lambda out: isinstance(json.loads(out), dict)),
        ({"regex": r"[a-c]{3}-[0-9]{2,5}"}, lambda out: re.fullmatch(r"[a-c]{3}-[0-9]{2,5}", out)),
        ({"choice": {"options": ["no", 'n"o', "né 😀"]}}, lambda out: out in ("no", 'n"o', "né 😀")),
        (
            {"grammar": 'start: "(" start ")" | "x"'},
            lambda out: out == "(" * out.count(")") + "x" + ")" * out.count("("),
        ),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, lambda out: re.fullmatch("a[0-9]b", out)),
    ],
)
def test_constrained_and_free_requests_share_a_batch(nodes, oracle, constraint, valid):
    closers = dict.fromkeys(byte_tokenizer().encode('"}]').ids, 4.0)
    free = nodes.submit(PROMPT, max_tokens=30)
    reply = nodes.generate(
        PROMPT, constraint=constraint, logit_bias=closers, temperature=1, n=4, seed=0, max_tokens=400
    )
    nodes.finish(free)[0].check(oracle)
    for sample in range(4):
        assert reply.samples[sample][-1].finish_reason == FINISH_REASON_STOP
        assert valid(text(reply, sample)), text(reply, sample)


def test_min_tokens_gives_way_to_a_grammar_that_is_complete(nodes):
    assert text(nodes.generate(PROMPT, constraint={"regex": "ab"}, min_tokens=6, ignore_eos=False)) == "ab"
    lengthened = nodes.generate(
        PROMPT, constraint={"regex": "a+"}, min_tokens=6, ignore_eos=False, logit_bias={EOS: 99}
    )
    assert text(lengthened) == "aaaaaa"


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": "{not json"},
        {"json_schema": '{"type": "unicorn"}'},
        {"json_schema": '{"items": ' * 5000 + "{}" + "}" * 5000},
        {"json_schema": '{"type": "integer", "minimum": 5, "maximum": 1}'},
        {"regex": "(unclosed"},
        {"regex": "(" * 50_000 + "a" + ")" * 50_000},
        {"grammar": "start: missing"},
        {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
        {"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
    ],
    ids=lambda constraint: str(constraint)[:40],
)
def test_a_bad_grammar_fails_its_own_request_only(nodes, oracle, constraint):
    sound, bad = nodes.finish(
        nodes.submit(PROMPT, max_tokens=20), nodes.submit(PROMPT, constraint=constraint)
    )
    assert f"the {next(iter(constraint))} is not valid" in str(bad.error)
    sound.check(oracle)


def test_a_huge_grammar_is_refused_with_the_limit(nodes):
    options = [str(random.Random(index).random()) for index in range(20_000)]
    with pytest.raises(RequestError, match="the limit is 262144"):
        nodes.submit(PROMPT, constraint={"choice": {"options": options}})


@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-m]{9}[0-9]{9}"}])
def test_a_resumed_sample_goes_on_as_it_would_have(nodes, constraint):
    settings = {"temperature": 1, "seed": 5, "frequency_penalty": 1.5, "constraint": constraint}
    settings |= {"max_tokens": 30, "min_tokens": 12, "ignore_eos": False, "logit_bias": {EOS: 4}}
    whole = nodes.generate(PROMPT, n=3, **settings).tokens(2)
    assert nodes.generate(PROMPT, first_sample=2, output=whole[:7], **settings).tokens(2) == whole[7:]


def test_min_tokens_holds_under_a_grammar_that_ignores_the_end_of_sequence(nodes):
    reply = nodes.generate(PROMPT, constraint={"regex": "a+"}, min_tokens=6, logit_bias={EOS: 99})
    assert text(reply) == "aaaaaa"


def chain_of_references(links):
    definitions = {f"{index:x}": {"$ref": f"#/$defs/{index + 1:x}"} for index in range(links)}
    definitions[f"{links:x}"] = {"const": 1}
    return json.dumps({"$ref": "#/$defs/0", "$defs": definitions}, separators=(",", ":"))


def chain_of_rules(links, letter):
    rules = "".join(f"{letter}{index}:{letter}{index + 1}\n" for index in range(links))
    return f'start:{letter}0\n{rules}{letter}{links}:"1"'


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": chain_of_references(8000)},
        {"grammar": chain_of_rules(19_000, "r")},
        {"grammar": chain_of_rules(19_000, "T")},
    ],
    ids=["references", "rules", "terminals"],
)
def test_the_longest_chain_that_fits_does_not_overflow_a_stack(nodes, constraint):
    reply = nodes.generate(PROMPT, constraint=constraint)
    assert "is not valid" in str(reply.error) if reply.error else text(reply) == "1"
