"""How to cut up a GEMM of 4-bit weights, on an H200."""

from typing import NamedTuple

from kvbaton.kernels.cuda.gemm import Tile

MAX_SPLIT = 8
FEWEST_STEPS = 2


class Plan(NamedTuple):
    tile: Tile
    programs_per_sm: float = 0
    """Several programs share a tile's inputs, while that makes no more than this many."""
    prefetch_k: int = 0
    """Of how many inputs a program fetches the weights into the L2 cache, before it waits for the tokens."""

    def split(self, num_tiles: int, k: int, num_sms: int) -> int:
        steps = -(-k // self.tile.k)
        most = max(1, min(int(self.programs_per_sm * num_sms / num_tiles), MAX_SPLIT, steps // FEWEST_STEPS))
        most = 1 << most.bit_length() - 1  # Each is a kernel to compile.
        return -(-steps // -(-steps // most))  # None is left without a step.


PROJECTIONS = {
    16: Plan(Tile(16, 64, 512, 4, 3), 2, 1024),
    32: Plan(Tile(32, 64, 256, 4, 3), 3, 1024),
    64: Plan(Tile(64, 64, 256, 4, 3), 3, 512),
    384: Plan(Tile(128, 128, 128, 8, 3), 1),
    767: Plan(Tile(256, 128, 128, 8, 3), 1),
}
"""By the most tokens that each is for. For more, a matrix is widened for cuBLAS."""
EXPERTS = {
    2: Plan(Tile(16, 64, 256, 4, 5), 3),
    10: Plan(Tile(16, 128, 128, 4, 3)),
    24: Plan(Tile(32, 128, 128, 4, 3)),
    56: Plan(Tile(64, 128, 128, 4, 3)),
    1 << 31: Plan(Tile(128, 128, 128, 8, 3)),
}
"""By the most pairs that an expert gets on average."""


def choose(plans: dict[int, Plan], amount: float) -> Plan | None:
    return next((plan for most, plan in plans.items() if amount <= most), None)
