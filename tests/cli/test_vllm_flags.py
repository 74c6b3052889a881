"""Command lines and config files as vLLM's users write them."""

import json
import logging
import shlex

import pytest

from kvbaton.cli.flags import log_needless
from kvbaton.cli.main import parse
from kvbaton.cli.shared_config import daemon_settings
from kvbaton.cli.vllm_flags import LACKING, SPELLINGS
from kvbaton.core.config import NodeConfig

CLUSTER = """
model: m
port: 8001
grpc-port: 8002
max-model-len: 4096
served-model-name: [a]
swap-space: 4
allowed-origins: [https://a.example]
hf-overrides:
  rope_scaling: {rope_type: linear}
hf_overrides.rope_scaling.factor: 2
router:
  decode: [a:1]
decoder:
  grpc-port: 9201
  max-model-len: 2048
"""


def read(line):
    return parse(shlex.split(line), {})


def complaint_of(capsys, line):
    with pytest.raises(SystemExit):
        read(line)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-tp 8 -ep --swap-space 16 --seed 42 --distributed-executor-backend mp --no-enable-chunked-prefill",
         "-tp 8 -ep"),
        ("--enable-reasoning --reasoning-parser deepseek_r1 -pp 1 --task generate --no-enforce-eager", ""),
        ("-O3 -O.level=3 -cc.pass_config.fuse true --cudagraph-capture-sizes 1 2 4 --max_num_seqs 9",
         "--max-num-seqs 9"),
        ("""--kv-transfer-config '{"kv_connector": "X", "kv_role": "kv_both"}' --no-enable-sleep-mode""", ""),
        ("--structured-outputs-config.backend xgrammar --max-logprobs -1 --api-server-count=4 -q fp8",
         "--quantization fp8"),
        ("--speculative_config.method ngram --speculative-config.num_speculative_tokens=3",
         """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'"""),
        ("""-sc '{"method": "ngram"}' --spec-tokens 2""",
         """--speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'"""),
        ("--hf-overrides.a.b_c=1.5 --hf-overrides.a.d x=y --hf-overrides.e+ f,g --hf-overrides.h -1",
         """--hf-overrides '{"a": {"b_c": 1.5, "d": "x=y"}, "e": ["f", "g"], "h": -1}'"""),
    ],
)  # fmt: skip
def test_a_line_of_vllm_means_what_ours_does(theirs, ours):
    expected = NodeConfig.from_arguments(read(f"serve m {ours}"))
    assert NodeConfig.from_arguments(read(f"serve m {theirs}")) == expected
    assert NodeConfig.from_arguments(read(f"serve {theirs} --model m")) == expected
    assert NodeConfig.from_arguments(parse(["decoder", *expected.to_argv()], {})) == expected


@pytest.mark.parametrize("limit", [".image 2", """ '{"image": 2, "video": 0}'""", " image=2,audio=0"])
def test_every_form_of_the_limit_on_images(limit):
    assert read(f"serve m --limit-mm-per-prompt{limit}").limit_mm_per_prompt == 2


@pytest.mark.parametrize("size", [".max_pixels 9", ".size.longest_edge 9", """ '{"max_pixels": 9}'"""])
def test_every_form_of_the_limit_on_an_images_size(size):
    assert read(f"serve m --mm-processor-kwargs{size}").mm_processor_kwargs == (None, 9)


def test_one_note_names_the_flags_without_effect(caplog):
    with caplog.at_level(logging.INFO, "kvbaton"):
        log_needless(read("decoder --swap-space 4 m --trust-remote-code -O2 --seed 1"))
        log_needless(read("decoder m"))
    assert caplog.messages == [
        "these have no effect here: --trust-remote-code, --swap-space, --compilation-config, --seed"
    ]


