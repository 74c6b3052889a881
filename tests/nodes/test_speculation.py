"""Drafts change how many steps an answer takes, and nothing else."""

import json
import random
import re

import pytest
import torch

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.kernels import columns
from kvbaton.models.checkpoint import Folder
from kvbaton.models.sources import Pickle
from kvbaton.spec_decode.draft_length import AdaptiveDraftLength
from kvbaton.text import grammar
from tests.support.checkpoints import EOS, GPU_SHAPE, GPU_SHAPES, random_prompt
from tests.support.drafts import (
    FEW,
    Eagle,
    GlmMtp,
    HeadlessEagle,
    Itself,
    Mtp,
    Ngram,
    QwenMtp,
    Smaller,
    SpecForgeEagle,
    SpeculatorsEagle,
    WindowDraft,
    head_logits,
    speculative_config,
)
from tests.support.nodes import Nodes
from tests.support.workload import KINDS, run_mixed_workload

METHODS = [Ngram, Smaller, Mtp, Eagle, QwenMtp, WindowDraft]


def start(pair, drafts=3, more=(), **settings):
    return Nodes(pair.target, speculative_config=speculative_config(pair, drafts, **dict(more)), **settings)


def acceptance(nodes):
    accepted, offered = (
        nodes.metric(nodes.decoder, f"spec_decode_num_{kind}_tokens_total") for kind in ("accepted", "draft")
    )
    return accepted / offered


@pytest.mark.parametrize("kind", METHODS)
def test_each_method_draws_the_tokens_of_plain_decoding(pairs, kind):
    """Seeded draws are the same tokens, so the distribution tests of plain decoding hold for these too."""
    pair = pairs(kind)
    requests = [
        *({"seed": seed, **options} for seed, options in enumerate(KINDS)),
        {**FEW},
        {**FEW, "temperature": 1.5, "seed": 1, "n": 3, "frequency_penalty": 0.3, "repetition_penalty": 1.02},
        {**FEW, "temperature": 1, "seed": 2, "min_tokens": 9, "stop_token_ids": [6]},
        {**FEW, "temperature": 1, "seed": 3, "first_sample": 2, "output": [5, 6, 6]},
    ]

    def run(nodes):
        replies = [
            nodes.submit(random_prompt(1 + 7 * index), **{"max_tokens": 24} | options)
            for index, options in enumerate(requests)
        ]
        return nodes.finish(*replies)

    with Nodes(pair.target, prefiller=None) as nodes:
        plain = run(nodes)
    with start(pair, num_blocks=40, block_size=4, max_num_batched_tokens=32) as nodes:
        drafted = run(nodes)
        assert acceptance(nodes) > 0.03
        # With a window, fewer are admitted.
        assert nodes.metric(nodes.decoder, "num_preemptions_total") > 0 or kind is WindowDraft
    for ours, theirs in zip(drafted, plain, strict=True):
        assert ours.error is None
        for sample, tokens in theirs.samples.items():
            assert ours.tokens(sample) == theirs.tokens(sample)
            assert ours.logprobs(sample) == pytest.approx(theirs.logprobs(sample), abs=2e-4)
            assert [each.finish_reason for each in ours.samples[sample]] == [
                each.finish_reason for each in tokens
            ]
    drafted[-4].check(pair.oracle, greedy=False)


