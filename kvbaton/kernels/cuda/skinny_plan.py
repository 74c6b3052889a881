"""How to cut up a GEMM of few tokens so that every SM reads weights. Tuned on an H200.

A program takes a tile of 64 rows of weights. Where that gives too few programs, there are two ways to more:

- `fold`: each row of weights is read as several shorter rows, and so is each token. A tile then holds fewer
  outputs, and an output is the sum of the products of matching pieces. It wastes arithmetic, so it is for
  the smallest batches.
- `split`: several programs share a tile's inputs, and the last one to finish adds up their results.
"""

import functools
from typing import NamedTuple

from kvbaton.kernels.shapes import FP8_BLOCK

BLOCK_N = 64
MAX_TOKENS = 128
MAX_FOLDED_M = 64
SHORTEST_PIECE = 512
PROGRAMS_PER_SM = 3
SHARED_BYTES = 222 << 10
"""Of an SM. Each program takes one KiB more than it asks for."""


class Plan(NamedTuple):
    block_m: int
    """Tokens times pieces, padded."""
    block_k: int
    fold: int
    split: int
    num_stages: int
    """Steps that are fetched ahead."""


@functools.cache
def plan(m: int, n: int, k: int, gated: bool, fp8: bool, num_sms: int) -> Plan | None:
    """For `m` tokens of `k` inputs and `n` outputs. None if a general kernel is better."""
    padded_m = 1 << (m - 1).bit_length()
    tiles = -(-n // BLOCK_N)
    max_programs = PROGRAMS_PER_SM * num_sms
    shortest_step = FP8_BLOCK if fp8 else 64
    # FP8 scales every step's product, which bounds a program by its arithmetic sooner, and takes registers.
    max_m = 64 if fp8 and (gated or 2 * tiles > num_sms) else MAX_TOKENS
    if not 0 < m <= (32 if tiles > max_programs else max_m) or k % shortest_step:
        return None
    max_folded_m = MAX_FOLDED_M // 2 if fp8 and gated else MAX_FOLDED_M
    max_split_programs = 2 * num_sms if fp8 else num_sms
    piece = k
    fold = split = 1

    def can_halve() -> bool:
        return piece >= 2 * SHORTEST_PIECE and not piece % (2 * shortest_step)

    while can_halve() and 2 * fold <= min(4, max_folded_m // padded_m, max_programs // tiles):
        fold, piece = 2 * fold, piece // 2
    while can_halve() and not gated and 2 * tiles * fold * split <= max_split_programs:
        if tiles * fold * split >= 64 and piece < 4096:  # Adding up would take longer than it saves.
            break
        split, piece = 2 * split, piece // 2

    block_m = max(8, padded_m * fold)
    sharing = min(-(-tiles * fold * split // num_sms), PROGRAMS_PER_SM)
    for block_k in [FP8_BLOCK] if fp8 else [size for size in (256, 128, 64) if not piece % size]:
        stage_bytes = ((2 if gated else 1) * BLOCK_N + block_m) * block_k * (1 if fp8 else 2)
        num_stages = min((SHARED_BYTES // sharing - 1024) // stage_bytes, piece // block_k)
        if num_stages == piece // block_k or (num_stages > 1 and num_stages * sharing > 2):
            break
    return Plan(block_m, block_k, fold, split, num_stages)
