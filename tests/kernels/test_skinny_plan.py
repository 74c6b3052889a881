"""Whatever the shape, a plan covers the inputs exactly and fits on an SM."""

import itertools

from kvbaton.kernels.cuda.skinny_plan import BLOCK_N, plan

WIDTHS = (64, 72, 576, 896, 1024, 1536, 3584, 4096, 7168, 12288, 18944)
HEIGHTS = (1, 330, 1024, 4096, 12288, 20000, 151936)


def test_plans_cover_the_inputs_and_fit():
    planned = 0
    counts, either = (1, 3, 8, 17, 32, 56, 128), (False, True)
    for shape in itertools.product(counts, HEIGHTS, WIDTHS, either, either, (78, 132)):
        m, n, k, gated, fp8, _ = shape
        if cut := plan(*shape):
            planned += 1
            steps, rest = divmod(k, cut.fold * cut.split * cut.block_k)
            assert not rest
            assert min(2, steps) <= cut.num_stages <= steps
            assert m * cut.fold <= cut.block_m <= 128
            assert (
                cut.num_stages * ((1 + gated) * BLOCK_N + cut.block_m) * cut.block_k * (2 - fp8) < 227 << 10
            )
            assert cut.split == 1 or (not gated and n * cut.fold <= 1024 * BLOCK_N)
    assert planned > 2000