def test_all_problems_are_reported_at_once(capsys, tmp_path):
    (path := tmp_path / "c.yaml").write_text("modle: m\ncpu_offload_gb: 8\nrouter:\n  polcy: a\n")
    flags = "--swap-spce 4 --max_num_seq=3 --gpu-mem-frac 0.5 -pp 2 --policy a --dtype.a 1 --headless"
    lines = complaint_of(capsys, f"decoder {flags} --config {path}").splitlines()
    wanted = [
        "10 problems",
        "--cpu-offload-gb is not supported: the weights must fit",
        "--pipeline-parallel-size is not supported: ranks are split only by",
        "--headless is not supported: a node spans hosts with --nnodes",
        "line 1: kvbaton decoder has no setting 'modle'; the nearest is model",
        "line 4: kvbaton decoder has no setting 'polcy'; did you mean policy?",
        "'--swap-spce'; did you mean --swap-space?",
        "'--max_num_seq'; did you mean --max-num-seqs?",
        "'--gpu-mem-frac'; the nearest is --",
        "'--policy'; it belongs to another",
        "'--dtype.a'; --dtype takes no JSON",
    ]
    assert [part for part, line in zip(wanted, lines, strict=True) if part not in line] == []


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--kv-transfer-config.kv_role kv_producer", "run `kvbaton prefiller` for a kv_producer"),
        ("--structured-outputs-config.reasoning_parser qwen3", "use --reasoning-parser"),
        ("--tokenizer-mode mistral", "only a tokenizer.json"),
        ("--logprobs-mode raw", "invalid choice"),
        ("--swap-space --port 1", "--swap-space needs a value"),
        ("--hf-overrides '[1]'", "must be a JSON object"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "hf-overrides.a.b names no key"),
        ("--allowed-origins '[1]'", "must be a list"),
    ],
)
def test_a_value_that_matters_is_refused(capsys, flags, complaint):
    assert complaint in complaint_of(capsys, f"serve m {flags}")


def test_the_tables_name_no_flag_wrongly():
    ours = daemon_settings()
    assert LACKING.keys() & ours == {"seed", "weights-folder"}
    assert {name[2:].partition(".")[0] for name in SPELLINGS.values()} <= ours | LACKING.keys()


def test_one_file_serves_every_daemon(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(CLUSTER)
    found = {name: read(f"{name} --config {path}") for name in ("router", "prefiller", "decoder", "serve")}
    ports = [(each.port, each.grpc_port) for each in found.values()]
    assert ports == [(8001, 8002), (8100, 9100), (8200, 9201), (8001, 8002)]
    assert [found[name].max_model_len for name in ("prefiller", "decoder", "serve")] == [4096, 2048, 4096]
    for each in found.values():
        assert json.loads(each.hf_overrides) == {"rope_scaling": {"rope_type": "linear", "factor": 2}}
    assert (found["router"].decode, found["router"].allowed_origins) == (["a:1"], ["https://a.example"])
    assert found["serve"].needless == ["--swap-space", "the section decoder"]
    assert read(f"doctor --cluster --config {path}").decode == ["a:1"]


def test_a_file_for_one_node_sets_its_ports(tmp_path):
    (path := tmp_path / "node.yaml").write_text("model: m\nport: 8001\nblock-size: 8\nenable-eplb: false")
    arguments = read(f"decoder --config {path}")
    assert (arguments.port, arguments.needless) == (8001, [])


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (
            "prefiller: &both {block-size: 8, port: 1}\ndecoder: {<<: *both, port: 2}",
            "--block-size 8 --port 2",
        ),
        ("hf-overrides.a: 1\ndecoder: {hf-overrides: {a: 2}}", "--hf-overrides.a 2"),
        ("hf-overrides: {a: 1}\ndecoder: {hf-overrides.b: 2}", "--hf-overrides.a 1 --hf-overrides.b 2"),
        ("shutdown_timeout: 5\nspec-method: ngram", "--drain-timeout 5 --speculative-config.method ngram"),
    ],
)
def test_a_file_means_what_these_flags_do(tmp_path, text, flags):
    (path := tmp_path / "cluster.yaml").write_text(text)
    assert vars(read(f"decoder m --config {path}")) | {"config": None} == vars(read(f"decoder m {flags}"))


def test_the_clusters_file_also_serves_its_clients(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(f"{CLUSTER}api-key: [one, two]\nno-enable-eplb: true")
    assert read(f"run-batch -i in -o out --url a:1 --config {path}").api_key == "one"
    assert read(f"doctor --cluster --config {path}").decode == ["a:1"]
