"""Measures what the router alone costs: python -m tests.router.relay_speed

A scripted decoder sends each stream one token a step, and waits until all have arrived before the next,
so nothing is coalesced. The rate is tokens over the router's CPU time, all threads together.
"""

import json
import queue
import selectors
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import psutil

from kvbaton.core.ports import allow_many_sockets
from kvbaton.wire.v1 import node_pb2, node_pb2_grpc
from tests.router.fakes import FakeNode, RouterProcess, eventually, tokens
from tests.text.tokenizer_kinds import write_checkpoint

TOKENS = 50_000


def post(connection, **options):
    body = json.dumps({"messages": [{"role": "user", "content": "hello"}], **options}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: router\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)


def connect(router):
    return socket.create_connection((router.http.base_url.host, router.http.base_url.port))


def cpu_seconds(router):
    return sum(psutil.Process(router.process.pid).cpu_times()[:2])


@contextmanager
def open_streams(router, decoder, streams, **options):
    """Gives each stream's connection and its next token."""
    decoder.reset()
    decoder.script = lambda submit: []
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(router)) for _ in range(streams)]
        for number, connection in enumerate(connections):
            post(connection, stream=True, request_id=str(number), **options)
        eventually(lambda: len(decoder.submits) == streams)
        yield {connections[int(s.request_id)]: tokens(s, [270], finish=None)[0] for s in decoder.submits}


def tokens_per_cpu_second(router, decoder, streams, **options):
    with open_streams(router, decoder, streams, **options) as step, selectors.DefaultSelector() as selector:
        for connection in step:
            selector.register(connection, selectors.EVENT_READ)
        steps = min(TOKENS // streams, 10_000)
        before = cpu_seconds(router)
        for _ in range(steps):
            decoder.send(*step.values())
            missing = streams
            while missing:
                missing -= sum(key.fileobj.recv(65536).count(b"data: ") for key, _ in selector.select())
        return steps * streams / (cpu_seconds(router) - before)


def milliseconds(action, items):
    """The median and the 99th percentile."""
    times = []
    for item in items:
        start = time.perf_counter()
        action(item)
        times.append(1000 * (time.perf_counter() - start))
    median, slowest = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    return f"{median:.2f} ms at the median, {slowest:.2f} at p99"


def report_delays(router, decoder):
    """Each includes the scripted decoder's and the client's time."""

    def relay(connection):
        decoder.send(step[connection])
        while b"data: " not in connection.recv(65536):
            pass

    def ask(connection):
        post(connection, max_tokens=1)
        while not connection.recv(65536).endswith(b"}}"):
            pass

    with open_streams(router, decoder, 1000) as step, connect(router) as connection:
        print("with 1000 streams open")
        print("  a token, from the decoder to its client:", milliseconds(relay, [*step] * 3))
        decoder.reset()
        before = cpu_seconds(router)
        print("  a one-token request and its answer:", milliseconds(ask, [connection] * 3000))
        print(f"  the router's CPU time for that: {(cpu_seconds(router) - before) / 3:.2f} ms")


def report_direct_delay(model):
    """The same request, as token ids on the decoder's own stream."""
    decoder, commands = FakeNode(model), queue.SimpleQueue()
    with grpc.insecure_channel(decoder.address) as channel:
        outputs = node_pb2_grpc.DecoderStub(channel).Exchange(iter(commands.get, None))

        def ask(number):
            submit = node_pb2.Submit(request=number, prompt=[5] * 16, sampling={"max_tokens": 1})
            commands.put(node_pb2.Commands(submits=[submit]))
            next(outputs)

        print("  that request with no router:", milliseconds(ask, range(3000)))
        commands.put(None)
    decoder.stop()


def main():
    allow_many_sockets()
    with ExitStack() as stack:
        model = write_checkpoint(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback((decoder := FakeNode(model, max_num_seqs=1024)).stop)
        stack.callback((router := RouterProcess(model, "--decode", decoder.address)).stop)
        report_delays(router.wait_until_ready(), decoder)
        report_direct_delay(model)
        for streams, options in [
            (1, {}),
            (32, {}),
            (1000, {}),
            (1000, {"stop": ["\n\n", "STOP"]}),
            (1000, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
            (1000, {"logprobs": True}),
        ]:
            rate = tokens_per_cpu_second(router, decoder, streams, **options)
            print(f"{streams:5} streams {' '.join(options):9}{rate:8,.0f} tokens a CPU second")


if __name__ == "__main__":
    main()