@pytest.mark.parametrize("kind", [Ngram, Smaller, Eagle])
def test_sampled_output_has_the_targets_distribution(pairs, kind):
    pair, prompt, draws = pairs(kind), [5, 6, 6, 5, 6], 384
    options = {**FEW, "temperature": 1, "n": 32, "max_tokens": 3}
    with start(pair, 2) as nodes:
        replies = [nodes.generate(prompt, seed=seed, **options) for seed in range(draws // 32)]
        assert 0.1 < acceptance(nodes) < 0.99
    outputs = [reply.tokens(sample) for reply in replies for sample in range(32)]
    statistic = 0
    for output in ([a, b, c] for a in (5, 6) for b in (5, 6) for c in (5, 6)):
        chances = pair.oracle.logits(prompt + output[:2])[-3:, [5, 6]].softmax(1)
        expected = draws * chances[range(3), [token - 5 for token in output]].prod()
        statistic += (outputs.count(output) - expected) ** 2 / expected
    assert statistic < 24.3  # Chi-squared with 7 degrees of freedom, at 0.999.


@pytest.mark.parametrize("depth", [1, 2])
def test_the_target_accepts_its_own_drafts_after_a_remote_prefill_and_after_a_hit(pairs, depth):
    pair, prompt = pairs(Itself), random_prompt(70)
    with start(pair, 4, pipeline_depth=depth, max_num_batched_tokens=24) as nodes:
        nodes.generate(prompt, max_tokens=41).check(pair.oracle)
        assert nodes.metric(nodes.decoder, "steps_total") == 9
        nodes.generate(prompt[:50], max_tokens=30, temperature=1, top_p=0.8, presence_penalty=1, n=2)
        assert nodes.metric(nodes.decoder, "prompt_tokens_total") == 3
        assert acceptance(nodes) == 1


def test_a_draft_model_that_has_rested_catches_up_also_on_cached_pages(pairs, monkeypatch):
    pair, length = pairs(Itself), 0
    monkeypatch.setattr(AdaptiveDraftLength, "choose", lambda *_: length)
    with start(pair, max_num_batched_tokens=64) as nodes:
        first = nodes.generate(random_prompt(20), max_tokens=40)
        reply = nodes.submit(random_prompt(30), max_tokens=80)
        nodes.run_until(lambda: len(reply.tokens()) > 30)
        length = 3
        nodes.finish(reply)[0].check(pair.oracle)
        again = nodes.generate(first.request.prompt + first.tokens(), max_tokens=20)
        assert again.samples[0][0].cached_tokens == 48
        assert acceptance(nodes) == 1


def record_drafts(nodes):
    """Fills a list with (length, the earlier drafts, logits) for each draft of a lone sequence."""
    kernels, seen = nodes.decoder.engine.stages.drafter._draft.kernels, []
    draw = kernels.draw

    def recording(logits, lines, rows, *rest):
        state, index = rows.table[lines[0, columns.ROW]].tolist(), int(lines[0, columns.OFFSET])
        length = state[columns.LENGTH]
        drafts = [state[columns.TOKENS + (length + 1 + ahead) % columns.RING] for ahead in range(index)]
        seen.append((length, drafts, logits[0].float().cpu().clone()))
        draw(logits, lines, rows, *rest)

    kernels.draw = recording
    nodes.decoder.engine.runner._graphs._graphs.clear()  # A replay would not call it. Chunks keep theirs.
    return seen


def check_head(pair, tolerance, turns=3, **settings):
    prompt, fork = random_prompt(45), random_prompt(45)[:32] + random_prompt(9)
    with start(pair, max_num_batched_tokens=24, **settings) as nodes:
        seen = record_drafts(nodes)
        # The third has the second page of the first, but another token after it.
        for tokens, cached in ((prompt, 0), (prompt, 32), (fork, 16))[:turns]:
            seen.clear()
            reply = nodes.generate(tokens, max_tokens=12, temperature=3, seed=cached, **FEW)
            assert reply.samples[0][0].cached_tokens == cached
            known = tokens + reply.tokens()
            rounds = [each for each in seen if each[0] + len(each[1]) < len(known) - 1]
            assert len(rounds) >= 6
            for length, drafts, logits in rounds:
                expected = head_logits(pair, known[: length + 1], drafts)
                torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
        assert nodes.metric(nodes.decoder, "prompt_tokens_total") == turns
        return acceptance(nodes)


@pytest.mark.parametrize("kind", [Mtp, Eagle])
def test_a_heads_logits_are_those_of_its_paper_after_a_remote_prefill(pairs, kind):
    assert check_head(pairs(kind), 2e-4) > 0.2


@pytest.mark.parametrize("kind", [GlmMtp, QwenMtp])
def test_other_families_predict_with_their_own_layer(pairs, kind):
    assert check_head(pairs(kind, rms_norm_eps=1e-6), 2e-4, turns=1) > 0.2


def test_a_draft_with_a_window_is_right_beyond_it(pairs):
    with start(pairs(WindowDraft), max_num_batched_tokens=24) as nodes:
        nodes.generate(random_prompt(70), max_tokens=41).check(pairs(WindowDraft).oracle)
        assert acceptance(nodes) == 1


def test_a_draft_with_recurrent_state_is_refused(tiny):
    config = json.dumps(
        {"model": str(tiny("qwen3_5_text")), "method": "draft_model", "num_speculative_tokens": 2}
    )
    with pytest.raises(StartupError, match="cannot have recurrent state"):
        Nodes(tiny(), prefiller=None, speculative_config=config)


@pytest.mark.parametrize("kind", [HeadlessEagle, SpecForgeEagle, SpeculatorsEagle])
def test_eagle_heads_of_other_trainers_compute_what_their_configs_say(pairs, kind):
    check_head(pairs(kind, rms_norm_eps=1e-6), 2e-4, turns=1)


def test_a_pickled_head_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "config.json").touch()
    torch.save({"fc.weight": Touch()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="more than tensors"):
        Pickle(Folder(str(tmp_path)), torch.device("cpu"))
    assert not (tmp_path / "touched").exists()


@pytest.fixture
def patient(monkeypatch):
    """For tests that count steps: no sequence sits one out, however busy the machine is."""
    monkeypatch.setattr(grammar, "MASK_SECONDS", 60)


@pytest.mark.parametrize("kind", METHODS)
def test_masks_that_come_late_change_no_token(pairs, kind):
    pair, rng = pairs(kind), random.Random(0)
    constraints = [{"regex": "[&'(]{40}"}, {"grammar": 'start: (/[&\']{3}/ "("){9}'}]

    def run(nodes):
        settings = {**FEW, "temperature": 1.5, "seed": 1, "n": 2, "frequency_penalty": 0.1, "max_tokens": 38}
        replies = nodes.finish(
            *(nodes.submit([5, 6, 7], constraint=each, **settings) for each in constraints)
        )
        return [[(t.token_id, t.finish_reason) for t in each.samples[i]] for each in replies for i in (0, 1)]

    with Nodes(pair.target, prefiller=None) as nodes:
        plain, identity = run(nodes), nodes.decoder.engine.identity
    with start(pair, prefiller=None, block_size=4) as nodes:
        assert nodes.decoder.engine.identity == identity, "a draft is no part of it"
        take = nodes.decoder.grammars.take
        nodes.decoder.grammars.take = lambda spare: take(spare) if spare is None or rng.random() < 0.6 else []
        assert run(nodes) == plain and [len(tokens) for tokens in plain] == [38, 38, 36, 36]
        assert nodes.metric(nodes.decoder, "late_masks_total") > 5 and acceptance(nodes) > 0.03


@pytest.mark.parametrize("kind", ["regex", "grammar"])
def test_nothing_follows_the_end_of_a_grammar_or_a_stop_inside_accepted_drafts(pairs, kind, patient):
    pair = pairs(Itself)
    constraint = {kind: "&{6}" if kind == "regex" else "start: /&{6}/"}
    with start(pair, 7) as nodes:
        reply = nodes.generate([1, 2], max_tokens=30, logit_bias={5: 99}, constraint=constraint)
        assert reply.tokens() == [5] * 6
        assert [bool(each.finish_reason) for each in reply.samples[0]] == [False] * 5 + [True]
        assert nodes.metric(nodes.decoder, "generation_tokens_total") == 6
        assert nodes.metric(nodes.decoder, "steps_total") <= 3
        free = nodes.generate([1, 2], max_tokens=12).tokens()
        stop = next(index for index in range(3, 8) if free[index] not in free[:index])
        assert nodes.generate([1, 2], max_tokens=12, stop_token_ids=[free[stop]]).tokens() == free[: stop + 1]
        assert EOS not in free


def test_ngram_continues_the_latest_longest_match(pairs, patient):
    pair = pairs(Ngram)
    with start(pair, 5, prefiller=None) as nodes:
        cycle = {"constraint": {"regex": "(&'\\(){20}"}, "max_tokens": 31}
        assert nodes.generate([5, 9, 9, 7, 5, 6, 7], **cycle).tokens() == [5, 6, 7] * 10 + [5]
        assert nodes.metric(nodes.decoder, "steps_total") == 6
        assert acceptance(nodes) == 1


def test_the_draft_length_changes_under_cancels_and_preemption(pairs):
    pair = pairs(Smaller)
    small = {"num_blocks": 14, "max_num_batched_tokens": 24, "max_num_seqs": 16}
    with start(pair, more={"adaptive": True, "disable_by_batch_size": 2}, **small) as nodes:
        replies = run_mixed_workload(nodes, seed=0)
        assert nodes.metric(nodes.decoder, "spec_decode_num_draft_tokens_total") > 0
    for reply in replies:
        reply.check(pair.oracle, greedy=False)


def test_a_prefiller_without_the_draft_is_refused_and_the_answer_is_still_right(pairs, caplog):
    pair = pairs(Smaller)
    with start(pair, prefiller={"speculative_config": None}) as nodes:
        nodes.generate(random_prompt(40)).check(pair.oracle)
    assert "--speculative-config" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("ngram", "not valid JSON"),
        ({"method": "medusa"}, "method must be one of"),
        ({"method": "ngram"}, "num_speculative_tokens is missing"),
        ({"method": "ngram", "num_speculative_tokens": "3"}, 'a positive integer, not "3"'),
        ({"method": "ngram", "num_speculative_tokens": 16}, "15 at most"),
        ({"method": "eagle3", "num_speculative_tokens": 1}, "eagle3 needs a model"),
        ({"method": "mtp", "tree": 1}, "unknown key 'tree'"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(given, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        NodeConfig("any", speculative_config=given if isinstance(given, str) else json.dumps(given))


def gpu_pair(pairs, kind):
    """Every token takes all experts, since rounding can change a choice among them."""
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 4}
    return pairs(kind, gain=1.0, **GPU_SHAPES["deepseek_v3"] | experts if kind is Mtp else GPU_SHAPE)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Ngram, Smaller, Mtp, Eagle, WindowDraft, Itself])
def test_on_a_gpu_each_method_is_right_in_graphs(pairs, kind):
    """Qwen's MTP needs other sizes, and is tested with its family."""
    pair = gpu_pair(pairs, kind)
    small = {"num_blocks": 20, "max_num_batched_tokens": 24, "max_num_seqs": 8}
    with start(pair, device="cuda", verify_kv=True, **small) as nodes:
        options = {"max_tokens": 100, "temperature": 3, "seed": 0, **FEW}
        replies = [nodes.generate(random_prompt(40, seed), remote=seed, **options) for seed in (0, 1)]
        assert acceptance(nodes) > (0.9 if kind is Itself else 0.1)
        replies += run_mixed_workload(nodes, seed=0)
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 0
        for stages in (nodes.decoder.engine.stages, nodes.prefiller.engine.stages):
            assert stages.chunk_graphs.num_replays and (kind is Ngram or stages.draft_graphs.num_replays)
    for reply in replies:
        sampling = reply.request.sampling
        greedy = not (sampling.temperature or sampling.constraint)
        reply.check(pair.oracle, greedy=greedy, bf16=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "eager"), [(Eagle, True), (Eagle, False), (Mtp, False)])
def test_on_a_gpu_a_heads_logits_are_those_of_its_paper(pairs, kind, eager):
    assert check_head(gpu_pair(pairs, kind), 0.2, device="cuda", enforce_eager=eager) > 0.2
