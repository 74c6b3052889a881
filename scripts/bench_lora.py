"""What adapters cost a decode step: python scripts/bench_lora.py SHAPE [flags of `kvbaton serve`]"""

import json
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import uvloop

from kvbaton.bench.decode import Load
from kvbaton.bench.private_cluster import private_cluster
from kvbaton.client import Client
from kvbaton.lora.peft import CONFIG, WEIGHTS, projections
from kvbaton.models.checkpoint import Checkpoint

ADAPTERS, RANK, STREAMS, CONTEXT = 8, 16, 32, 1024


class Mixed(Load):
    async def _stream(self, session, index, context, settings):
        await super()._stream(session, index, context, settings | {"model": f"a{index % ADAPTERS}"})


def save(folder, shape):
    tensors = {}
    for name, (outputs, inputs) in projections(Checkpoint(shape).config).items():
        for half, size in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            tensors[f"base_model.model.{name}.lora_{half}.weight"] = torch.randn(size).bfloat16() / 100
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"lora_alpha": RANK}))
    return f"{folder.name}={folder}"


def measure(kind, *flags):
    argv = [*sys.argv[1:], "--load-format", "dummy", "--prefillers", "0", *flags]
    with private_cluster(argv) as serve, Client(serve.grpc_address) as client:
        load = kind(f"http://{serve.http_address}", client.cluster().nodes[0].metrics_url, 1.5)
        return uvloop.run(load.measure(STREAMS, CONTEXT))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        modules = [save(Path(scratch) / f"a{index}", sys.argv[1]) for index in range(ADAPTERS)]
        base, mixed = measure(Load), measure(Mixed, "--max-loras", str(ADAPTERS), "--lora-modules", *modules)
    print(f"{STREAMS} streams: {base.step_ms:.2f} ms a step without LoRA, and {mixed.step_ms:.2f} ms with")
    print(f"{ADAPTERS} adapters of rank {RANK}: {base.step_ms / mixed.step_ms:.2f}x the throughput")
