"""The families with windows or recurrent state, and their relatives, against transformers."""

import json
import math
import re
import shutil

import pytest
import safetensors.torch

from kv_messenger import KvKind
from kvbaton.core.shard import Shard
from tests.models.test_splitting import check_splits
from tests.support.adapters import reference, save_adapter
from tests.support.checkpoints import GEMMA4_EXPERTS, GEMMA4_SMALL, GPU_SHAPES, random_prompt, retrain
from tests.support.drafts import FEW, QwenMtp, WindowDraft, speculative_config
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle
from tests.support.workload import run_mixed_workload

VARIANTS = {
    "mistral": ("mistral", {}),
    "ministral": ("ministral", {}),
    "mixtral": ("mixtral", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "gpt-oss": ("gpt_oss", {}),
    "gemma3": ("gemma3_text", {}),
    "gemma4": ("gemma4_text", {}),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS),
    "glm4": ("glm4_moe", {}),
    "glm4-biases": ("glm4_moe", {"attention_bias": True, "use_qk_norm": True}),
    "qwen3-next": ("qwen3_next", {}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}),
}


@pytest.fixture(params=VARIANTS)
def folder(request, tiny):
    family, config = VARIANTS[request.param]
    return tiny(family, **config)


def test_remote_and_local_prefill_hits_and_forks_equal_transformers(folder, caplog):
    """Chunks end inside pages, and the long prompts are several windows."""
    oracle, long = Oracle(folder), random_prompt(150)
    settings = {"max_num_batched_tokens": 44, "block_size": 8, "verify_kv": True, "itl_target": math.inf}
    with Nodes(folder, **settings) as nodes:
        prompts = [random_prompt(length, 1) for length in (1, 2, 17, 65)]
        replies = nodes.finish(
            nodes.submit(long, max_tokens=40),
            nodes.submit(random_prompt(131), remote=False, max_tokens=30),
            *(nodes.submit(prompt, remote=remote) for prompt in prompts for remote in (True, False)),
        )
        for reply in replies:
            reply.check(oracle)
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 0

        before = nodes.metric(nodes.prefiller, "prompt_tokens_total")
        nodes.generate(long + random_prompt(30), n=3, temperature=1, seed=1).check(oracle, greedy=False)
        assert nodes.metric(nodes.prefiller, "prompt_tokens_total") - before <= 30 + 16
        hit = nodes.generate(random_prompt(131), remote=False, n=2, temperature=1, seed=2)
        hit.check(oracle, greedy=False)
        assert hit.samples[0][0].cached_tokens >= 120
    assert "does not act on" not in caplog.text


def test_every_split_equals_transformers(folder):
    has_experts = b"expert" in (folder / "model.safetensors").read_bytes()[:100_000]
    check_splits(folder, [Shard(4), *[Shard(2, 2), Shard(2, 2, 0, True)] * has_experts])


@pytest.mark.parametrize("family", ["gpt_oss", "mistral", "qwen3_next"])
def test_cancels_and_preemptions_in_tight_pools_change_no_answer(tiny, family):
    small = {"num_blocks": 40, "block_size": 4, "max_num_batched_tokens": 24, "max_num_seqs": 6}
    with Nodes(tiny(family), **small) as nodes:
        replies = run_mixed_workload(nodes, seed=0, count=14)
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 0
    oracle = Oracle(tiny(family))
    for reply in replies:
        reply.check(oracle, greedy=False)


@pytest.mark.parametrize("family", ["ministral", "qwen3_5_text"])
def test_a_failed_transfer_goes_back_to_the_hit(tiny, family):
    oracle, prompt = Oracle(tiny(family)), random_prompt(120)
    with Nodes(tiny(family)) as nodes:
        nodes.generate(prompt[:60], remote=False)
        nodes.prefiller.engine.port.fabric.fail_at = 4
        reply = nodes.generate(prompt)
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 1
    assert reply.samples[0][0].cached_tokens == 48
    reply.check(oracle)


def test_state_is_kept_where_prompts_part(tiny):
    oracle, stem = Oracle(tiny("qwen3_5_text")), random_prompt(70)
    with Nodes(tiny("qwen3_5_text"), prefiller=None) as nodes:
        replies = [nodes.generate(stem + random_prompt(50, seed)) for seed in range(3)]
    assert [reply.samples[0][0].cached_tokens for reply in replies] == [0, 0, 64]
    replies[-1].check(oracle)


def test_a_long_prompt_leaves_the_windows_of_earlier_ones_in_the_cache(tiny):
    with Nodes(tiny("ministral"), prefiller=None, max_num_seqs=1, max_num_batched_tokens=16) as nodes:
        for length in (100, 500, 499):
            nodes.generate(random_prompt(length), max_tokens=1)
        assert nodes.decoder.node.schedulers[0].pools[KvKind.WINDOW].total < 500 // 16
        assert nodes.generate(random_prompt(100)).samples[0][0].cached_tokens == 96


