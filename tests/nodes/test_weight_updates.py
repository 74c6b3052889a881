"""Real nodes that take other weights while they run, and refuse those that do not fit."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from kvbaton.core.errors import RequestError, StartupError
from kvbaton.core.prompt_extras import ImageFile
from kvbaton.core.shard import Shard
from kvbaton.engine import staging
from kvbaton.engine.graphs import Graphs
from kvbaton.engine.staging import TensorLayout, overwrite
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.loader import load_model, read_model
from kvbaton.models.sources import LiveFiles
from tests.support.adapters import reference, save_adapter
from tests.support.checkpoints import GPU_SHAPE, GPU_SHAPES, edit_json, random_prompt, retrain, save_tiny
from tests.support.drafts import Eagle, Mtp, speculative_config
from tests.support.nodes import Nodes
from tests.support.oracle import BF16_TOLERANCE, FP8_TOLERANCE, Oracle
from tests.support.vision import VisionOracle, file_of, photo, save_tiny_vision

PROMPT = random_prompt(50)
EMBEDDING, NORM, DOWN = (
    "model.embed_tokens.weight",
    "model.norm.weight",
    "model.layers.1.mlp.down_proj.weight",
)


def edit_tensors(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def check_transfer(nodes, oracle, **options):
    """With nothing from a cache."""
    reply = nodes.generate(PROMPT)
    reply.check(oracle, **options)
    assert not reply.samples[0][0].cached_tokens
    assert not nodes.metric(nodes.decoder, "kv_transfer_failures_total")


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen2", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen3_moe", {"fp8": True}),
        ("deepseek_v3", {}),
    ],
)
def test_each_family_answers_as_its_new_weights_and_then_as_the_old_again(tiny, tmp_path, family, config):
    old = tiny(family, **config)
    new = retrain(old, tmp_path / "new")
    with Nodes(old, weights_folder="/") as nodes:
        identities = []
        for folder in (None, new, old):
            if folder:
                nodes.update(folder)
            check_transfer(nodes, Oracle(folder or old))
            identities.append(nodes.decoder.engine.identity)
    with Nodes(new, prefiller={"model": str(old), "weights_path": str(new)}) as started:
        check_transfer(started, Oracle(new))
        assert identities[0] == identities[2] != identities[1] == started.decoder.engine.identity


@pytest.mark.parametrize("kind", [Mtp, Eagle])
def test_an_updated_node_drafts_as_one_that_started_on_those_weights(pairs, tmp_path, kind):
    pair = pairs(kind)
    new = retrain(pair.target, tmp_path / "new")
    settings = {"speculative_config": speculative_config(pair), "weights_folder": str(tmp_path)}

    def drafts_kv(nodes):
        nodes.generate(PROMPT, remote=False).check(Oracle(new))
        return nodes.decoder.engine.pools[1][:, list(nodes.decoder.node.schedulers[0].pool._hashes)[:3]]

    with Nodes(new, prefiller=None, **settings) as nodes:
        expected = drafts_kv(nodes)
    with Nodes(pair.target, prefiller={"model": str(new)}, **settings) as nodes:
        fingerprint = nodes.prefiller.engine.weights.id.fingerprint
        nodes.update("new")
        assert torch.allclose(drafts_kv(nodes), expected, atol=1e-5)
        assert nodes.decoder.engine.weights.id.fingerprint == fingerprint


def test_an_adapter_on_the_device_goes_on_over_the_new_weights(tiny, tmp_path):
    new = retrain(tiny("qwen2"), tmp_path / "new")
    oracle = save_adapter(tmp_path / "adapter", new, target_modules="all-linear")
    adapter = reference(tmp_path, "adapter", new)
    with Nodes(tiny("qwen2"), weights_folder=str(tmp_path), lora_folder=str(tmp_path)) as nodes:
        nodes.generate(PROMPT, adapter=adapter)
        nodes.update("new")
        nodes.generate(PROMPT, adapter=adapter).check(oracle)


def test_an_image_that_was_seen_before_is_encoded_by_the_new_weights(tmp_path):
    old = save_tiny_vision(tmp_path / "old")
    oracle, image = VisionOracle(retrain(old, tmp_path / "new")), photo(64, 64)
    prompt = oracle.show("What?", image, size={"longest_edge": 64})
    images = [ImageFile(file_of(image), 64, 1)]
    with Nodes(old, weights_folder=str(tmp_path)) as nodes:
        nodes.generate(prompt, images=images)
        nodes.update("new")
        nodes.generate(prompt, images=images).check(oracle)


def test_a_node_that_started_on_random_weights_takes_real_ones(tiny):
    with Nodes(tiny(), load_format="dummy", weights_folder=str(tiny())) as nodes:
        nodes.update(".")
        check_transfer(nodes, Oracle(tiny()))


@pytest.fixture(scope="module")
def tied(tiny):
    return tiny("llama", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def serving(tied, tmp_path_factory):
    with Nodes(tied, weights_folder=str(tmp_path_factory.getbasetemp())) as nodes:
        yield nodes


@pytest.fixture
def nodes(serving, tied):
    serving.update(tied)
    return serving


def as_float32_with_a_copy_of_the_head(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].clone()}))
    edit_json(folder / "config.json", lambda raw: raw.update(dtype="float16", transformers_version="9"))


def without_a_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()


def in_shards(folder):
    model = Oracle(folder).model.bfloat16()
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")


@pytest.mark.parametrize("save", [as_float32_with_a_copy_of_the_head, without_a_tokenizer, in_shards])
def test_a_checkpoint_is_taken_as_trainers_save_it(nodes, tied, tmp_path, save):
    new = retrain(tied, tmp_path / "new")
    oracle = Oracle(new)
    save(new)
    nodes.update(new)
    check_transfer(nodes, oracle)


def lose_a_shard(folder):
    in_shards(folder)
    max(folder.glob("*.safetensors")).unlink()


def add_a_token(folder):
    edit_json(folder / "tokenizer.json", lambda raw: raw["model"]["vocab"].update(other=256))


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda raw: raw.update(changes))


SPOILERS = {
    "cut short or damaged": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    "is missing; download": lose_a_shard,
    "has neither model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    f"{NORM} is missing": tensors(lambda found: found.pop(NORM)),
    f"{DOWN} has shape": tensors(lambda found: found.update({DOWN: found[DOWN][1:]})),
    "layers.1.mlp.down.weight.values has values that are not finite": tensors(
        lambda found: found[DOWN][3].fill_(torch.nan)
    ),
    "model.norm has values that are not finite": tensors(lambda found: found[NORM][:1].fill_(-torch.inf)),
    "the served model ties them": tensors(lambda found: found.update({"lm_head.weight": -found[EMBEDDING]})),
    "is quantized": tensors(lambda found: found.update({DOWN: found[DOWN].to(torch.int8)})),
    "norm_eps = 0.1": config(rms_norm_eps=0.1),
    "config.json has a value of the wrong kind": config(quantization_config="fp8"),
    "layers = 1": config(num_hidden_layers=1),
    "another vocabulary": add_a_token,
}


@pytest.mark.parametrize("complaint", SPOILERS)
def test_a_bad_checkpoint_is_refused_and_the_old_weights_serve(nodes, tied, tmp_path, complaint):
    new = retrain(tied, tmp_path / "new")
    SPOILERS[complaint](new)
    with pytest.raises(RequestError, match=complaint):
        nodes.update(new)
    assert not nodes.decoder.updater.staged
    check_transfer(nodes, Oracle(tied))


def test_a_file_that_is_overwritten_while_it_is_read_is_refused(nodes, tied, tmp_path, monkeypatch):
    new, read = retrain(tied, tmp_path / "new"), LiveFiles.read

    def read_late(self, name, *arguments):
        if name == DOWN:
            os.truncate(new / "model.safetensors", 0)
        return read(self, name, *arguments)

    monkeypatch.setattr(LiveFiles, "read", read_late)
    with pytest.raises(RequestError, match="changed while it was read"):
        nodes.decoder.updater.stage(str(new))


@pytest.mark.parametrize("path", ["..", "/", "a link", "nothing", "a\0b"])
def test_only_a_folder_within_the_operators_is_read(tiny, tmp_path, path):
    (tmp_path / "a link").symlink_to(tiny())
    with (
        Nodes(tiny(), prefiller=None, weights_folder=str(tmp_path)) as nodes,
        pytest.raises(RequestError, match="is no folder within --weights-folder"),
    ):
        nodes.update(path)


def test_a_swap_waits_for_the_stream_under_way_and_is_called_off_when_nobody_wants_it(nodes, tied, tmp_path):
    node, wanted = nodes.decoder, [True]
    node.updater.stage(str(retrain(tied, tmp_path / "new")))
    old, new = node.engine.identity, node.updater.staged.identity
    reply = nodes.submit(PROMPT, max_tokens=30)
    with ThreadPoolExecutor(1) as pool:
        swap = pool.submit(node.updater.swap, new, is_wanted=lambda: wanted)
        nodes.run_until(lambda: node.gate.is_updating and reply.tokens())
        wanted.clear()
        swap.result()
        assert (node.gate.is_updating, node.engine.identity) == (False, old)
        swap = pool.submit(node.updater.swap, new, is_wanted=lambda: True)
        nodes.run_until(swap.done)
    assert reply.done and node.engine.identity == new
    reply.check(Oracle(tied))
    with pytest.raises(RequestError, match="other weights"), node.gate.admitting(old, continues_call=True):
        pass


def test_kv_does_not_cross_between_versions_and_crosses_at_once_when_both_have_the_new(tiny, tmp_path):
    new = retrain(tiny(), tmp_path / "new")
    with Nodes(tiny(), weights_folder=str(tmp_path)) as nodes:
        check_transfer(nodes, Oracle(tiny()))
        nodes.prefiller.updater.stage("new")
        nodes.prefiller.updater.swap(nodes.prefiller.updater.staged.identity, is_wanted=lambda: True)
        nodes.generate(PROMPT[::-1]).check(Oracle(tiny()))
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 1
        nodes.update("new")
        nodes.generate(PROMPT).check(Oracle(new))
        assert nodes.metric(nodes.decoder, "kv_transfer_failures_total") == 1


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_weights_for_a_gpu_are_staged_in_fp8_and_checked_without_one(tiny, tmp_path, monkeypatch, family):
    monkeypatch.setattr(staging, "PIECE_BYTES", 3000)

    def read(folder):
        checkpoint = Checkpoint(str(folder))
        gpu = torch.device("cuda", 0)
        return read_model(checkpoint, LiveFiles(checkpoint), Collectives(Shard()), torch.bfloat16, gpu)

    old = tiny(family, fp8=True, **GPU_SHAPES[family])
    new = retrain(old, tmp_path / "new")
    (live, _), (model, share) = read(old), read(new)
    layout = TensorLayout({"model": live})
    overwrite({"model": live}, layout.stage({"model": model}))
    ours, theirs = (each.layers[-1].mlp.experts.down for each in (live, model))
    assert ours.values.dtype == torch.float8_e4m3fn and torch.equal(ours.scales, theirs.scales)
    assert torch.equal(ours.values.float(), theirs.values.float())
    assert torch.equal(live.embedding, model.embedding)
    on_cpu = load_model(Checkpoint(str(new)), Collectives(Shard()), torch.float32, torch.device("cpu"), False)
    assert share == on_cpu[1]
    for nan in (0x7F, 0xFF):
        theirs.values.view(torch.uint8)[0, 0, 0] = nan
        with pytest.raises(StartupError, match="not finite"):
            layout.stage({"model": model})


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_graphs_run_the_new_weights_with_no_new_capture(tmp_path, monkeypatch, fp8):
    old = save_tiny(tmp_path / "old", "qwen3", fp8=fp8, gain=0.8, **GPU_SHAPE)
    new = retrain(old, tmp_path / "new")
    with Nodes(old, prefiller={"model": str(new)}, device="cuda", weights_folder=str(tmp_path)) as nodes:
        monkeypatch.delattr(Graphs, "capture")
        started_on_new = nodes.prefiller.engine.identity
        nodes.update("new")
        check_transfer(nodes, Oracle(new), tolerance=FP8_TOLERANCE if fp8 else BF16_TOLERANCE)
        assert nodes.decoder.engine.num_graph_steps and nodes.decoder.engine.identity == started_on_new
