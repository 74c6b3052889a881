"""Finds stop strings in a stream of text, holding back whatever may still become one."""

from bisect import bisect_left
from collections.abc import Sequence

from kvbaton.core.errors import RequestError
from kvbaton.text.reasoning import THINK_TAGS, ReasoningFormat, Thinking
from kvbaton.text.scanner import Scan, Scanner

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256


def check_stop_strings(stops: Sequence[str]) -> None:
    if len(stops) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(stops)} strings; the limit is {MAX_STOP_STRINGS}")
    for stop in stops:
        if not 0 < len(stop) <= MAX_STOP_LENGTH:
            raise RequestError(f"a stop string must have 1 to {MAX_STOP_LENGTH} characters, not {len(stop)}")


class StopStrings:
    __slots__ = ("_endings", "_include", "_initials", "_stops", "held")

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        """With `include`, the text ends after the match instead of before it."""
        self._stops = sorted(stops)
        self._include = include
        self._initials = {stop[0] for stop in stops}
        self._endings = {stop[-1] for stop in stops}
        self.held = ""
        """The beginning of a stop string. It belongs to the output if that ends for another reason."""

    def feed(self, new: str, *, armed: bool = True, last: bool = False) -> tuple[str, str | None]:
        """The text that is safe to send, and the stop string that makes it the last.

        A match counts only if the call that completes it is `armed`.
        """
        text = self.held + new
        if armed and not self._endings.isdisjoint(new):
            matches = [
                (start, start + len(stop))
                for stop in self._stops
                if (start := text.find(stop, max(0, len(self.held) - len(stop) + 1))) >= 0
            ]
            if matches:
                start, end = min(matches)
                self.held = ""
                return text[: end if self._include else start], text[start:end]
        safe = len(text) if last or self._initials.isdisjoint(text) else self._undecided_from(text)
        self.held = text[safe:]
        return text[:safe], None

    def _undecided_from(self, text: str) -> int:
        """What it passes is sent, so it looks at a character about once, however many stops there are."""
        for start in range(len(text)):
            rest = text[start:]
            place = bisect_left(self._stops, rest + "\0")
            if place < len(self._stops) and self._stops[place].startswith(rest):
                return start
        return len(text)


class AnswerStopStrings:
    """As `StopStrings`, but reasoning passes unchecked, except for stop strings that name its tags."""

    def __init__(
        self,
        stops: Sequence[str],
        thinking: Thinking,
        format: ReasoningFormat = THINK_TAGS,
        *,
        include: bool = False,
    ) -> None:
        tags = [stop for stop in stops if format.start in stop or format.end in stop]
        self._anywhere = StopStrings(tags, include=include)
        self._in_answer = StopStrings([stop for stop in stops if stop not in tags], include=include)
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._scan: Scan[None] | None = self._pass_reasoning(thinking, format)

    def feed(self, new: str, *, armed: bool = True, last: bool = False) -> tuple[str, str | None]:
        answer, tag = self._anywhere.feed(new, armed=armed, last=last)
        last = last or bool(tag)
        reasoning = ""
        if self._scan:
            self._scanner.text += answer
            self._scanner.ended = last
            next(self._scan, None)
            reasoning = "".join(self._reasoning)
            self._reasoning.clear()
            answer = "" if self._scan else self._scanner.text
        answer, matched = self._in_answer.feed(answer, armed=armed, last=last)
        return reasoning + answer, matched or tag

    def _pass_reasoning(self, thinking: Thinking, format: ReasoningFormat) -> Scan[None]:
        scanner = self._scanner

        def pass_on(_: str = "") -> None:
            self._reasoning += scanner.taken
            scanner.taken.clear()

        yield from format.skip(scanner, thinking, pass_on)
        pass_on()
        self._scan = None
