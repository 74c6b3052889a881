"""Flags from the command line, the environment and a config file, in that order."""

import json
from argparse import Namespace

import pytest

from kvbaton.cli.main import COMMANDS, parse
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.daemon.child import SETTLED_VARIABLE

CONFIG = """# A router.
model: org/model
decode: [a:1, b:2]
prefill:
  - "[::1]:3"
port: 8001
served_model_name: 1.10
policy: least_load
queue-timeout: 1e1
enable-log-requests: true
grpc-port:
default-chat-template-kwargs: {enable_thinking: false, who: é}
"""
FLAGS = (
    "router org/model --decode a:1 b:2 --prefill [::1]:3 --port 8001 --served-model-name 1.10 "
    "--policy least-load --queue-timeout 10 --enable-log-requests "
    '--default-chat-template-kwargs {"enable_thinking":false,"who":"é"}'
)


@pytest.fixture
def settings(tmp_path):
    def settings(command, config=None, **variables):
        environment = {f"KVBATON_{name.upper()}": value for name, value in variables.items()}
        if config is not None:
            (path := tmp_path / "config.yaml").write_bytes(
                config.encode() if isinstance(config, str) else config
            )
            command += f" --config {path}"
        return vars(parse(command.split(), environment)) | {"config": None}

    return settings


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        CONFIG.replace("\n", "\r\n"),
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        f"---\n{CONFIG}...\n",
    ],
)
def test_a_file_gives_what_its_flags_would(settings, config):
    assert settings("router", config) == settings(FLAGS)


def test_the_command_line_beats_the_environment_which_beats_the_file(settings):
    given = settings(
        "router --pol round-robin other --decode c:3",
        CONFIG,
        port="9",
        policy="bad",
        prefill="x:1, y:2",
        host="",
    )
    assert (given["model"], given["decode"], given["policy"]) == ("other", ["c:3"], "round-robin")
    assert (given["port"], given["prefill"], given["host"]) == (9, ["x:1", "y:2"], "127.0.0.1")
    assert not settings("router", CONFIG, enable_log_requests="0")["enable_log_requests"]


def test_the_environment_can_name_the_file_and_the_model(settings, tmp_path):
    (tmp_path / "node.json").write_text(json.dumps({"max-num-seqs": 3, "enforce-eager": True}, indent="\t"))
    assert vars(parse(["decoder"], {"KVBATON_CONFIG": str(tmp_path / "node.json"), "KVBATON_MODEL": "m"})) | {
        "config": None
    } == settings("decoder m --max-num-seqs 3 --enforce-eager")


def test_switches_and_json(settings):
    off = settings("decoder m --no-enable-prefix-caching")
    assert settings("decoder m", "enable-prefix-caching: no") == off != settings("decoder m", "")
    assert settings("decoder m", "no-enable-prefix-caching: true") == off
    assert settings("decoder m", "enable-prefix-caching: true", enable_prefix_caching="False") == off
    speculating = settings('serve m --speculative-config {"method":"ngram","num_speculative_tokens":2}')
    found = settings("serve m", "speculative-config:\n  method: ngram\n  num_speculative_tokens: 2")
    assert str(found["speculative_config"]).replace(" ", "") == str(
        speculating["speculative_config"]
    ).replace(" ", "")
    assert not settings("doctor --connect there", listen="true")["listen"]


def test_a_command_line_of_vllm_runs_as_it_is(settings):
    theirs = settings(
        "serve --served_model_name a_b --model=org/a_model -tp 2 -dp 3 -ep --max_model_len=32K "
        "--max-num-batched-tokens 1.5k --num-gpu-blocks-override 9 --trust-remote-code",
        "enable_chunked_prefill: true",
    )
    ours = settings(
        "serve org/a_model --served-model-name a_b --tensor-parallel-size 2 --data-parallel-size 3 "
        "--enable-expert-parallel --max-model-len 32768 --max-num-batched-tokens 1500 --num-blocks 9"
    )
    assert NodeConfig.from_arguments(Namespace(**theirs)) == NodeConfig.from_arguments(Namespace(**ours))
    assert theirs["served_model_name"] == ["a_b"]
    assert settings("decoder --model m --max-model-len -1", "max-model-len: 5") == settings("decoder m")
    assert settings("bench serve --model m")["model"] == "m"
    assert parse(["chat", "-q", "--a_b means what?"], {}).quick == "--a_b means what?"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--quantization bitsandbytes", "must be one of fp8, "),
        ("--max-num-seqss=3", "there is no flag '--max-num-seqss'; did you mean --max-num-seqs?"),
        ("--enforce-eager true", "'true' follows no flag"),
        ("--max-model-len 1.5", "must be a positive integer"),
        ("--block-size 1000000000", "--block-size can be 65536 at most"),
        ("-tp 1000000000", "--tensor-parallel-size can be 1024 at most"),
        ("--decoders 1000000000000", "--decoders can be 1024 at most"),
    ],
)
def test_a_bad_flag_is_named(capsys, flags, complaint):
    with pytest.raises((SystemExit, StartupError)) as raised:
        arguments = parse(["serve", "m", *flags.split()], {})
        arguments.run(arguments)
    assert complaint in capsys.readouterr().err + str(raised.value)


def test_variables_that_are_meant_for_others_are_passed_over(settings):
    assert settings("decoder m", port="tcp://127.0.0.1:8000", decode="a:1")["port"] == 8200
    assert parse(["decoder", "m"], {"KVBATON_BLOCK_SIZE": "4", SETTLED_VARIABLE: "1"}).block_size == 16
    assert settings("chat", api_key="a,1 b")["api_key"] == "a,1"
    assert settings("serve m", api_key="a,1 b")["api_key"] == ["a,1", "b"]
    assert settings("serve m", api_key="{a b")["api_key"] == ["{a", "b"]


@pytest.mark.parametrize(
    ("config", "variables", "complaint"),
    [
        (
            "port: 1\nmax-num-seq: 3",
            {},
            "line 2: kvbaton serve has no setting 'max-num-seq'; did you mean max-num-seqs?",
        ),
        ("port: many", {}, "line 1: port: must be a port"),
        ("port: [1, 2]", {}, "takes one value"),
        ("block_size: 1\nblock-size: 2", {}, "line 2: 'block-size' is set twice"),
        ("dtype: int4", {}, "must be one of auto, "),
        ("enforce-eager: maybe", {}, "must be true or false"),
        ("- port", {}, "must hold a `flag: value`"),
        ("port: [1", {}, "not valid YAML"),
        ("port: {a: !!python/name:os.getcwd ''}", {}, "not valid YAML"),
        ("port: &a {b: *a}", {}, "not valid YAML"),
        (b"host: \xe9\n", {}, "not UTF-8"),
        pytest.param("#" * 2_000_000, {}, "over the limit", id="large"),
        (None, {"gpu_memory_utilization": "most"}, "$KVBATON_GPU_MEMORY_UTILIZATION"),
    ],
)
def test_a_bad_setting_is_named_with_its_place(settings, capsys, config, variables, complaint):
    with pytest.raises(SystemExit):
        settings("serve m", config, **variables)
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_that_shows_no_key(capsys, command):
    with pytest.raises(SystemExit):
        parse([*command.split(), "--help"], {"KVBATON_API_KEY": "hunter2"})
    shown = capsys.readouterr().out
    assert "--config FILE" in shown and "hunter2" not in shown
