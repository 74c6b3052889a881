"""Where a prompt is prefilled, and when a node should change its role."""

import pytest

from kvbaton.router.routing.placement import place
from kvbaton.router.routing.policy import NodeLoad, Policy
from kvbaton.router.routing.prefixes import HashedPrompt
from kvbaton.router.routing.roles import SETTLE_SECONDS, RoleBalancer
from kvbaton.wire.v1.node_pb2 import LoadReport
from tests.router.fakes import FakeNode, RouterProcess, eventually
from tests.router.test_routing import text

IDLE = {"step_tokens": 8192, "token_seconds": 25e-6, "role_seconds": 99}
DECODING = IDLE | {"step_tokens": 300, "token_seconds": 50e-6, "step_overhead": 0.3}


def node(**report):
    made = NodeLoad(10**6)
    made.take_report(LoadReport(**report))
    return made


@pytest.mark.parametrize(
    ("length", "decoder", "prefiller", "cached", "expected"),
    [
        (100, IDLE, IDLE, 0, "prefiller"),
        (9000, IDLE, IDLE, 0, "prefiller"),
        (9000, {}, {}, 0, "prefiller"),
        (100, DECODING, IDLE | {"backlog_tokens": 10**6}, 0, "decoder"),
        (100, DECODING | {"token_seconds": 0.015}, IDLE | {"backlog_tokens": 10**6}, 0, "prefiller"),
        (100, DECODING, {"backlog_tokens": 10**6, "step_tokens": 8192}, 0, "decoder"),
        (9000, DECODING, IDLE | {"backlog_tokens": 2000}, 0, "prefiller"),
        (9000, DECODING, IDLE | {"link_token_seconds": 150e-6}, 0, "decoder"),
        (9000, DECODING, IDLE | {"token_seconds": 1}, 0, "prefiller"),  # It was timed long ago.
        (9000, DECODING, IDLE | {"token_seconds": 1, "backlog_tokens": 1}, 0, "decoder"),
        (9000, DECODING, IDLE, 8192, "prefiller"),
        (60_000, IDLE, IDLE | {"backlog_tokens": 10**6, "step_tokens": 512}, 32_768, "shared"),
    ],
)
def test_a_prompt_goes_where_its_first_token_is_soonest(length, decoder, prefiller, cached, expected):
    tokens, decoder, prefiller = text(0, length), node(**decoder), node(**prefiller)
    prefiller.cache.add(HashedPrompt(tokens[: cached + 1]))
    placement = place(Policy(), decoder, 0, [prefiller], HashedPrompt(tokens), is_fixed=False)
    assert (placement.kind, placement.head) == (expected, cached if expected == "shared" else 0)
    charged = prefiller if expected == "prefiller" else decoder
    assert charged.prompts == {placement: length - cached}
    placement.release()
    assert not decoder.prompts and not prefiller.prompts
    assert place(Policy(), decoder, 0, [prefiller], HashedPrompt(tokens), is_fixed=True).kind == "prefiller"


@pytest.mark.parametrize("has_prefiller", [True, False])
@pytest.mark.parametrize(("on_decoder", "on_bystander"), [(0, 0), (0, 8192), (4096, 8192), (8192, 4096)])
def test_the_holder_is_the_node_that_had_most_before_the_prompt_came(has_prefiller, on_decoder, on_bystander):
    tokens, policy = text(0, 9000), Policy()
    decoder, prefiller, bystander = nodes = [node(**IDLE) for _ in range(3)]
    decoder.cache.add(HashedPrompt(tokens[: on_decoder + 1]))
    bystander.cache.add(HashedPrompt(tokens[: on_bystander + 1]))
    prompt = HashedPrompt(tokens)
    _, held = policy.decoder([decoder], prompt)
    prefillers = [prefiller] if has_prefiller else []
    placement = place(policy, decoder, held, prefillers, prompt, is_fixed=True, holders=nodes)
    if on_bystander > on_decoder:
        expected = (bystander, on_bystander)
    else:
        expected = (decoder, on_decoder) if on_decoder and has_prefiller else (None, 0)
    assert (placement.holder, placement.holder_tokens) == expected
    charged = prefiller if has_prefiller else decoder
    assert charged.prompts == {placement: 9000 - max(on_decoder, on_bystander)}


