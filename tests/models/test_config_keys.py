"""A key of `config.json` is acted on, or known to be harmless, or named in a warning."""

import json
import socket

import pytest

from kvbaton.models.checkpoint import Checkpoint
from tests.router.fakes import RouterProcess
from tests.support.big_models import BLOCK_FP8, DEEPSEEK_R1, QWEN3_CODER_480B_FP8
from tests.support.checkpoints import REAL_MODEL
from tests.text.tokenizer_kinds import write_checkpoint

USUAL = {
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "transformers_version": "4.51",
    "use_cache": True,
}
R1 = (
    DEEPSEEK_R1
    | USUAL
    | {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}, "ep_size": 1}
)
CODER = (QWEN3_CODER_480B_FP8 | USUAL) | {
    "max_window_layers": 62,
    "output_router_logits": False,
    "qkv_bias": False,
    "router_aux_loss_coef": 0.0,
    "shared_expert_intermediate_size": 0,
    "sliding_window": None,
    "use_qk_norm": True,
    "quantization_config": BLOCK_FP8 | {"modules_to_not_convert": ["lm_head"]},
}


def unread(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return Checkpoint(str(folder)).unread_keys


def test_published_configs_and_those_that_transformers_writes_load_without_noise(tiny, tmp_path):
    assert unread(tmp_path, R1) == unread(tmp_path, CODER) == []
    made = [str(tiny(family)) for family in ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")]
    for model in (*made, REAL_MODEL, "HuggingFaceTB/SmolVLM-256M-Instruct"):
        assert Checkpoint(model).unread_keys == []


@pytest.mark.parametrize(
    ("raw", "key"),
    [
        (CODER | {"dual_chunk_attention_config": {"chunk_size": 131072}}, "dual_chunk_attention_config"),
        (R1 | {"quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"}}, "quantization_config.scale_fmt"),
        (R1 | {"scale_fmt": "ue8m0"}, "scale_fmt"),
        (
            R1 | {"rope_scaling": R1["rope_scaling"] | {"extrapolation_factor": 2}},
            "rope_scaling.extrapolation_factor",
        ),
        (
            CODER | {"rope_scaling": {"type": "linear", "factor": 2, "attn_factor": 2}},
            "rope_scaling.attn_factor",
        ),
        (CODER | {"use_qk_norm": False}, "use_qk_norm"),
        (CODER | {"shared_expert_intermediate_size": 512}, "shared_expert_intermediate_size"),
        (R1 | {"sliding_window": 4096}, "sliding_window"),
        (R1 | {"use_rope": False}, "use_rope"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_any_other_key_or_value_is_named(tmp_path, raw, key):
    assert unread(tmp_path, raw) == [key]


def test_the_router_names_the_generation_settings_that_it_does_not_act_on(tmp_path):
    usual = {"do_sample": True, "top_k": 20, "num_beams": 1, "bad_words_ids": [], "_from_model_config": True}
    others = {"suppress_tokens": [5], "presence_penalty": 1.5}
    (write_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(usual | others))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        router = RouterProcess(tmp_path, "--decode", f"127.0.0.1:{silent.getsockname()[1]}")
        log = router.log
        router.stop()
    assert "generation_config.json has ['suppress_tokens', 'presence_penalty']," in log
    assert Checkpoint(REAL_MODEL).unread_generation_keys == []
