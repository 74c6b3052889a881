"""Takes an assistant's text apart, as it arrives, into reasoning, content and tool calls.

What looks like a call is content until it has named a function that was offered. From there on it is a call,
and its arguments are passed on as the model writes them, mended where they would not be JSON.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Literal, Self

from kvbaton.core.errors import RequestError
from kvbaton.text import tools
from kvbaton.text.json_repair import loads, quoted, read_gap, read_json, read_key, repaired
from kvbaton.text.reasoning import THINK_TAGS, ReasoningFormat, Thinking
from kvbaton.text.scanner import Scan, Scanner
from kvbaton.text.tools import Signature, ToolChoice, ToolFormat
from kvbaton.text.xml_arguments import read_name, read_parameters

Kind = Literal["reasoning", "content", "name", "arguments"]
"""A name comes whole, and begins a call."""
MAX_PARAMETERS = 32 << 10
MAX_QUOTED_REPAIR = 2 << 10
"""Arguments in a string are mended in one go, which must not hold up other streams."""
_ARGUMENT_KEYS = ("arguments", "parameters")
_CLOSED_EARLY = tuple(f'}},{space}"{key}"' for space in ("", " ") for key in _ARGUMENT_KEYS)
_OTHER_ARGUMENT_KEYS = ("args", "params", "input")
"""They hold the arguments too, unless the function has a parameter of that name."""
_NAME_KEYS = ("name", "function")
_LABEL_KEYS = (*_NAME_KEYS, "type", "id")


@dataclass(frozen=True)
class OutputForm:
    thinking: Thinking = "no"
    format: ToolFormat | None = None
    """None if it can hold no calls."""
    functions: Mapping[str, Signature] = field(default_factory=dict)
    """Those that may be called, by name."""
    parallel: bool = True
    named: bool = False
    """The request asks for one call of one function."""
    marker_ids: Collection[int] = ()
    """The parser must see these tokens, even if they are special."""
    reasoning: ReasoningFormat = THINK_TAGS
    lead: str = ""
    """What the output may start with that is no part of it."""

    @classmethod
    def of(
        cls,
        thinking: Thinking,
        format: ToolFormat | None,
        choice: ToolChoice,
        marker_ids: Collection[int] = (),
        reasoning: ReasoningFormat = THINK_TAGS,
    ) -> Self:
        functions = {tool.name: tool.signature(required=choice.required) for tool in choice.tools}
        if (count := sum(len(each.types) for each in functions.values())) > MAX_PARAMETERS:
            raise RequestError(f"the tools have {count} parameters together; the limit is {MAX_PARAMETERS}")
        return cls(thinking, format, functions, choice.parallel, choice.named, marker_ids, reasoning)


class OutputParser:
    """A client calls `feed`. The other public methods are for the formats, which read from `scanner`."""

    def __init__(self, form: OutputForm) -> None:
        self.num_calls = 0
        self.in_call = False
        """The last call's arguments have not come to their end."""
        self.in_reasoning = False
        self.form = form
        self._openers = form.format.openers or (tools.PYTHON_TAG,) if form.format else ()
        self.scanner = Scanner()
        self._parts: list[tuple[Kind, str]] = []
        self._reasoning = partial(self.emit, "reasoning")
        self._content = partial(self.emit, "content")
        self.add_arguments = partial(self.emit, "arguments")
        self._scan = form.reasoning.read(self)

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[tuple[Kind, str]]:
        """`cut` says of the last text that the model had more to say."""
        self.scanner.text += text
        self.scanner.ended = last
        self.scanner.cut = last and cut
        next(self._scan, None)
        parts, self._parts = self._parts, []
        return parts

    def emit(self, kind: Kind, text: str) -> None:
        self.scanner.taken.clear()
        if kind == "name":
            self.num_calls += 1
        if self.num_calls > 1 and not self.form.parallel and kind != "content":
            return
        self.in_call |= kind == "name"
        if text:
            self._parts.append((kind, text))

    def end_call(self, whole: bool) -> None:
        self.in_call &= not whole
        self.scanner.taken.clear()

    def read_tagged_output(self) -> Scan[None]:
        """Perhaps reasoning, and then content with calls in it."""
        scanner = self.scanner
        form = self.form
        yield from scanner.accept(form.lead)
        scanner.taken.clear()
        if (yield from form.reasoning.opens(scanner, form.thinking)):
            yield from self._thoughts()
        if form.format and not form.format.openers:
            yield from self._calls("")
        else:
            scanner.put_back(len(scanner.taken))
        while opener := (yield from scanner.until(self._openers, self._content, trim=bool(self._openers))):
            yield from self._calls(opener)

    def _thoughts(self) -> Scan[None]:
        """Up to the closing tag. If that never comes, the calls that the model made without it count."""
        scanner = self.scanner
        self.in_reasoning = True
        yield from scanner.skip()
        scanner.taken.clear()
        markers = [self.form.reasoning.end, *self._openers]
        while (marker := (yield from scanner.until(markers, self._reasoning, trim=True))) in self._openers:
            name_follows = marker == tools.FUNCTION or (self.form.format and self.form.format.name_follows)
            if (yield from scanner.skip()) not in "{[<" and not name_follows:
                self._reasoning("".join(scanner.taken))
                continue
            yield from self._unclosed_thoughts()
            break
        self.in_reasoning = False
        yield from scanner.skip("\n")
        scanner.taken.clear()

    def _unclosed_thoughts(self) -> Scan[None]:
        """From what may be a call. Nothing is passed on until it is known whether the reasoning is closed."""
        scanner = self.scanner
        trial = OutputParser(replace(self.form, thinking="no"))
        held: list[str] = []
        parts: list[tuple[Kind, str]] = []

        def hold(text: str) -> None:
            held.append(text)
            parts.extend(trial.feed(text))

        hold("".join(scanner.taken))
        closed = yield from scanner.until([self.form.reasoning.end], hold, trim=True)
        parts += trial.feed("", last=True, cut=scanner.cut)
        # With text after its call, a model that was cut short had only drafted it.
        if closed or not trial.num_calls or (scanner.cut and parts[-1][0] == "content"):
            self._reasoning("".join(held))
            return
        for kind, run in groupby(parts, itemgetter(0)):
            texts = list(map(itemgetter(1), run))
            for text in texts if kind == "name" else ["".join(texts)]:
                self.emit("reasoning" if kind == "content" and not self.num_calls else kind, text)
        self.in_call = trial.in_call

    def _calls(self, opener: str) -> Scan[None]:
        """Reads on from an opener, or from the answer's start. Whatever proves to be no call is content."""
        assert self.form.format
        scanner = self.scanner
        num_calls = self.num_calls
        if opener == tools.CALL:
            yield from scanner.next(tools.CALL)  # Small models write it twice.
        yield from self.form.format.read(self, opener)
        if self.num_calls > num_calls and not "".join(scanner.taken).strip():
            while (yield from scanner.next(tools.CALL_END, tools.DEEPSEEK_CALLS_END)):
                scanner.taken.clear()
            if not (yield from scanner.skip()):  # Whitespace after a call is content only if text follows.
                scanner.taken.clear()
        read = "".join(scanner.taken)
        self._content(read.rstrip())
        scanner.text = read[len(read.rstrip()) :] + scanner.text

    def read_json_or_xml_calls(self, opener: str) -> Scan[None]:
        if opener == tools.FUNCTION or (
            opener == tools.CALL and (yield from self.scanner.next(tools.FUNCTION))
        ):
            yield from self._xml_calls(wrapped=opener != tools.FUNCTION)
        else:
            yield from self.read_json_calls(is_announced=bool(opener))

    def read_json_calls(self, *, is_announced: bool) -> Scan[None]:
        """One or several, perhaps in a list or a code fence."""
        scanner = self.scanner
        yield from scanner.next(tools.PYTHON_TAG)
        fenced = yield from scanner.next("```json", "```")
        yield from scanner.next("[")
        while (yield from self._json_call(is_announced)):
            # Models miscount brackets.
            while (yield from scanner.next("}", "]", ",", ";", *(["```"] if fenced else []))):
                scanner.taken.clear()

    def _json_call(self, is_announced: bool) -> Scan[bool]:
        """`{"name": ..., "arguments": ...}`, in any order. Returns whether it was a call.

        An object that no opener has announced is given up at its first strange key, so that content streams.
        """
        scanner = self.scanner
        signature = None
        streamed = False
        members: dict[str, str] = {}
        if not (yield from scanner.next("{{", "{")):
            return False
        while True:
            yield from read_gap(scanner)
            if signature and not streamed and (yield from scanner.sees(*_CLOSED_EARLY)):
                scanner.take(1)
                continue
            if streamed and scanner.text[:1] not in ('"', "'"):
                break
            lacks_key = signature and not streamed and scanner.text.startswith("{")
            key = "arguments" if lacks_key else (yield from read_key(scanner))
            if not key or not (signature or is_announced or key in _ARGUMENT_KEYS + _LABEL_KEYS):
                break
            yield from read_gap(scanner)
            if key == "function" and not signature and (yield from scanner.accept("{")):
                continue  # OpenAI's own shape.
            if signature and not streamed and _holds_arguments(key, signature) and scanner.text[:1] == "{":
                streamed = True
                self.end_call((yield from read_json(scanner, self.add_arguments)))
                continue
            text = yield from _json_text(scanner)
            if key in _NAME_KEYS and not signature:
                if not (signature := self.begin_call(loads(text))):
                    return False
            elif key not in _LABEL_KEYS or (signature and key in signature.types):
                members[key] = text
        if not signature:
            return False
        if not streamed and (scanner.text or not scanner.cut):
            self.add_arguments(_arguments_among(members, signature))
            self.end_call(True)
        scanner.taken.clear()
        return True

    def begin_call(self, name: object) -> Signature | None:
        """If that function was offered."""
        if found := self._find(name):
            self.emit("name", found)
        return self.form.functions.get(found)

    def _find(self, name: object) -> str:
        """Models that learned from OpenAI's put a namespace before it."""
        spellings = (name, name.removeprefix("functions.")) if isinstance(name, str) else ()
        return next((each for each in spellings if each in self.form.functions), "")

    def read_arguments(self, raw_ends: Sequence[str] = ()) -> Scan[None]:
        """Of a call whose name stood before them, to its end. `raw_ends` is as for `read_json`."""
        scanner = self.scanner
        first = yield from scanner.skip()
        if first in ("`", "<") or not (first or scanner.cut) or (yield from scanner.sees(*self._openers)):
            self.add_arguments("{}")
            self.end_call(True)
        elif first == "{":
            self.end_call((yield from read_json(scanner, self.add_arguments, raw_ends)))
        elif (text := (yield from _json_text(scanner))) and (scanner.text or not scanner.cut):
            self.add_arguments(_unquoted(text) or "{}")
            self.end_call(True)
        scanner.taken.clear()

    def _xml_calls(self, *, wrapped: bool) -> Scan[None]:
        scanner = self.scanner
        while name := self._find((yield from read_name(scanner))):
            if not wrapped:  # Prose may well name a function.
                yield from scanner.skip()
                if not (yield from scanner.sees(tools.PARAMETER, tools.FUNCTION_END, '{"')):
                    return
            self.emit("name", name)
            signature = self.form.functions[name]
            self.end_call(
                (yield from read_parameters(scanner, self.add_arguments, signature, wrapped=wrapped))
            )
            if not (yield from scanner.next(tools.FUNCTION)):
                return


def _json_text(scanner: Scanner) -> Scan[str]:
    pieces: list[str] = []
    yield from read_json(scanner, pieces.append)
    return "".join(pieces)


def _holds_arguments(key: str, signature: Signature) -> bool:
    return key in _ARGUMENT_KEYS or (key in _OTHER_ARGUMENT_KEYS and key not in signature.types)


def _arguments_among(members: Mapping[str, str], signature: Signature) -> str:
    """Some models put them beside the name."""
    for key, text in members.items():
        if _holds_arguments(key, signature):
            return _unquoted(text) or "{}"
    return "{" + ", ".join(f"{quoted(key)}: {text}" for key, text in members.items()) + "}"


def _unquoted(arguments: str) -> str | None:
    """Some models write the object into a string. None if there are no arguments."""
    if not isinstance(value := loads(arguments), str):
        return None if arguments in ("null", "[]") else arguments
    if not value.strip():
        return None
    if not value.lstrip().startswith("{"):
        return arguments
    if len(value) > MAX_QUOTED_REPAIR:
        return arguments if loads(value) is None else value
    return repaired(value) or arguments