@pytest.mark.parametrize(
    ("prefiller", "decoder", "expected"),
    [
        ({}, {}, None),
        ({"backlog_tokens": 9000}, {"backlog_tokens": 9000, "fullness": 0.2}, "decoder"),
        ({"backlog_tokens": 9000}, {"backlog_tokens": 9000, "fullness": 0.6}, None),
        ({"backlog_tokens": 9000}, {"backlog_tokens": 9000, "stream_seconds": 20}, None),
        ({"backlog_tokens": 9000}, {"backlog_tokens": 9000, "step_overhead": 0.1}, None),
        ({"backlog_tokens": 9000}, {"fullness": 0.5}, None),
        ({"backlog_tokens": 9000}, {"fullness": 0.5, "step_overhead": 0.1}, "prefiller"),
        ({"backlog_tokens": 9000}, {"fullness": 0.9}, "prefiller"),
        ({}, {"fullness": 0.5}, "prefiller"),
        ({"role_seconds": SETTLE_SECONDS / 2}, {"fullness": 0.9}, None),
    ],
)
def test_which_node_changes_its_role(prefiller, decoder, expected):
    prefillers = [node(**IDLE | prefiller) for _ in range(2)]
    decoders = [node(**DECODING | decoder) for _ in range(3)]
    balancer = RoleBalancer()
    assert balancer.advise(prefillers, decoders, 0) == []
    chosen = {"prefiller": prefillers[:1], "decoder": decoders[-1:], None: []}[expected]
    assert balancer.advise(prefillers, decoders, 10 * SETTLE_SECONDS) == chosen


def test_a_tenth_of_a_large_cluster_changes_at_once():
    decoders = [node(**DECODING, backlog_tokens=9000) for _ in range(30)]
    balancer = RoleBalancer()
    balancer.advise([], decoders, 0)
    assert balancer.advise([], decoders, 10 * SETTLE_SECONDS) == decoders[-3:]


def test_queued_prompts_count_against_a_decoder_and_slowness_against_a_prefiller():
    prompt = HashedPrompt(text(0, 2000))
    queued, fuller = node(**DECODING, backlog_tokens=9000), node(**DECODING)
    queued.load, fuller.load = 10, 12
    assert Policy().decoder([queued, fuller], prompt)[0] is fuller
    slow, busier = node(**IDLE | {"token_seconds": 1e-4}, backlog_tokens=1), node(**IDLE, backlog_tokens=3000)
    assert Policy().prefiller([slow, busier], prompt)[0] is busier


def test_two_routers_change_one_node_once_and_then_both_use_it_in_its_new_role(model, own):
    slow = LoadReport(**DECODING, backlog_tokens=9000)
    settings = {"secret": b"secret", "current_role": "decoder", "load": slow}
    nodes = [own(FakeNode(model, fabric_address=name, **settings)) for name in "abc"]
    addresses = [each.address for each in nodes]
    routers = [
        own(
            RouterProcess(
                model, "--decode", *order, "--roles=auto", environment={"KVBATON_CLUSTER_SECRET": "secret"}
            )
        )
        for order in (addresses, addresses[::-1])
    ]
    eventually(lambda: nodes[2].roles)
    for router in routers:
        wanted = f'kvbaton_node_info{{address="{addresses[2]}",current_role="prefiller",state="ready"}} 1.0'
        eventually(lambda: wanted in router.http.get("/metrics").text)  # noqa: B023
        router.complete(prompt=text(0, 500), priority=-3).raise_for_status()
    submits = nodes[0].submits + nodes[1].submits
    assert [(each.prefiller, each.sampling.priority) for each in submits] == [("c", -3)] * 2
    assert [set(each.roles) for each in nodes] == [set(), set(), {"prefiller"}]
