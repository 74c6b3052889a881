"""Which part of a model one rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """A node has `dp` attention groups of `tp` ranks. A request lives in one group; experts span them all."""

    tp: int = 1
    dp: int = 1
    rank: int = 0
    expert_parallel: bool = False
    """Each rank holds some experts whole, instead of a slice of every expert."""

    @property
    def world(self) -> int:
        return self.tp * self.dp

    @property
    def group(self) -> int:
        return self.rank // self.tp

    @property
    def tp_rank(self) -> int:
        """0 for a group's leader, which samples and counts layers."""
        return self.rank % self.tp
