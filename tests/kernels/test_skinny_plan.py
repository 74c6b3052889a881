"""Whatever the shape, a plan covers the inputs exactly and fits on a processor."""

import itertools

from kvbaton.kernels.cuda.skinny_plan import ROWS, plan

WIDTHS = (64, 72, 576, 896, 1024, 1536, 3584, 4096, 7168, 12288, 18944)
HEIGHTS = (1, 330, 1024, 4096, 12288, 20000, 151936)


def test_plans_cover_the_inputs_and_fit():
    planned = 0
    counts, either = (1, 3, 8, 17, 32, 56, 128), (False, True)
    for shape in itertools.product(counts, HEIGHTS, WIDTHS, either, either, (78, 132)):
        count, height, width, gated, fp8, _ = shape
        if cut := plan(*shape):
            planned += 1
            steps, rest = divmod(width, cut.fold * cut.split * cut.inputs)
            assert not rest
            assert min(2, steps) <= cut.stages <= steps
            assert count * cut.fold <= cut.lines <= 128
            assert cut.stages * ((1 + gated) * ROWS + cut.lines) * cut.inputs * (2 - fp8) < 227 << 10
            assert cut.split == 1 or (not gated and height * cut.fold <= 1024 * ROWS)
    assert planned > 2000
