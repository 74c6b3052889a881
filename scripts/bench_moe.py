"""Times a decode step of the two mixture-of-experts shapes against the GPU's memory bandwidth.

Run `python -m scripts.bench_moe` from the repository's root, on a GPU of 80 GB. The step is the real one, on
dummy weights, in a CUDA graph: the forward pass, the head and sampling. Its limit is the time to read the
weights that it touches, counting only the experts that its tokens chose, at the speed of a large copy.
"""

import argparse
import dataclasses
import itertools
import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from kvbaton.core.shard import Shard
from kvbaton.kernels import columns
from kvbaton.kernels.cuda.routing import choose_experts
from kvbaton.kernels.kv_interface import Rows, Span
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.loaded import LoadedModel
from kvbaton.models.loader import load_model
from tests.models.ranks import plain_sizes
from tests.support.big_models import DEEPSEEK_R1, QWEN3_CODER_480B

DEVICE, DTYPE, PAGE = torch.device("cuda", 0), torch.bfloat16, 16
SHAPES = {
    "Qwen3-30B-A3B, bf16": QWEN3_CODER_480B
    | {
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "moe_intermediate_size": 768,
    },
    "DeepSeek-R1, FP8, 1 + 3 layers": DEEPSEEK_R1 | {"num_hidden_layers": 4, "first_k_dense_replace": 1},
}


def milliseconds(work, repeats=20):
    work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))


def copy_bytes_per_ms():
    source, target = torch.randn(2, 1 << 29, device=DEVICE)
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source))


def tensor_bytes(thing):
    if isinstance(thing, torch.Tensor):
        return thing.nbytes
    return sum(
        map(tensor_bytes, thing if isinstance(thing, list) else getattr(thing, "__dict__", {}).values())
    )


def count_touched(x, experts):
    routed = dataclasses.replace(experts, has_shared=False)
    return len(choose_experts(x, routed).ids.unique()) + experts.has_shared


class Bench:
    def __init__(self, raw, streams, context):
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(raw))
            checkpoint = Checkpoint(folder)
        config = checkpoint.config
        pages = -(-context // PAGE)
        self.model, _ = load_model(checkpoint, Collectives(Shard()), DTYPE, DEVICE, dummy=True)
        layout = dataclasses.replace(config.page_layouts(Shard(), PAGE, "bfloat16")[0], pages=streams * pages)
        self.kv = torch.randn(layout.shape, dtype=DTYPE, device=DEVICE)
        sizes = plain_sizes([layout], config.vocab_size, layout.pages * PAGE, streams)
        self.loaded = LoadedModel(self.model, [(layout, self.kv)], sizes, DTYPE, lambda: None)
        self.kernels = self.loaded.kernels
        self.logits = torch.empty(streams, config.vocab_size, dtype=DTYPE, device=DEVICE)

        table = torch.zeros(streams, columns.PAGES + pages, dtype=torch.int32)
        table[:, columns.LENGTH], table[:, columns.TOP_K] = context - 1, config.vocab_size
        table[:, columns.LAST] = context - 1
        table[:, columns.TOKENS : columns.PAGES] = torch.randint(config.vocab_size, (streams, 1))
        table.view(torch.float32)[:, [columns.TEMPERATURE, columns.TOP_P, columns.REPETITION]] = 1
        table[:, columns.PAGES :] = torch.randperm(layout.pages).view(streams, pages)
        inputs = torch.zeros(streams, columns.INPUT_WIDTH, dtype=torch.int32)
        inputs[:, columns.ROW], inputs[:, columns.MASK] = torch.arange(streams), -1
        inputs[:, columns.PAGE_INDEX], inputs[:, columns.PAGE] = pages - 1, table[:, -1]
        self.inputs = inputs.to(DEVICE)
        self.results = self.inputs.new_zeros(streams, columns.RESULT_WIDTH)
        tables = (torch.zeros_like(self.logits, dtype=dtype) for dtype in (torch.int32, torch.float32))
        self.rows = Rows(table.to(DEVICE), *tables)

    def forward(self, inputs, spans):
        return self.model.forward(self.loaded.begin(0, inputs, self.rows, spans, wants_hidden=True))

    def decode(self, streams):
        inputs, logits = self.inputs[:streams], self.logits[:streams]
        self.model.logits(self.kernels, self.forward(inputs, []), logits)
        # No token is accepted, so that every step touches the same experts.
        self.kernels.draw(logits, inputs, self.rows, self.results, False, self.results)

    def touched(self, streams):
        """The share of experts that a step uses, and all the bytes of weights that it reads."""
        with mock.patch.object(self.kernels, "moe", wraps=self.kernels.moe) as mix:
            self.decode(streams)
        assert self.logits[:streams].isfinite().all()
        layers = [call.args[:2] for call in mix.call_args_list]
        share = statistics.mean(count_touched(x, each) / len(each.down.values) for x, each in layers)
        experts = sum(tensor_bytes([experts.gate_up, experts.down]) for _, experts in layers)
        return share, tensor_bytes([self.model.layers, self.model.head]) - (1 - share) * experts

    def graph(self, streams):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.decode(streams)
        return graph

    def prefill_ms(self, tokens):
        inputs = torch.arange(tokens, dtype=torch.int32, device=DEVICE)[:, None].repeat(
            1, columns.INPUT_WIDTH
        )
        span = Span(0, tokens, list(range(-(-tokens // PAGE))))
        return milliseconds(lambda: self.forward(inputs, [span]), repeats=3)


def print_profile(graph):
    """Kernels start while the one before them still runs, so each is charged from that one's end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    spent, calls = Counter(), Counter()
    clock = min((event.time_range.start for event in kernels), default=0)
    for event in sorted(kernels, key=lambda event: event.time_range.end):
        spent[event.name] += event.time_range.end - clock
        calls[event.name] += 1
        clock = event.time_range.end
    for name, microseconds in spent.most_common(14):
        print(f"  {microseconds:8.0f} us {calls[name]:4d} x  {name[:70]}")


def measure(name, arguments, bandwidth):
    started = time.monotonic()
    most = max(arguments.streams)
    bench = Bench(SHAPES[name], most, arguments.context)
    print(f"\n{name}, loaded in {time.monotonic() - started:.0f} s")
    print("streams  experts used  weights GB  KV GB  step ms  of the limit  counting KV")
    for streams in sorted(arguments.streams):
        share, weights = bench.touched(streams)
        kv = bench.kv.nbytes * streams / most
        graph = bench.graph(streams)
        step = milliseconds(graph.replay)
        print(
            f"{streams:7d}{share:14.0%}{weights / 1e9:12.2f}{kv / 1e9:7.2f}{step:9.2f}"
            f"{weights / bandwidth / step:13.2f}x{(weights + kv) / bandwidth / step:12.2f}x"
        )
    print_profile(graph)
    tokens = min(4096, most * arguments.context)
    print(f"a prefill of {tokens} tokens: {bench.prefill_ms(tokens):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--context", type=int, default=1024)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    bandwidth = copy_bytes_per_ms()
    print(f"{torch.cuda.get_device_name()}: a copy reads and writes {bandwidth / 1e9:.2f} TB/s")
    for name in SHAPES:
        torch.cuda.empty_cache()
        measure(name, arguments, bandwidth)


if __name__ == "__main__":
    main()
