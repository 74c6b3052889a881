"""However a model is split over ranks, it is the same model."""

import shutil
import time

import pytest
import safetensors.torch
import torch

from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.kernels.cpu.attention import CpuAttention
from kvbaton.models import dispatch
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.loader import load_model
from tests.models.ranks import CPU, ThreadCollectives, fingerprint, run_ranks
from tests.support.checkpoints import random_prompt
from tests.support.oracle import Oracle

PROMPTS = [random_prompt(length) for length in (16, 5, 24, 1)]
MOE_SPLITS = [Shard(4), Shard(2, 1, 0, True), Shard(1, 4, 0, True), Shard(2, 2), Shard(2, 2, 0, True)]


def check_splits(folder, shards, **options):
    oracle, alone = Oracle(folder), run_ranks(folder, Shard(), PROMPTS[:1])
    expected = [oracle.logits(prompt).log_softmax(1) for prompt in PROMPTS]
    for shard in shards:
        results = run_ranks(folder, shard, PROMPTS[: shard.dp], **options)
        assert fingerprint(results) == fingerprint(alone)
        for rank, result in enumerate(results):
            torch.testing.assert_close(result.logprobs, expected[rank // shard.tp], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 301}),
        ("qwen3", {"tie_word_embeddings": True, "vocab_size": 301}),
    ],
)
def test_dense_models_equal_transformers(tiny, family, config):
    check_splits(tiny(family, **config), [Shard(2), Shard(4), Shard(2, 2)])


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_moe_models_equal_transformers(tiny, family, monkeypatch):
    monkeypatch.setattr(dispatch, "SMALLEST_SLAB", 20)
    check_splits(tiny(family), MOE_SPLITS)
    check_splits(tiny(family), [Shard(1, 4, 0, True), Shard(2, 2, 0, True)], chunks=False)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("chunks", [True, False])
def test_an_idle_dp_ranks_nan_stays_with_it(tiny, family, chunks):
    idle, busy = run_ranks(tiny(family), Shard(1, 2, 0, True), [None, PROMPTS[0]], chunks=chunks)
    assert idle.logprobs.isnan().all()
    expected = Oracle(tiny(family)).logits(PROMPTS[0]).log_softmax(1)
    torch.testing.assert_close(busy.logprobs, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_neighbouring_ranks_hold_the_same_kv_head(tiny, family):
    [alone] = run_ranks(tiny(family), Shard(), PROMPTS[:1])
    for rank, result in enumerate(run_ranks(tiny(family), Shard(4), PROMPTS[:1])):
        head = rank * alone.kv.shape[2] // 4
        torch.testing.assert_close(result.kv, alone.kv[:, :, head : head + 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("wants_hidden", [False, True])
def test_a_layer_is_done_only_once_the_slowest_rank_has_stored_it(tiny, monkeypatch, wants_hidden):
    store, stored, late = CpuAttention._store, [], []

    def slow_store(kernels, *arguments):
        time.sleep(0.05 if late and arguments[2].untyped_storage().data_ptr() == late[0] else 0)
        store(kernels, *arguments)

    def watch(rank, pools):
        late.append(pools[1].data_ptr())
        if rank == 0:
            stored.append(not pools[1][len(stored)].isnan().any())

    monkeypatch.setattr(CpuAttention, "_store", slow_store)
    run_ranks(tiny(), Shard(2), PROMPTS[:1], wants_hidden=wants_hidden, watch=watch)
    assert stored == [True] * 3


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_dummy_weights_do_not_depend_on_the_split(tiny, family):
    alone = run_ranks(tiny(family), Shard(), PROMPTS[:1], dummy=True)
    for shard in (Shard(4), Shard(2, 2, 0, True)):
        results = run_ranks(tiny(family), shard, PROMPTS[: shard.dp], dummy=True)
        assert fingerprint(results) == fingerprint(alone)
        torch.testing.assert_close(results[0].logprobs, alone[0].logprobs, atol=1e-5, rtol=0)


def test_one_bit_of_any_tensor_or_a_swap_changes_the_fingerprint(tiny, tmp_path):
    small = {"num_hidden_layers": 2, "n_routed_experts": 4, "n_group": 2}
    folder = shutil.copytree(tiny("deepseek_v3", **small), tmp_path / "model")
    path, collectives = folder / "model.safetensors", ThreadCollectives(Shard())
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    changes = [{}]
    for name, tensor in tensors.items():
        changes.append({name: tensor.clone()})
        changes[-1][name].view(torch.uint8).view(-1)[len(changes) * 7 % tensor.nbytes] ^= 0x80
    gate, up = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
    changes += [{up: tensors[up].flip(0)}, {up: tensors[up].flip(1)}, {gate: tensors[up], up: tensors[gate]}]
    found = set()
    for change in changes:
        safetensors.torch.save_file(tensors | change, path)
        found.add(load_model(Checkpoint(str(folder)), collectives, torch.float32, CPU, False)[1])
    assert len(found) == len(changes)


@pytest.mark.parametrize(
    ("family", "shard", "message"),
    [
        ("qwen3", Shard(3), "4 heads and 2 KV heads cannot be split over 3 ranks"),
        ("qwen3_moe", Shard(1, 3, 0, True), "8 experts cannot be dealt evenly to 3 ranks"),
        ("deepseek_v3", Shard(2, 3), "an expert of width 32 .* 6 ranks .* use --enable-expert-parallel"),
    ],
)
def test_a_split_that_the_model_does_not_allow_is_refused(tiny, family, shard, message):
    with pytest.raises(StartupError, match=message):
        load_model(Checkpoint(str(tiny(family))), ThreadCollectives(shard), torch.float32, CPU, False)
