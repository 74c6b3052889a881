"""Times kvbaton's decode kernels beside FlashInfer's, on the heads of Qwen3-8B and DeepSeek-R1.

Each figure is microseconds a layer: the median replay of a CUDA graph of 16 layers, each with its own pages.
It needs a Hopper GPU.
"""

import functools
import itertools
import random
import statistics

import flashinfer
import torch

from kv_messenger import Layout
from kvbaton.kernels import columns
from kvbaton.kernels.cuda import rope
from kvbaton.kernels.cuda.decode_attention import GqaDecode
from kvbaton.kernels.cuda.mla_decode import MlaDecode
from kvbaton.kernels.kv_interface import Heads
from kvbaton.kernels.shapes import AttentionShape, MlaConfig

HEADS, KV_HEADS, DIM, PAGE, LAYERS, MAX_PAGES = 32, 8, 128, 16, 16, 2560
MLA = MlaConfig(1536, 512, 128, 64, 128, rope_interleave=True)
DEVICE = torch.device("cuda", 0)
BATCHES = {
    "1 x 1,024": [1024],
    "8 x 1,024": [1024] * 8,
    "32 x 1,024": [1024] * 32,
    "128 x 1,024": [1024] * 128,
    "128 of 320 to 1,744": [16 * (20 + index * 37 % 90) for index in range(128)],
    "1 x 16,384": [16384],
    "31 x 512 + 16,384": [512] * 31 + [16384],
}


def microseconds(layer, pool):
    layer(pool[0])
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for kv in pool:
            layer(kv)
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(22)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1000 / len(pool)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16, device=DEVICE)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Batch:
    def __init__(self, lengths, heads=HEADS, kv_heads=KV_HEADS, dim=DIM, vectors=2):
        self.lengths = lengths
        total = sum(lengths) // PAGE
        self.layout = Layout(LAYERS, total, kv_heads, PAGE, dim, "bfloat16", vectors)
        self.pool, self.queries = randn(*self.layout.shape), randn(len(lengths), heads, dim)
        self.out = torch.empty_like(self.queries)
        free = random.Random(0).sample(range(total), total)
        self.pages = [[free.pop() for _ in range(length // PAGE)] for length in lengths]
        self.table = integers(
            [[0] * columns.PAGES + own + [0] * (MAX_PAGES - len(own)) for own in self.pages]
        )
        self.table[:, columns.LENGTH] = self.table[:, columns.LAST] = integers(lengths) - 1
        self.inputs = integers([[0] * columns.INPUT_WIDTH] * len(lengths))
        newest = [[row, len(own) - 1, own[-1]] for row, own in enumerate(self.pages)]
        self.inputs[:, [columns.ROW, columns.PAGE_INDEX, columns.PAGE]] = integers(newest)

    def ours(self):
        attention = GqaDecode(AttentionShape(HEADS, KV_HEADS, DIM, DIM**-0.5), self.layout, 256, DEVICE)
        attention.begin(self.inputs, self.table)
        return microseconds(lambda kv: attention.run(self.queries, kv, self.table, self.out), self.pool)

    def fa2(self):
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE)
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend="fa2"
        )
        starts = integers([0, *map(len, self.pages)]).cumsum(0).int()
        pages, tails = (
            integers([page for own in self.pages for page in own]),
            integers([PAGE] * len(self.pages)),
        )
        wrapper.plan(starts, pages, tails, HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16)
        return microseconds(
            lambda kv: wrapper.run(self.queries, (kv[:, :, 0], kv[:, :, 1]), out=self.out), self.pool
        )

    def xqa(self):
        scratch, locks = torch.zeros(2, 128 << 20, dtype=torch.uint8, device=DEVICE)
        tables = self.table[:, columns.PAGES :].contiguous(), integers(self.lengths)[:, None]
        rest = (*tables, self.out[:, None], scratch, locks, KV_HEADS, PAGE)
        return microseconds(
            lambda kv: flashinfer.xqa(
                self.queries[:, None], kv[:, :, 0], kv[:, :, 1], *rest, kv_layout="HND"
            ),
            self.pool,
        )


class MlaBatch(Batch):
    def __init__(self, lengths, heads):
        super().__init__(lengths, heads, 1, 576, 1)
        self.model = AttentionShape(heads, 1, 576, 576**-0.5, mla=MLA)
        self.out = randn(len(lengths), heads, 512)

    def ours(self):
        """FlashInfer's kernel too, but on the plan that kvbaton makes on the GPU."""
        dtypes = (*[torch.bfloat16] * 3, torch.int32)
        module = flashinfer.jit.gen_batch_mla_module("fa3", *dtypes, 512, 64, False).build_and_load()
        attention = MlaDecode(self.model, self.layout, module, 256, torch.bfloat16, DEVICE)
        attention.begin(self.inputs, self.table)
        return microseconds(lambda kv: attention.run(self.queries, kv, self.table, self.out), self.pool)

    def fa3(self):
        """On FlashInfer's own plan, which needs the lengths on the host. Neither plan is timed."""
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE)
        wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        starts = integers([0, *map(len, self.pages)]).cumsum(0).int()
        pages = integers([page for own in self.pages for page in own])
        tables = (integers(range(len(starts))), starts, pages, integers(self.lengths))
        shape = (self.model.num_heads, 512, 64, PAGE)
        wrapper.plan(*tables, *shape, False, self.model.softmax_scale, torch.bfloat16, torch.bfloat16)
        queries = self.queries.split(512, 2)
        return microseconds(
            lambda kv: wrapper.run(*queries, *kv[:, 0, 0].split(512, 2), out=self.out), self.pool
        )


