"""gpt-oss's harmony, in which an output is a row of messages: `<|start|>HEADER<|message|>BODY<|end|>`.

The prompt ends inside the first header. A header names a channel: `analysis` is reasoning, and `final` and
`commentary` are content. One with `to=functions.NAME`, before its channel or after, makes the body a call.
"""

import re
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kvbaton.core.sampling import Constraint
from kvbaton.text.reasoning import ReasoningFormat, Thinking
from kvbaton.text.scanner import Scan, Scanner, Sink
from kvbaton.text.tools import Tool, ToolFormat

if TYPE_CHECKING:
    from kvbaton.text.output_grammar import GrammarWriter
    from kvbaton.text.output_parser import Kind, OutputParser

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
ASSISTANT = f"{START}assistant"
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}" for name in ("analysis", "commentary", "final"))
_FOLLOWERS = {
    **dict.fromkeys((END, CALL, RETURN), (START, CHANNEL)),
    START: ("assistant",),
    CHANNEL: ("analysis", "commentary", "final"),
}
"""A marker ends a body only before one of these. Elsewhere the model is writing about it."""
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_WORDS = re.compile(rf"{re.escape(START)}\w*|{re.escape(CHANNEL)}\w*|{re.escape(CONSTRAIN)}\w*")


class _Header(NamedTuple):
    is_analysis: bool = False
    recipient: str = ""
    stray: str = ""
    """What the model wrote in a header that it never closed."""


class HarmonyReasoning(ReasoningFormat):
    def is_in(self, template: str) -> bool:
        return ANALYSIS in template

    def state(self, prompt_end: str, begun: str) -> Thinking:
        """With "no", the output starts in the body of the answer."""
        if prompt_end.endswith(self.start):
            return "begun"
        return "no" if begun or prompt_end.endswith(MESSAGE) else "maybe"

    def closing(self, prompt: str, *, has_tools: bool) -> str:
        answer = "" if has_tools else FINAL + MESSAGE
        return self.start + END + ASSISTANT + answer if prompt.endswith(ASSISTANT) else ""

    def skip(self, scanner: Scanner, thinking: Thinking, progress: Sink) -> Scan[None]:
        header = yield from _first_header(scanner, thinking)
        while header.is_analysis and (yield from _read_body(scanner, progress)):
            header = yield from _read_header(scanner)

    def read(self, parser: "OutputParser") -> Scan[None]:
        scanner = parser.scanner
        gaps: dict[Kind, str] = {}
        """A line break stands between two messages of one kind."""
        seen: set[Kind] = set()

        def add(kind: "Kind", text: str) -> None:
            if text:
                parser.emit(kind, gaps.pop(kind, "") + text)
                seen.add(kind)

        header = yield from _first_header(scanner, parser.form.thinking)
        while True:
            gaps.update(dict.fromkeys(seen, "\n"))
            add("content", header.stray)
            sink: Sink = partial(add, "reasoning" if header.is_analysis else "content")
            if parser.begin_call(header.recipient):
                yield from parser.read_arguments()
                sink = len
            else:
                parser.in_reasoning = header.is_analysis
            goes_on = yield from _read_body(scanner, sink)
            parser.in_reasoning = False
            if not goes_on:
                return
            header = yield from _read_header(scanner)

    def grammar(self, rules: "GrammarWriter", content: Constraint | None) -> str:
        literal = rules.literal
        choice = rules.choice
        bounds = list(_FOLLOWERS)
        body = f"{rules.text_up_to(bounds)} {literal(ASSISTANT)}"
        answer = rules.content(content) if content else rules.text_without(bounds)
        options = [rules.any_call(CALLS)] if choice.tools else []
        if rules.form.thinking == "no":
            return f"{literal(END + ASSISTANT)} {options[0]}" if choice.required else answer
        if not choice.required:
            options.append(f"{literal(FINAL)} {_header_end(rules)} {answer}")
        analysis = body if rules.form.thinking == "begun" else f"({literal(self.start)} {body})?"
        preamble = "" if choice.required or content else f"({literal(COMMENTARY + MESSAGE)} {body})?"
        return f"{analysis} {preamble} ({' | '.join(options)})"


class HarmonyFormat(ToolFormat):
    def grammar(self, rules: "GrammarWriter", tool: Tool, checked: bool) -> str:
        recipient = f" to=functions.{tool.name}"
        header = f"({rules.literal(COMMENTARY + recipient)} | {rules.literal(recipient + COMMENTARY)})"
        return f"{header} {_header_end(rules)} {rules.json_arguments(tool, checked)}"


def _header_end(rules: "GrammarWriter") -> str:
    content_types = ("", " json", f" {CONSTRAIN}json", f"{CONSTRAIN}json")
    return rules.rule(" | ".join(rules.literal(each + MESSAGE) for each in content_types))


def _first_header(scanner: Scanner, thinking: Thinking) -> Scan[_Header]:
    """Text that starts with no header is the answer."""
    if thinking != "maybe":
        return _Header(is_analysis=thinking == "begun")
    yield from scanner.skip()
    starts = (CHANNEL, "to=", START, CONSTRAIN, MESSAGE)
    if (yield from scanner.sees(*starts)):
        return (yield from _read_header(scanner))
    scanner.put_back(len(scanner.taken))
    return _Header()


def _read_header(scanner: Scanner) -> Scan[_Header]:
    pieces: list[str] = []
    is_closed = yield from scanner.until([MESSAGE], pieces.append)
    text = "".join(pieces)
    if not is_closed:
        return _Header(stray="" if scanner.cut else _HEADER_WORDS.sub("", text).strip())
    recipient = _RECIPIENT.search(text)
    return _Header(is_analysis=ANALYSIS in text, recipient=recipient[1] if recipient else "")


def _read_body(scanner: Scanner, sink: Sink) -> Scan[bool]:
    """Returns whether a header comes next."""
    while marker := (yield from scanner.until(list(_FOLLOWERS), sink)):
        followers = _FOLLOWERS[marker]
        if (yield from scanner.sees(*followers)):
            if marker in (START, CHANNEL):
                scanner.put_back()
            return True
        if any(each.startswith(scanner.text) for each in followers):  # The output ends on its way to one.
            return False
        sink(marker)
    return False


CALLS = HarmonyFormat(
    (),
    head=f"{COMMENTARY} to=functions.%s {CONSTRAIN}json{MESSAGE}",
    separator=END + ASSISTANT,
    markers=MARKERS,
    stops=(CALL, RETURN),
    sign="to=functions.",
)
REASONING = HarmonyReasoning(
    ANALYSIS + MESSAGE,
    END,
    markers=MARKERS,
    efforts=("low", "medium", "high"),
    restart=END + ASSISTANT + ANALYSIS,
)
