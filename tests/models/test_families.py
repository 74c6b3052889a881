"""MoE, MLA and FP8 on the CPU, through a prefiller and a decoder."""

import math
import shutil
from unittest.mock import Mock

import pytest
import torch

from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.kernels.cpu import paged_attention as attention
from kvbaton.models.config import ModelConfig
from tests.models.ranks import fingerprint, run_ranks
from tests.models.test_checkpoints import edit_tensors, load
from tests.models.test_splitting import check_splits
from tests.support.big_models import DEEPSEEK_R1
from tests.support.checkpoints import FAMILY, GPU_SHAPES, edit_json, random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import FP8_TOLERANCE, Oracle

PROMPTS = [random_prompt(length) for length in (1, 17, 150)]


def generate(folder, **settings):
    with Nodes(folder, max_num_batched_tokens=56, **settings) as nodes:
        return nodes.finish(*(nodes.submit(prompt) for prompt in PROMPTS))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"norm_topk_prob": False, "num_hidden_layers": 4, "decoder_sparse_step": 2}),
        ("qwen3_moe", {"mlp_only_layers": (1,), "fp8": True}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "n_shared_experts": 2, "first_k_dense_replace": 0}),
        ("deepseek_v3", {"rms_norm_eps": 0.01, "fp8": True}),
    ],
    ids=str,
)
def test_generation_equals_transformers(tiny, family, config):
    folder = tiny(family, **config)
    oracle = Oracle(folder)
    for reply in generate(folder):
        reply.check(oracle)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_samples_that_read_their_prompt_together_equal_transformers(tiny, family, monkeypatch):
    monkeypatch.setattr(attention, "MIN_SAVED_KEYS", 500)
    monkeypatch.setattr(attention, "BLOCK_SCORES", 1)
    together = Mock(wraps=attention.PagedAttention._attend_in_parts)
    monkeypatch.setattr(attention.PagedAttention, "_attend_in_parts", lambda *given: together(*given))
    oracle, prompt = Oracle(tiny(family)), random_prompt(300)
    # With a target, slow steps could keep the later prompts waiting until the first has ended.
    with Nodes(tiny(family), prefiller=None, itl_target=math.inf) as nodes:
        first = nodes.submit(prompt, n=3, temperature=1, seed=1, max_tokens=12)
        nodes.run_until(first.tokens)
        replies = nodes.finish(
            first, nodes.submit(prompt[:290] + random_prompt(40, 1)), nodes.submit(random_prompt(300, 2))
        )
    for reply in replies:
        for sample in reply.samples:
            tokens = reply.request.prompt + reply.tokens(sample)
            expected = oracle.logits(tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
            assert reply.logprobs(sample) == pytest.approx(
                expected[len(reply.request.prompt) - 1 :], abs=2e-4
            )
    assert {len(call.args[1]) for call in together.call_args_list} == {3, 4}


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_fp8_blocks_follow_their_weights_onto_ranks(tiny, family):
    check_splits(tiny(family, fp8=True, gain=0.8, **GPU_SHAPES[family]), [Shard(2), Shard(2, 2, 0, True)])


def test_dummy_fp8_weights_do_not_depend_on_the_split(tiny):
    folder = tiny("deepseek_v3", fp8=True, gain=0.8, **GPU_SHAPES["deepseek_v3"])
    alone, split = (run_ranks(folder, shard, PROMPTS[1:2], dummy=True) for shard in (Shard(), Shard(2)))
    assert fingerprint(split) == fingerprint(alone)
    torch.testing.assert_close(split[0].logprobs, alone[0].logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_fp8_pages_cross_the_fabric_and_stay_close(tiny, family):
    folder = tiny(family, gain=0.8, **({"first_k_dense_replace": 3} if family in FAMILY else {}))
    oracle = Oracle(folder)
    for reply in generate(folder, kv_cache_dtype="fp8"):
        reply.check(oracle, tolerance=FP8_TOLERANCE)


def test_fp8_pages_saturate(tiny, tmp_path):
    folder, name = shutil.copytree(tiny(), tmp_path / "model"), "model.layers.0.self_attn.v_proj.weight"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors[name].mul_(1000))
    [wide], [narrow] = (
        run_ranks(folder, Shard(), [random_prompt(16)], kv_dtype=dtype)
        for dtype in ("float32", "float8_e4m3fn")
    )
    assert wide.kv[0].abs().max() > 1000
    torch.testing.assert_close(narrow.kv[0].float(), wide.kv[0].clamp(-448, 448), rtol=1 / 16, atol=1e-3)
    assert narrow.logprobs.isfinite().all()


@pytest.mark.parametrize("lost", ["scales", "quantization_config"])
def test_fp8_values_are_never_used_without_their_scales(tiny, tmp_path, lost):
    folder = shutil.copytree(tiny("qwen3_moe", mlp_only_layers=(1,), fp8=True), tmp_path / "model")
    name = "model.layers.0.self_attn.q_proj.weight"
    if lost == "scales":
        edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop(f"{name}_scale_inv"))
    else:
        edit_json(folder / "config.json", lambda config: config.pop(lost))
    with pytest.raises(StartupError, match=f"{name} is quantized"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"n_group": 7}, "8 of 256 experts from 4 of 7 groups"),
        ({"num_experts_per_tok": 129}, "cannot choose 129"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}},
            "weight_block_size",
        ),
    ],
)
def test_a_variant_that_would_give_wrong_answers_is_refused(change, message):
    with pytest.raises(StartupError, match=message):
        ModelConfig.parse(DEEPSEEK_R1 | change)
