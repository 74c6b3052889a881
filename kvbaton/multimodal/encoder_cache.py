"""The embeddings of recent tiles, in a table on the device that a step's lines point into.

Steps run in order, so a place can be given to another tile as soon as the steps that use it are launched.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.sizing import Sizes
from kvbaton.engine.step import S, Step
from kvbaton.kernels import columns
from kvbaton.kernels.stream import Stream
from kvbaton.models.vision import Vision
from kvbaton.scheduler.batch import Chunk

BATCH = 16
"""Tiles that are encoded together."""


def places(vision: Vision, sizes: Sizes) -> int:
    """Enough for a step in which every chunk begins and ends inside a tile."""
    return sizes.step_tokens // vision.tile_tokens + 2 * sizes.seats


class EncoderCacheIndex:
    """The host's record of one attention group's table."""

    def __init__(self, vision: Vision, sizes: Sizes) -> None:
        self._tile_tokens, self._room = vision.tile_tokens, places(vision, sizes)
        self._places: OrderedDict[tuple[bytes, int], int] = OrderedDict()

    def show(self, chunks: list[Chunk[S]], step: Step) -> None:
        """Points the chunks' lines at their embeddings, and gives the step the tiles that are not there."""
        line, size = step.decodes, self._tile_tokens
        for chunk in chunks:
            sample = chunk.sequence
            for picture in sample.pictures:
                first, end = np.searchsorted(picture.positions, [chunk.start, chunk.end]).tolist()
                for tile in range(first // size, -(-end // size) if end > first else 0):
                    if (key := (picture.digest, tile)) not in self._places:
                        full = len(self._places) == self._room
                        self._places[key] = self._places.popitem(last=False)[1] if full else len(self._places)
                        step.tiles[self._places[key]] = (
                            sample.tiles[picture.digest][tile].reshape(-1).view(np.int32)
                        )
                    self._places.move_to_end(key)
                    own = np.arange(max(first, tile * size), min(end, (tile + 1) * size))
                    lines = picture.positions[own] - chunk.start + line
                    step.inputs[lines, columns.IMAGE] = 1 + self._places[key] * size + own % size
            if sample.pictures and chunk.end > sample.pictures[-1].positions[-1]:
                sample.tiles = {}
            line += chunk.end - chunk.start


class EncoderCache:
    """One rank's table. Every rank of a group runs the whole encoder."""

    def __init__(
        self, vision: Vision, encode: Callable[[Tensor], Tensor], sizes: Sizes, embedding: Tensor
    ) -> None:
        self._encode, edge = encode, vision.tile_edge
        self.table = embedding.new_zeros(1 + places(vision, sizes) * vision.tile_tokens, embedding.shape[1])
        self._by_place = self.table[1:].unflatten(0, (-1, vision.tile_tokens))
        self._pixels = embedding.new_zeros(BATCH, edge, edge, 3, dtype=torch.uint8)

    def add(self, tiles: dict[int, np.ndarray], stream: Stream) -> None:
        for start in range(0, len(tiles), BATCH):
            batch = list(tiles)[start : start + BATCH]
            for pixels, place in zip(self._pixels, batch, strict=False):
                stream.put(pixels.view(-1).view(torch.int32), tiles[place])
            stream.run(partial(self._fill, batch))

    def warm_up(self) -> None:
        for count in range(BATCH, 0, -1):
            self._fill([0] * count)

    def _fill(self, batch: list[int]) -> None:
        for place, embeddings in zip(batch, self._encode(self._pixels[: len(batch)]), strict=True):
            self._by_place[place] = embeddings
