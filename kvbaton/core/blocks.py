"""The blocks by which routers and nodes speak of a cache.

A wrong match costs time and never an answer, so the hashes are fast ones, and of blocks longer than a page.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 512
"""In between, a block is at most a sixteenth of what comes before it. 100,000 tokens make 275 blocks."""


class Block(NamedTuple):
    label: int
    """A hash of all tokens up to its end. Its lowest bit is zero, which leaves that to the reports."""
    end: int

    @classmethod
    def root(cls, scope: bytes) -> "Block":
        """`scope` is all else that the KV depends on. Prompts of different scopes share nothing."""
        return cls(xxh3_64_intdigest(scope), 0)

    def following(self, tokens: Sequence[int], limit: int) -> list["Block"]:
        """Those after it that end at `limit` or before."""
        label, start = self
        blocks: list[Block] = []
        if start + _size_at(start) > limit:
            return blocks
        data = memoryview(array("i", tokens[start:limit]))
        while (end := start + _size_at(start)) <= limit:
            label = xxh3_64_intdigest(data[start - self.end : end - self.end], label) & ~1
            blocks.append(Block(label, end))
            start = end
        return blocks


def _size_at(start: int) -> int:
    return min(max(1 << start.bit_length() >> 5, SMALLEST_BLOCK), LARGEST_BLOCK)
