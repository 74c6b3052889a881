"""The first token of a long prompt: computed, from the GPU's cache, and from host memory.

    python -m scripts.bench_offload --pool-tokens 65536 NAME=URL...

Each URL is an OpenAI server with a host tier, and with that many tokens of KV on its GPU. Other prompts push
the first one out of there. With a GPU at hand, it also times a plain copy from pinned memory.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request

import torch

from kvbaton.bench.private_cluster import DIRECT_HTTP
from kvbaton.core.config import positive


def first_token_ms(url, model, prompt):
    body = json.dumps({"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    time.sleep(0.2)  # For the last prompt's pages to be stored.
    began_at = time.monotonic()
    DIRECT_HTTP.open(request).close()
    return 1000 * (time.monotonic() - began_at)


def copy_rate():
    host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    device, seconds = host.cuda(), []
    for _ in range(3):
        began_at = time.monotonic()
        device.copy_(host)
        torch.cuda.synchronize()
        seconds.append(time.monotonic() - began_at)
    return len(host) / min(seconds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--pool-tokens", type=positive, required=True)
    parser.add_argument("--prompt-tokens", type=positive, default=30_000)
    parser.add_argument("--token-bytes", type=positive, default=147_456, help="of KV (default: Qwen3-8B's)")
    arguments = parser.parse_args()
    rng = random.Random()
    count = -(-arguments.pool_tokens // arguments.prompt_tokens) + 1
    prompts = [rng.choices(range(200), k=arguments.prompt_tokens) for _ in range(count)]
    if torch.cuda.is_available():
        print(f"a plain copy to the GPU: {copy_rate() / 1e9:.1f} GB/s")
    for name, _, url in (each.partition("=") for each in arguments.servers):
        with DIRECT_HTTP.open(f"{url}/v1/models") as response:
            model = json.load(response)["data"][0]["id"]
        # Each round goes through more prompts than the GPU holds, so each has been pushed out by its turn.
        computed, loaded = (
            statistics.median(first_token_ms(url, model, prompt) for prompt in prompts * rounds)
            for rounds in (1, 2)
        )
        cached = statistics.median(first_token_ms(url, model, prompts[-1]) for _ in range(3))
        rate = arguments.prompt_tokens * arguments.token_bytes / 1e6
        print(
            f"{name}: computed {computed:.0f} ms, from the host {loaded:.0f} ({computed / loaded:.1f}x), "
            f"from the GPU {cached:.0f}; {rate / loaded:.1f} GB/s over the whole wait"
        )


if __name__ == "__main__":
    main()
