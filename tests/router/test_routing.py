"""The policies alone, on a replayed trace, and in a router."""

import json
import random

import pytest

from kvbaton.client import Client
from kvbaton.router.routing.placement import place
from kvbaton.router.routing.policy import NodeLoad, Policy
from kvbaton.router.routing.prefixes import CacheEstimate, HashedPrompt
from kvbaton.wire.v1.node_pb2 import LoadReport
from scripts import bench_routing
from tests.router.fakes import FakeNode, RouterProcess, eventually, tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def text(seed, length):
    return random.Random(seed).choices(range(5, 250), k=length)


@pytest.mark.parametrize("shared", [0, 15, 16, 100, 700, 5000, 99_999])
def test_an_estimate_finds_nearly_all_of_a_shared_prefix_and_never_more(shared):
    cache, first = CacheEstimate(10**6), text(0, 100_000)
    cache.add(HashedPrompt(first))
    second = first[:shared] + [1] * 600
    assert shared - max(16, min(512, shared // 16)) <= cache.match(HashedPrompt(second)) <= shared
    assert cache.match(HashedPrompt(second, b"salt")) == 0


def test_an_estimate_forgets_the_ends_of_the_least_recently_used_prompts():
    cache, (a, b, c) = CacheEstimate(400), (HashedPrompt(text(seed, 161)) for seed in range(3))
    for prompt in (a, b, a, c):
        cache.add(prompt)
    assert [cache.match(prompt) for prompt in (a, b, c)] == [160, 80, 160]


def test_a_prompt_is_not_hashed_without_a_cache():
    prompt = HashedPrompt(text(0, 100))
    Policy().decoder([NodeLoad(), NodeLoad()], prompt)
    Policy(has_state=True).decoder([NodeLoad(), NodeLoad()], prompt)
    Policy("least-load").decoder([NodeLoad(1000), NodeLoad(1000)], prompt)
    assert "blocks" not in vars(prompt)


@pytest.mark.parametrize(
    ("name", "turns"), [("cache-aware", [1, 1, 1]), ("least-load", [1, 2, 1]), ("round-robin", [0, 1, 2])]
)
def test_each_policy_weighs_what_its_name_says(name, turns):
    policy, nodes = Policy(name), [NodeLoad(1000) for _ in range(3)]
    nodes[0].load = 1
    assert [nodes.index(policy.decoder(nodes, HashedPrompt(text(0, 100)))[0]) for _ in turns] == turns


def test_a_popular_prefix_spreads_over_the_decoders_and_never_waits_for_room():
    policy, nodes, prompt = Policy(), [NodeLoad(10**5) for _ in range(8)], HashedPrompt(text(0, 9000))
    for _ in range(64):
        policy.decoder(nodes, prompt)[0].load += 1
    assert max(node.load for node in nodes) <= 10
    nodes = [NodeLoad(10**5, max_num_seqs=1) for _ in range(2)]
    policy.decoder(nodes, prompt)[0].load += 1
    assert policy.decoder(nodes, prompt)[0] is nodes[1]


def test_a_prefiller_is_charged_for_what_it_lacks_and_left_when_its_queue_is_long():
    policy, nodes, first = Policy(), [NodeLoad(10**5), NodeLoad(10**5)], text(0, 1025)

    def charged(tokens):
        placement = place(policy, NodeLoad(), 0, nodes, HashedPrompt(tokens), is_fixed=True)
        return placement.prefiller, placement.prefiller.prompts[placement]

    assert charged(first) == (nodes[0], 1025)
    assert charged(first + [1] * 99) == (nodes[0], 100)
    nodes[0].take_report(LoadReport(backlog_tokens=20_000))  # From other routers.
    assert charged(first) == (nodes[1], 1025)


def test_cache_aware_routing_comes_close_to_one_pooled_cache_on_conversations(tmp_path):
    draw, chats, rows = random.Random(0), [], []
    for turn in range(600):
        if draw.random() < 0.3 or not chats:
            chats.append([0])
        chat = draw.choice(chats[-30:])
        chat += range(10 * turn + 1, 10 * turn + draw.randint(2, 8))
        rows.append(json.dumps({"timestamp": 200 * turn, "input_length": 512 * len(chat), "hash_ids": chat}))
    (path := tmp_path / "trace.jsonl").write_text("\n".join(rows))
    [replays] = bench_routing.compare(bench_routing.read(path), 4, [60_000], 10_000).values()
    pooled = replays["pooled"].hit_rate
    assert replays["cache-aware"].hit_rate > 0.9 * pooled > 0.4
    assert replays["cache-aware"].imbalance < 1.25
    assert replays["least-load"].hit_rate < 0.7 * pooled


def test_a_second_turn_follows_the_first_unless_its_salt_differs_or_the_node_restarted(model, own):
    cache = {"caches_prefixes": True, "page_size": 16, "pages_total": 100}
    decoders = [own(FakeNode(model, **cache)) for _ in range(2)]
    prefillers = [own(FakeNode(model, "prefiller", fabric_address=name, **cache)) for name in "ab"]
    flags = ["--decode", *(n.address for n in decoders), "--prefill", *(n.address for n in prefillers)]
    router = own(RouterProcess(model, *flags, "--policy", "cache_aware")).wait_until_ready()

    def route(length, **body):
        router.complete(prompt=text(0, length), **body).raise_for_status()
        [where] = [(i, node.submits.pop().prefiller) for i, node in enumerate(decoders) if node.submits]
        return where

    assert [route(100), route(200), route(300)] == [(0, "a")] * 3
    assert [route(300, cache_salt="x"), route(300, cache_salt="x"), route(300)] == [
        (1, "b"),
        (1, "b"),
        (0, "a"),
    ]
    decoders[0].info.pid += 1
    router.wait_until_ready()
    assert route(300) == (1, "a")


def test_cached_tokens_are_reported_once_a_prompt_and_a_resume_does_not_change_them(router, decoder, client):
    def script(submit):
        if submit.output:
            sent = tokens(submit, [9])
        else:
            sent = [
                t for i in range(submit.sampling.n or 1) for t in tokens(submit, [9], sample=i, finish=end)
            ]
        for token in sent:
            token.cached_tokens = 99 if submit.output else 16
        return sent

    decoder.script, end = script, 2
    usage = client.completions.create(
        model="tiny", prompt=[[5] * 20] * 2, n=3, extra_body={"cache_salt": "é"}
    ).usage
    assert (usage.prompt_tokens_details.cached_tokens, decoder.submits[0].sampling.cache_salt) == (32, "é")
    end = None
    with Client(router.grpc_address) as grpc_client:
        next(stream := grpc_client.generate([5] * 20, cache_salt="s"))
        decoder.hang_up()
        assert list(stream)[-1].usage.cached_tokens == 16
    first, resumed = decoder.submits[-2:]
    assert (resumed.sampling.cache_salt, resumed.request_id) == ("s", first.request_id)
    eventually(lambda: router.states() == ["ready"])


@pytest.mark.parametrize(("given", "kept"), [("trace-7/a", True), ('a "b"', False), ("x" * 129, False)])
def test_a_sane_request_id_reaches_the_decoder_and_comes_back(router, decoder, given, kept):
    headers = {"X-Request-Id": given}
    response = router.http.post("/v1/completions", json={"prompt": [5]}, headers=headers)
    name = response.headers["X-Request-Id"]
    assert (name == given, decoder.submits[0].request_id, response.json()["id"]) == (
        kept,
        name,
        f"cmpl-{name}",
    )
    refusal = router.http.post("/v1/completions", json={}, headers=headers)
    assert (refusal.headers["X-Request-Id"] == given) == kept
