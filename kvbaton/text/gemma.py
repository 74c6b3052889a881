"""Gemma 4's calls and reasoning.

A call is `<|tool_call>call:NAME{KEY:VALUE,...}<tool_call|>`. That is JSON with bare keys, in which a string
stands between two `<|"|>` and has no escapes.
"""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvbaton.text.json_repair import quoted
from kvbaton.text.json_schema import NOTES, enum_words, plain_properties, resolve, standing_alone
from kvbaton.text.reasoning import ReasoningFormat
from kvbaton.text.scanner import Scan
from kvbaton.text.tools import Tool, ToolFormat

if TYPE_CHECKING:
    from kvbaton.text.output_grammar import GrammarWriter
    from kvbaton.text.output_parser import OutputParser

CALL, CALL_END, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
CHANNEL, CHANNEL_END = "<|channel>", "<channel|>"
MAX_DEPTH = 8
_BARE_KEY = re.compile(r"[\w.-]+")


class GemmaFormat(ToolFormat):
    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return self.head % name + _written(arguments) + self.tail

    def read(self, parser: "OutputParser", opener: str) -> Scan[None]:
        scanner = parser.scanner
        yield from scanner.next("call:")
        if parser.begin_call((yield from scanner.word("{", CALL_END, leave=True))):
            yield from parser.read_arguments(raw_ends=(QUOTE, "}" + CALL_END, CALL_END))
            yield from scanner.drop_through(CALL_END, CALL)

    def grammar(self, rules: "GrammarWriter", tool: Tool, checked: bool) -> str:
        head = rules.literal(self.head % tool.name)
        if checked:
            arguments = _ValueGrammar(rules, tool).value(tool.parameters, 0) or rules.json_arguments(
                tool, True
            )
            return f"{head} {arguments} {rules.literal(CALL_END)}"
        # Free text holds no special token, so the quotes must be named.
        quotes = f"({rules.text_up_to([QUOTE, CALL_END])})*" if rules.is_token(QUOTE) else ""
        return f'{head} "{{" {quotes} {rules.text_up_to([CALL_END])}'


class _ValueGrammar:
    """The model's own spelling wherever that can be held to the schema, and JSON elsewhere."""

    def __init__(self, rules: "GrammarWriter", tool: Tool) -> None:
        self._rules = rules
        self._tool = tool
        self._references: dict[tuple[str, int], str | None] = {}
        """By depth too. A schema may refer to itself, and then only `MAX_DEPTH` ends it."""

    def value(self, schema: Any, depth: int) -> str | None:
        """None if it refers to something that only the tool's whole schema has."""
        if isinstance(schema, dict) and depth < MAX_DEPTH and (own := self._own_spelling(schema, depth)):
            return own
        alone = standing_alone(schema, self._tool.parameters)
        return None if alone is None else self._rules.json_value(alone, not self._tool.strict)

    def _own_spelling(self, schema: dict[str, Any], depth: int) -> str | None:
        rules = self._rules
        quote = rules.literal(QUOTE)
        kind = schema.get("type")
        keywords = schema.keys() - NOTES
        if keywords == {"$ref"}:
            return self._referenced(str(schema["$ref"]), depth + 1)
        if isinstance(kind, list) and not keywords:
            return self._any_of([{"type": each} for each in kind], depth)
        if kind == "string" and not keywords:
            return f"{quote} {rules.text_up_to([QUOTE, CALL_END])}"
        if kind in (None, "string") and keywords == {"enum"} and (words := enum_words(schema)):
            return f"{quote} ({' | '.join(map(rules.literal, words))}) {quote}"
        if kind is None and keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            return self._any_of(schema["anyOf"], depth)
        if kind == "array" and keywords == {"items"} and (item := self.value(schema["items"], depth + 1)):
            return rules.rule(f'"[" ({item} ("," {item})*)? "]"')
        if kind == "object" and (properties := plain_properties(schema)):
            return self._object(properties, schema.get("required", []), depth)
        return None

    def _referenced(self, reference: str, depth: int) -> str | None:
        if (reference, depth) not in self._references:
            target = resolve(self._tool.parameters, reference)
            self._references[reference, depth] = None if target is None else self.value(target, depth)
        return self._references[reference, depth]

    def _any_of(self, schemas: list[Any], depth: int) -> str | None:
        options = [self.value(each, depth + 1) for each in schemas]
        return self._rules.rule(" | ".join(map(str, options))) if options and all(options) else None

    def _object(self, properties: Mapping[str, Any], required: list[str], depth: int) -> str | None:
        """In the alphabet's order, as the template shows them. It is built from the last member."""
        first = later = ""
        for key in sorted(properties, key=str.lower, reverse=True):
            if not (value := self.value(properties[key], depth + 1)):
                return None
            member = f"{self._rules.literal(_key(key) + ':')} {value}"
            is_needed = key in required
            first = self._rules.rule(f"{member} {later}" + ("" if is_needed or not first else f" | {first}"))
            later = self._rules.rule(f'("," {member}){"" if is_needed else "?"} {later}')
        return self._rules.rule(f'"{{" {first}{"" if required else "?"} "}}"')


def _key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else quoted(key)


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_key(key)}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


CALLS = GemmaFormat(
    (CALL,),
    head="call:%s",
    tail=CALL_END,
    before=CALL,
    separator="",
    markers=(CALL, CALL_END, QUOTE),
    stops=("<|tool_response>",),
    name_follows=True,
)
REASONING = ReasoningFormat(f"{CHANNEL}thought", CHANNEL_END, markers=(CHANNEL, CHANNEL_END))
