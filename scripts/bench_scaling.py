"""Whether cost grows only with the work.

python -m scripts.bench_scaling steps                 the host's time for a decode step, by streams
python -m scripts.bench_scaling activations SHAPE     a GPU's scratch memory, by the prompt's length
python -m scripts.bench_scaling memory                each process's resident memory, by requests served
"""

import argparse
import asyncio
import itertools
import json
import mmap
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from kvbaton.bench.private_cluster import private_cluster
from kvbaton.client import AsyncClient
from kvbaton.kernels import columns
from scripts.bench_engine import Ours, prefill_ms

TINY = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 10_000,
    "max_position_embeddings": 2048,
}


def steps(folder, _):
    """Scheduling, writing the step down, and committing it. The device's part is left out."""
    most = 1024
    engine = Ours(folder, device="cpu", max_num_seqs=most, max_num_batched_tokens=8192, num_blocks=80 * most)
    runner, results = engine.runtime.engine.runner, np.ones((8192 + most, columns.RESULT_WIDTH), np.int32)
    runner.launch, runner.finalize, runner.read = lambda *_: None, lambda *_: None, lambda _: results
    for streams in (1, 4, 16, 64, 256, most):
        for prompt in np.random.default_rng(streams).integers(10_000, size=(streams, 900)).tolist():
            engine.submit(prompt, 250)
        times = [time.thread_time() for step in engine.steps() if len(step) == streams]
        mean = statistics.mean(b - a for a, b in itertools.pairwise(times)) * 1e6
        print(f"{streams:>5} streams: {mean:7.0f} us a step, {mean / streams:5.1f} us a stream")
    engine.close()


def activations(folder, _):
    engine, random = Ours(folder, enable_prefix_caching=False), np.random.default_rng(0)
    for length in (8192, 32768, 131072):
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        milliseconds = prefill_ms(engine, random, length)
        scratch = (torch.cuda.max_memory_allocated() - resting) / 2**20
        print(f"{length:>7} tokens: {scratch:6.1f} MiB, {milliseconds:.0f} ms")
    engine.close()


def memory(folder, requests):
    """Prompts of up to 80 tokens, mostly prefilled remotely. Every seventh client leaves early."""

    async def client(api, numbers):
        for number in numbers:
            prompt = np.random.default_rng(number).integers(10_000, size=1 + number % 80).tolist()
            answer = api.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True)
            async for _ in answer:
                if not number % 7:
                    break
            await answer.aclose()

    async def load(serve):
        async with AsyncClient(serve.grpc_address) as api:
            pids = {"router": serve.process.pid} | {
                node.role: node.pid for node in (await api.cluster()).nodes
            }
            for first in range(0, requests, requests // 10):
                numbers = iter(range(first, first + requests // 10))
                await asyncio.gather(*(client(api, numbers) for _ in range(64)))
                pages = {
                    name: Path(f"/proc/{pid}/statm").read_text().split()[1] for name, pid in pids.items()
                }
                sizes = (f"{name} {int(count) * mmap.PAGESIZE / 2**20:.1f}" for name, count in pages.items())
                print(f"{first + requests // 10:>7} requests, MiB:", ", ".join(sizes), flush=True)

    flags = "--device cpu --load-format dummy --num-blocks 512 --min-remote-prefill 16"
    with private_cluster([folder, *flags.split()]) as serve:
        asyncio.run(load(serve))


def main():
    parts = {part.__name__: part for part in (steps, activations, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("shape", nargs="?", help="a folder with a config.json (default: a tiny model)")
    parser.add_argument("--requests", type=int, default=100_000)
    arguments = parser.parse_args()
    config = TINY
    if arguments.shape:
        config = json.loads(Path(arguments.shape, "config.json").read_text())
        config["max_position_embeddings"] = 140_000
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        parts[arguments.part](folder, arguments.requests)


if __name__ == "__main__":
    main()
