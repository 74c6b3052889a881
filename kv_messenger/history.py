"""When each layer of a job was computed, and when its writes landed. Cheap to add to."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

_WIDTH = 5


class Piece(NamedTuple):
    """The pages that one chunk completes in one layer."""

    layer: int
    bytes: int
    began_at: float | None
    """When the device could start on it. None if the pages were cached."""
    posted_at: float
    landed_at: float | None


class History:
    def __init__(self) -> None:
        # Arrays, because the garbage collector does not walk them.
        self._posts = array("d")
        self._landings = array("d")

    def __len__(self) -> int:
        return len(self._posts) + len(self._landings)

    def posted(self, layer: int, size: int, writes: int, began_at: float | None, now: float) -> None:
        self._posts.extend((layer, size, writes, -1 if began_at is None else began_at, now))

    def landed(self, now: float) -> None:
        self._landings.append(now)

    def pieces(self) -> Iterator[Piece]:
        """A completion does not say which write it is for, so they are taken to land in order."""
        count = 0
        for start in range(0, len(self._posts), _WIDTH):
            layer, size, writes, began_at, posted_at = self._posts[start : start + _WIDTH]
            count += int(writes)
            landed_at = self._landings[count - 1] if count <= len(self._landings) else None
            yield Piece(int(layer), int(size), None if began_at < 0 else began_at, posted_at, landed_at)
