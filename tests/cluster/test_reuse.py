"""KV that real processes keep, report, pull and move, with nodes that are split differently."""

import contextlib
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.client import Client
from tests.cluster.fragile import ENVIRONMENT, Answer, FragileCluster, Node
from tests.cluster.test_failures import REQUESTS, streams_under_way
from tests.support.checkpoints import random_prompt
from tests.support.cluster import Cluster, Process, wait_until
from tests.support.oracle import Oracle

NGRAM = '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}'
FLAGS = ("--min-remote-prefill", 0, "--max-num-seqs", 16, "--num-blocks", 128, "--speculative-config", NGRAM)
OPTIONS = {"prefiller": "--prefill", "decoder": "--decode"}
BOUNDED = ("gpt_oss", "qwen3_5_text")
ADMIN = {"Authorization": "Bearer key"}


def route(model, nodes):
    addresses = [word for node in nodes for word in (OPTIONS[node.role], node.address)]
    return Process(
        "router", model, *addresses, "--drain-timeout", 0, "--admin-key", "key", environment=ENVIRONMENT
    )


@pytest.fixture(
    scope="module", params=["qwen3", *(pytest.param(each, marks=pytest.mark.long) for each in BOUNDED)]
)
def model(request, tiny):
    return tiny(request.param, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def cluster(model):
    """A prefiller of two ranks with a host tier, and decoders of one rank and of two."""
    kinds = [("prefiller", 2, "--kv-offloading-size", 0.02), ("decoder", 1), ("decoder", 2)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        nodes = list(pool.map(lambda kind: Node(kind[0], model, 0, *FLAGS, "-tp", *kind[1:]), kinds))
        for node in nodes:
            stack.callback(node.close)
        router = stack.enter_context(route(model, nodes))
        client = stack.enter_context(Client(router.grpc))
        yield FragileCluster(router, nodes[:1], nodes[1:], client).wait_until_whole()


@pytest.fixture(scope="module")
def references(cluster, model):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        answers = pool.map(lambda each: Answer().read(cluster.grpc.generate(each[0], **each[1])), REQUESTS)
    return [answer.check(Oracle(model), *request) for answer, request in zip(answers, REQUESTS, strict=True)]


def has_state(model):
    return "qwen3_5" in model.name


def most_again(model):
    """Of the tokens that the cluster has seen before, how many a prompt may compute."""
    return 66 if has_state(model) else 16


def computed(cluster):
    return cluster.metric(None, "prompt_tokens_total")


def set_role(cluster, node, role):
    body = {"address": node.address, "role": role}
    assert cluster.client.post("/v1/cluster/role", json=body, headers=ADMIN).is_success


def test_a_prompt_that_no_node_has_is_not_pulled(cluster):
    misses, before = cluster.metric(None, "kv_pull_misses_total"), computed(cluster)
    for seed in range(40, 45):
        cluster.complete(random_prompt(600, seed), max_tokens=1)
    assert cluster.metric(None, "kv_pull_misses_total") == misses
    assert computed(cluster) - before == 5 * 600


def test_ten_turns_compute_only_their_new_tokens_and_a_page_even_when_the_decoder_changes(cluster, model):
    chat = []
    for turn in range(10):
        chat += (new := random_prompt(60, turn))
        before = computed(cluster)
        if turn % 3 == 2:  # The last answer is then on a node that takes no part in this turn.
            set_role(cluster, away := cluster.decoders[turn % 2], "prefiller")
        tokens, logprobs = cluster.complete(chat, max_tokens=100)
        if turn % 3 == 2:
            set_role(cluster, away, "decoder")
        assert computed(cluster) - before <= len(new) + most_again(model)
        chat += tokens
    Oracle(model).check(chat[:-100], tokens, logprobs)
    cluster.wait_until_clean()


def test_a_new_router_finds_what_only_a_hosts_memory_has(cluster, model):
    prompt = random_prompt(600)
    cluster.complete(prompt, max_tokens=1)
    for seed in range(1, 9):
        cluster.complete(random_prompt(600, seed), max_tokens=1)
    before, hits = computed(cluster), cluster.metric("prefiller", "prefix_cache_host_hits_total")
    set_role(cluster, cluster.decoders[0], "prefiller")
    try:
        with route(model, cluster.prefillers + cluster.decoders) as router:
            other = Cluster(router).wait_until_ready(3)
            Oracle(model).check(prompt, *other.complete(prompt))
    finally:
        set_role(cluster, cluster.decoders[0], "decoder")
    assert computed(cluster) - before <= most_again(model)
    assert cluster.metric("prefiller", "prefix_cache_host_hits_total") > hits


def test_a_stream_that_moves_computes_only_its_newest_tokens(cluster, model):
    first, second = cluster.decoders
    prompt = random_prompt(700, 30)
    options = {"max_tokens": 500, "temperature": 1, "seed": 0, "ignore_eos": True, "logprobs": 0}
    moves = cluster.metric("router", "request_move_total")
    set_role(cluster, second, "prefiller")
    stream = cluster.grpc.generate(prompt, **options)
    answer = Answer().read(itertools.islice(stream, 40))
    with first.holding("crawl"):
        before = computed(cluster)
        set_role(cluster, second, "decoder")
        set_role(cluster, first, "prefiller")
        wait_until(lambda: cluster.metric("router", "request_move_total") > moves, seconds=20)
    answer.read(stream).check(Oracle(model), prompt, options)
    assert computed(cluster) - before < 150
    set_role(cluster, first, "decoder")
    cluster.wait_until_clean()


@pytest.mark.parametrize("cause", ["role", "drain"])
def test_streams_move_with_their_kv(cluster, model, references, cause):
    if has_state(model):
        pytest.skip("streams this young have no snapshot")
    leaving, staying = cluster.decoders if cause == "role" else reversed(cluster.decoders)
    assert cluster.client.post("/reset_prefix_cache", headers=ADMIN).is_success
    moves = cluster.metric("router", "request_move_total")
    with streams_under_way(cluster, references):
        num_requests = cluster.status(leaving)["load"]["sequences"]
        resumes = cluster.metric("router", "request_resume_total")
        if cause == "role":
            set_role(cluster, leaving, "prefiller")
        else:
            leaving.signal(signal.SIGTERM)
        wait_until(lambda: not cluster.status(leaving).get("load", {}).get("sequences"), seconds=20)
        moved = cluster.metric("router", "request_move_total") - moves
        assert num_requests and moved == cluster.metric("router", "request_resume_total") - resumes > 0
    assert (
        "kvbaton_kv_pulled_tokens_total 0.0"
        not in cluster.client.get(cluster.status(staying)["metrics_url"]).text
    )
    if cause == "role":
        set_role(cluster, leaving, "decoder")
    else:
        assert leaving.life.process.wait(20) == 0
        leaving.kill()
        leaving.start()
    cluster.wait_until_whole().wait_until_clean()


def test_streams_that_run_short_of_pages_go_to_a_decoder_with_room(cluster, model):
    """All four have room to begin, even some seconds apart, but only three to end."""
    first, second = cluster.decoders
    prompts = [random_prompt(420, seed) for seed in range(20, 24)]
    moves = cluster.metric("router", "request_move_total")
    set_role(cluster, second, "prefiller")
    options = {"max_tokens": 140, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    with first.holding("crawl"):
        streams = [cluster.grpc.generate(prompt, **options) for prompt in prompts]
        answers = [Answer().read([next(stream)]) for stream in streams]
        set_role(cluster, second, "decoder")
        wait_until(lambda: cluster.metric("router", "request_move_total") > moves, seconds=30)
    oracle = Oracle(model)
    for prompt, answer, stream in zip(prompts, answers, streams, strict=True):
        answer.read(stream).check(oracle, prompt, options)
    assert 'request_move_total{cause="preemption"} 0.0' not in cluster.client.get("/metrics").text
    cluster.wait_until_clean()
