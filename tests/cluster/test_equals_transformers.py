"""Through the router, with separate processes, the answers are those of transformers."""

from statistics import fmean

import pytest
import transformers

from tests.support.checkpoints import GPU_SHAPE, REAL_MODEL, random_prompt
from tests.support.cluster import Cluster, Process
from tests.support.oracle import Oracle

REMOTE_FROM = 24
"""The shortest prompt that goes to the prefiller."""
FAMILIES = ["llama", "qwen2", "qwen3"]


def check_local_and_remote(model, local, remote, *flags, **options):
    oracle, errors = Oracle(model), []
    assert max(map(len, local)) < REMOTE_FROM <= min(map(len, remote))
    # With a cache, a long prompt that lacks only a little would stay on the decoder.
    flags += (
        "--min-remote-prefill",
        REMOTE_FROM,
        "--max-num-batched-tokens",
        72,
        "--no-enable-prefix-caching",
    )
    with Process("serve", model, *flags) as serve:
        cluster = Cluster(serve).wait_until_ready(2)
        for prompts in (local[:1], local):
            errors += cluster.check(oracle, prompts, **options)
        assert cluster.metric("prefiller", "kv_sent_bytes_total") == 0
        computed = cluster.metric("decoder", "prompt_tokens_total")
        for prompts in (remote[:1], remote):
            errors += cluster.check(oracle, prompts, **options)
        assert cluster.metric("decoder", "prompt_tokens_total") == computed + 1 + len(remote)
    return errors


def random_prompts():
    return [random_prompt(18 - index) for index in range(16)], [
        random_prompt(33 + 13 * index) for index in range(16)
    ]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "qwen3" else pytest.mark.long) for name in FAMILIES]
)
def test_tiny_checkpoints(tiny, family):
    check_local_and_remote(tiny(family), *random_prompts(), "--device", "cpu")


def real_prompts(num_prompts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    topics = [f"the year {1500 + 31 * index}" for index in range(num_prompts)]
    local = [tokenizer.encode(f"Three facts about {topic}:") for topic in topics]
    chats = [
        [{"role": "user", "content": f"Tell me about {topic}." + " Be brief." * i}]
        for i, topic in enumerate(topics)
    ]
    remote = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    return local, remote


@pytest.mark.parametrize("num_prompts", [6, pytest.param(16, marks=pytest.mark.long)])
def test_the_real_model(num_prompts):
    check_local_and_remote(REAL_MODEL, *real_prompts(num_prompts), "--device", "cpu")


@pytest.mark.gpu
def test_the_real_model_on_the_gpu():
    """Its logits reach 16 and more, where bfloat16 goes in steps of 0.125. So the mean is the finer check."""
    flags = ("--device", "cuda", "--num-blocks", 512, "--max-num-seqs", 16)
    errors = check_local_and_remote(REAL_MODEL, *real_prompts(16), *flags, tolerance=0.5)
    assert fmean(errors) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_checkpoints_on_the_gpu(tiny, family):
    flags = ("--device", "cuda", "--num-blocks", 512, "--max-num-seqs", 16)
    check_local_and_remote(tiny(family, **GPU_SHAPE), *random_prompts(), *flags, bf16=True)
