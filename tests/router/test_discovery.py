"""Nodes that join and leave under a name. The router's resolver is replaced by one that reads a file."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.router.routing.discovery import resolve
from tests.router.fakes import FakeNode, RouterProcess, eventually, tokens

RESOLVER = """
import pathlib, kvbaton.router.routing.discovery as discovery
async def resolve(host):
    return (pathlib.Path({folder!r}) / host).read_text().split()
discovery.resolve, discovery.RESOLVE_SECONDS = resolve, 0.05
"""


@pytest.fixture
def named(model, own, tmp_path):
    """(a router, two decoders on one port, a function that lists some of them, or with None fails)"""
    first = own(FakeNode(model, host="127.0.0.2"))
    second = own(FakeNode(model, host="127.0.0.3", port=first.port))

    def publish(*nodes):
        if nodes == (None,):
            (tmp_path / "decoders.test").unlink()
        else:
            (tmp_path / "next").write_text(" ".join(node.address.partition(":")[0] for node in nodes))
            (tmp_path / "next").replace(tmp_path / "decoders.test")

    flags = ["--decode", f"decoders.test:{first.port}", "--prefill", "absent.test:1"]
    return (
        own(RouterProcess(model, *flags, program=RESOLVER.format(folder=str(tmp_path)))),
        first,
        second,
        publish,
    )


def states(router):
    return {node["address"]: node["state"] for node in router.http.get("/v1/cluster").json()["nodes"]}


def test_nodes_join_and_leave_under_traffic_and_no_request_fails(named):
    router, first, second, publish = named
    assert "no decoder is known" in router.complete().text
    publish(first)
    router.wait_until_ready()
    stop = threading.Event()

    def traffic():
        while not stop.wait(0.01):
            router.complete().raise_for_status()

    with ThreadPoolExecutor() as pool:
        client = pool.submit(traffic)
        try:
            eventually(lambda: first.submits)
            publish(first, second, second)
            eventually(lambda: second.submits)
            assert states(router) == {first.address: "ready", second.address: "ready"}
            publish(second)
            eventually(lambda: states(router) == {second.address: "ready"})
        finally:
            stop.set()
        client.result()
    assert router.log.count("cannot resolve absent.test") == 1


def test_an_unlisted_node_finishes_its_work_and_stays_until_another_can_take_over(named):
    router, first, second, publish = named
    publish(first)
    router.wait_until_ready()
    second.info.state = "loading"
    publish(second)
    eventually(lambda: states(router) == {first.address: "stopping", second.address: "loading"})
    first.script = lambda submit: []
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(router.complete)
        [submit] = eventually(lambda: first.submits)
        second.info.state = "ready"
        eventually(lambda: states(router)[second.address] == "ready")
        for _ in range(3):
            router.complete().raise_for_status()
        first.send(*tokens(submit, [9, 9]))
        assert slow.result().json()["usage"]["completion_tokens"] == 2
    assert (len(first.submits), len(second.submits)) == (1, 3)
    eventually(lambda: list(states(router)) == [second.address])


def test_while_the_resolver_fails_nodes_stay_for_as_long_as_they_answer(named):
    router, first, second, publish = named
    publish(first, second)
    eventually(lambda: router.states() == ["ready"] * 2)
    publish(None)
    eventually(lambda: router.log.count("cannot resolve decoders.test") == 2)
    first.stop()
    eventually(lambda: states(router) == {second.address: "ready"})
    router.complete().raise_for_status()


@pytest.mark.parametrize(("families", "found"), [((6, 4, 4), ["127.0.0.1", "127.0.0.2"]), ((6,), ["[::1]"])])
def test_a_name_stands_for_its_addresses_of_one_family(monkeypatch, families, found):
    records = [
        (socket.AF_INET, 1, 6, "", (f"127.0.0.{i}", 0))
        if family == 4
        else (socket.AF_INET6, 1, 6, "", ("::1", 0, 0, 0))
        for i, family in enumerate(families)
    ]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: records)
    assert asyncio.run(resolve("nodes.test")) == found
