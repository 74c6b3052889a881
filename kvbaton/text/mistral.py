"""Mistral's calls and reasoning.

Older models write `[TOOL_CALLS]` and a JSON list. Those whose tokenizer has `[ARGS]` write
`[TOOL_CALLS]NAME[ARGS]{...}` for each call, some with `[CALL_ID]ID` after the name.
"""

import secrets
import string
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.text.reasoning import ReasoningFormat
from kvbaton.text.scanner import Scan
from kvbaton.text.tools import HERMES, Tool, ToolFormat

if TYPE_CHECKING:
    from kvbaton.text.output_grammar import GrammarWriter
    from kvbaton.text.output_parser import OutputParser

TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
THINK, THINK_END = "[THINK]", "[/THINK]"
ID_LENGTH = 9


class MistralFormat(ToolFormat):
    def variant(self, example: str, tokens: Collection[str]) -> ToolFormat:
        if ARGS in example or (ARGS in tokens and TOOL_CALLS not in example):
            return self
        space = " " if f"{TOOL_CALLS} [" in example else ""
        begin = f"{TOOL_CALLS}{space}["
        return replace(self, head=HERMES.head, tail="}", before="", separator=", ", begin=begin, end="]")

    def new_call_id(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))

    def read(self, parser: "OutputParser", opener: str) -> Scan[None]:
        """Either form. The model's own ids are dropped, since it repeats them."""
        scanner = parser.scanner
        if (yield from scanner.skip()) in ("[", "{"):
            yield from parser.read_json_calls(is_announced=True)
        elif parser.begin_call((yield from scanner.word(ARGS, CALL_ID, "{", leave=True))):
            if (yield from scanner.accept(CALL_ID)):
                yield from scanner.word(ARGS, "{", leave=True)
            yield from scanner.accept(ARGS)
            yield from parser.read_arguments()

    def grammar(self, rules: "GrammarWriter", tool: Tool, checked: bool) -> str:
        """The model may write an id where it has learned to."""
        literal = rules.literal
        call_id = f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/"
        arguments = rules.json_arguments(tool, checked)
        if self.begin:
            member = " ".join([literal(', "id": "'), call_id, literal('"')])
            return f"{literal(self.head % tool.name)} {arguments} ({member})? {literal(self.tail)}"
        return f"{literal(tool.name)} ({literal(CALL_ID)} {call_id})? {literal(ARGS)} {arguments}"


CALLS = MistralFormat(
    (TOOL_CALLS,),
    head=f"%s{ARGS}",
    before=TOOL_CALLS,
    separator="",
    markers=(TOOL_CALLS, CALL_ID, ARGS),
    sign=TOOL_CALLS,
    name_follows=True,
)
REASONING = ReasoningFormat(THINK, THINK_END, markers=(THINK, THINK_END))
