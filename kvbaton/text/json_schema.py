"""Rewrites a JSON schema, as pydantic, Zod and MCP servers generate them, into one that can be enforced.

Whatever the new schema allows, the old one allows too. Only a `lenient` rewrite drops a real constraint.
"""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from kvbaton.core.errors import RequestError
from kvbaton.text.one_of import are_exclusive
from kvbaton.text.patterns import NAME_PATTERNS, respelled

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""Those that are enforced. Any other is an annotation, as the standard says."""
LARGEST_BOUND = 2**53 - 1
UNREACHED_COUNT = 2**31 - 1
"""Generators write this or more for "no limit", and no output is so long."""
NOTES = {"type", "title", "description", "default", "examples"}
"""Keywords that let a string be anything."""
_PLAIN_OBJECT = NOTES | {"properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}
_OUTER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_TYPES = {
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("list", "tuple"), "array"),
    "bool": "boolean",
    "dict": "object",
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_SCHEMAS = ("items", "additionalItems", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_UNENFORCED = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_OF_CONTAINERS = ("contains", "uniqueItems", "propertyNames")
_SCALARS = ("string", "number", "integer", "boolean", "null")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_LOOKAHEADS: list[tuple[str | None, tuple[str, ...], dict[str, Any]]] = [
    ("email", (r"(?!\.)(?!.*\.\.)",), {}),
    ("duration", (r"(?!.*W)(?=\d|T\d)", r"(?=\d)"), {}),
    ("hostname", (r"(?=.{1,253}\.?$)",), {"maxLength": 253}),
    (None, (r"(?!^[-+.]*$)",), {"pattern": "[^-+.]"}),
]
"""Zod's and pydantic's own: the format that they come with, and what says the same beside that format."""


def enforceable(schema: Any, what: str, *, lenient: bool = False) -> Any:
    """`what` names the schema in an error. A schema that needs no change is returned as it is."""
    if not _problem(schema, lenient):
        return schema
    try:
        rewritten = _Rewriter(schema, what, lenient).rewrite()
    except (TypeError, RecursionError):  # A keyword's value has the wrong shape, as the error below will say.
        rewritten = schema
    if not (problem := _problem(rewritten, lenient)):
        return rewritten
    if not lenient:
        raise RequestError(f"{what} is not valid, or cannot be enforced: {problem}")
    # Some part is broken. Each parameter that is sound by itself is still held to its schema.
    properties = rewritten.get("properties") if isinstance(rewritten, dict) else None
    if not isinstance(properties, dict):
        return {"type": "object"}
    sound: Any = {key: {} if _problem(each, lenient) else each for key, each in properties.items()}
    partial = {"type": "object", "properties": sound, "required": rewritten.get("required", [])}
    return {"type": "object"} if _problem(partial, lenient) else partial


def enforceable_text(text: str, closes_objects: bool = False) -> str:
    """As `enforceable`, for the schema of a response."""
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the json_schema is not valid: {error}") from None
    rewritten = enforceable(with_closed_objects(schema) if closes_objects else schema, "the json_schema")
    return text if rewritten is schema else json.dumps(rewritten, separators=(",", ":"))


def with_closed_objects(schema: Any) -> Any:
    """An object that lists properties gets no others, unless it says that it may."""
    if isinstance(schema, list):
        return list(map(with_closed_objects, schema))
    if not isinstance(schema, dict):
        return schema
    closed = schema | {key: with_closed_objects(schema[key]) for key in _SCHEMAS if key in schema}
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: with_closed_objects(each) for name, each in schema[key].items()}
    if schema.keys() & {"properties", "patternProperties"}:
        closed.setdefault("additionalProperties", False)
    return closed


def resolve(root: Any, reference: str) -> Any:
    """What a JSON pointer such as `#/$defs/name` stands for, or None."""
    first, *keys = reference.split("/")
    target = root if first == "#" else None
    for key in keys:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        spellings = (key, unquote(key).replace("~1", "/").replace("~0", "~"))
        found = [target[each] for each in spellings if isinstance(target, dict) and each in target]
        target = found[0] if found else None
    return target


def plain_properties(schema: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """An object's properties, if all that its schema does is to list them and to require some."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if schema.keys() - _PLAIN_OBJECT or not (isinstance(properties, dict) and isinstance(required, list)):
        return None
    return properties if all(isinstance(key, str) and key in properties for key in required) else None


