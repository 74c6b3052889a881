"""Measures what the router alone costs: python -m tests.router.relay_speed

A scripted decoder sends each stream one token a step, and waits until all have arrived before the next,
so nothing is coalesced. The rate is tokens over the router's CPU time, all threads together.
"""

import json
import selectors
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.router.fakes import FakeNode, RouterProcess, eventually, tokens
from tests.text.tokenizer_kinds import write_checkpoint

TOKENS = 100_000


def post(connection, **options):
    body = json.dumps({"messages": [{"role": "user", "content": "hello"}], **options}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: router\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)


def connect(router):
    return socket.create_connection((router.http.base_url.host, router.http.base_url.port))


def tokens_per_cpu_second(router, decoder, streams, **options):
    decoder.reset()
    decoder.script = lambda submit: []
    process = psutil.Process(router.process.pid)
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(streams):
            post(connection := stack.enter_context(connect(router)), stream=True, **options)
            selector.register(connection, selectors.EVENT_READ)
        eventually(lambda: len(decoder.submits) == streams)
        step = [token for submit in decoder.submits for token in tokens(submit, [270], finish=None)]
        steps = min(TOKENS // streams, 10_000)
        before = sum(process.cpu_times()[:2])
        for _ in range(steps):
            decoder.send(*step)
            missing = streams
            while missing:
                missing -= sum(key.fileobj.recv(65536).count(b"data: ") for key, _ in selector.select())
        return steps * streams / (sum(process.cpu_times()[:2]) - before)


def median_round_trip(router, decoder):
    """Of a one-token answer. It includes the scripted decoder's time, so it is an upper bound."""
    decoder.reset()
    times = []
    with connect(router) as connection:
        for _ in range(1000):
            start = time.perf_counter()
            post(connection, max_tokens=1)
            while not connection.recv(65536).endswith(b"}}"):
                pass
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    with ExitStack() as stack:
        model = write_checkpoint(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback((decoder := FakeNode(model)).stop)
        stack.callback((router := RouterProcess(model, "--decode", decoder.address)).stop)
        router.wait_until_ready()
        print(f"a one-token request and its answer: {1000 * median_round_trip(router, decoder):.2f} ms")
        stops = {"stop": ["\n\n", "STOP"]}
        for streams, options in [
            (1, {}),
            (32, {}),
            (128, {}),
            (1000, {}),
            (1000, stops),
            (1000, {"logprobs": True}),
        ]:
            rate = tokens_per_cpu_second(router, decoder, streams, **options)
            print(f"{streams:5} streams {' '.join(options):9}{rate:8,.0f} tokens a CPU second")


if __name__ == "__main__":
    main()
