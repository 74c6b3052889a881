"""The functions that a request offers, and the formats in which models write calls of them."""

import json
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvbaton.text.json_schema import resolve, type_name
from kvbaton.text.scanner import Scan

if TYPE_CHECKING:
    from kvbaton.text.output_grammar import GrammarWriter
    from kvbaton.text.output_parser import OutputParser

MAX_ALTERNATIVES = 256
NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Signature:
    """What it takes to read a call whose values have no quotes."""

    types: Mapping[str, set[str]]
    other_types: set[str]
    """Of a parameter that the schema does not list."""
    enforced: bool
    """A grammar sees to it that every tag is closed."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """A JSON schema."""
    strict: bool = False

    @property
    def properties(self) -> Mapping[str, Any]:
        return _properties(self.parameters)

    def types(self, schema: Any) -> set[str]:
        """The JSON types that one of its parameters may have; none if its schema does not say."""
        return {kind for each in self.alternatives(schema) for kind in _types(each)}

    def alternatives(self, schema: Any) -> Iterator[dict[str, Any]]:
        """One of its schemas, and those that this refers to or chooses among."""
        waiting = [schema]
        seen: set[int] = set()
        while waiting and len(seen) < MAX_ALTERNATIVES:
            schema = waiting.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            yield schema
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(schema.get(key))[:MAX_ALTERNATIVES]
            if isinstance(schema.get("$ref"), str):
                waiting.append(resolve(self.parameters, schema["$ref"]))

    def signature(self, *, required: bool) -> Signature:
        types: dict[str, set[str]] = {}
        for schema in self.alternatives(self.parameters):
            for key, each in _properties(schema).items():
                types.setdefault(key, set()).update(self.types(each))
        other_types = self.types(self.parameters.get("additionalProperties")) or {"string"}
        return Signature(types, other_types, enforced=required or self.strict)


@dataclass(frozen=True)
class ToolChoice:
    tools: Sequence[Tool] = ()
    """Those that may be called."""
    required: bool = False
    parallel: bool = True
    narrowed: bool = False
    """The model is shown more tools than it may call."""
    named: bool = False
    """The request asks for one call of one function."""

    @property
    def is_held(self) -> bool:
        """Whether it takes a grammar."""
        return self.required or self.narrowed or any(tool.strict for tool in self.tools)


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `begin`, then `before`, `head`, arguments, `tail` and `after` for each, then `end`.

    Here the arguments are JSON. A subclass may write, read and enforce a call in its own way.
    """

    openers: tuple[str, ...]
    """What calls start with, usually the first. With none, they open the answer or follow `PYTHON_TAG`."""
    head: str
    """With %s for the name."""
    tail: str = ""
    before: str = ""
    after: str = ""
    separator: str | None = "\n"
    """None if the model makes one call at a time."""
    begin: str = ""
    end: str = ""
    markers: tuple[str, ...] = ()
    """Those that a tokenizer may have as single tokens, beside `MARKERS`."""
    stops: tuple[str, ...] = ()
    """Tokens that end the model's turn, even if its checkpoint does not list them."""
    sign: str = ""
    """What tells a template's call to be of this format, if it is not just as `write` gives it."""
    name_follows: bool = False
    """An opener may be followed by a word, and not only by a bracket."""

    def variant(self, example: str, tokens: Collection[str]) -> "ToolFormat":
        """For a model whose template shows a call as `example`, and whose tokenizer has these markers."""
        return self

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = [self.before + self.write_call(name, arguments) + self.after for name, arguments in calls]
        return self.begin + ("; " if self.separator is None else self.separator).join(written) + self.end

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return self.head % name + json.dumps(arguments, ensure_ascii=False) + self.tail

    def read(self, parser: "OutputParser", opener: str) -> Scan[None]:
        """Reads on from an opener. What it leaves in the scanner's `taken` was no call."""
        return parser.read_json_or_xml_calls(opener)

    def grammar(self, rules: "GrammarWriter", tool: Tool, checked: bool) -> str:
        """Of what stands between `before` and `after`. `checked` holds the arguments to their schema."""
        arguments = rules.json_arguments(tool, checked)
        return f"{rules.literal(self.head % tool.name)} {arguments} {rules.literal(self.tail)}"


THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END = "<function=", "</function>", "<parameter=", "</parameter>"
DEEPSEEK_CALLS, DEEPSEEK_CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
DEEPSEEK_CALL, DEEPSEEK_CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
MARKERS = (
    *(THINK, THINK_END, CALL, CALL_END, PYTHON_TAG),
    *(DEEPSEEK_CALLS, DEEPSEEK_CALLS_END, DEEPSEEK_CALL, DEEPSEEK_CALL_END, DEEPSEEK_SEPARATOR),
)
"""Those that a tokenizer may have as single tokens."""

HERMES = ToolFormat((CALL,), '{"name": "%s", "arguments": ', "}", f"{CALL}\n", f"\n{CALL_END}")
LLAMA = ToolFormat((), '{"name": "%s", "parameters": ', "}", separator=None)


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _types(schema: dict[str, Any]) -> list[str]:
    values = _listed(schema.get("enum")) + ([schema["const"]] if "const" in schema else [])
    named = [schema.get("type"), *_listed(schema.get("type"))]
    return [type_name(kind) for kind in named if isinstance(kind, str)] or list(map(json_type, values))


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
