import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from scripts import write_shape
from tests.support.checkpoints import random_prompt
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle

CUT = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
CUT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
CUT |= {"num_experts": 16, "n_routed_experts": 16, "moe_intermediate_size": 128, "q_lora_rank": 128}
CUT |= {"num_local_experts": 8, "shared_expert_intermediate_size": 128}
CUT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def cut(config):
    config = {key: CUT.get(key, value) for key, value in config.items()}
    if "text_config" in config:
        config["text_config"] = cut(config["text_config"])
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][2:4]
    return config


@pytest.mark.parametrize("name", write_shape.SHAPES)
def test_kvbaton_and_transformers_load_the_same_weights(name, tmp_path, monkeypatch):
    if name == "8b":  # The oracle reads FP8 from a single file only.
        monkeypatch.setattr(write_shape, "FILE_BYTES", 200_000)
    write_shape.write(cut(write_shape.SHAPES[name]), tmp_path)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (name == "8b")
    with Nodes(tmp_path) as nodes:
        [reply] = nodes.finish(nodes.submit(random_prompt(70), max_tokens=3))
    reply.check(Oracle(tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.decode([299, 257]), tokenizer.eos_token_id) == (" w299 w257", write_shape.EOS_ID)


@pytest.mark.parametrize("name", ["30b-fp8", "35b-fp8", "r1-rank"])
def test_an_fp8_config_names_the_matrices_that_are_not_fp8(name, tmp_path):
    """Other engines go by that list, and would route by a router of garbage."""
    write_shape.write(cut(write_shape.SHAPES[name]), tmp_path)
    named = json.loads((tmp_path / "config.json").read_text())["quantization_config"][
        "modules_to_not_convert"
    ]
    assert any(each.endswith(".mlp.gate") for each in named)
    for key, tensor in load_file(tmp_path / "model.safetensors").items():
        if key.endswith(".weight") and tensor.dim() > 1 and "embed_tokens" not in key:
            assert (key.removesuffix(".weight") in named) == (tensor.dtype != torch.float8_e4m3fn), key


def test_a_shape_is_the_same_each_time(tmp_path):
    config = cut(write_shape.SHAPES["8b-fp8"])
    for folder in "ab":
        write_shape.write(config, tmp_path / folder)
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
