"""Flags that change what a checkpoint's files say, or where they come from."""

import json
import shlex
import shutil

import pytest
import torch

from kvbaton.cli.main import parse
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.models.checkpoint import Checkpoint
from tests.released.configs import CONFIGS, YARN, save_config
from tests.support.checkpoints import edit_json, random_prompt
from tests.support.cluster import Cluster, Process
from tests.support.hub import serving_hub
from tests.support.oracle import Oracle
from tests.text.tokenizer_kinds import write_checkpoint

SCALED = json.dumps(YARN)
NEW_STYLE = "qwen3, yarn as transformers 5 saves it"


def checkpoint_of(folder, flags):
    return Checkpoint.of(NodeConfig.from_arguments(parse(["decoder", str(folder), *shlex.split(flags)], {})))


@pytest.mark.parametrize(
    ("name", "flags", "edit"),
    [
        ("qwen3", f"--rope-scaling '{SCALED}'", {"rope_scaling": YARN}),
        ("qwen3", f"--hf-overrides.rope_parameters '{SCALED}'", {"rope_scaling": YARN}),
        ("llama, llama3 rope", f"--hf-overrides.rope_parameters '{SCALED}'", {"rope_scaling": YARN}),
        ("llama, llama3 rope", "--hf-overrides.rope_scaling null", {"rope_scaling": None}),
        ("qwen2, yarn", "--rope-theta 1e6", {"rope_theta": 1e6}),
        (NEW_STYLE, "--rope-theta 5", {"rope_parameters": YARN | {"rope_theta": 5}}),
        (
            NEW_STYLE,
            """--rope-scaling '{"type": "linear", "factor": 2}'""",
            {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 1e6}},
        ),
        ("qwen3_moe", "--hf-overrides.num_experts_per_tok 4", {"num_experts_per_tok": 4}),
    ],
)
def test_an_override_gives_the_model_that_an_edit_would(tmp_path, name, flags, edit):
    before = Checkpoint(save_config(tmp_path, name)).config.digest
    digest = checkpoint_of(tmp_path, flags).config.digest
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | edit))
    assert digest == Checkpoint(str(tmp_path)).config.digest != before


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--hf-overrides.rope_thetta 5", "--hf-overrides sets ['rope_thetta'], which kvbaton does not"),
        ("--rope-scaling.rope_type dynamic", "unknown rope_type 'dynamic'"),
        ("--rope-scaling.rope_type yarn --rope-scaling.factor many", "with --hf-overrides"),
        ("--rope-scaling.rope_type linear --rope-scaling.factor many", "factor must be a number"),
        ("--rope-scaling.factor 4", "sets ['rope_parameters.factor']"),
        ("--hf-overrides.rope_scaling 4", "with --hf-overrides"),
        ("--override-generation-config.num_beams 4", "sets ['num_beams']"),
        ("--override-generation-config.top_p 7", "top_p must be from 0 to 1"),
        ("--override-generation-config.presence_penalty 7", "presence_penalty must be from -2 to 2"),
        ("--override-generation-config.max_new_tokens 0", "max_new_tokens must be"),
        ("--generation-config /", "has no generation_config.json"),
        ("--tokenizer /", "has no tokenizer.json"),
        ("--quantization awq", "is not quantized"),
    ],
)
def test_an_override_that_cannot_act_is_refused(tmp_path, flags, complaint):
    with pytest.raises(StartupError) as raised:
        checkpoint_of(save_config(tmp_path, "qwen3"), flags)
    assert complaint in str(raised.value)


def test_a_vision_model_takes_its_scaling_in_its_text_config(tmp_path):
    folder = save_config(tmp_path, "smolvlm")
    config = checkpoint_of(folder, f"--hf-overrides.text_config.rope_scaling '{SCALED}'").config
    assert (config.rope, config.hidden_size) == (YARN | {"rope_theta": 500000}, 1024)
    with pytest.raises(StartupError, match="does not act on"):
        checkpoint_of(folder, f"--rope-scaling '{SCALED}'")


def test_where_the_defaults_of_sampling_come_from(tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "generation_config.json").write_text('{"top_p": 0.5, "max_new_tokens": 7}')
    (tmp_path / "generation_config.json").write_text('{"top_k": 3, "max_new_tokens": 9, "eos_token_id": 5}')

    def found(flags):
        admission = checkpoint_of(save_config(tmp_path, "qwen3"), flags).admission(100)
        return admission.defaults, admission.max_new_tokens, admission.eos_token_ids

    assert found("") == ({"top_k": 3}, None, {5})
    assert found("--override-generation-config.min_p 0.1") == ({"top_k": 3, "min_p": 0.1}, None, {5})
    assert found("--generation-config vllm --override-generation-config.max_new_tokens 2") == ({}, 2, {5})
    assert found(f"--generation-config {other}") == ({"top_p": 0.5}, 7, set())


@pytest.mark.long
def test_a_cluster_with_many_of_the_flags_at_once(tiny, tmp_path, capfd):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
    edited = shutil.copytree(tiny(), tmp_path / "edited")
    edit_json(edited / "config.json", lambda config: config["rope_parameters"].update(rope, rope_theta=500))
    (words := tmp_path / "words").mkdir()
    write_checkpoint(words)
    (config := tmp_path / "cluster.yaml").write_text(
        "override-generation-config: {temperature: 0.5, top_k: 4, max_new_tokens: 12}\nswap_space: 4\n"
    )
    flags = shlex.split(
        f"--config {config} --rope-scaling '{json.dumps(rope)}' --hf-overrides.rope_theta=500 --seed 3 -O3 "
        f"--tokenizer team/words --tokenizer-revision v2 --download-dir {tmp_path}/kept --root-path /llm "
        "--logprobs-mode processed_logprobs --allowed-origins '[\"https://a.example\"]' -tp 2 --prefill-tp 1 "
        "--speculative-config.method ngram --spec-tokens 2 --device cpu --min-remote-prefill 0"
    )
    prompt = random_prompt(40)
    with serving_hub(tmp_path / "cache") as hub:
        hub.publish("team/model", "main", tiny())
        hub.publish("team/words", "v2", words)
        with Process("serve", "team/model", *flags, environment=hub.environment) as serve:
            cluster = Cluster(serve).wait_until_ready(2)
            tokens, logprobs = cluster.complete(prompt, temperature=None, max_tokens=5000)
            origin = {"Origin": "https://a.example"}
            tokenized = cluster.client.post("/llm/tokenize", json={"prompt": "hello"}, headers=origin)
            length = cluster.client.get("/v1/models").json()["data"][0]["max_model_len"]
    scores = Oracle(edited).logits(prompt + tokens[:-1])[len(prompt) - 1 :] / 0.5
    scores[scores < scores.topk(4).values[:, -1:]] = -torch.inf
    assert logprobs == pytest.approx(scores.log_softmax(1)[range(12), tokens].tolist(), abs=5e-4)
    assert length == 1024
    assert tokenized.json()["tokens"] == Checkpoint(str(words)).tokenizer.encode("hello").ids
    assert tokenized.headers["Access-Control-Allow-Origin"] == "https://a.example"
    assert list((tmp_path / "kept").rglob("model.safetensors"))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert capfd.readouterr().err.count("no effect here: --swap-space, --compilation-config") == 1