def time_rope(tokens):
    pool = randn(*Layout(LAYERS, tokens // PAGE + 1, KV_HEADS, PAGE, DIM, "bfloat16").shape)
    qkv, norms = randn(tokens, (HEADS + 2 * KV_HEADS) * DIM), Heads(randn(DIM), randn(DIM), 1e-6)
    cos_sin, positions = torch.rand(tokens, DIM, device=DEVICE), integers(range(tokens))
    inputs = positions[:, None].repeat(1, columns.INPUT_WIDTH)
    q, k, _ = qkv.view(tokens, -1, DIM).split([HEADS, KV_HEADS, KV_HEADS], 1)

    def separately(_):
        flashinfer.rmsnorm(q, norms.query_norm, out=q)
        flashinfer.rmsnorm(k, norms.key_norm, out=k)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q.flatten(1), k.flatten(1), DIM, cos_sin)

    return microseconds(lambda kv: rope.rope_store(qkv, norms, cos_sin, inputs, kv), pool), microseconds(
        separately, pool
    )


def compare(title, make_batch, kernels):
    print(f"{title:<20}" + "".join(f"{kernel:>9}" for kernel in kernels))
    for name, lengths in BATCHES.items():
        batch, times, outputs = make_batch(lengths), [], []
        for kernel in kernels:
            batch.out.fill_(torch.nan)
            times.append(getattr(batch, kernel)())
            outputs.append(batch.out.clone())
            torch.testing.assert_close(outputs[-1], outputs[0], atol=0.01, rtol=0.02)
        print(f"{name:<20}" + "".join(f"{time:>9.1f}" for time in times))


def compare_mla():
    for heads in (128, 16):  # Under data-parallel attention, and on one rank of eight.
        compare(f"MLA, {heads} heads", functools.partial(MlaBatch, heads=heads), ("ours", "fa3"))


def main():
    print(torch.cuda.get_device_name())
    compare("decode attention", Batch, ("ours", "fa2", "xqa"))
    compare_mla()
    print(f"{'norms and RoPE':<20}{'ours':>9}{'theirs':>9}  (ours also stores K and V)")
    for tokens in (1, 128, 8192):
        print(f"{f'{tokens} tokens':<20}" + "".join(f"{time:>9.1f}" for time in time_rope(tokens)))


if __name__ == "__main__":
    main()
