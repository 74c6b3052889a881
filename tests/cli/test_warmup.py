"""`kvbaton warmup` leaves nothing for a node's first start to compile."""

import json
import subprocess
import sys

import pytest

from tests.support.checkpoints import GPU_SHAPE, random_prompt
from tests.support.cluster import Cluster, Process
from tests.support.oracle import Oracle


def warm_up(folder, *flags):
    command = [sys.executable, "-m", "kvbaton", "warmup", str(folder), *flags]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def config_alone(tmp_path):
    def copy(model, **changes):
        (folder := tmp_path / "config").mkdir()
        (folder / "config.json").write_text(
            json.dumps(json.loads((model / "config.json").read_text()) | changes)
        )
        return folder

    return copy


def test_it_takes_the_flags_of_serve_and_needs_no_weights(tiny, config_alone, tmp_path):
    (config := tmp_path / "serve.yaml").write_text("port: 1\nprefillers: 0\ndevice: cpu\nnum-blocks: 32")
    result = warm_up(config_alone(tiny()), "--config", str(config), "--roles", "auto", "--swap-space", "4")
    assert not result.returncode and result.stdout.startswith("The nodes were ready after"), result.stderr
    assert "decoder INFO KV pool: 32 pages" in result.stderr and "prefiller" not in result.stderr


def test_it_fails_as_the_node_would(tiny, config_alone):
    result = warm_up(config_alone(tiny(), architectures=["Other"], model_type="other"))
    assert result.returncode == 1 and "other" in result.stderr.lower() and not result.stdout


@pytest.mark.gpu
def test_a_cluster_with_the_same_flags_then_compiles_no_kernel(tiny, config_alone, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "triton"))
    model, flags = tiny(**GPU_SHAPE), ("--device", "cuda", "--num-blocks", "512", "--max-num-seqs", "4")
    assert not warm_up(config_alone(model), *flags).returncode
    compiled = set(cache.rglob("*.cubin"))
    with Process("serve", model, *flags) as serve:
        prompts = [random_prompt(length) for length in (3, 70, 300)]
        Cluster(serve).wait_until_ready(2).check(Oracle(model), prompts, bf16=True)
    assert compiled and set(cache.rglob("*.cubin")) == compiled
