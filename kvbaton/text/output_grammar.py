"""Writes the Lark grammar of an output: reasoning, then content of a given form or calls of given tools."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import MAX_CONSTRAINT_BYTES, Constraint
from kvbaton.text import tools
from kvbaton.text.json_schema import NOTES, enforceable, enum_words, plain_properties, standing_alone
from kvbaton.text.output_parser import OutputForm
from kvbaton.text.tools import Tool, ToolChoice, ToolFormat

JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Given free whitespace, a model can spend all of its tokens on it."""
ANY = "/(?s:.*)/"


def lark_string(text: str) -> str:
    """Lark has the escapes of JSON, and also wants one for DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class LarkRules:
    """A grammar that is being written. Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` has the markers that are single tokens, which a grammar can name only by their ids."""
        self._tokens = tokens
        longest_first = sorted(tokens, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[tuple[str, str], str] = {}
        self._size = 0

    def is_token(self, marker: str) -> bool:
        return marker in self._tokens

    def _grammar(self, body: str) -> str:
        rules = [f"{name}{options}: {text}" for (text, options), name in self._rules.items()]
        return "\n".join([f"start: {body}", *rules, ""])

    def content(self, content: Constraint) -> str:
        # Few requests need these, and a router starts without them.
        from llguidance import LLMatcher, grammar_from, regex_to_lark
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            if content.kind in ("json_schema", "json_object"):
                schema = json.loads(content.text or '{"type": "object"}')
                return self.json_value(schema if isinstance(schema, dict) else {"allOf": [schema]}, False)
            if content.kind == "choice":
                return self.rule(" | ".join(map(lark_string, json.loads(content.text))))
            # Alone first, or an error would quote the grammar around it.
            alone = grammar_from(content.kind, content.text)  # type: ignore[arg-type]
            if problem := LLMatcher.validate_grammar(alone):
                raise ValueError(problem)
            if content.kind == "regex":
                return self.rule(f"/{regex_to_lark(content.text, '')}/")
            return self.rule(f"%lark {{\n{any_to_lark(content.text)}\n}}")
        except Exception as error:  # Whatever a user's text does to a parser, it fails this request alone.
            raise RequestError(f"the {content.kind} is not valid: {str(error)[:1000]}") from error

    def json_value(self, schema: Mapping[str, Any], lenient: bool) -> str:
        """`lenient` passes over the keywords that cannot be enforced."""
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': JSON_STYLE | {'lenient': lenient}})}")

    def text_up_to(self, markers: Sequence[str]) -> str:
        """Text with none of them, and then the first."""
        if markers[0] in self._tokens:
            return f"{self.text_without(markers)} {self.literal(markers[0])}"
        return self.rule(f"{without(markers[1:])} {lark_string(markers[0])}", "[lazy]")

    def text_without(self, markers: Sequence[str]) -> str:
        return self._terminal(without(markers))

    def _terminal(self, text: str) -> str:
        return self._define("TEXT", text, "")

    def literal(self, text: str) -> str:
        pieces = filter(None, self._markers.split(text))
        return " ".join(f"<[{self._tokens[p]}]>" if p in self._tokens else self._string(p) for p in pieces)

    def _string(self, text: str) -> str:
        """Of a fixed text with no markers."""
        return lark_string(text)

    def rule(self, text: str, options: str = "") -> str:
        return self._define("rule", text, options)

    def _define(self, kind: str, text: str, options: str) -> str:
        self._size += 0 if (text, options) in self._rules else len(text)
        self._check_size(0)
        return self._rules.setdefault((text, options), f"{kind}_{len(self._rules)}")

    def _check_size(self, more: int) -> None:
        if max(self._size, more) > MAX_CONSTRAINT_BYTES:
            raise RequestError(f"the schemas to enforce are over the limit of {MAX_CONSTRAINT_BYTES} bytes")


class GrammarWriter(LarkRules):
    def __init__(self, form: OutputForm, choice: ToolChoice, tokens: Mapping[str, int]) -> None:
        super().__init__(tokens)
        self.form = form
        self.choice = choice

    def write(self, content: Constraint | None) -> str:
        return self._grammar(self.form.reasoning.grammar(self, content))

    def answer(self, content: Constraint | None) -> str:
        """What follows the reasoning."""
        if self.form.format:
            return self._with_calls(self.form.format, content)
        assert content
        return self.content(content)

    def any_call(self, format: ToolFormat) -> str:
        return self.rule(f"({' | '.join(self._call(format, tool) for tool in self.choice.tools)})")

    def json_arguments(self, tool: Tool, checked: bool) -> str:
        return self.json_value(tool.parameters if checked else {"type": "object"}, not tool.strict)

    def unquoted_arguments(self, tool: Tool, opening: str, closing: str, gap: str, free: str) -> str | None:
        """Each is `opening` with its key for %s, a value, `closing` and `gap`. Strings have no quotes.

        `free` is any string and its closing. None if only JSON can hold the arguments to their schema.
        """
        if (properties := plain_properties(tool.parameters)) is None:
            return None
        end = self.literal(closing)
        parameters = []
        for key, schema in properties.items():
            if not isinstance(schema, dict) or not re.fullmatch(r"[^<>\s]+", key):
                return None
            types = tool.types(schema)
            keywords = {keyword for each in tool.alternatives(schema) for keyword in each}
            if types and "string" not in types and (alone := standing_alone(schema, tool.parameters)):
                value = f"{self.json_value(alone, not tool.strict)} {end}"
            elif types <= {"string", "null"} and keywords <= NOTES | {"anyOf"}:
                value = free
            elif types == {"string"} and keywords <= NOTES | {"enum"} and (words := enum_words(schema)):
                value = f"({' | '.join(map(self.literal, words))}) {end}"
            else:
                return None
            line = f"{self.literal(opening % key)} {value} {self.literal(gap)}"
            parameters.append(line if key in tool.parameters.get("required", []) else f"({line})?")
        return " ".join(parameters)

    def _with_calls(self, format: ToolFormat, content: Constraint | None) -> str:
        choice = self.choice
        literal = self.literal
        call = f"{self.any_call(format)} {literal(format.after)}"
        if choice.parallel and format.separator is not None:
            call += f" ({literal(format.separator + format.before)} {call})*"
        opener = format.openers[0] if format.openers else ""
        rest = f"{literal((format.begin + format.before).removeprefix(opener))} {call} {literal(format.end)}"
        calls = f"{literal(opener)} {rest}"
        if not opener and tools.PYTHON_TAG in self._tokens:
            calls = f"{literal(tools.PYTHON_TAG)}? {calls}"
        if choice.required:
            return calls
        if content:
            return f"{calls} | {self.content(content)}"
        if not opener:
            text = rf"/\s*[^{{\s](?s:.*)/ & {without([tools.PYTHON_TAG])}"
            tagged = f"({literal(tools.PYTHON_TAG)} {rest})?" if tools.PYTHON_TAG in self._tokens else ""
            return f"{calls} | {self._terminal(text)} {tagged}"
        return f"{self.text_up_to(format.openers)} {rest} | {self.text_without(format.openers)}"

    def _call(self, format: ToolFormat, tool: Tool) -> str:
        if checked := tool.strict or self.choice.required:
            self._check_size(len(json.dumps(tool.parameters)))
            what = f"the schema of the tool {tool.name!r}"
            schema = enforceable({"type": "object", **tool.parameters}, what, lenient=not tool.strict)
            tool = replace(tool, parameters=schema if isinstance(schema, dict) else {"allOf": [schema]})
        return format.grammar(self, tool, checked)


def without(markers: Sequence[str]) -> str:
    return f"({ANY} & ~({ANY} ({' | '.join(map(lark_string, markers))}) {ANY}))" if markers else ANY
