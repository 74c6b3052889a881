"""Checkpoints as they are found in the wild load as transformers loads them, or fail by name."""

import logging
import math
import shutil

import pytest
import safetensors.torch
import torch

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.engine.engine import Engine
from kvbaton.models import progress
from kvbaton.models.checkpoint import Checkpoint
from tests.support.checkpoints import EOS, edit_json, random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle

PROMPT = random_prompt(150)
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0},
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "mscale": 0.7,
        "mscale_all_dim": 1.0,
        "beta_fast": 8,
        "truncate": False,
    },
]


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda *family, **config: shutil.copytree(tiny(*family, **config), tmp_path / "model")


def load(folder, **settings):
    config = NodeConfig(str(folder), device="cpu", num_blocks=64, **settings)
    return Engine(config, Checkpoint(config.model), 0, torch.device("cpu"))


def check_against_transformers(folder):
    with Nodes(folder, prefiller=None) as nodes:
        nodes.generate(PROMPT).check(Oracle(folder))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_old_and_new_spellings_of_rope_and_dtype_give_the_same_model(copy, scaling):
    folder = copy("llama")
    if scaling["rope_type"] in ("llama3", "yarn"):
        scaling = scaling | {"original_max_position_embeddings": 128}
    edit_json(
        folder / "config.json", lambda config: config.update(rope_parameters=scaling | {"rope_theta": 500})
    )
    check_against_transformers(folder)
    new = load(folder).weights.id.fingerprint

    def respell(config):
        old = config.pop("rope_parameters")
        config.update(rope_theta=float(old.pop("rope_theta")), torch_dtype=config.pop("dtype"))
        old["type"] = old.pop("rope_type")
        config["rope_scaling"] = None if old["type"] == "default" else old

    edit_json(folder / "config.json", respell)
    assert load(folder).weights.id.fingerprint == new


def test_loading_logs_each_layer_that_it_reaches(tiny, monkeypatch, caplog):
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    with caplog.at_level(logging.INFO, "kvbaton"):
        load(tiny())
    reports = [record.args[:2] for record in caplog.records if record.name == progress.__name__]
    assert list(dict.fromkeys(reports)) == [(0, 3), (1, 3), (2, 3), (3, 3)]


def test_biases_and_shards(tiny):
    folder = tiny("llama", attention_bias=True, mlp_bias=True, shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    check_against_transformers(folder)


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_embeddings_with_and_without_a_stored_head(copy, head):
    folder = copy(tie_word_embeddings=True)

    def store(tensors):
        assert "lm_head.weight" not in tensors
        embedding = tensors["model.embed_tokens.weight"]
        tensors.update(
            {} if head == "absent" else {"lm_head.weight": embedding.roll(int(head == "different"), 0)}
        )

    edit_tensors(folder / "model.safetensors", store)
    check_against_transformers(folder)


def test_attn_factor_multiplies_yarns_gain(copy):
    folder = copy("llama")
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500, "original_max_position_embeddings": 128}
    gain = {"attention_factor": 0.7 * (1 + 0.1 * math.log(4))}
    edit_json(folder / "config.json", lambda config: config.update(rope_parameters=yarn | gain))
    oracle = Oracle(folder)
    edit_json(
        folder / "config.json", lambda config: config.update(rope_parameters=yarn | {"attn_factor": 0.7})
    )
    with Nodes(folder, prefiller=None) as nodes:
        nodes.generate(PROMPT).check(oracle)


def test_every_end_of_sequence_id_stops(copy):
    folder = copy()
    edit_json(folder / "config.json", lambda config: config.update(eos_token_id=11))
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=[12, 13]))
    with Nodes(folder, prefiller=None) as nodes:
        for token, count in {11: 1, 12: 1, 13: 1, EOS: 1, 14: 8}.items():
            assert (
                nodes.generate(PROMPT, ignore_eos=False, logit_bias={token: 100}).tokens() == [token] * count
            )


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_shard_is_named(copy, damage):
    shard = sorted(copy(shard_size="100KB").glob("*.safetensors"))[1]
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(StartupError, match=f"{shard.name} is {damage}"):
        load(shard.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "is missing"),
        (lambda tensor: tensor[:-1], "has shape"),
        (lambda tensor: tensor.to(torch.int8), "is quantized"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(copy, change, message):
    folder, name = copy(), "model.layers.1.mlp.up_proj.weight"

    def damage(tensors):
        tensor = tensors.pop(name)
        tensors.update({name: change(tensor)} if change else {})

    edit_tensors(folder / "model.safetensors", damage)
    with pytest.raises(StartupError, match=f"{name} {message}"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "unknown architecture 'MambaForCausalLM'.* Idefics3For"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"layer_types": ["linear_attention"] * 3}, "layers of the type 'linear_attention'"),
        (
            {"architectures": ["LlamaForCausalLM"], "layer_types": ["sliding_attention"] * 3},
            "sliding_attention",
        ),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
    ],
)
def test_a_config_that_would_give_wrong_answers_is_refused(copy, change, message):
    folder = copy()
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_dummy_weights_need_only_a_config_and_agree_between_nodes(tiny, tmp_path):
    shutil.copy(tiny() / "config.json", tmp_path)
    with pytest.raises(StartupError, match="--load-format dummy"):
        load(tmp_path)
    with Nodes(tmp_path, load_format="dummy", enable_prefix_caching=False) as nodes:
        remote, local = (nodes.generate(PROMPT, remote=remote) for remote in (True, False))
        assert remote.logprobs() == pytest.approx(local.logprobs(), abs=1e-4)
        assert nodes.metric(nodes.decoder, "prompt_tokens_total") == 1 + len(PROMPT)
        assert "tokenizer.json" in str(nodes.generate(PROMPT, constraint={"regex": "a"}).error)


@pytest.mark.parametrize(("length", "message"), [(513, "512 positions"), (100, "KV pool's 64 tokens")])
def test_a_max_model_len_that_cannot_be_served_is_refused(tiny, length, message):
    with pytest.raises(StartupError, match=message):
        load(tiny(), max_model_len=length, block_size=1)
