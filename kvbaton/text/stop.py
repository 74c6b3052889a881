"""Finds stop strings in a stream of text, holding back whatever may still become one."""

from collections.abc import Sequence

from kvbaton.core.errors import RequestError
from kvbaton.text.scanner import undecided_from

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256


def check_stop_strings(stops: Sequence[str]) -> None:
    if len(stops) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(stops)} strings; the limit is {MAX_STOP_STRINGS}")
    for stop in stops:
        if not 0 < len(stop) <= MAX_STOP_LENGTH:
            raise RequestError(f"a stop string must have 1 to {MAX_STOP_LENGTH} characters, not {len(stop)}")


class StopStrings:
    __slots__ = ("_include", "_initials", "_stops", "held")

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        """With `include`, the text ends after the match instead of before it."""
        self._stops = stops
        self._include = include
        self._initials = {stop[0] for stop in stops}
        self.held = ""
        """The beginning of a stop string. It belongs to the output if that ends for another reason."""

    def feed(self, new: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is safe to send, and the stop string that makes it the last.

        A match counts only if the call that completes it is `armed`.
        """
        text = self.held + new
        if armed:
            matches = [
                (start, start + len(stop))
                for stop in self._stops
                if (start := text.find(stop, max(0, len(self.held) - len(stop) + 1))) >= 0
            ]
            if matches:
                start, end = min(matches)
                self.held = ""
                return text[: end if self._include else start], text[start:end]
        safe = len(text) if self._initials.isdisjoint(text) else undecided_from(text, self._stops)
        self.held = text[safe:]
        return text[:safe], None
