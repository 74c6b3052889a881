"""Nodes of several ranks over NCCL and in CUDA graphs, against transformers. One GPU is enough for all."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.cluster.test_parallel import EP, FLAGS, PROMPTS, check, workers_of
from tests.support.adapters import save_kinds
from tests.support.checkpoints import GPU_SHAPE, GPU_SHAPES
from tests.support.cluster import Cluster, Process, wait_until
from tests.support.drafts import FEW, Eagle, Mtp, speculative_config
from tests.support.oracle import BF16_TOLERANCE, FP8_TOLERANCE

pytestmark = pytest.mark.gpu
ON_GPU = ("--device", "cuda", *FLAGS)
# Rounding can flip a near-tie between experts, and the answer with it, unless a token takes all of them.
QWEN = GPU_SHAPES["qwen3_moe"] | {"num_experts": 4, "num_experts_per_tok": 4}
DEEPSEEK = GPU_SHAPES["deepseek_v3"] | {"n_routed_experts": 4, "n_group": 2, "num_experts_per_tok": 4}


@contextmanager
def serving(model, *flags):
    with Process("serve", model, *ON_GPU, "--verify-kv", *flags) as serve:
        cluster = Cluster(serve).wait_until_ready(2)
        family = psutil.Process(serve.process.pid).children(recursive=True)
        yield cluster
        assert cluster.metric("decoder", "kv_transfer_failures_total") == 0
        assert_nccl_and_graphs(cluster)
    assert not psutil.wait_procs(family, 5)[1]


def assert_nccl_and_graphs(cluster):
    [decoder] = cluster.nodes("decoder")
    assert 'bytes_per_second{backend="nccl",transports="' in (
        page := cluster.client.get(decoder["metrics_url"]).text
    )
    assert 'transports=""' not in page
    assert cluster.metric("decoder", "graph_steps_total") > 0.8 * cluster.metric("decoder", "steps_total")


@pytest.mark.parametrize(
    ("family", "fp8", "split"),
    [
        ("qwen3_moe", False, ("--tensor-parallel-size", 2)),
        ("deepseek_v3", False, ("--prefill-tp", 2, "--decode-dp", 2, EP)),
        ("deepseek_v3", True, ("--prefill-dp", 2, "--decode-dp", 2, "--decode-tp", 2, EP)),
    ],
    ids=["Qwen3-MoE, TP 2 > TP 2", "DeepSeek, TP 2 + EP > DP 2 + EP", "FP8, DP 2 + EP > DP 2 x TP 2 + EP"],
)
def test_mixtures_of_experts(tiny, family, fp8, split):
    model = tiny(family, fp8=fp8, gain=0.8, **QWEN if family == "qwen3_moe" else DEEPSEEK)
    with serving(model, *split) as cluster:
        check(cluster, model, tolerance=FP8_TOLERANCE if fp8 else BF16_TOLERANCE)
        assert cluster.metric("prefiller", "all_reduce_bytes_per_second") > 0
        assert cluster.metric("prefiller", "graph_steps_total") > len(PROMPTS) / 2
        assert cluster.metric("prefiller", "expert_tokens_total") > sum(map(len, PROMPTS))


@pytest.mark.parametrize(
    ("kind", "shape", "split"),
    [(Eagle, GPU_SHAPE, ("--decode-tp", 2)), (Mtp, DEEPSEEK, ("--prefill-tp", 2, "--decode-dp", 2, EP))],
    ids=["EAGLE, TP 1 > TP 2", "MTP, TP 2 + EP > DP 2 + EP"],
)
def test_speculation(pairs, kind, shape, split):
    pair = pairs(kind, gain=1.0, **shape)
    with serving(pair.target, "--speculative-config", speculative_config(pair), *split) as cluster:
        cluster.check(pair.oracle, PROMPTS, bf16=True)
        answer = cluster.complete(PROMPTS[-1], max_tokens=60, temperature=3, seed=0, **FEW)
        pair.oracle.check(PROMPTS[-1], *answer, greedy=False, bf16=True)
        assert cluster.metric("decoder", "spec_decode_num_accepted_tokens_total") > 5


def test_adapters(tiny, tmp_path):
    model = tiny(gain=0.8, **GPU_SHAPE)
    oracles = save_kinds(tmp_path, model, spread=0.15)
    modules = [f"{name}={tmp_path / name}" for name in oracles if name]
    with serving(
        model, "--decode-tp", 2, "--served-model-name", "base", "--lora-modules", *modules
    ) as cluster:
        for name, oracle in oracles.items():
            oracle.check(PROMPTS[-2], *cluster.complete(PROMPTS[-2], model=name or "base"), bf16=True)


def test_all_reduces_in_symmetric_memory(tiny, monkeypatch):
    monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    model = tiny(gain=0.8, **GPU_SHAPE)
    with serving(model, "--decode-tp", 2, "--enable-symmetric-memory") as cluster:
        check(cluster, model, bf16=True)


@pytest.mark.parametrize("ending", ["rank 1 is killed", "rank 0 is killed", "it is stopped"])
def test_a_node_ends_whole_in_the_middle_of_a_stream(tiny, ending):
    """Whichever rank is left waits in a graph for a collective that never completes."""
    model = tiny("qwen3_moe", gain=0.8, **QWEN)
    with (
        Process("decoder", model, *ON_GPU, "--tensor-parallel-size", 2) as node,
        Process("router", model, "--decode", node.grpc) as router,
    ):
        cluster = Cluster(router).wait_until_ready()
        [rank] = workers_of(node.process)
        body = {"prompt": PROMPTS[2], "max_tokens": 400, "ignore_eos": True, "stream": True}
        with cluster.client.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            for _ in range(40):
                next(lines)
            assert_nccl_and_graphs(cluster)
            pid, number, status = {
                "rank 1 is killed": (rank.pid, signal.SIGKILL, 1),
                "rank 0 is killed": (node.process.pid, signal.SIGKILL, -signal.SIGKILL),
                "it is stopped": (node.process.pid, signal.SIGTERM, 0),
            }[ending]
            os.kill(pid, number)
            assert node.process.wait(40) == status
        wait_until(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, seconds=10)
