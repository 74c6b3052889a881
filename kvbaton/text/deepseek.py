"""DeepSeek's calls. V3.1 has the name before the separator. V3 and R1 have `function` there, and a fence."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.text.scanner import Scan
from kvbaton.text.tools import (
    DEEPSEEK_CALL,
    DEEPSEEK_CALL_END,
    DEEPSEEK_CALLS,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_SEPARATOR,
    ToolFormat,
)

if TYPE_CHECKING:
    from kvbaton.text.output_parser import OutputParser


class DeepSeekFormat(ToolFormat):
    def read(self, parser: "OutputParser", opener: str) -> Scan[None]:
        scanner = parser.scanner
        begun = opener == DEEPSEEK_CALL
        while begun or (yield from scanner.next(DEEPSEEK_CALL)):
            begun = False
            name = yield from scanner.word(DEEPSEEK_SEPARATOR)
            if name == "function" and (yield from scanner.skip()) != "{":
                name = yield from scanner.word("\n", "```")
            if not parser.begin_call(name):
                return
            yield from scanner.next("```")
            yield from scanner.next("json", "python")
            yield from parser.read_arguments()
            yield from scanner.drop_through(DEEPSEEK_CALL_END, DEEPSEEK_CALL, DEEPSEEK_CALLS_END)


V31 = DeepSeekFormat(
    (DEEPSEEK_CALLS, DEEPSEEK_CALL),
    head=f"%s{DEEPSEEK_SEPARATOR}",
    before=DEEPSEEK_CALL,
    after=DEEPSEEK_CALL_END,
    separator="",
    begin=DEEPSEEK_CALLS,
    end=DEEPSEEK_CALLS_END,
)
V3 = replace(V31, head=f"function{DEEPSEEK_SEPARATOR}%s\n```json\n", tail="\n```", separator="\n")
