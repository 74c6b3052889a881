"""Counts the bytes that all ranks send each other in one of DeepSeek-R1's expert layers, under DP and EP.

    python -m tests.models.exchange_bytes

The ranks are threads that run `kvbaton.models.dispatch` on random tokens and a random router.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from kvbaton.core.shard import Shard
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import Experts, Matrix
from kvbaton.models.config import ModelConfig
from kvbaton.models.dispatch import start_dispatch
from kvbaton.models.model import ForwardBatch
from tests.models.ranks import ThreadCollectives
from tests.support.big_models import DEEPSEEK_R1

R1 = ModelConfig.parse(DEEPSEEK_R1)
KERNELS = CpuKernels()


@dataclass
class Count:
    sent: int
    needed: int
    """Each token once to every other rank that holds one of its experts, and a sum in 16 bits back."""
    gathered: int
    """By a padded all-gather and a reduce-scatter in 16 bits, as in the first release."""


def exchange(lengths, *, chunks, fp8, compute=None):
    """`lengths` has each DP rank's tokens. Returns the count, and each rank's tokens, choices and sums.
    `compute(slab, choices, experts)` stands for the experts."""
    world, barriers, generator = len(lengths), {}, torch.Generator().manual_seed(0)
    hidden, held = R1.hidden_size, R1.moe.num_experts // world
    router = torch.randn(R1.moe.num_experts, hidden, generator=generator) * hidden**-0.5
    weights = Matrix(torch.empty(held, 0, 0), torch.empty(0) if fp8 else None)
    tokens = [torch.randn(length, hidden, generator=generator).bfloat16() for length in lengths]
    compute = compute or (lambda slab, *_: torch.zeros(len(slab), hidden, dtype=torch.bfloat16))

    def run(rank):
        collectives, x = ThreadCollectives(Shard(1, world, rank, True), barriers), tokens[rank]
        experts = Experts(R1.moe, router, torch.zeros(len(router)), rank * held, weights, weights, None)
        batch = ForwardBatch(KERNELS, None, {}, None, True, max(lengths), dp_has_chunks=chunks)
        dispatch = start_dispatch(batch, collectives, x, experts)
        y = dispatch.combine(torch.cat([x[:0], *(compute(*slab, experts) for slab in dispatch.receive())]))
        choices = KERNELS.choose_experts(x, experts)
        trips = sum(len(set(holders) - {rank}) for holders in (choices.ids // held).tolist())
        return collectives.sent_bytes, trips, (x, choices, y)

    with ThreadPoolExecutor(world) as pool:
        sent, trips, ranks = zip(*pool.map(run, range(world)), strict=True)
    outward = hidden + hidden // 128 * 4 if fp8 else 2 * hidden
    gathered = world * (world - 1) * max(lengths) * 4 * hidden
    return Count(sum(sent), sum(trips) * (outward + 2 * hidden), gathered), ranks


if __name__ == "__main__":
    print("| Ranks | Step | Sent, MB | Of the need | Of the first release's |")
    for world in (8, 16):
        steps = {"One prompt of 8,192": [8192] + [1] * (world - 1), "64 decodes on each rank": [64] * world}
        for index, (name, lengths) in enumerate(steps.items()):
            count, _ = exchange(lengths, chunks=not index, fp8=True)
            shares = f"{count.sent / count.needed:.3f} | {count.sent / count.gathered:.3f}"
            print(f"| {world} | {name} | {count.sent / 1e6:,.1f} | {shares} |")
