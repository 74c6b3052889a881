"""The embeddings of recent items, and the table from which a step's image tokens take theirs.

A step can touch a few tokens each of many large images. So it copies what it needs into the table, and no
item has to stay for it. The cache is bounded whatever the step, and a dropped item is encoded again.
"""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.core.sizes import Sizes
from kvbaton.kernels import columns
from kvbaton.kernels.stream import Stream
from kvbaton.models.vision import Vision
from kvbaton.scheduler.batch import Chunk

BATCH = 16
BATCH_PIXELS = 1 << 22
"""Items of one size are encoded together, within both of these."""
KEPT_NUMBERS = 1 << 27
"""The cache's size, unless one item can be larger."""


class Part(NamedTuple):
    """An item's tokens from `start` to `end` go into the table from `row` on."""

    start: int
    end: int
    row: int


@dataclass
class EncoderWork:
    """What a step asks of the cache. Items go by numbers that are never used again."""

    parts: dict[int, list[Part]] = field(default_factory=dict)
    pixels: dict[int, np.ndarray] = field(default_factory=dict)
    """Of the items that must be encoded."""
    dropped: list[int] = field(default_factory=list)


def reserved_bytes(vision: Vision, hidden_size: int, max_model_len: int, max_num_batched_tokens: int) -> int:
    """What a GPU needs for the cache, the table and the encoder's largest batch."""
    held = _capacity(vision, hidden_size, max_model_len) + max_num_batched_tokens
    encoded = max(min(vision.max_item_tokens, max_model_len), BATCH_PIXELS // vision.token_pixels)
    return 2 * held * vision.num_levels * hidden_size + encoded * vision.activation_bytes


def _capacity(vision: Vision, hidden_size: int, max_model_len: int) -> int:
    """In tokens. The item in which a step ends always stays for the next."""
    return max(min(vision.max_item_tokens, max_model_len), KEPT_NUMBERS // (vision.num_levels * hidden_size))


class _Item(NamedTuple):
    number: int
    num_tokens: int


class EncoderCacheIndex:
    """The host's record of one DP rank's cache."""

    def __init__(self, vision: Vision, hidden_size: int, sizes: Sizes) -> None:
        self._room = _capacity(vision, hidden_size, sizes.max_model_len)
        self._items: OrderedDict[tuple[bytes, int], _Item] = OrderedDict()
        self._numbers = itertools.count()
        self._dropped: list[int] = []
        """Those that the ranks have yet to hear of."""

    def assign(self, chunks: list[Chunk], inputs: np.ndarray) -> EncoderWork | None:
        """Points the chunks' `inputs` at the rows of the table that the work will fill."""
        work, row = EncoderWork(), 1
        for chunk in chunks:
            sequence = chunk.sequence
            for image in sequence.images:
                size = image.item_tokens
                first, end = np.searchsorted(image.positions, [chunk.start, chunk.end]).tolist()
                inputs[image.positions[first:end] - chunk.start, columns.IMAGE] = row + np.arange(end - first)
                for index in range(first // size, -(-end // size) if end > first else 0):
                    key = (image.digest, index)
                    if key not in self._items:
                        self._items[key] = _Item(next(self._numbers), size)
                        self._room -= size
                        work.pixels[self._items[key].number] = sequence.tiles[image.digest][index]
                    self._items.move_to_end(key)
                    part = Part(
                        start=max(0, first - index * size), end=min(size, end - index * size), row=row
                    )
                    work.parts.setdefault(self._items[key].number, []).append(part)
                    row += part.end - part.start
            if not sequence.images_from(chunk.end):
                sequence.tiles = {}
            inputs = inputs[chunk.num_tokens :]
        if not work.parts:
            return None
        while self._room < 0:
            self._drop_oldest()
        work.dropped, self._dropped = self._dropped, []
        return work

    def clear(self) -> None:
        while self._items:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        _, item = self._items.popitem(last=False)
        self._room += item.num_tokens
        self._dropped.append(item.number)


class EncoderCache:
    """One rank's. Every rank runs the whole encoder."""

    def __init__(
        self, vision: Vision, encode: Callable[[Tensor], Tensor], sizes: Sizes, embedding: Tensor
    ) -> None:
        self._vision = vision
        self._encode = encode
        self.table = embedding.new_zeros(
            vision.num_levels, 1 + sizes.max_num_batched_tokens, embedding.shape[1]
        )
        """[level, row, hidden]. The first row stays zero, for the tokens of text."""
        self._kept: dict[int, Tensor] = {}

    def run(self, work: EncoderWork, stream: Stream) -> None:
        stream.run(partial(self._use_kept, work))
        for numbers in _batches(work.pixels):
            batch = self.table.new_empty(len(numbers), *work.pixels[numbers[0]].shape, dtype=torch.uint8)
            for pixels, number in zip(batch, numbers, strict=True):
                stream.put(pixels, work.pixels[number])
            stream.run(partial(self._use_new, work, numbers, batch))

    def warm_up(self) -> None:
        edge = self._vision.low_detail_edge
        for count in range(_batch_size(edge**2), 0, -1):
            self._encode(self.table.new_zeros(count, edge, edge, 3, dtype=torch.uint8))

    def _use_kept(self, work: EncoderWork) -> None:
        for number in work.parts.keys() - work.pixels.keys():
            self._copy(self._kept[number], work.parts[number])
        for number in work.dropped:
            self._kept.pop(number, None)

    def _use_new(self, work: EncoderWork, numbers: list[int], batch: Tensor) -> None:
        for number, embeddings in zip(numbers, self._encode(batch), strict=True):
            self._copy(embeddings, work.parts[number])
            if number not in work.dropped:  # A view would keep its whole batch.
                self._kept[number] = embeddings.clone() if len(numbers) > 1 else embeddings

    def _copy(self, embeddings: Tensor, parts: list[Part]) -> None:
        for start, end, row in parts:
            self.table[:, row : row + end - start] = embeddings[:, start:end]


def _batches(pixels: dict[int, np.ndarray]) -> Iterator[list[int]]:
    by_size = defaultdict[tuple[int, ...], list[int]](list)
    for number, item in pixels.items():
        by_size[item.shape].append(number)
    for (height, width, _), numbers in by_size.items():
        count = _batch_size(height * width)
        yield from (numbers[start : start + count] for start in range(0, len(numbers), count))


def _batch_size(item_pixels: int) -> int:
    return max(1, min(BATCH, BATCH_PIXELS // item_pixels))
