"""Reads JSON as models write it, and passes on valid JSON. What is valid already passes unchanged.

It mends Python's quotes and constants, keys and words without quotes, comments, raw line breaks, bad escapes
and stray quotes in strings, and commas, colons and brackets that are missing or to spare.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvbaton.text.scanner import Scan, Scanner, Sink
from kvbaton.text.tools import CALL_END

CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_CLOSERS = {"{": "}", "[": "]"}
_MARKUP = ("<", "`")
_SPACE = re.compile(r"[ \t\r\n]*")
_GAP = re.compile(r"[\s,:]*")
_KEY = re.compile(r'[^,:{}\[\]<`"\n]*')
_WORD = re.compile(r'[^,{}\[\]<`"\n]*')
_LITERAL = re.compile(r"[^\s,{}\[\]<`\"]*")
_NAME = re.compile(r"\w*")
_LOOSE_NUMBER = re.compile(r"([-+]?)(?=\.?[0-9])(0|[1-9][0-9]*|)(?:\.([0-9]*))?([eE][-+]?[0-9]+)?")
_OPERATORS = (" + ", " - ", " * ", " / ")
_AFTER_MEMBER = re.compile(r"""\s*(,\s*["']?[\w .-]+["']?\s*:|,?\s*}[\s\]}]*($|[,;<`])|$)""")
_LOOKAHEAD = 64
_CALL_ENDS = tuple(f"{brackets}\n{CALL_END}" for brackets in ("}}", "}", ""))
"""They end a string whose last quote is missing. With their raw line break, no valid string holds one."""
_PLAIN = re.compile(r"""[^"'}\\\x00-\x1f]*""")
_ESCAPE = re.compile(r'\\["\\/bfnrt]|\\u(?!d[89a-f])[0-9a-f]{4}|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}')
_PIECE = 1024


@dataclass
class _Container:
    closer: str
    num_items: int = 0
    """In an object, keys count too."""

    @property
    def wants_key(self) -> bool:
        return self.closer == "}" and self.num_items % 2 == 0

    @property
    def wants_value(self) -> bool:
        return self.closer == "}" and self.num_items % 2 == 1

    def separator(self, gap: str) -> str:
        """To go before the next item: the model's own, if that is right."""
        wanted = ":" if self.wants_value else "," if self.num_items else ""
        return gap if gap.strip(" \t\r\n") == wanted else wanted and f"{wanted} "

    def ending(self, gap: str) -> str:
        return (": null" if self.wants_value else gap if _SPACE.fullmatch(gap) else "") + self.closer


def read_json(scanner: Scanner, sink: Sink, raw_ends: Sequence[str] = ()) -> Scan[bool]:
    """Passes on one value, and returns whether it is whole. One that is cut is left as far as it came.

    The first of `raw_ends` is a quote for strings with no escapes. The others end one that is left open.
    """
    stack: list[_Container] = []
    whole = True
    while True:
        gap = yield from read_gap(scanner)
        character = scanner.text[:1]
        if not character and scanner.cut:
            sink(gap)
            return False
        is_raw = raw_ends and (yield from scanner.accept(raw_ends[0]))
        if not is_raw and (not character or character in _MARKUP or character in "}]"):
            if not stack:
                sink("null")
                return False
            closed = stack.pop()
            sink(closed.ending(gap))
            if character not in ("}", "]"):
                sink("".join([each.closer for each in reversed(stack)]))
                return whole
            # A bracket that belongs further out closes this one on its way.
            if character == closed.closer or not _closes(character, stack):
                scanner.take(1)
        else:
            is_key = bool(stack) and stack[-1].wants_key
            if is_key and character == "{" and len(stack) == 1 and not stack[0].num_items:
                scanner.take(1)  # Doubled, as Qwen2.5's template shows them.
                continue
            if stack:
                sink(stack[-1].separator(gap))
                stack[-1].num_items += 1
            if is_raw:
                whole = yield from _raw_string(scanner, sink, raw_ends)
            elif character in "\"'":
                is_member = bool(stack) and stack[-1].closer == "}"
                whole = yield from _string(scanner, sink, is_key, is_member)
            elif character not in _CLOSERS:
                sink((yield from _word(scanner, is_key)))
            elif is_key:
                sink('""')
            else:
                sink(scanner.take(1))
                stack.append(_Container(_CLOSERS[character]))
        if not stack:
            return whole


def read_key(scanner: Scanner) -> Scan[str]:
    """With quotes or without. "" if something else comes next."""
    if scanner.text[:1] not in ('"', "'"):
        return (yield from scanner.span(_NAME))
    pieces: list[str] = []
    yield from _string(scanner, pieces.append, is_key=True, is_member=True)
    return loads("".join(pieces)) or ""


def as_number(word: str) -> str | None:
    """In JSON's spelling, if it is a number such as `+1`, `.5` or `2.`."""
    if not (match := _LOOSE_NUMBER.fullmatch(word)):
        return None
    sign, whole, fraction, exponent = match.groups()
    decimals = "" if fraction is None else f".{fraction or 0}"
    return f"{sign.strip('+')}{whole or 0}{decimals}{exponent or ''}"


def _string(scanner: Scanner, sink: Sink, is_key: bool, is_member: bool) -> Scan[bool]:
    quote = scanner.take(1)
    in_stray_quotes = False
    sink('"')
    while True:
        plain = _PLAIN.match(scanner.text)
        sink(scanner.take(plain.end() if plain else 0))
        if not scanner.text:
            if scanner.ended:
                sink("" if scanner.cut else '"')
                return False
            yield
        elif scanner.text[0] == "\\":
            sink((yield from _escape(scanner)))
        elif (yield from scanner.sees(*_CALL_ENDS)):
            sink('"')
            return True
        elif (character := scanner.take(1)) != quote:
            sink(quoted(character)[1:-1])
        elif is_key or (yield from (_ends_member if in_stray_quotes and is_member else _ends_value)(scanner)):
            sink('"')
            return True
        else:
            in_stray_quotes = not in_stray_quotes
            sink(quoted(quote)[1:-1])


def _raw_string(scanner: Scanner, sink: Sink, ends: Sequence[str]) -> Scan[bool]:
    sink('"')
    end = yield from scanner.until(ends, lambda text: sink(quoted(text)[1:-1]))
    if end in ends[1:]:
        scanner.put_back()
    sink('"' if end or not scanner.cut else "")
    return bool(end)


class Repair:
    """Of a text that is one value, and that comes in pieces."""

    def __init__(self) -> None:
        self._scanner = Scanner()
        self._pieces: list[str] = []
        self._is_followed = False
        self._scan = self._read()

    def feed(self, text: str) -> None:
        for start in range(0, len(text), _PIECE):  # A scanner is slow on a long text.
            if not self._is_followed:
                self._scanner.text += text[start : start + _PIECE]
                next(self._scan, None)

    def finish(self) -> str | None:
        """Valid JSON with its brackets closed. None if something follows the value."""
        self._scanner.ended = True
        next(self._scan, None)
        return None if self._is_followed else "".join(self._pieces)

    def _read(self) -> Scan[None]:
        yield from read_json(self._scanner, self._add)
        self._is_followed = bool((yield from self._scanner.skip()))

    def _add(self, piece: str) -> None:
        self._scanner.taken.clear()
        self._pieces.append(piece)


def repaired(text: str) -> str | None:
    repair = Repair()
    repair.feed(text)
    return repair.finish()


def loads(text: str) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _closes(bracket: str, stack: list[_Container]) -> bool:
    return any(each.closer == bracket for each in stack[-8:])


def read_gap(scanner: Scanner) -> Scan[str]:
    """What stands between two items, without its comments."""
    gap = yield from scanner.span(_GAP)
    while comment := (yield from scanner.accept("//", "/*", "# ")):
        yield from scanner.until(["*/" if comment == "/*" else "\n"], len)
        gap += yield from scanner.span(_GAP)
    return gap


def _word(scanner: Scanner, is_key: bool) -> Scan[str]:
    if is_key:
        return quoted((yield from scanner.span(_KEY)).strip())
    word = yield from scanner.span(_LITERAL)
    if scanner.cut and not scanner.text:
        return word
    if (number := as_number(word)) and not (yield from scanner.sees(*_OPERATORS)):
        return number
    return CONSTANTS.get(word.lower()) or quoted((word + (yield from scanner.span(_WORD))).strip())


def _escape(scanner: Scanner) -> Scan[str]:
    yield from scanner.wait_for(2)
    if scanner.text.startswith("\\u"):
        yield from scanner.wait_for(12 if (yield from scanner.sees("\\ud", "\\uD")) else 6)
    ahead = scanner.text[:12]
    if (escape := _ESCAPE.match(ahead.lower())) and ahead[1:2] == escape[0][1] and escape[0].isascii():
        return scanner.take(escape.end())
    if scanner.cut and re.fullmatch(r"(\\u[0-9a-fA-F]{0,4})*\\?", scanner.text):
        return scanner.take(len(scanner.text))
    if re.match(r"\\u[0-9a-fA-F]{4}", ahead):  # Half of a surrogate pair, which is not text.
        scanner.take(6)
        return "\\ufffd"
    if ahead.startswith("\\'"):
        return scanner.take(2)[1]
    return scanner.take(1) * 2


def _ends_value(scanner: Scanner) -> Scan[bool]:
    """After a quote: whether it closed its string, or is one that the model did not escape."""
    space = yield from scanner.span(_SPACE)
    following = scanner.text[:1]
    scanner.put_back()
    return following in ("", ",", "}", "]", *_MARKUP) or (bool(space) and following in "\"'/#")


def _ends_member(scanner: Scanner) -> Scan[bool]:
    """The same, for a quote that may pair with a stray one, as in `print("a", "b")`. It takes more proof."""
    yield from scanner.wait_for(_LOOKAHEAD)
    return bool(_AFTER_MEMBER.match(scanner.text[:_LOOKAHEAD]))
