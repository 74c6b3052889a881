"""A stream's KV goes ahead of it. These decoders are scripted; tests/cluster has real ones."""

import asyncio
from unittest import mock

import pytest

from kvbaton.client import Client
from kvbaton.router import move
from kvbaton.router.routing.prefixes import HashedPrompt
from kvbaton.router.routing.remote_node import RemoteNode
from kvbaton.wire.v1 import node_pb2
from tests.router.fakes import FakeNode, RouterProcess, eventually, tokens
from tests.router.test_routing import text

CACHING = {"pulls": True, "caches_prefixes": True, "pages_total": 100}


def two_decoders(model, own, is_whole):
    """The first makes one token. The second is still loading, and answers prefetches by `is_whole`."""
    first = own(FakeNode(model, fabric_address="first", **CACHING))
    second = own(FakeNode(model, fabric_address="second", state="loading", **CACHING))
    router = own(RouterProcess(model, "--decode", first.address, second.address))
    first.say([9], finish=None)
    second.script = lambda submit: (
        [node_pb2.Prefetched(request=submit.request, is_whole=is_whole(submit))]
        if submit.prefetch
        else tokens(submit, [8])
    )
    eventually(lambda: router.states() == ["ready", "loading"])
    return first, second, router


def drain_a_stream(model, own, answers):
    """The second decoder gives those answers to prefetches. Returns what it was asked, and the moves."""
    answers = iter(answers)
    first, second, router = two_decoders(model, own, lambda _: next(answers))
    with Client(router.grpc_address) as client:
        responses = [next(stream := client.generate([5, 6], max_tokens=2))]
        second.info.state = "ready"
        first.info.state = "stopping"
        responses += stream
    assert [token for response in responses for token in response.token_ids] == [9, 8]
    assert [node["load"].get("sequences", 0) for node in router.http.get("/v1/cluster").json()["nodes"]] == [
        0,
        0,
    ]
    return [submit.prefetch for submit in second.submits], router.metric("request_move_total")


@pytest.mark.parametrize(("answers", "moves"), [([True], 1), ([False, True], 1), ([False, False], 0)])
def test_a_move_that_brings_only_a_part_is_tried_once_more(model, own, answers, moves):
    assert drain_a_stream(model, own, answers) == ([True] * len(answers) + [False], moves)


def test_a_move_after_a_role_change_is_tried_again_once_the_stream_has_grown(model, own):
    first, second, router = two_decoders(model, own, lambda submit: len(submit.output) > 1)
    with Client(router.grpc_address) as client:
        responses = [next(stream := client.generate([5, 6], max_tokens=72, timeout=20))]
        second.info.state = "ready"
        first.info.current_role = "prefiller"
        eventually(lambda: len(second.cancels) == 2)
        first.send(*tokens(first.submits[0], [9] * 70, finish=None))
        responses += stream
    assert [token for response in responses for token in response.token_ids] == [9] * 71 + [8]
    assert [len(submit.output) for submit in second.submits] == [1, 1, 71, 71]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_stream_changes_decoders_just_after_a_token(monkeypatch, is_cancelled):
    monkeypatch.setattr(move, "SWITCH_SECONDS", 60)
    request, target, ends = mock.Mock(prefetch=lambda *_: [1]), mock.Mock(load=0), []

    async def run():
        moving = move.Move(request, target, "drain", now=0, done=ends.append)
        moving.on_prefetched(is_whole=True)
        await asyncio.sleep(0.01)
        request.after_token()
        assert ends == []
        if is_cancelled:
            moving.cancel()
        await asyncio.sleep(0)

    asyncio.run(run())
    assert (ends, target.load, request.after_token) == ([] if is_cancelled else [True], 0, None)


def test_what_a_node_has_cached_is_remembered_while_it_drains(model, own):
    fake, prompt = own(FakeNode(model, "prefiller", **CACHING)), HashedPrompt(text(0, 161))

    async def matches():
        node = RemoteNode("prefiller", fake.address, fake.info.config_digest, b"", on_change=lambda: None)
        await node.refresh()
        node.cache.add(prompt)
        found = []
        for state in ("stopping", "stopping", "ready"):  # The last is a new process.
            fake.info.state = state
            await node.refresh()
            found.append(node.cache.match(prompt))
        await node.close()
        return found

    assert asyncio.run(matches()) == [160, 160, 0]
