"""Adapters in a decoder and a prefiller, against peft."""

import shutil

import pytest
import safetensors.torch
import torch

from kvbaton.core.errors import StartupError
from kvbaton.core.sampling import Sampling
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Sequence
from tests.support.adapters import KINDS, reference, save_adapter, save_kinds
from tests.support.checkpoints import GPU_SHAPE, edit_json, random_prompt
from tests.support.drafts import Eagle, speculative_config
from tests.support.nodes import Nodes
from tests.support.oracle import FP8_TOLERANCE

NAMES = [None, *KINDS] * 3


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return folder, save_kinds(folder, tiny())


def run_mix(model, folder, **settings):
    """Every prompt once for each adapter, with fewer slots than adapters."""
    with Nodes(model, lora_folder=str(folder), max_loras=2, max_num_batched_tokens=48, **settings) as nodes:
        replies = [
            nodes.submit(
                random_prompt(20 + 17 * (index // 4)),
                adapter=reference(folder, name, model),
                remote=index % 3 > 0,
                max_tokens=5 + index,
                n=1 + index % 2,
            )
            for index, name in enumerate(NAMES)
        ]
        assert nodes.finish(*replies) and nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 0
    return zip(NAMES, replies, strict=True)


@pytest.mark.parametrize("family", ["qwen2", "speculating"])
def test_a_batch_of_more_adapters_than_slots_equals_peft(tiny, pairs, tmp_path, family):
    model, settings = tiny("qwen2"), {"num_blocks": 12}
    if family == "speculating":
        model, settings = pairs(Eagle).target, {"speculative_config": speculative_config(pairs(Eagle))}
    oracles = save_kinds(tmp_path, model)
    for name, reply in run_mix(model, tmp_path, **settings):
        reply.check(oracles[name])


def test_two_adapters_never_share_pages_and_one_does(tiny, saved):
    (folder, oracles), prompt = saved, random_prompt(40)
    with Nodes(tiny(), lora_folder=str(folder)) as nodes:
        for name, cached in ((None, 0), ("all", 0), ("few", 0), ("all", 32), (None, 32)):
            reply = nodes.generate(prompt, adapter=reference(folder, name, tiny()))
            reply.check(oracles[name])
            assert reply.samples[0][0].cached_tokens == cached
        assert nodes.metric(nodes.prefiller, "prefix_cache_hits_total") == 64


def test_each_side_checks_its_copy(tiny, saved, tmp_path, caplog):
    folder, oracles = saved
    shutil.copytree(folder / "few", tmp_path / "all")
    with Nodes(tiny(), lora_folder=str(folder), prefiller={"lora_folder": str(tmp_path)}) as nodes:
        nodes.generate(random_prompt(40), adapter=reference(folder, "all", tiny())).check(oracles["all"])
        assert "not the one that the router loaded" in caplog.text
        assert nodes.metric(nodes.prefiller, "kv_sent_bytes_total") == 0
        _, digest = reference(folder, "few", tiny())
        assert "not the one" in str(nodes.generate([1], adapter=("all", digest)).error)
        assert "no folder within" in str(nodes.generate([1], adapter=(str(tmp_path / "all"), digest)).error)
    with Nodes(tiny(), prefiller=None) as nodes:
        assert "--enable-lora" in str(nodes.generate([1], adapter=("few", digest)).error)


def test_an_adapter_that_is_not_finite_fails_alone(tiny, saved, tmp_path):
    folder, oracles = saved
    path = shutil.copytree(folder / "few", tmp_path / "bad") / "adapter_model.safetensors"
    tensors = {name: each * torch.inf for name, each in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(tensors, path)
    with Nodes(tiny(), prefiller=None, lora_folder=str(tmp_path)) as nodes:
        good, bad = nodes.submit([1, 2]), nodes.submit([1, 2], adapter=reference(tmp_path, "bad", tiny()))
        nodes.finish(good, bad)
    assert "not finite" in str(bad.error)
    good.check(oracles[None])


def test_waiting_requests_share_one_copy_of_an_adapter_that_the_library_has_dropped(tiny, saved):
    settings = {"lora_folder": str(saved[0]), "max_loras": 1, "max_cpu_loras": 1}
    with Nodes(tiny(), prefiller=None, **settings) as nodes:
        replies = [nodes.submit([1], adapter=reference(saved[0], name, tiny())) for name in [*KINDS] * 2]
        nodes.finish(*replies)
        assert len({id(reply.request.sequences[0].lora) for reply in replies}) == len(KINDS)


def test_a_zombie_holds_its_slot_until_its_last_step_is_committed():
    scheduler = Scheduler(num_pages=8, page_size=4, max_num_seqs=4, max_num_batched_tokens=8, max_loras=1)
    sampling = Sampling(max_tokens=8, stop_token_ids={0})
    zombie, newcomer = (Sequence(tokens=[1], prompt_length=1, sampling=sampling, lora=name) for name in "ab")
    for sequence in (zombie, newcomer):
        scheduler.add(sequence)
    assert scheduler.admit() == [zombie]
    first, second = scheduler.schedule(), scheduler.schedule()
    assert (first.loras, second.loras) == ({0: "a"}, {})
    scheduler.commit(first, [[0]])
    assert not scheduler.admit()
    scheduler.commit(second, [[5]])
    assert scheduler.admit() == [newcomer]
    assert scheduler.schedule().loras == {0: "b"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"r": 32}, "rank 32, above --max-lora-rank 16"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_what_would_be_served_wrongly_is_refused(tiny, tmp_path, config, message):
    save_adapter(tmp_path, tiny(), **{"target_modules": ["q_proj"]} | config)
    with pytest.raises(StartupError, match=message):
        reference(tmp_path, ".", tiny())


def test_a_start_that_may_have_changed_the_base_model_is_refused(tiny, saved, tmp_path):
    path = shutil.copytree(saved[0] / "all", tmp_path / "all") / "adapter_config.json"
    for start in ("pissa_niter_4", "OLoRA", "astra", "lora_ga", "not_invented_yet"):
        edit_json(path, lambda config, start=start: config.update(init_lora_weights=start))
        with pytest.raises(StartupError, match=start):
            reference(tmp_path, "all", tiny())
    edit_json(path, lambda config: config.update(init_lora_weights="gaussian"))
    assert reference(tmp_path, "all", tiny()) == reference(saved[0], "all", tiny())


def test_other_models_and_broken_files_are_refused_and_a_resaved_config_is_the_same(tiny, saved, tmp_path):
    copy = shutil.copytree(saved[0] / "all", tmp_path / "all")
    with pytest.raises(StartupError, match="for another model"):
        reference(tmp_path, "all", tiny(num_key_value_heads=4))
    edit_json(copy / "adapter_config.json", lambda config: config.update(lora_alpha=4.0, revision="x"))
    (copy / "adapter_config.json").write_text((copy / "adapter_config.json").read_text(), "utf-16")
    assert reference(tmp_path, "all", tiny()) == reference(saved[0], "all", tiny())
    weights = copy / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(StartupError, match="cut short"):
        reference(tmp_path, "all", tiny())


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_on_a_gpu_adapters_share_a_batch_in_graphs(tiny, tmp_path, fp8):
    model = tiny("qwen3" if fp8 else "qwen2", fp8=fp8, gain=0.8, **GPU_SHAPE)
    oracles = save_kinds(tmp_path, model, spread=0.15)
    for name, reply in run_mix(model, tmp_path, device="cuda", prefiller=None):
        reply.check(oracles[name], tolerance=FP8_TOLERANCE if fp8 else 0.15)
