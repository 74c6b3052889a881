"""Qwen's images and their M-RoPE in real nodes, against transformers."""

import functools
import json
import math

import msgspec
import pytest

from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import ImageFile
from kvbaton.models import qwen_vision
from kvbaton.multimodal import encoder_cache
from tests.support.checkpoints import EOS, GPU_SHAPE, retrain, save_tiny
from tests.support.drafts import FEW
from tests.support.nodes import Nodes
from tests.support.vision import QWEN_TEXT, QwenOracle, photo, save_tiny_qwen

IMAGE_END = EOS + 3
WIDE, TALL, LARGE = photo(75, 34, 1), photo(22, 61, 2), photo(300, 200, 3)
SHOWN = [[WIDE], [TALL, WIDE, TALL], [], [LARGE]]
SMALL_STEPS = {"max_num_batched_tokens": 28, "block_size": 8, "itl_target": math.inf}
"""Chunks and pages end inside images."""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = save_tiny_qwen(tmp_path_factory.mktemp(family), family)
        return folder, QwenOracle(folder)

    return make


def ask_all(nodes, oracle, shown=SHOWN, question="What is it?", check=(), **options):
    """All at once. Every other one is prefilled by the decoder, unless `remote` says otherwise."""
    replies = []
    for index, images in enumerate(shown):
        prompt = oracle.show(question, *images)
        replies.append(nodes.submit(prompt, images=oracle.files, **{"remote": index % 2 == 0} | options))
    for images, reply in zip(shown, nodes.finish(*replies), strict=True):
        oracle.show(question, *images)
        reply.check(oracle, greedy="temperature" not in options, **dict(check))
    return replies


def encoded(nodes):
    return [nodes.metric(each, "image_tiles_total") for each in (nodes.prefiller, nodes.decoder) if each]


@pytest.mark.parametrize("family", QWEN_TEXT)
def test_remote_and_local_prefill_hits_forks_and_resumes_equal_transformers(qwen, family, caplog):
    folder, oracle = qwen(family)
    with Nodes(folder, verify_kv=True, **SMALL_STEPS) as nodes:
        ask_all(nodes, oracle, remote=True)
        assert encoded(nodes) == [3, 0]
        ask_all(nodes, oracle, remote=False, cache_salt="other")
        hits = ask_all(nodes, oracle, cache_salt="other", n=3, temperature=1, seed=1)
        assert hits[3].samples[0][0].cached_tokens >= 150
        for question in ("Or?", "No?"):  # The first leaves a snapshot where they part, inside the image.
            [hit] = ask_all(nodes, oracle, [[LARGE]], question, cache_salt="other", remote=False)
        assert 0 < hit.samples[0][0].cached_tokens < hit.request.prompt.index(IMAGE_END)

        # As a router does when it has lost the decoder, with an answer that has begun.
        prompt = oracle.show("And?", TALL, WIDE)
        whole = nodes.generate(prompt, images=oracle.files)
        for remote in (True, False):
            options = {"output": whole.tokens()[:3], "cache_salt": str(remote), "remote": remote}
            rest = nodes.generate(prompt, images=oracle.files, **options)
            oracle.check(prompt + whole.tokens()[:3], rest.tokens(), rest.logprobs())
        assert encoded(nodes) == [3, 3]
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 0
    assert "does not act on" not in caplog.text


@pytest.mark.parametrize(
    ("family", "method"), [("qwen3_vl", "ngram"), ("qwen3_vl", "draft_model"), ("qwen3_5", "mtp")]
)
def test_drafts_and_preemption_change_nothing(qwen, family, method, tmp_path):
    folder, oracle = qwen(family)
    speculation = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    speculation |= {"ngram": {"prompt_lookup_min": 1}}.get(method, {})
    if method == "draft_model":  # It knows nothing of images or of M-RoPE.
        speculation["model"] = str(save_tiny(tmp_path, "llama", max_position_embeddings=2048))
    with Nodes(folder, speculative_config=json.dumps(speculation), num_blocks=20, **SMALL_STEPS) as nodes:
        options = {"temperature": 5, "seed": 0, "max_tokens": 50, **FEW}
        ask_all(nodes, oracle, [[WIDE], [TALL], [photo(40, 40)]], **options)
        assert nodes.metric(nodes.decoder, "spec_decode_num_accepted_tokens_total") > 0
        assert nodes.metric(nodes.decoder, "num_preemptions_total") > 0


def test_a_full_cache_keeps_the_image_that_a_chunk_ends_in(qwen, monkeypatch):
    folder, oracle = qwen("qwen3_vl")
    monkeypatch.setattr(encoder_cache, "KEPT_NUMBERS", 0)
    monkeypatch.setattr(qwen_vision, "MAX_PIXELS", 150 * 64)
    alike = [photo(80, 80, seed) for seed in range(4)]
    with Nodes(folder, prefiller=None, enable_prefix_caching=False, max_num_batched_tokens=350) as nodes:
        ask_all(nodes, oracle, [alike])  # One step has more of them than the cache holds.
        assert encoded(nodes) == [4]
        ask_all(nodes, oracle, [alike[-1:], [LARGE], alike[:1]])
        assert encoded(nodes) == [6]
        assert sum(each.shape[1] for each in nodes.decoder.engine.runner.encoder_cache._kept.values()) <= 150


def test_new_weights_encode_an_image_again(qwen, tmp_path):
    folder, oracle = qwen("qwen3_vl")
    new = retrain(folder, tmp_path / "new")
    with Nodes(folder, prefiller=None, weights_folder=str(tmp_path)) as nodes:
        ask_all(nodes, oracle, [[WIDE]])
        nodes.update(new)
        ask_all(nodes, QwenOracle(new), [[WIDE]])


def test_a_node_refuses_sizes_that_do_not_fit_the_prompt(qwen):
    folder, oracle = qwen("qwen3_vl")
    prompt = oracle.show("What?", WIDE, WIDE)
    data, edge, tiles = msgspec.structs.astuple(oracle.files[0])
    with Nodes(folder, prefiller=None) as nodes:
        for size in [
            (0, tiles),
            (edge, 0),
            (edge + 1, tiles),
            (edge, tiles - 1),
            (edge, 2 * tiles),
            (8, 2**31),
        ]:
            with pytest.raises(RequestError, match="do not fit its images"):
                nodes.generate(prompt, images=[ImageFile(data, *size)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "method"), [("qwen3_vl", None), ("qwen3_vl", "ngram"), ("qwen3_5", None), ("qwen3_5", "mtp")]
)
def test_on_a_gpu_graphs_of_chunks_and_decodes_have_the_right_positions(tmp_path, family, method):
    shape = GPU_SHAPE
    if family == "qwen3_5":
        shape = shape | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    oracle = QwenOracle(save_tiny_qwen(tmp_path, family, gain=0.8, **shape))
    settings = {"max_num_batched_tokens": 72, "max_num_seqs": 8}
    if method:
        settings["speculative_config"] = json.dumps({"method": method, "num_speculative_tokens": 2})
    with Nodes(tmp_path, device="cuda", **settings) as nodes:
        options = {"check": {"bf16": True}, "max_tokens": 20}
        ask_all(nodes, oracle, remote=True, **options)
        assert encoded(nodes) == [3, 0]
        ask_all(nodes, oracle, remote=False, cache_salt="other", **options)
        ask_all(nodes, oracle, n=2, temperature=1, seed=1, **options)
        assert nodes.decoder.engine.num_graph_steps > 0