@pytest.mark.parametrize("length", [2048, pytest.param(32768, marks=pytest.mark.long)])
def test_gpt_oss_sends_and_holds_little_more_than_half_of_full_pages(tiny, length):
    """With its window and its alternating layers. The ratio does not depend on the other sizes."""
    model = tiny("gpt_oss", sliding_window=128, max_position_embeddings=131072)
    with Nodes(model, num_blocks=length // 16 + 8, max_num_batched_tokens=512) as nodes:
        reply = nodes.submit(random_prompt(length), max_tokens=50)
        nodes.run_until(reply.tokens, seconds=600)
        page_bytes = {each.kind: each.bytes // each.pages for each in nodes.decoder.engine.sizes.kv_groups}
        held = sum(
            page_bytes[kind] * pool.in_use for kind, pool in nodes.decoder.node.schedulers[0].pools.items()
        )
        nodes.finish(reply)
        nodes.wait_until_clean()
        sent = nodes.metric(nodes.prefiller, "kv_sent_bytes_total")
    whole = length // 16 * sum(page_bytes.values())
    print(f"{length} tokens: sent {sent / whole:.3f}, held {held / whole:.3f}")
    assert 0.5 < sent / whole < 0.55 and 0.5 < held / whole < 0.55


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-small", "gemma4-experts", "qwen3.5"])
def test_adapters_and_new_weights_work(tiny, tmp_path, name):
    family, config = VARIANTS[name]
    model, prompt = tiny(family, **config), random_prompt(50)
    adapted = save_adapter(
        tmp_path / "lora", model, r=4, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]
    )
    trained = retrain(model, tmp_path / "trained")
    with Nodes(model, lora_folder=str(tmp_path), weights_folder=str(tmp_path)) as nodes:
        nodes.generate(prompt, adapter=reference(tmp_path, "lora", model)).check(adapted)
        nodes.generate(prompt)
        nodes.update(trained)
        nodes.generate(prompt).check(Oracle(trained))


@pytest.mark.parametrize(
    ("model_type", "family", "root", "head"),
    [
        ("gemma3", "gemma3_text", "language_model.model.", None),
        ("gemma4", "gemma4_text", "model.language_model.", None),
        ("mistral3", "mistral", "language_model.model.", "language_model.lm_head."),
    ],
)
def test_the_text_of_a_multimodal_checkpoint_is_served(tiny, tmp_path, model_type, family, root, head):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors = {
        re.sub("^model.", root, name).replace("lm_head.", head or ""): each for name, each in tensors.items()
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, "text_config": text, "vision_config": {}})
    )
    with Nodes(folder, prefiller=None) as nodes:
        nodes.generate(random_prompt(40)).check(Oracle(tiny(family)))


ALL_EXPERTS = {
    "mixtral": {"num_experts_per_tok": 4},
    "gpt-oss": {"num_local_experts": 4, "num_experts_per_tok": 4, "swiglu_limit": 7.0},
    "gemma4-experts": {"num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 192},
    "glm4-biases": {"n_routed_experts": 4, "num_experts_per_tok": 4},
    "qwen3-next": {"num_experts": 4, "num_experts_per_tok": 4},
    "qwen3.5-moe": {"num_experts": 4, "num_experts_per_tok": 4},
}
"""Rounding can flip a near-tie between experts, and the answer with it, unless a token takes all of them."""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mistral", "gemma3", "gemma4-small", "qwen3.5", *ALL_EXPERTS])
def test_graphs_eager_steps_transfers_and_hits_hold_on_the_gpu(tiny, name):
    family, config = VARIANTS[name]
    shape = GPU_SHAPES[family] | ALL_EXPERTS.get(name, {}) | {"max_position_embeddings": 8192}
    model, long = tiny(family, gain=0.8, **config | shape), random_prompt(300)
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "num_blocks": 512, "verify_kv": True}
    with Nodes(model, prefiller={"enforce_eager": True}, device="cuda", **settings) as nodes:
        replies = nodes.finish(
            nodes.submit(long, max_tokens=40),
            *(nodes.submit(random_prompt(length), remote=False, max_tokens=30) for length in (1, 2, 70, 290)),
        )
        replies += nodes.finish(
            nodes.submit(long + [5] * 9, n=2), nodes.submit(random_prompt(290), remote=False)
        )
        assert nodes.decoder.engine.stages.chunk_graphs.num_replays > 3
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 0
    assert replies[-1].samples[0][0].cached_tokens >= 272
    oracle = Oracle(model)
    for reply in replies:
        reply.check(oracle, bf16=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [QwenMtp, WindowDraft])
def test_drafts_are_verified_on_the_gpu(pairs, kind):
    shape = (
        GPU_SHAPES["qwen3_5_moe_text"] | ALL_EXPERTS["qwen3.5-moe"]
        if kind is QwenMtp
        else GPU_SHAPES["gemma3_text"]
    )
    pair = pairs(kind, gain=0.8, **shape)
    settings = {
        "max_num_seqs": 4,
        "max_num_batched_tokens": 64,
        "speculative_config": speculative_config(pair),
    }
    with Nodes(pair.target, device="cuda", **settings) as nodes:
        options = {"max_tokens": 40, "temperature": 1, "n": 2, **FEW}
        replies = nodes.finish(
            *(nodes.submit(random_prompt(length), seed=length, **options) for length in (1, 90))
        )
        assert nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total") > 10
    for reply in replies:
        reply.check(pair.oracle, greedy=False, bf16=True)
