"""Qwen3-Coder's calls. Their `<parameter=KEY>` tags are turned into a JSON object as they arrive."""

import ast
import json
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvbaton.text.json_repair import CONSTANTS, Repair, as_number, loads, quoted, read_json
from kvbaton.text.scanner import Scan, Scanner, Sink
from kvbaton.text.tools import (
    CALL,
    CALL_END,
    FUNCTION,
    FUNCTION_END,
    HERMES,
    PARAMETER,
    PARAMETER_END,
    Signature,
    Tool,
    ToolFormat,
    json_type,
)

if TYPE_CHECKING:
    from kvbaton.text.output_grammar import GrammarWriter

MAX_PYTHON_CHARACTERS = 2 << 10
_NAMED = "<parameter name="
"""Another spelling of `PARAMETER`."""
_ENDS = ("\n" + PARAMETER_END, PARAMETER_END)
_NEXT_TAGS = tuple(start + tag for tag in (PARAMETER, FUNCTION_END, CALL_END) for start in ("\n", ""))


class XmlFormat(ToolFormat):
    """`head` and `tail` are for a call that only JSON can hold to its schema."""

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        lines = [f"{FUNCTION}{name}>"]
        for key, value in arguments.items():
            lines += [f"{PARAMETER}{key}>", unquoted(value), PARAMETER_END]
        return "\n".join([*lines, FUNCTION_END])

    def grammar(self, rules: "GrammarWriter", tool: Tool, checked: bool) -> str:
        free = rules.text_up_to([PARAMETER_END])
        parameters: str | None = rf'(/{PARAMETER}[^>\s]+>\n/ {free} "\n")*'
        if checked:
            parameters = rules.unquoted_arguments(tool, f"{PARAMETER}%s>\n", _ENDS[0], "\n", free)
        if parameters is None:
            return super().grammar(rules, tool, checked)
        head = rules.literal(f"{FUNCTION}{tool.name}>\n")
        return f"{head} {parameters} {rules.literal(FUNCTION_END)}"


QWEN3_CODER = XmlFormat(
    (CALL, FUNCTION), head=HERMES.head, tail=HERMES.tail, before=HERMES.before, after=HERMES.after
)


def unquoted(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_parameters(scanner: Scanner, sink: Sink, signature: Signature, *, wrapped: bool) -> Scan[bool]:
    """Up to the function's end. Returns whether that came. `wrapped` says that `<tool_call>` came first."""
    if (yield from scanner.skip()) == "{":  # JSON in place of the tags.
        is_whole = yield from read_json(scanner, sink)
        scanner.taken.clear()
        if (yield from scanner.next(FUNCTION_END)):
            scanner.taken.clear()
        return is_whole
    sink("{")
    seen: set[str] = set()
    tags = (PARAMETER, _NAMED, FUNCTION_END, CALL_END, FUNCTION, CALL)
    while (tag := (yield from scanner.until(tags, len))) in (PARAMETER, _NAMED):
        if not (key := (yield from read_name(scanner))):
            continue
        sink(f"{', ' if seen else ''}{quoted(key)}: ")
        seen.add(key)
        yield from scanner.accept("\n")
        reader = _ValueReader(scanner, signature, seen, wrapped, opener=tag, key=key)
        yield from read_value(reader.read, sink, signature.types.get(key, signature.other_types))
    if not tag and scanner.cut:
        return False
    if tag not in ("", FUNCTION_END):
        scanner.put_back()
    sink("}")
    return True


def read_value(read: Callable[[Sink], Scan[bool]], sink: Sink, types: set[str]) -> Scan[None]:
    """Passes on as JSON the text that `read` gives. Only the schema tells the string 1 from the number."""
    if types == {"string"}:
        sink('"')
        ended = yield from read(lambda text: sink(quoted(text)[1:-1]))
        sink('"' if ended else "")
    else:
        value = _TypedValue(types)
        if (yield from read(value.add)):
            sink(value.as_json())


def read_name(scanner: Scanner) -> Scan[str]:
    """The rest of an opening tag, whose last bracket models sometimes forget."""
    return (yield from scanner.word(">", "\n")).strip("\"'")


@dataclass
class _ValueReader:
    """Models forget closing tags, and values hold text that looks like tags. What follows one tells which."""

    scanner: Scanner
    signature: Signature
    seen: set[str]
    wrapped: bool
    opener: str
    key: str

    def read(self, sink: Sink) -> Scan[bool]:
        """Returns whether the value came to its end."""
        scanner = self.scanner
        if self.signature.enforced:
            return bool((yield from scanner.until(_ENDS, sink))) or not scanner.cut
        closers = (*_ENDS, f"\n</{self.key}>")
        while (tag := (yield from scanner.until(closers + _NEXT_TAGS, sink))) not in ("", _ENDS[0]):
            scanner.taken[:] = [tag]
            is_end = yield from (self._closes(tag) if tag in closers else self._is_next_tag(tag))
            scanner.put_back(len(scanner.taken))
            if not is_end:
                sink(scanner.take(len(tag)))
                continue
            scanner.take(len(tag) if tag in closers else 0)
            return True
        return bool(tag) or not scanner.cut

    def _closes(self, tag: str) -> Scan[bool]:
        """Of a closing tag in mid-line, or of one that has the parameter's own name."""
        if not (yield from self.scanner.skip()):
            return True
        following = (PARAMETER, self.opener, tag.strip(), FUNCTION_END, CALL_END, CALL, FUNCTION)
        if (yield from self.scanner.sees(*following)):
            return True
        return self.scanner.ended and any(each.startswith(self.scanner.text) for each in following)

    def _is_next_tag(self, tag: str) -> Scan[bool]:
        scanner = self.scanner
        if tag.endswith(PARAMETER):
            key = yield from scanner.word(">")
            return bool(key) and key not in self.seen and (key in self.signature.types or tag[0] == "\n")
        if tag.endswith(FUNCTION_END) and not self.wrapped:
            return True
        return not (yield from scanner.skip()) or bool((yield from scanner.sees(CALL_END, CALL, FUNCTION)))


class _TypedValue:
    """A list or an object may be in Python's spelling, which older templates teach, or in faulty JSON."""

    def __init__(self, types: Collection[str]) -> None:
        self._types = types
        self._pieces: list[str] = []
        self._repair = Repair()

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._repair.feed(text)

    def as_json(self) -> str:
        """What is none of the types becomes a string."""
        text = "".join(self._pieces)
        literal = CONSTANTS.get(text.strip().lower()) or as_number(text.strip()) or text.strip()
        value = loads(literal)
        if value is None and literal.startswith(("[", "{", "(")):
            literal = _from_python(literal) or self._repair.finish() or ""
            value = loads(literal)
        if value is None and literal != "null":
            return quoted(text)
        kind = json_type(value)
        fits = kind != "string" and (kind in self._types or (kind == "integer" and "number" in self._types))
        return literal if fits or "string" not in self._types else quoted(text)


def _from_python(text: str) -> str:
    """Python knows more of its own spelling than a repair does, but it reads a text in one go."""
    if len(text) > MAX_PYTHON_CHARACTERS:
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            written = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
        return written.encode().decode()  # It may hold half of a surrogate pair.
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return ""
