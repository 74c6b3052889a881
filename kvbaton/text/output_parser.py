"""Takes an assistant's text apart, as it arrives, into reasoning, content and tool calls.

What looks like a call is content until its function's name is whole. From there on it is a call, and its
arguments are passed on as the model writes them.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from kvbaton.text import tools
from kvbaton.text.scanner import Scan, Scanner
from kvbaton.text.tools import Tool, ToolChoice, ToolFormat, json_type

Thinking = Literal["no", "maybe", "begun"]
"""Whether an output starts with reasoning. "begun": the prompt has opened it."""
Kind = Literal["reasoning", "content", "name", "arguments"]
"""A name comes whole, and begins a call."""
_PYTHON = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class OutputForm:
    thinking: Thinking = "no"
    format: ToolFormat | None = None
    """None if it can hold no calls."""
    choice: ToolChoice = ToolChoice()  # noqa: RUF009
    marker_ids: Collection[int] = ()
    """The parser must see these tokens, even if they are special."""


class OutputParser:
    def __init__(self, form: OutputForm) -> None:
        self.num_calls = 0
        self.in_call = False
        """The last call's arguments have not come to their end."""
        self._form = form
        self._tools = {tool.name: tool for tool in form.choice.tools}
        self._scanner = Scanner()
        self._parts: list[tuple[Kind, str]] = []
        self._content = partial(self._emit, "content")
        self._arguments = partial(self._emit, "arguments")
        self._scan = self._output()

    def feed(self, text: str, *, last: bool = False) -> list[tuple[Kind, str]]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._scan, None)
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: Kind, text: str) -> None:
        self._scanner.taken.clear()
        if kind == "name":
            self.num_calls += 1
        if self.num_calls > 1 and not self._form.choice.parallel and kind != "content":
            return
        self.in_call |= kind == "name"
        if text:
            self._parts.append((kind, text))

    def _end_call(self, whole: bool) -> None:
        self.in_call &= not whole

    def _output(self) -> Scan[None]:
        scanner = self._scanner
        form = self._form
        if form.thinking != "no":
            yield from scanner.skip()
            if (yield from scanner.accept(tools.THINK)) or form.thinking == "begun":
                yield from scanner.skip()
                yield from scanner.until([tools.THINK_END], partial(self._emit, "reasoning"), trim=True)
                yield from scanner.skip("\n")
                scanner.taken.clear()
        openers = form.format.openers if form.format else ()
        if form.format and not openers:
            yield from self._bare_calls()
        scanner.text = "".join(scanner.taken) + scanner.text  # It was neither reasoning nor a call.
        scanner.taken.clear()
        while opener := (yield from scanner.until(openers, self._content, trim=bool(openers))):
            num_calls = self.num_calls
            yield from self._marked_calls(opener)
            if self.num_calls == num_calls:
                self._content("".join(scanner.taken))
            else:  # Whitespace after a call is content only if text follows.
                scanner.taken.clear()
                if (yield from scanner.skip()):
                    scanner.text = "".join(scanner.taken) + scanner.text
                scanner.taken.clear()

    def _bare_calls(self) -> Scan[None]:
        scanner = self._scanner
        yield from scanner.skip()
        yield from scanner.accept(tools.PYTHON_TAG)
        while (yield from self._json_call(known_only=True)):
            yield from scanner.skip("; ,\n")
            scanner.taken.clear()

    def _marked_calls(self, opener: str) -> Scan[None]:
        assert self._form.format
        scanner = self._scanner
        syntax = self._form.format.syntax
        if syntax == "deepseek":
            while (yield from self._next(tools.DEEPSEEK_CALL)) and (yield from self._deepseek_call()):
                pass
            yield from scanner.accept(tools.DEEPSEEK_CALLS_END)
            return
        if opener == tools.FUNCTION or (syntax == "xml" and (yield from self._next(tools.FUNCTION))):
            called = yield from self._xml_call()
        else:
            called = yield from self._json_call(known_only=False)
        if called:
            yield from scanner.skip("}")  # Models miscount them.
            yield from self._next(tools.CALL_END)

    def _json_call(self, *, known_only: bool) -> Scan[bool]:
        """`{"name": ..., "arguments": ...}`, in any order. Returns whether it was a call."""
        scanner = self._scanner
        named = streamed = False
        arguments = "{}"
        if not (yield from self._next("{")):
            return False
        while (yield from scanner.skip()) == '"':
            key = _loads((yield from self._json_text()))
            if not (named or key in ("name", "arguments", "parameters", "type", "id")):
                return False
            if not (yield from self._next(":")):
                break
            first = yield from scanner.skip()
            holds_arguments = key in ("arguments", "parameters") and not streamed
            if holds_arguments and named and first == "{":
                streamed = True
                self._end_call((yield from scanner.json(self._arguments)))
            else:
                text = yield from self._json_text()
                value = _loads(text)
                if key == "name" and not named:
                    if not (value and isinstance(value, str)) or (known_only and value not in self._tools):
                        return False
                    named = True
                    self._emit("name", value)
                elif holds_arguments and text.strip() != "null":
                    arguments = value if isinstance(value, str) else text  # Some models quote them.
            yield from self._next(",")
        closed = yield from scanner.accept("}")
        if named and closed and not streamed:
            self._arguments(arguments)
            self._end_call(True)
        return named

    def _deepseek_call(self) -> Scan[bool]:
        """V3.1 has the name before the separator. V3 and R1 have `function` there, and a code fence."""
        assert self._form.format
        scanner = self._scanner
        name = yield from self._word(tools.DEEPSEEK_SEPARATOR)
        if name and self._form.format.tail:
            name = yield from self._word("\n")
        if not name:
            return False
        self._emit("name", name)
        if (yield from self._next("```")):
            yield from scanner.accept("json")
        if (yield from scanner.skip()) in ("`", "<"):
            self._arguments("{}")
        self._end_call((yield from scanner.json(self._arguments)))
        yield from scanner.until([tools.DEEPSEEK_CALL_END], len)
        return True

    def _xml_call(self) -> Scan[bool]:
        if not (name := (yield from self._word(">"))):
            return False
        self._emit("name", name)
        self._arguments("{")
        comma = ""
        while (yield from self._next(tools.PARAMETER)) and (key := (yield from self._word(">"))):
            self._arguments(f"{comma}{quoted(key)}: ")
            comma = ", "
            if not (yield from self._xml_value(self._tools.get(name) or Tool(name, {}), key)):
                return True
        if (yield from self._scanner.accept(tools.FUNCTION_END, tools.CALL_END)):
            self._arguments("}")
            self._end_call(True)
        return True

    def _xml_value(self, tool: Tool, key: str) -> Scan[bool]:
        """Values have no quotes here, so only the schema tells the string 1 from the number."""
        scanner = self._scanner
        ends = ("\n" + tools.PARAMETER_END, tools.PARAMETER_END)
        types = tool.types(key) if key in tool.properties else {"string"}
        yield from scanner.accept("\n")
        if types == {"string"}:
            self._arguments('"')
            closed = yield from scanner.until(ends, lambda text: self._arguments(quoted(text)[1:-1]))
            self._arguments('"' if closed else "")
        else:
            pieces: list[str] = []
            if closed := (yield from scanner.until(ends, pieces.append)):
                self._arguments(_typed("".join(pieces), types))
        return bool(closed)

    def _next(self, marker: str) -> Scan[str]:
        yield from self._scanner.skip()
        return (yield from self._scanner.accept(marker))

    def _word(self, end: str) -> Scan[str]:
        pieces: list[str] = []
        found = yield from self._scanner.until([end, "\n"], pieces.append)
        return "".join(pieces).strip() if found == end else ""

    def _json_text(self) -> Scan[str]:
        pieces: list[str] = []
        yield from self._scanner.json(pieces.append)
        return "".join(pieces)


def _typed(text: str, types: set[str]) -> str:
    """As JSON. What is none of the types becomes a string."""
    literal = _PYTHON.get(text.strip(), text.strip())
    value = _loads(literal)
    kind = json_type(value)
    if value is None and literal != "null":
        return quoted(text)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return literal if fits or "string" not in types else quoted(text)


def _loads(text: str) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
