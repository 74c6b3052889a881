"""Real commands on models that come from a hub."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from kvbaton.cli import main
from tests.support.checkpoints import edit_json, random_prompt
from tests.support.cluster import Cluster, Process, wait_until
from tests.support.hub import serving_hub
from tests.support.oracle import Oracle


@pytest.fixture
def hub(tmp_path):
    with serving_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.mark.parametrize(
    ("file", "content", "flags", "message"),
    [
        ("config.json", {"architectures": ["MambaForCausalLM"]}, [], "unknown architecture"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, [], "hf_quant_config.json says"),
        ("other.json", {}, ["-tp", "3"], "cannot be split over 3 ranks"),
        ("other.json", {}, ["--revision", "v9"], "did not provide its revision 'v9'"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weights_download(
    tiny, hub, tmp_path, file, content, flags, message
):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / file).write_text(json.dumps(content))
    hub.publish("team/model", "main", folder)
    command = [sys.executable, "-m", "kvbaton", "decoder", "team/model", "--port=0", "--grpc-port=0", *flags]
    ended = subprocess.run(command, env=os.environ | hub.environment, capture_output=True, text=True)
    assert ended.returncode == 1 and message in ended.stderr
    assert not any(name.endswith("safetensors") for _, name in hub.downloads)


def test_a_cache_that_an_older_client_filled_serves_offline(tiny, hub, tmp_path):
    """Such a cache has the files, but no list of them."""
    hub.publish("team/model", "main", tiny())
    fetch = "from kvbaton.models.checkpoint import Checkpoint; Checkpoint('team/model').fetch_weights()"
    subprocess.run([sys.executable, "-c", fetch], env=os.environ | hub.environment, check=True)
    for listing in (tmp_path / "cache").glob("*/trees"):
        shutil.rmtree(listing)
    offline = hub.environment | {"HF_HUB_OFFLINE": "1"}
    with Process("serve", "team/model", "--prefillers", 0, "--device", "cpu", environment=offline) as serve:
        Cluster(serve).wait_until_ready().check(Oracle(tiny()), [random_prompt(20)])


def test_a_restarted_node_has_the_revision_that_the_cluster_began_with(tiny, hub, tmp_path, capfd):
    """It is also a real start, which logs its progress and the keys that it does not act on."""
    wanted, other = shutil.copytree(tiny(), tmp_path / "wanted"), tiny(seed=1)
    edit_json(
        wanted / "config.json", lambda config: config.update(dual_chunk_attention_config={"chunk_size": 8})
    )
    hub.publish("team/model", "main", other)
    commits = {
        hub.publish(name, revision, wanted)
        for name, revision in (("team/model", "v1"), ("team/draft", "main"))
    }
    draft = json.dumps({"model": "team/draft", "num_speculative_tokens": 1})
    flags = ("--revision", "v1", "--prefillers", 0, "--device", "cpu", "--speculative-config", draft)
    with Process("serve", "team/model", *flags, environment=hub.environment) as serve:
        cluster = Cluster(serve).wait_until_ready()
        hub.publish("team/model", "v1", other)
        hub.publish("team/draft", "main", other)
        [first] = cluster.nodes()
        os.kill(first["pid"], signal.SIGKILL)
        wait_until(lambda: any(node["pid"] not in (0, first["pid"]) for node in cluster.nodes()), seconds=60)
        cluster.wait_until_ready().check(Oracle(tiny()), [random_prompt(20)])
    assert {commit for commit, _ in hub.downloads} == commits
    log = capfd.readouterr().err
    assert "loading weights: layer 3 of 3" in log
    assert "config.json has 'dual_chunk_attention_config', which kvbaton does not act on: attention" in log


@pytest.mark.parametrize(
    "command",
    ["serve", "prefiller", "decoder", "router --decode a:1", "plan", "bench profile", "bench decode"],
)
def test_every_command_that_takes_a_model_takes_its_revision(command, capsys):
    with pytest.raises(SystemExit):
        main.parse([*command.split(), "--help"], {})
    assert "--revision" in capsys.readouterr().out
