"""How to cut up a product of few tokens so that every processor reads weights. Tuned on an H200.

A program takes a tile of 64 rows of weights. Where that gives too few programs, there are two ways to more:

- `fold`: each row of weights is read as several shorter rows, and so is each token. A tile then holds fewer
  outputs, and an output is the sum of the products of matching pieces. It wastes arithmetic, so it is for
  the smallest batches.
- `split`: several programs share a tile's inputs, and the last one to finish adds up their results.
"""

import functools
from typing import NamedTuple

from kvbaton.models.config_json import FP8_BLOCK

ROWS = 64
MOST_TOKENS = 128
MOST_FOLDED_LINES = 64
SHORTEST_PIECE = 512
PROGRAMS_PER_PROCESSOR = 3
SHARED_BYTES = 222 << 10
"""Of a processor. Each program takes one KiB more than it asks for."""


class Plan(NamedTuple):
    lines: int
    """Tokens times pieces, padded."""
    inputs: int
    """In a step."""
    fold: int
    split: int
    stages: int
    """Steps that are fetched ahead."""


@functools.cache
def plan(count: int, height: int, width: int, gated: bool, fp8: bool, processors: int) -> Plan | None:
    """For `count` tokens of `width` inputs and `height` outputs. None if a general kernel is better."""
    tokens, tiles = 1 << (count - 1).bit_length(), -(-height // ROWS)
    most, shortest_step = PROGRAMS_PER_PROCESSOR * processors, FP8_BLOCK if fp8 else 64
    # FP8 scales every step's product, which bounds a program by its arithmetic sooner, and takes registers.
    most_tokens = 32 if tiles > most else 64 if fp8 and (gated or 2 * tiles > processors) else MOST_TOKENS
    folded_lines, split_programs = MOST_FOLDED_LINES // (1 + (fp8 and gated)), processors * (1 + fp8)
    if not 0 < count <= most_tokens or width % shortest_step:
        return None
    piece, fold, split = width, 1, 1

    def can_halve() -> bool:
        return piece >= 2 * SHORTEST_PIECE and not piece % (2 * shortest_step)

    while can_halve() and fold < 4 and 2 * fold * tokens <= folded_lines and 2 * fold * tiles <= most:
        fold, piece = 2 * fold, piece // 2
    while can_halve() and not gated and 2 * (programs := tiles * fold * split) <= split_programs:
        if programs >= 64 and piece < 4096:  # Adding up would take longer than it saves.
            break
        split, piece = 2 * split, piece // 2

    lines = max(8, tokens * fold)
    sharing = min(-(-tiles * fold * split // processors), PROGRAMS_PER_PROCESSOR)
    for inputs in [FP8_BLOCK] if fp8 else [size for size in (256, 128, 64) if not piece % size]:
        stage_bytes = ((1 + gated) * ROWS + lines) * inputs * (1 if fp8 else 2)
        stages = min((SHARED_BYTES // sharing - 1024) // stage_bytes, piece // inputs)
        if stages == piece // inputs or (stages > 1 and stages * sharing > 2):
            break
    return Plan(lines, inputs, fold, split, stages)
