"""What is too costly is refused, slow work holds up nobody, and it stops when its client leaves."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import httpx
import psutil
import pytest

from kvbaton.client import Client, RequestError
from kvbaton.core.ports import allow_many_sockets
from kvbaton.router.limits import WORKERS_PER_LANE
from kvbaton.wire.v1 import node_pb2, router_pb2
from tests.router.fakes import FakeNode, RouterProcess, eventually, scores, tokens
from tests.router.test_bad_requests import assert_refused

SLOW = (
    "{% for m in messages %}{{ m.content[:9] }}{% endfor %}"
    "{% for _ in range(laps | default(0)) %}{% for _ in range(laps) %}{% endfor %}{% endfor %}"
)
"""With enough `laps`, it renders for minutes."""
MEDIUM = "the lazy dog " * 300


def endless(size):
    return {"messages": [{"role": "user", "content": "a" * size}], "chat_template_kwargs": {"laps": 99_999}}


def workers(router):
    """Their parent is the router's only child."""
    [parent] = [each for each in psutil.Process(router.process.pid).children() if each.status() != "zombie"]
    return parent.children()


@pytest.fixture(scope="module")
def slow(model):
    """With few descriptors too, as a service often has."""
    decoder = FakeNode(model)
    program = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)); "
    constants = {"kvbaton.router.limits.MAX_WHOLE_BYTES": 100_000}
    router = RouterProcess(
        model, "--decode", decoder.address, "--chat-template", SLOW, program=program, constants=constants
    )
    try:
        yield router.wait_until_ready()
    finally:
        router.stop()
        decoder.stop()


def connect(stack, address, data=b""):
    host, _, port = address.removeprefix("http://").partition(":")
    connection = stack.enter_context(socket.create_connection((host, port), timeout=30))
    connection.sendall(data)
    return connection


def post(body):
    data = json.dumps(body).encode()
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (
        len(data),
        data,
    )


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"prompt": ["a"] * 1024, "stop_token_ids": [5] * 513}, "is 525312; the limit is 524288"),
        ({"prompt": ["a"] * 1024, "guided_regex": "a" * 100_000}, "the limit is 100663296"),
        ({"prompt": [[5] * 2000] * 2, "n": 128, "prompt_logprobs": 20}, "the limit is 6000000"),
        ({"prompt": "a" * 200_000}, "200000 characters"),
        ({"metadata": [[[[[]]]]] * 1_600_000}, "bytes of memory"),
    ],
)
def test_what_costs_too_much_is_refused_with_its_limit(router, decoder, body, complaint):
    assert_refused(router.complete(**body), 400, complaint)
    router.complete(prompt=MEDIUM).raise_for_status()
    assert len(decoder.submits) == 1


def test_a_grammar_that_overflows_the_stack_harms_only_its_request(router):
    chain = {f"{i:x}": {"$ref": f"#/$defs/{i + 1:x}"} for i in range(8000)} | {f"{8000:x}": {"type": "null"}}
    rules = "".join(f"r{i:x}:r{i + 1:x}\n" for i in range(19_000)) + f'r{19_000:x}:"a"\nstart:r0'
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": chain}, separators=(",", ":"))
    with_tools = {"messages": [{"role": "user", "content": "a"}], "tools": [{"function": {"name": "f"}}]}
    for body in ({"guided_json": schema}, {"guided_grammar": rules}):
        response = router.http.post("/v1/chat/completions", json=with_tools | body)
        assert response.status_code in (200, 400)
    router.complete(prompt=MEDIUM).raise_for_status()


def test_long_work_holds_up_no_short_work_and_ends_with_its_clients(slow):
    with ExitStack() as stack:
        for _ in range(WORKERS_PER_LANE + 2):
            connect(stack, slow.url, post(endless(300_000)))
        eventually(lambda: len(workers(slow)) >= WORKERS_PER_LANE)
        slow.complete(prompt=MEDIUM).raise_for_status()
    eventually(lambda: len(workers(slow)) <= 1)
    slow.complete(prompt=[MEDIUM] * 80).raise_for_status()


def test_a_grpc_call_that_is_given_up_stops_its_work(slow):
    chat = router_pb2.Chat(messages=endless(3000)["messages"], template_kwargs_json='{"laps": 99999}')
    with Client(slow.grpc_address) as client, pytest.raises(RequestError, match="Deadline"):
        list(client.generate(chat, timeout=0.5))
    eventually(lambda: all(each.status() == "sleeping" for each in workers(slow)))


def test_workers_that_are_killed_are_replaced(slow):
    slow.complete(prompt=MEDIUM).raise_for_status()
    doomed = workers(slow)
    for process in [doomed[0].parent(), *doomed]:
        process.kill()
    slow.complete(prompt=MEDIUM).raise_for_status()


