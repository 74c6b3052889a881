"""The families with windows or recurrent state, and their relatives, against transformers."""

import math

import pytest

from kvbaton.core.shard import Shard
from tests.models.test_splitting import check_splits
from tests.support.checkpoints import GEMMA4_EXPERTS, GEMMA4_SMALL, random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle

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
