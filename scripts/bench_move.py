"""For how long a moved stream pauses: python -m scripts.bench_move MODEL [flags of `serve`]

Two decoders serve one stream with 8,192 tokens of context. While it runs, its decoder is made a prefiller.
"""

import itertools
import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from kvbaton.bench.private_cluster import DIRECT_HTTP, private_cluster, read_metrics
from kvbaton.client import Client

CONTEXT, ROUNDS, TOKENS_BEFORE, TOKENS_AFTER, KEY = 8192, 6, 40, 20, "bench"


def call(address, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://{address}{path}", data, {"Authorization": f"Bearer {KEY}"})
    with DIRECT_HTTP.open(request) as response:
        return json.load(response)


def wait_for_decoders(address):
    while sum(node["state"] == "ready" for node in call(address, "/v1/cluster")["nodes"]) < 2:
        time.sleep(0.1)


def move(address):
    """Returns when the stream is on the other decoder, with the address of the one that it left."""
    metrics = f"http://{address}/metrics"
    moves = read_metrics(metrics)["request_move_total"]
    [busy] = [node["address"] for node in call(address, "/v1/cluster")["nodes"] if node["load"]["sequences"]]
    call(address, "/v1/cluster/role", {"address": busy, "role": "prefiller"})
    for _ in range(100):
        time.sleep(0.1)
        if read_metrics(metrics)["request_move_total"] > moves:
            return busy
    raise SystemExit("the stream did not move with its KV")


def main():
    argv = [*sys.argv[1:], "--prefillers", "0", "--decoders", "2", "--admin-key", KEY]
    with private_cluster(argv) as serve, Client(serve.grpc_address) as client, ThreadPoolExecutor(1) as pool:
        wait_for_decoders(serve.http_address)
        for seed in range(ROUNDS):
            prompt = random.Random(seed).choices(range(200), k=CONTEXT)
            stream = client.generate(prompt, max_tokens=4000, ignore_eos=True, temperature=0)
            times, moving, moved_at = [], None, None
            for _ in stream:
                times.append(time.monotonic())
                if len(times) == TOKENS_BEFORE:
                    moving = pool.submit(move, serve.http_address)
                if moving and moving.done():
                    moved_at = moved_at or len(times)
                    if len(times) == moved_at + TOKENS_AFTER:
                        break
            stream.close()
            call(serve.http_address, "/v1/cluster/role", {"address": moving.result(), "role": "decoder"})
            gaps = [1000 * (b - a) for a, b in itertools.pairwise(times[TOKENS_BEFORE // 2 :])]
            step = statistics.median(gaps)
            print(f"a step: {step:.1f} ms; the longest gap {max(gaps):.1f}: {max(gaps) / step:.1f} steps")


if __name__ == "__main__":
    main()
