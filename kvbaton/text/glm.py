"""GLM's calls: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`.

A string has no quotes, and any other value is JSON. Before GLM-4.7, each part has a line of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kvbaton.text.json_repair import quoted
from kvbaton.text.reasoning import THINK_TAGS
from kvbaton.text.scanner import Scan, Scanner, Sink
from kvbaton.text.tools import CALL, CALL_END, Signature, Tool, ToolFormat
from kvbaton.text.xml_arguments import read_value, unquoted

if TYPE_CHECKING:
    from kvbaton.text.output_grammar import GrammarWriter
    from kvbaton.text.output_parser import OutputParser

KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


@dataclass(frozen=True)
class GlmFormat(ToolFormat):
    gap: str = ""
    """After the name, and after each key and value."""

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        pairs = (f"{self._opening % key}{unquoted(value)}{VALUE_END}" for key, value in arguments.items())
        return self.gap.join([name, *pairs, ""])

    def read(self, parser: "OutputParser", opener: str) -> Scan[None]:
        scanner = parser.scanner
        yield from scanner.skip()
        name = yield from scanner.word(KEY, CALL_END, "\n", "{", leave=True)
        if not (signature := parser.begin_call(name)):
            return
        if (yield from scanner.skip()) == "{":
            yield from parser.read_arguments()
        else:
            parser.end_call((yield from _read_pairs(scanner, parser.add_arguments, signature)))

    def grammar(self, rules: "GrammarWriter", tool: Tool, checked: bool) -> str:
        literal = rules.literal
        free = rules.text_up_to([VALUE_END])
        pairs: str | None
        if checked:
            pairs = rules.unquoted_arguments(tool, self._opening, VALUE_END, self.gap, free)
        else:
            before, after = map(literal, self._opening.split("%s"))
            pairs = rf"({before} /[^<>\s]+/ {after} {free} {literal(self.gap)})*"
        if pairs is None:
            pairs = f"{rules.json_arguments(tool, checked)} {literal(self.gap)}"
        return f"{literal(tool.name + self.gap)} {pairs}"

    @property
    def _opening(self) -> str:
        return f"{KEY}%s{KEY_END}{self.gap}{VALUE}"


def _read_pairs(scanner: Scanner, sink: Sink, signature: Signature) -> Scan[bool]:
    """Up to the call's end. Returns whether that came."""
    sink("{")
    separator = ""
    while (tag := (yield from scanner.until((KEY, CALL_END, CALL), len))) == KEY:
        if key := (yield from scanner.word(KEY_END, VALUE)):
            yield from scanner.next(VALUE)
            sink(f"{separator}{quoted(key)}: ")
            separator = ", "
            types = signature.types.get(key, signature.other_types)
            yield from read_value(partial(_read_text, scanner), sink, types)
    if not tag and scanner.cut:
        return False
    if tag:
        scanner.put_back()
    sink("}")
    return True


def _read_text(scanner: Scanner, sink: Sink) -> Scan[bool]:
    """`</tool_call>` is part of a value, unless the output ends with it."""
    while (tag := (yield from scanner.until((VALUE_END, CALL_END), sink))) == CALL_END:
        yield from scanner.wait_for(1)
        if scanner.text:
            sink(tag)
    return bool(tag) or not scanner.cut


CALLS_47 = GlmFormat(
    (CALL,),
    head="%s",
    before=CALL,
    after=CALL_END,
    separator="",
    markers=(KEY, KEY_END, VALUE, VALUE_END),
    stops=("<|observation|>",),
    name_follows=True,
)
CALLS_45 = replace(CALLS_47, separator="\n", gap="\n")
REASONING = replace(THINK_TAGS, sign=KEY, lead="\n")
