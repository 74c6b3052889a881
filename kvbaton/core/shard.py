"""Which part of a model one rank holds."""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True)
class Piece:
    """One of `count` pieces of an axis."""

    index: int
    count: int
    first_copy: bool
    """True on exactly one of the ranks that hold this piece."""

    def of(self, size: int) -> range:
        """If `count` does not divide the size, the last pieces are shorter."""
        longest = -(-size // self.count)
        return range(size)[self.index * longest :][:longest]


@dataclass(frozen=True)
class Section(Piece):
    """A piece of a part of an axis: of that from `start` to `end`, if the whole is `total` long."""

    start: int
    end: int
    total: int

    @staticmethod
    def of_each(piece: Piece, sizes: list[int]) -> list["Section"]:
        """For an axis whose parts are in that proportion."""
        bounds = [0, *itertools.accumulate(sizes)]
        return [
            Section(piece.index, piece.count, piece.first_copy, start, end, total=bounds[-1])
            for start, end in itertools.pairwise(bounds)
        ]

    def of(self, size: int) -> range:
        part = range(size * self.start // self.total, size * self.end // self.total)
        own = super().of(len(part))
        return part[own.start : own.stop]


@dataclass(frozen=True)
class Grains(Piece):
    """A piece that begins at a multiple of `grain`, and is as even with the others as that allows."""

    grain: int

    def of(self, size: int) -> range:
        total = -(-size // self.grain)
        start, stop = (index * total // self.count * self.grain for index in (self.index, self.index + 1))
        return range(size)[start:stop]


@dataclass(frozen=True)
class Shard:
    """A node has `dp` DP ranks of `tp` ranks each. A request lives in one DP rank; experts span them all."""

    tp: int = 1
    dp: int = 1
    rank: int = 0
    expert_parallel: bool = False
    """Each rank holds some experts whole, instead of a slice of every expert."""

    @property
    def world(self) -> int:
        return self.tp * self.dp

    @property
    def dp_rank(self) -> int:
        return self.rank // self.tp

    @property
    def tp_rank(self) -> int:
        """TP rank 0 samples and counts layers."""
        return self.rank % self.tp

    @property
    def whole(self) -> Piece:
        """Of a tensor that every rank holds."""
        return Piece(0, 1, self.rank == 0)

    def in_group(self, replicas: int = 1) -> Piece:
        """Of a tensor that each DP rank splits, with `replicas` neighbours holding the same piece."""
        first = self.dp_rank == 0 and self.tp_rank % replicas == 0
        return Piece(self.tp_rank // replicas, self.tp // replicas, first)

    @property
    def in_node(self) -> Piece:
        return Piece(self.rank, self.world, True)
