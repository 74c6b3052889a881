"""Real nodes that share out prompts by their load, and that change their roles under traffic."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvbaton.wire.v1 import node_pb2, node_pb2_grpc
from tests.cluster.fragile import fragile_cluster
from tests.support.checkpoints import random_prompt
from tests.support.cluster import Process, wait_until
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
def cluster(tiny):
    flags = ("--max-num-batched-tokens", 16, "--max-num-seqs", 8, "--itl-target", 2000)
    settings = {"step_seconds": 0, "places": True, "router_flags": ("--admin-key", "boss")}
    with fragile_cluster(tiny(), *flags, prefillers=1, decoders=1, **settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny())


def computed(cluster, node):
    page = cluster.client.get(f"http://{node.life.http}/metrics").text
    return float(
        next(line for line in page.splitlines() if line.startswith("kvbaton_prompt_tokens_total")).split()[1]
    )


def test_an_idle_prefiller_gets_a_prompt_and_a_slow_one_is_passed_by(cluster, oracle):
    [prefiller], [decoder] = cluster.prefillers, cluster.decoders
    with ThreadPoolExecutor(1) as pool, prefiller.holding("crawl"):
        long = pool.submit(cluster.complete, random_prompt(450))
        wait_until(lambda: computed(cluster, prefiller) > 48, seconds=30)
        cluster.complete(random_prompt(40, 1), max_tokens=1)  # The decoder learns its own pace.
        cluster.nodes()
        before = computed(cluster, decoder)
        with prefiller.holding("step"):
            oracle.check(random_prompt(100, 2), *cluster.complete(random_prompt(100, 2)))
        assert computed(cluster, decoder) - before == 100 and not long.done()
    oracle.check(random_prompt(450), *long.result())
    assert (
        cluster.metric("decoder", "prompt_placements_total")
        == 3
        == 2 + cluster.metric("decoder", "kv_wait_seconds_count")
    )


def test_two_nodes_trade_roles_under_traffic_and_no_stream_notices(cluster, oracle):
    def set_role(node, role):
        body, key = {"address": node.address, "role": role}, {"Authorization": "Bearer boss"}
        assert cluster.client.post("/v1/cluster/role", json=body, headers=key).json()["role"] == role

    def wait_for_tokens(count):
        wanted = cluster.metric("decoder", "generation_tokens_total") + count
        wait_until(lambda: cluster.metric("decoder", "generation_tokens_total") > wanted, seconds=60)

    def use(client):
        answers = []
        while not over.is_set():
            prompt = random_prompt(70 + client, 100 * client + len(answers))
            answers.append((prompt, *cluster.complete(prompt)))
        return answers

    (first, second), over = (*cluster.prefillers, *cluster.decoders), threading.Event()
    pids = [node["pid"] for node in cluster.nodes()]
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(use, client) for client in range(3)]
        try:
            for decoder, prefiller in [(first, second), (second, first)] * 2:
                set_role(decoder, "decoder")
                set_role(prefiller, "prefiller")
                wait_for_tokens(30)
        finally:
            over.set()
    for answer in (answer for client in clients for answer in client.result()):
        oracle.check(*answer)
    cluster.wait_until_clean()
    assert [node["pid"] for node in cluster.nodes()] == pids
    assert cluster.metric("router", "request_resume_total") == cluster.metric("router", "request_move_total")


def test_a_node_without_a_secret_refuses_to_change_its_role(tiny):
    with Process("decoder", tiny(), "--device", "cpu") as node, grpc.insecure_channel(node.grpc) as channel:
        with pytest.raises(grpc.RpcError, match="only with KVBATON_CLUSTER_SECRET"):
            node_pb2_grpc.NodeAdminStub(channel).SetRole(node_pb2.SetRoleRequest(role="prefiller"))
        assert node_pb2_grpc.NodeStub(channel).Describe(node_pb2.DescribeRequest()).current_role == "decoder"
