"""A request outlives its decoder. These decoders are scripted; tests/cluster has real ones."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.client import Client, RequestError
from kvbaton.router.crashes import CLEARING_STEPS, MAX_CRASHES, POISON_AT, CrashRecord
from kvbaton.wire.v1 import node_pb2
from tests.router.fakes import LENGTH, STOP, FakeNode, RouterProcess, eventually, tokens


@pytest.fixture(scope="module")
def pair(model):
    nodes = [FakeNode(model), FakeNode(model)]
    router = RouterProcess(model, "--decode", *(node.address for node in nodes))
    try:
        with Client(router.grpc_address) as client:
            yield router, client, nodes
    finally:
        router.stop()
        for node in nodes:
            node.stop()


@pytest.fixture
def cluster(pair):
    """(router, client, first, second): a request goes to the first, and the second is then made ready."""
    router, client, (first, second) = pair
    for node, state in ((first, "ready"), (second, "loading")):
        node.reset()
        node.info.state, node.info.max_num_seqs = state, 256
    eventually(lambda: router.states() == ["ready", "loading"])
    yield router, client, first, second
    eventually(lambda: router.metric("num_requests_running") == 0)


def ids(responses, sample=0):
    return [token for response in responses if response.sample == sample for token in response.token_ids]


@pytest.mark.parametrize("fate", ["dies", "stalled", "stopping"])
def test_text_stop_strings_logprobs_and_usage_carry_over(cluster, encode, fate):
    router, client, first, second = cluster
    before, after = encode("the é ST"), encode("OP the end")
    head, tail = before[:2], before[2:] + after  # The cut is inside the é.
    first.say(head, finish=None)
    second.script = lambda submit: tokens(submit, before[2:], finish=None)
    resumes = router.metric("request_resume_total")
    stream = client.generate([5, 6], stop="STOP", logprobs=0, max_tokens=50)
    responses = [next(stream)]
    second.info.state = "ready"
    if fate == "dies":
        first.hang_up()
        first.info.state = "loading"
    else:
        first.info.state = fate
    responses.append(next(stream))
    first.send(*tokens(first.submits[0], [77]))  # Too late to count.
    second.send(*tokens(second.submits[0], after))
    responses += stream

    [original], [resumed] = first.submits[:1], second.submits
    assert (resumed.prompt, resumed.output) == ([5, 6], head)
    assert original.sampling.HasField("seed") and resumed.sampling.seed == original.sampling.seed
    assert ("".join(response.text for response in responses), responses[-1].finish_reason) == ("the é ", STOP)
    got = ids(responses)
    assert got == (head + tail)[: len(got)]
    assert [entry.logprob for response in responses for entry in response.logprobs] == [-i / 4 for i in got]
    assert (responses[-1].usage.prompt_tokens, responses[-1].usage.completion_tokens) == (2, len(got))
    assert router.metric("request_resume_total") == resumes + 1


def test_each_unfinished_sample_goes_on_from_its_own_tokens(cluster):
    _, client, first, _ = cluster
    first.script = lambda s: tokens(s, [10], sample=0) + tokens(s, [11, 12], sample=1, finish=None)
    stream = client.generate([5], n=3, seed=7)
    responses = [next(stream), next(stream)]
    first.script = lambda submit: tokens(submit, [20 + submit.first_sample], sample=submit.first_sample)
    first.hang_up()
    responses += stream
    resumed = [(s.first_sample, s.output, s.sampling.n, s.sampling.seed) for s in first.submits[1:]]
    assert resumed == [(1, [11, 12], 1, 7), (2, [], 1, 7)]
    assert [ids(responses, sample) for sample in range(3)] == [[10], [11, 12, 21], [22]]


def test_a_request_with_no_token_yet_starts_again_whole(cluster):
    router, _, first, second = cluster

    def refuse(submit):
        first.info.state, second.info.state = "stopping", "ready"
        return [node_pb2.Failure(request=submit.request, code=grpc.StatusCode.UNAVAILABLE.value[0])]

    first.script = refuse
    assert len(router.complete(n=2).json()["choices"]) == 2
    assert [submit.sampling for submit in second.submits] == [first.submits[0].sampling]


def test_a_draining_decoder_keeps_what_no_other_has_room_for(cluster):
    router, client, first, second = cluster
    first.script = lambda s: tokens(s, [9], finish=None) + tokens(s, [9], sample=1, finish=None)
    responses = [next(stream := client.generate([5], n=2))]
    first.info.state, second.info.state, second.info.max_num_seqs = "stopping", "ready", 1
    eventually(lambda: router.states() == ["stopping", "ready"])
    time.sleep(0.3)
    first.send(*tokens(first.submits[0], [8]), *tokens(first.submits[0], [8], sample=1))
    assert (ids([*responses, *stream], 1), second.submits) == ([9, 8], [])


def test_a_request_that_kills_decoders_is_stopped_and_those_beside_it_are_not(cluster):
    router, _, first, _ = cluster
    deaths = []

    def script(submit):
        """Whatever shares the decoder with the killer gets no further."""
        if submit.prompt == [13]:
            deaths.append(submit)
            first.hang_up()
        return tokens(submit, [9] * 20) if len(deaths) >= 2 and submit.prompt != [13] else []

    first.script = script
    with ThreadPoolExecutor(5) as pool:
        others = [pool.submit(router.complete, prompt=[i], max_tokens=20) for i in range(5)]
        eventually(lambda: len(first.submits) == 5)
        killer = router.complete(prompt=[13])
    assert (killer.status_code, len(deaths)) == (500, POISON_AT)
    assert "not tried again" in killer.text
    assert [other.result().json()["usage"]["completion_tokens"] for other in others] == [20] * 5


def test_suspects_have_a_decoder_one_at_a_time(cluster):
    router, _, first, _ = cluster
    first.script = lambda submit: []
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(router.complete, prompt=[i], max_tokens=20) for i in range(2)]
        for submits in (2, 4):
            eventually(lambda: len(first.submits) == submits)  # noqa: B023
            first.hang_up()
        eventually(lambda: len(first.submits) >= 5)
        time.sleep(0.3)
        assert len(first.submits) == 5
        first.send(*tokens(first.submits[4], [9] * CLEARING_STEPS, finish=None))
        eventually(lambda: len(first.submits) == 6)
        first.send(*tokens(first.submits[4], [9]), *tokens(first.submits[5], [9]))
    assert [answer.result().status_code for answer in answers] == [200, 200]


@given(st.lists(st.integers(0, 2 * CLEARING_STEPS), min_size=MAX_CRASHES, max_size=MAX_CRASHES))
def test_only_losses_with_no_progress_between_them_add_up(gains):
    crashes, received = CrashRecord(), 0
    for losses, gain in enumerate(gains, 1):
        received += gain
        crashes.add(received, num_sequences=1)
        stuck = losses >= POISON_AT and max(gains[losses - POISON_AT + 1 : losses]) < CLEARING_STEPS
        assert crashes.is_poison == (stuck or losses == MAX_CRASHES)


def test_a_router_that_was_frozen_itself_does_not_blame_its_decoder(model, own):
    decoder = own(FakeNode(model))
    decoder.say([9], finish=None)
    quick = {"kvbaton.router.routing.remote_node.SILENT_TICKS": 8}
    router = own(RouterProcess(model, "--decode", decoder.address, constants=quick)).wait_until_ready()
    with Client(router.grpc_address) as client:
        next(stream := client.generate([5]))
        os.kill(router.process.pid, signal.SIGSTOP)
        time.sleep(2.5)
        os.kill(router.process.pid, signal.SIGCONT)
        time.sleep(0.3)
        decoder.send(*tokens(decoder.submits[0], [8]))
        assert len(decoder.submits) == 1
        assert [(r.token_ids, r.finish_reason) for r in stream] == [([8], LENGTH)]


@pytest.mark.parametrize("ending", ["the answer", "the deadline", "a second signal"])
def test_sigterm_refuses_new_requests_and_waits_for_the_others(model, own, ending):
    decoder = own(FakeNode(model))
    decoder.say([9], finish=None)
    patience = "1" if ending == "the deadline" else "600"
    router = own(RouterProcess(model, "--decode", decoder.address, "--drain-timeout", patience))
    with Client(router.wait_until_ready().grpc_address) as client:
        next(stream := client.generate([5]))
        router.process.terminate()
        if ending != "the deadline":
            eventually(lambda: router.http.get("/health").status_code == 503)
            assert "the router is stopping" in router.complete().text
        if ending == "the answer":
            decoder.send(*tokens(decoder.submits[0], [8]))
            assert ids(stream) == [8]
        else:
            if ending == "a second signal":
                router.process.terminate()
            with pytest.raises(RequestError, match="the router is stopping"):
                next(stream)
    assert router.process.wait(20) == 0
