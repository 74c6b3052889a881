"""Reads text that arrives in pieces as if it were all there.

A reading method is a generator that yields while it needs more, and decides nothing that more could change.
So a parser written with them gives the same result however its text is split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], object]
MAX_HELD = 256
"""Of a name, or of whitespace that may be dropped. What is held is searched again with each token."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and was not read."""
        self.ended = False
        self.cut = False
        """It has ended, and not because its writer was done."""
        self.taken: list[str] = []
        """What was read since the parser last cleared this, for when it proves to be plain text."""

    def sees(self, *markers: str) -> Scan[str]:
        """The first of the markers that comes next, or "". Nothing is read."""
        for marker in markers:
            while len(self.text) < len(marker) and marker.startswith(self.text) and not self.ended:
                yield
            if self.text.startswith(marker):
                return marker
        return ""

    def accept(self, *markers: str) -> Scan[str]:
        """As `sees`, and reads the marker."""
        return self.take(len((yield from self.sees(*markers))))

    def next(self, *markers: str) -> Scan[str]:
        """As `accept`, after any whitespace."""
        yield from self.skip()
        return (yield from self.accept(*markers))

    def wait_for(self, count: int) -> Scan[None]:
        while len(self.text) < count and not self.ended:
            yield

    def span(self, characters: re.Pattern[str]) -> Scan[str]:
        """Reads the longest run of a class of characters, which is given as `[...]*`."""
        pieces = []
        while True:
            run = characters.match(self.text)
            assert run
            pieces.append(run[0])
            self.text = self.text[run.end() :]
            if self.text or self.ended:
                self.taken.append("".join(pieces))
                return self.taken[-1]
            yield

    def word(self, *ends: str, leave: bool = False) -> Scan[str]:
        """What comes before one of `ends`, or "" if the line ends first or is too long.

        With `leave`, that end is not read.
        """
        markers = [*ends, "\n"]
        while True:
            ahead = self.text[:MAX_HELD]
            if found := [(start, marker) for marker in markers if (start := ahead.find(marker)) >= 0]:
                start, marker = min(found)
                count = start if leave else start + len(marker)
                return self.take(count)[:start].strip() if marker in ends else ""
            if self.ended or len(ahead) == MAX_HELD:
                return ""
            yield

    def skip(self, characters: str | None = None) -> Scan[str]:
        """Passes whitespace, or these. Returns the next character without reading it; "" at the end."""
        while True:
            self.take(len(self.text) - len(self.text.lstrip(characters)))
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
                sink(self.take(len(text)))  # Nearly every token of a stream takes this way.
                yield
                continue
            found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
            start, marker = min(found) if found else (undecided_from(text, () if self.ended else markers), "")
            safe = (
                max(len(text[:start].rstrip()), start - MAX_HELD)
                if trim and (marker or not self.ended)
                else start
            )
            if safe:
                sink(self.take(safe))
            if marker or self.ended:
                self.take(start - safe + len(marker))
                return marker
            yield

    def drop_through(self, end: str, *others: str) -> Scan[None]:
        """Forgets all up to and with `end`, or up to one of the `others` if that comes first."""
        if (yield from self.until((end, *others), len)) in others:
            self.put_back()
        self.taken.clear()

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.taken.append(taken)
        return taken

    def put_back(self, count: int = 1) -> None:
        """Undoes the last reads. A marker is one read, and so is a span."""
        start = len(self.taken) - count
        self.text = "".join(self.taken[start:]) + self.text
        del self.taken[start:]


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