def standing_alone(part: Any, root: Mapping[str, Any]) -> dict[str, Any] | None:
    """A part of a schema with the root's definitions. None if a reference would then point elsewhere."""
    shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
    alone = (part if isinstance(part, dict) else {"allOf": [part]}) | shared
    return None if _OUTER_REFERENCE.search(json.dumps(alone)) else alone


def enum_words(schema: Mapping[str, Any]) -> list[str]:
    """Its `enum`, if that has only strings which need no quotes between two tags."""
    words = schema["enum"] if isinstance(schema.get("enum"), list) else []
    return words if all(isinstance(word, str) and re.fullmatch(r"[^<\n]+", word) for word in words) else []


def type_name(given: str) -> str:
    """Hand-written schemas often use the names of a programming language."""
    return _TYPES.get(given.lower(), given.lower())


class _Rewriter:
    """Keeps only the keywords that constrain, in their order. Referenced schemas move to a new `$defs`."""

    def __init__(self, root: Any, what: str, lenient: bool) -> None:
        self._root = root
        self._what = what
        self._lenient = lenient
        self._names: dict[str, str] = {}
        self._definitions: dict[str, Any] = {}
        self._unions: list[dict[str, Any]] = []

    def rewrite(self) -> Any:
        schema = self._schema(self._root, "#")
        while waiting := list(self._names.items())[len(self._definitions) :]:
            for reference, name in waiting:
                self._definitions[name] = self._schema(resolve(self._root, reference), reference)
        for union in self._unions:
            if "anyOf" not in union and are_exclusive(union["oneOf"], self._definitions):
                union["anyOf"] = union.pop("oneOf")
        return schema | {"$defs": self._definitions} if self._definitions else schema

    def _schema(self, given: Any, path: str) -> Any:
        if isinstance(given, list):
            return [self._schema(each, f"{path}/{index}") for index, each in enumerate(given)]
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):  # How Zod writes "never".
            return False
        schema: dict[str, Any] = {}
        for key, value in given.items():
            if value is not None or key == "const":
                schema |= self._keyword(key, value, given, path)
        if isinstance(schema.get("pattern"), str):
            self._mend_pattern(schema, path)
        if isinstance(schema.get("oneOf"), list):
            self._unions.append(schema)
        for key in (*_UNEVALUATED, *_UNENFORCED):
            if given.get(key) is not None and not self._express(key, given, schema, path):
                self._give_up(key, path)
        return schema

    def _keyword(self, key: str, value: Any, given: dict[str, Any], path: str) -> dict[str, Any]:
        """What stands for it in the new schema."""
        if key == "anyOf" and isinstance(value, list) and any(map(_is_number, value)):
            value = [each for each in value if not _is_decimal_text(each)]
        if key in _SCHEMAS:
            return {key: self._schema(value, f"{path}/{key}")}
        if key in ("properties", "patternProperties") and isinstance(value, dict):
            return {key: {name: self._schema(each, f"{path}/{key}/{name}") for name, each in value.items()}}
        if key == "$ref" and isinstance(value, str):
            if resolve(self._root, value) is None:
                self._give_up(f"$ref {value!r:.100}, which names no part of the schema,", path)
                return {}
            return {key: "#/$defs/" + self._names.setdefault(value, f"d{len(self._names)}")}
        if key == "type":
            names = [type_name(str(each)) for each in (value if isinstance(value, list) else [value])]
            target = resolve(self._root, str(given.get("$ref")))
            is_repeated = isinstance(target, dict) and target.get("type") == value
            return {} if "any" in names or is_repeated else {key: names if names[1:] else "".join(names)}
        if key == "format":
            name = re.sub(r"^uuid\d$", "uuid", str(value))
            return {key: name} if name in FORMATS else {}
        if key in _BOUNDS and type(value) in (int, float):  # Such as the range of a double.
            return {key: max(value, -LARGEST_BOUND) if "min" in key.lower() else min(value, LARGEST_BOUND)}
        if key in _COUNTS and type(value) in (int, float) and value % 1 == 0:
            return {} if key.startswith("max") and value >= UNREACHED_COUNT else {key: int(value)}
        if key == "required":
            return {key: value} if isinstance(value, list) else {}
        return {key: value} if key in (*_BOUNDS, *_COUNTS, "const", "enum", "multipleOf", "pattern") else {}

    def _mend_pattern(self, schema: dict[str, Any], path: str) -> None:
        given = schema["pattern"]
        for format, lookaheads, instead in _LOOKAHEADS:
            if format in (None, schema.get("format")) and lookaheads[0] in given:
                schema["pattern"] = re.sub("|".join(map(re.escape, lookaheads)), "", given)
                schema["allOf"] = [*schema.get("allOf", ()), instead]
        if _problem({"type": "string", "pattern": schema["pattern"]}, False):
            schema["pattern"] = respelled(schema["pattern"])
        if problem := _problem({"type": "string", "pattern": schema["pattern"]}, False):
            self._give_up(f"pattern {given!r:.200} ({problem})", path)
            del schema["pattern"]

    def _express(self, key: str, given: dict[str, Any], schema: dict[str, Any], path: str) -> bool:
        """Says with other keywords what this one says. Returns whether that can be done."""
        value = given[key]
        if key in _OF_CONTAINERS and schema.get("type") in _SCALARS:
            return True
        if key in _UNEVALUATED:
            if (rest := self._schema(value, f"{path}/{key}")) in ({}, True):
                return True
            schema.setdefault(_UNEVALUATED[key], rest)
            return schema.keys().isdisjoint(("$ref", "anyOf", "oneOf", "allOf"))
        if key == "propertyNames":
            if isinstance(value, dict) and "$ref" in value and value.keys() <= {"$ref", "type"}:
                value = resolve(self._root, str(value["$ref"]))
            return _restrict_names(schema, self._schema(value, f"{path}/{key}"))
        if key == "if":
            return all(given.get(branch) in (None, True, {}) for branch in ("then", "else"))
        if key == "contains":
            return given.get("minContains") == 0 and "maxContains" not in given
        if key == "uniqueItems":
            return not value or schema.get("maxItems") in (0, 1)
        return not value or (key != "not" and isinstance(value, dict) and not any(value.values()))

    def _give_up(self, keyword: str, path: str) -> None:
        if not self._lenient:
            raise RequestError(f"{keyword} at {path:.200} in {self._what} cannot be enforced; leave it out")