def test_a_busy_worker_ends_with_a_router_that_is_killed(model, own):
    decoder = own(FakeNode(model))
    router = RouterProcess(model, "--decode", decoder.address, "--chat-template", SLOW)
    with ExitStack() as stack:
        stack.callback(router.process.communicate)
        stack.callback(router.process.kill)
        connect(stack, router.wait_until_ready().url, post(endless(300_000)))
        [worker] = eventually(lambda: workers(router))
        eventually(lambda: worker.cpu_times().user > 0.1)
        router.process.kill()
        with suppress(psutil.NoSuchProcess):
            eventually(lambda: worker.status() == "zombie", 5)


def test_only_a_stream_can_be_larger_than_the_limit_for_a_whole_response(slow):
    body = {"max_tokens": 500, "logprobs": 20}
    assert_refused(slow.complete(**body), 400, "set stream to true")
    assert slow.complete(**body, stream=True).text.count("text_offset") == 500


def test_a_large_response_is_the_same_in_pieces_and_its_choices_share_the_prompts_logprobs(router, decoder):
    def script(submit):
        rows = [scores(each, 3) for each in submit.prompt[1:]]
        parts = [(0, rows[:7]), (7, rows[:5]), (0, rows[:300]), (300, rows[300:])]  # It starts over once.
        sent = [token for sample in range(3) for token in tokens(submit, [9], sample=sample)]
        for token in sent:
            token.ClearField("prompt_logprobs")
        return [*(node_pb2.PromptLogprobs(request=submit.request, start=s, rows=r) for s, r in parts), *sent]

    body = {"prompt": [[5, 6, 7] * 400, [8] * 900], "n": 3, "max_tokens": 1, "prompt_logprobs": 3}
    body |= {"echo": True, "logprobs": 3, "return_token_ids": True}
    expected = router.complete(**body | {"n": 1}).json()["choices"]
    decoder.script = script
    whole = router.complete(**body)
    assert whole.headers["Transfer-Encoding"] == "chunked"
    lines = router.complete(**body, stream=True).text.split("\n\n")[:-2]
    streamed = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    assert whole.json()["choices"] == streamed
    for choice in streamed:
        alone = expected[choice["index"] // 3]
        assert [choice[key] for key in ("prompt_logprobs", "prompt_token_ids")] == [
            alone[key] for key in ("prompt_logprobs", "prompt_token_ids")
        ]
        assert choice["logprobs"]["token_logprobs"] == [
            None,
            *(-each / 4 for each in [*alone["prompt_token_ids"][1:], 9]),
        ]


@pytest.mark.parametrize("said", [b"", post(endless(1))[:-9]], ids=["nothing", "half a body"])
def test_clients_get_in_beside_more_silent_connections_than_there_are_descriptors(slow, said):
    allow_many_sockets()
    with ExitStack() as stack:
        silent = [connect(stack, slow.url, said) for _ in range(1100)]
        with httpx.Client(trust_env=False, timeout=15) as client:
            body = {"prompt": MEDIUM, "max_tokens": 1}
            client.post(f"{slow.url}/v1/completions", json=body).raise_for_status()
        assert psutil.Process(slow.process.pid).num_fds() < 900
        with suppress(ConnectionResetError):
            assert silent[0].recv(1) == b""


def test_silent_grpc_connections_leave_descriptors_for_http(slow):
    allow_many_sockets()
    with ExitStack() as stack:
        for _ in range(1100):
            connect(stack, slow.grpc_address)
        assert httpx.get(f"{slow.url}/health", trust_env=False).is_success
        assert psutil.Process(slow.process.pid).num_fds() < 300


def test_a_connection_is_closed_when_its_client_is_slow_and_not_when_the_answer_is(model, own):
    decoder = own(FakeNode(model))
    decoder.script = lambda submit: []
    constants = {f"kvbaton.router.limits.{name}": 1 for name in ("HEADER_SECONDS", "IDLE_SECONDS")}
    router = own(RouterProcess(model, "--decode", decoder.address, constants=constants)).wait_until_ready()
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(router.complete)
        [submit] = eventually(lambda: decoder.submits)
        for said in (b"", b"GET /health HT", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /"):
            with suppress(ConnectionResetError):
                assert connect(stack, router.url, said).makefile("rb").read()[:12] in (b"", b"HTTP/1.1 200")
        decoder.send(*tokens(submit, [9]))
        assert waiting.result().is_success


def test_the_bodies_of_refused_requests_do_not_pile_up(model, own):
    decoder, constants = own(FakeNode(model)), {"kvbaton.core.garbage.DUE_BYTES": 4 << 20}
    router = own(RouterProcess(model, "--decode", decoder.address, constants=constants))
    process = psutil.Process(router.wait_until_ready().process.pid)
    body, before = b'{"prompt": []}'.ljust(2 << 20), process.memory_info().rss
    for _ in range(60):
        assert router.http.post("/v1/completions", content=body).status_code == 400
    assert process.memory_info().rss - before < 100 << 20

    decoder.stop()
    eventually(lambda: "ready" not in router.states())
    with grpc.insecure_channel(router.grpc_address) as channel:
        generate = channel.unary_stream("/kvbaton.v1.Router/Generate")
        for _ in range(100):
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                next(generate(body))
    assert process.memory_info().rss - before < 100 << 20
