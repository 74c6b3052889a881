"""MoE, MLA and FP8 through a decoder on the GPU, against transformers in float32."""

import math
from unittest import mock

import pytest

from tests.support.checkpoints import GPU_SHAPE, GPU_SHAPES, random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import BF16_TOLERANCE, FP8_TOLERANCE, Oracle
from tests.support.quantized import WRITERS

pytestmark = pytest.mark.gpu
# Rounding can flip a near-tie between experts, and the answer with it, unless a token takes all of them.
# The choice itself is tested on exact logits, with the kernels.
ALL_EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4},
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 2, "topk_group": 2},
}


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("family", ALL_EXPERTS)
def test_logprobs_hold_in_graphs_and_beside_chunks(tiny, family, fp8):
    model = tiny(family, fp8=fp8, gain=0.8 if fp8 else 1.0, **GPU_SHAPES[family], **ALL_EXPERTS[family])
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 56, "kv_cache_dtype": "fp8" if fp8 else "auto"}
    with Nodes(model, prefiller=None, device="cuda", **settings) as nodes:
        replies = nodes.finish(
            *(nodes.submit(random_prompt(length), max_tokens=12) for length in (1, 17, 150))
        )
    oracle = Oracle(model)
    for reply in replies:
        reply.check(oracle, tolerance=FP8_TOLERANCE if fp8 else BF16_TOLERANCE)


def test_short_mla_steps_are_graphs_and_long_ones_expand_their_latents(tiny):
    shape = GPU_SHAPES["deepseek_v3"] | ALL_EXPERTS["deepseek_v3"] | {"num_attention_heads": 32}
    model = tiny("deepseek_v3", gain=1.0, max_position_embeddings=4096, **shape)
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 2048, "num_blocks": 512, "itl_target": math.inf}
    with Nodes(model, prefiller={"max_num_seqs": 2}, device="cuda", **settings) as nodes:
        replies = [nodes.submit(random_prompt(5), max_tokens=200)]
        for length in (20, 300, 700):
            replies += [nodes.generate(random_prompt(length, seed), remote=seed) for seed in (0, 1)]
        for node in (nodes.decoder, nodes.prefiller):
            assert node.engine.stages.chunk_graphs.num_replays >= 3
        expanded = nodes.decoder.engine.stages.target._attention[0]._expanded
        with mock.patch.object(expanded, "plan", wraps=expanded.plan) as plan:
            replies += nodes.finish(replies[0], nodes.submit(random_prompt(3900), remote=False))[1:]
        assert plan.call_count == 2
    oracle = Oracle(model)
    for reply in replies:
        reply.check(oracle, bf16=True)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_a_dense_fp8_model_holds_in_the_kernels_for_many_tokens(tiny, eager):
    """It is just large enough for cuBLAS and the gated kernel to take its projections."""
    model = tiny(fp8=True, gain=0.8, **GPU_SHAPE | {"hidden_size": 1536, "intermediate_size": 2560})
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 512, "enforce_eager": eager}
    with Nodes(model, prefiller=None, device="cuda", **settings) as nodes:
        reply = nodes.generate(random_prompt(487), max_tokens=12)
    reply.check(Oracle(model), tolerance=FP8_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("awq", "qwen3"),
        ("gptq", "qwen3_moe"),
        ("fp8-tensor", "qwen3"),
        ("fp8-channel", "qwen3_moe"),
        ("mxfp4", "gpt_oss"),
    ],
)
def test_quantized_weights_hold_in_graphs_and_beside_chunks(tiny, tmp_path, name, family):
    shape = GPU_SHAPES["qwen3_moe"] | ALL_EXPERTS["qwen3_moe"] if family == "qwen3_moe" else GPU_SHAPE
    if family == "gpt_oss":
        shape = GPU_SHAPES[family] | {"num_local_experts": 4, "num_experts_per_tok": 4}
    pair = WRITERS[name](tiny(family, gain=0.8, **shape), tmp_path)
    with Nodes(
        pair.quantized, prefiller=None, device="cuda", max_num_seqs=2, max_num_batched_tokens=56
    ) as nodes:
        replies = nodes.finish(*(nodes.submit(random_prompt(length), max_tokens=12) for length in (1, 150)))
    for reply in replies:
        reply.check(Oracle(pair.widened), tolerance=FP8_TOLERANCE if "fp8" in name else BF16_TOLERANCE)


def test_adapters_go_on_top_of_four_bits(tiny, tmp_path):
    adapters = pytest.importorskip("tests.support.adapters")
    pair = WRITERS["gptq"](tiny(gain=0.8, **GPU_SHAPE), tmp_path)
    oracle = adapters.save_adapter(tmp_path / "all", pair.widened, spread=0.1, **adapters.KINDS["all"])
    settings = {"enable_lora": True, "max_lora_rank": 16, "lora_modules": (f"all={tmp_path / 'all'}",)}
    with Nodes(
        pair.quantized, prefiller=None, device="cuda", max_num_seqs=2, max_num_batched_tokens=56, **settings
    ) as nodes:
        reply = nodes.generate(random_prompt(20), adapter=adapters.reference(tmp_path, "all", pair.quantized))
    reply.check(oracle, bf16=True)