def _restrict_names(schema: dict[str, Any], names: Any) -> bool:
    """Puts `propertyNames` in terms of other keywords. Returns whether that can be done."""
    if not isinstance(names, dict):
        return names is True
    names = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
    if not names:
        return True
    if "properties" in schema or "patternProperties" in schema:
        return False
    values = schema.get("additionalProperties", True)
    if (listed := _listed(names)) is not None:
        schema["properties"] = {name: values for name in listed if isinstance(name, str)}
    elif names.keys() == {"type", "enum"} and names["type"] == "integer":  # pydantic reads "1" as 1 there.
        schema["properties"] = {str(name): values for name in names["enum"]}
    elif names in ({"type": "integer"}, {"type": "number"}):  # Zod does the same.
        schema["patternProperties"] = {"^(0|-?[1-9][0-9]{0,14})$": values}
    elif names.keys() == {"pattern"}:
        schema["patternProperties"] = {names["pattern"]: values}
    elif names.keys() <= {"minLength", "maxLength"}:
        lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        schema["patternProperties"] = {f"^.{{{lengths}}}$": values}
    elif names.keys() == {"format"} and names["format"] in NAME_PATTERNS:
        schema["patternProperties"] = {NAME_PATTERNS[names["format"]]: values}
    else:
        return False
    schema["additionalProperties"] = False
    return True


def _listed(names: Any) -> list[Any] | None:
    """The values that a schema of strings allows, if all that it does is to list them."""
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    keywords = names.keys() - {"type"}
    if keywords == {"const"}:
        return [names["const"]]
    if keywords == {"enum"} and isinstance(names["enum"], list):
        return names["enum"]
    if keywords == {"anyOf"} and isinstance(names["anyOf"], list):
        options = [_listed(option) for option in names["anyOf"]]
        return None if None in options else [name for option in options for name in option or ()]
    return None


def _is_number(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "number"


def _is_decimal_text(schema: Any) -> bool:
    """pydantic offers a `Decimal` as a number or as this. Its limits on digits take lookaheads."""
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith("^(?!^[-+.]*$)")


def _problem(schema: Any, lenient: bool) -> str:
    """Why llguidance cannot compile it, in the schema's own terms, or ""."""
    from llguidance import LLMatcher  # Few requests need it, and a router starts without it.

    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), {"lenient": lenient})
        message = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        message = str(error)
    if "coerce_one_of" in message:
        return "the options of a oneOf may overlap; use anyOf"
    if "too big" in message:
        return "it is too complex"
    return message.rpartition("\nerror: ")[2].partition("\n")[0][:300]
