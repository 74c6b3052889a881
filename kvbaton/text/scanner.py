"""Reads text that arrives in pieces as if it were all there.

Each method is a generator that yields while it needs more, and decides nothing that more could change. So a
parser written with them gives the same result however its text is split.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], object]
_NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and was not read."""
        self.ended = False
        self.taken: list[str] = []
        """What was read since the parser last cleared this, for when it proves to be plain text."""

    def accept(self, *markers: str) -> Scan[str]:
        """The marker that comes next, or "" and nothing is read."""
        while True:
            for marker in markers:
                if self.text.startswith(marker):
                    return self._take(len(marker))
            if self.ended or not any(marker.startswith(self.text) for marker in markers):
                return ""
            yield

    def skip(self, characters: str | None = None) -> Scan[str]:
        """Passes whitespace, or these. Returns the next character without reading it; "" at the end."""
        while True:
            self._take(len(self.text) - len(self.text.lstrip(characters)))
            if self.text or self.ended:
                return self.text[:1]
            yield

    def until(self, markers: Sequence[str], sink: Sink, *, trim: bool = False) -> Scan[str]:
        """Passes on the text before the first marker, and returns that marker; "" at the end.

        With `trim`, the whitespace before the marker is left out. One marker may end, but not hold, another.
        """
        initials = {marker[0] for marker in markers}
        while True:
            text = self.text
            if text and initials.isdisjoint(text) and not (self.ended or text[-1].isspace()):
                sink(self._take(len(text)))  # Nearly every token of a stream takes this way.
                yield
                continue
            found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
            start, marker = min(found) if found else (undecided_from(text, () if self.ended else markers), "")
            safe = len(text[:start].rstrip()) if trim and (marker or not self.ended) else start
            if safe:
                sink(self._take(safe))
            if marker or self.ended:
                self._take(start - safe + len(marker))
                return marker
            yield

    def json(self, sink: Sink) -> Scan[bool]:
        """Passes on one JSON value, by its quotes and brackets alone. Returns whether it came to its end."""
        depth = 0
        quoted = escaped = False
        while True:
            for index, character in enumerate(self.text):
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character in "<`" or (not depth and character in ",}]"):
                    sink(self._take(index))  # A number's end, or markup where a bracket was forgotten.
                    return not depth
                else:
                    quoted = character == '"'
                    depth += _NESTING.get(character, 0)
                if not (depth or quoted) and character in '"}]':
                    sink(self._take(index + 1))
                    return True
            sink(self._take(len(self.text)))
            if self.ended:
                return False
            yield

    def _take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.taken.append(taken)
        return taken


def undecided_from(text: str, markers: Sequence[str]) -> int:
    """Where a marker may begin that the text cuts short, or else the text's length."""
    first = len(text)
    for marker in markers:
        start = max(0, len(text) - len(marker) + 1)
        while 0 <= (start := text.find(marker[0], start)) < first:
            if marker.startswith(text[start:]):
                first = start
            start += 1
    return first
