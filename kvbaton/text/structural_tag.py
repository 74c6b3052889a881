"""Turns vLLM's structural tags, which describe text with structured parts in it, into a Lark grammar."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import msgspec

from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import Constraint
from kvbaton.text.json_repair import quoted
from kvbaton.text.json_schema import enforceable, with_closed_objects
from kvbaton.text.output_grammar import ANY, LarkRules, lark_string, without
from kvbaton.text.tokenizer import Tokenizer


class _Format(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class ConstString(_Format, tag="const_string"):
    value: str


class JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool
    style: Literal["json"] = "json"


class Regex(_Format, tag="regex"):
    pattern: str


class Grammar(_Format, tag="grammar"):
    grammar: str
    syntax: Literal["ebnf", "lark"] = "ebnf"


class AnyText(_Format, tag="any_text"):
    excludes: list[str] = []


class Elements(_Format, tag="sequence"):
    elements: "list[Format]"


class Or(_Format, tag="or"):
    elements: "list[Format]"


class Optional(_Format, tag="optional"):
    content: "Format"


class Star(_Format, tag="star"):
    content: "Format"


class Plus(_Format, tag="plus"):
    content: "Format"


class Tag(_Format, tag="tag"):
    begin: str
    content: "Format"
    end: str | list[str]


class TriggeredTags(_Format, tag="triggered_tags"):
    triggers: list[str]
    tags: list[Tag]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: list[str] = []


class SeparatedTags(_Format, tag="tags_with_separator"):
    tags: list[Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


Format = (
    ConstString
    | JsonSchema
    | Regex
    | Grammar
    | AnyText
    | Elements
    | Or
    | Optional
    | Star
    | Plus
    | Tag
    | TriggeredTags
    | SeparatedTags
)


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: str
    end: str
    schema: dict[str, Any] | None = None


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True):
    """The older form has `structures` and `triggers`, and the newer one `format`."""

    type: Literal["structural_tag"] = "structural_tag"
    format: Format | None = None
    structures: list[_Structure] = []
    triggers: list[str] = []

    def as_format(self) -> Format:
        if self.format and not (self.structures or self.triggers):
            return self.format
        if self.format or not self.structures:
            raise _invalid("give either format, or structures and triggers")
        tags = [Tag(each.begin, JsonSchema(each.schema or {}), each.end) for each in self.structures]
        return TriggeredTags(self.triggers, tags)


class _Way(NamedTuple):
    """One way for the output to go on. Free text ends only where it meets some way's fixed `text`."""

    text: str
    rest: str
    """In Lark."""


_NOTHING = '""'
_END = [_Way("", "")]
_UNKNOWN = [_Way("", " ")]
"""After one turn of a loop."""


def structural_grammar(text: str, tokenizer: Tokenizer, closes_objects: bool = False) -> str:
    try:
        given = msgspec.json.decode(text, type=_StructuralTag)
    except ValueError as error:
        raise RequestError(f"the structural_tag is not valid, or not supported: {error!s:.300}") from None
    plain = json.dumps(msgspec.to_builtins(given), ensure_ascii=False)
    tokens = {
        token: number for token, number in tokenizer.added_ids().items() if quoted(token)[1:-1] in plain
    }
    return _Writer(tokens, closes_objects).write(given.as_format())


class _Writer(LarkRules):
    """It works backwards, since what may end a free text depends on what follows that."""

    def __init__(self, tokens: dict[str, int], closes_objects: bool) -> None:
        super().__init__(tokens)
        self._closes_objects = closes_objects
        self._strings: dict[str, str] = {}
        """The name of each fixed text's rule."""

    def write(self, format: Format) -> str:
        grammar = self._grammar(self._join(self._ways(format, _END)))
        # The lexer never goes back. If "\n</b>" could come, it would not read "\n<a>" as "\n" and "<a>".
        piece = re.compile("|".join(map(re.escape, _prefix_free(self._strings))))
        rules = [
            f"{name}: {' '.join(map(lark_string, piece.findall(text)))}\n"
            for text, name in self._strings.items()
        ]
        return grammar + "".join(rules)

    def _string(self, text: str) -> str:
        return self._strings.setdefault(text, f"string_{len(self._strings)}")

    def _ways(self, format: Format, after: list[_Way]) -> list[_Way]:
        """Of `format`, followed by one of `after`."""
        match format:
            case ConstString(value):
                return [_Way(value, self._join(after))] if value else after
            case AnyText(excludes):
                return [_Way("", self._text(excludes, after))]
            case Elements(elements):
                for element in reversed(elements):
                    after = self._ways(element, after)
                return after
            case Or(elements):
                if not elements:
                    raise _invalid("an `or`, a list of tags or a list of ends is empty")
                return list(dict.fromkeys(way for each in elements for way in self._ways(each, after)))
            case Optional(content):
                return self._ways(Or([content, ConstString("")]), after)
            case Star(content):
                return self._ways(Optional(Plus(content)), after)
            case Plus(content):
                turn = self._ways(content, _UNKNOWN)
                more = self.rule(f"{self._join(turn).strip() or _NOTHING}* {self._join(after)}")
                return [_Way(way.text, f"{way.rest} {more}") for way in turn]
            case Tag(begin, content, end):
                ends = Or([ConstString(each) for each in ([end] if isinstance(end, str) else end)])
                return self._ways(Elements([ConstString(begin), content, ends]), after)
            case SeparatedTags(tags, separator, at_least_one, stop_after_first):
                tag = Or([*tags])
                some = (
                    tag
                    if stop_after_first
                    else Elements([tag, Star(Elements([ConstString(separator), tag]))])
                )
                return self._ways(some if at_least_one else Optional(some), after)
            case TriggeredTags():
                return self._triggered(format, after)
        return [_Way("", f"{self._leaf(format)} {self._join(after)}")]

    def _leaf(self, format: JsonSchema | Regex | Grammar) -> str:
        if isinstance(format, Regex):
            return self.content(Constraint("regex", format.pattern))
        if isinstance(format, Grammar):
            return self.content(Constraint("grammar", format.grammar))
        schema = {} if format.json_schema is True else format.json_schema
        schema = with_closed_objects(schema) if self._closes_objects else schema
        schema = enforceable(schema, "a schema in the structural_tag")
        return self.content(Constraint("json_schema", json.dumps(schema)))

    def _triggered(self, format: TriggeredTags, after: list[_Way]) -> list[_Way]:
        if "" in format.triggers or not format.tags:
            raise _invalid("it needs tags, and no trigger may be empty")
        opened = []
        for tag in format.tags:
            trigger = min(filter(tag.begin.startswith, format.triggers), key=len, default=None)
            if trigger is None:
                raise _invalid(f"the tag that begins with {tag.begin!r:.80} begins with no trigger")
            [way] = self._ways(tag, _UNKNOWN)
            # A trigger that stops inside a token of its own stands for all of that token.
            inside = (each.end() for each in self._markers.finditer(way.text) if each.start() < len(trigger))
            cut = max([len(trigger), *inside])
            opened.append(_Way(way.text[:cut], f"{self.literal(way.text[cut:])} {way.rest}"))
        excludes = [*format.excludes, *format.triggers]
        once = self._text(excludes, opened, [way.text for way in after if way.text])
        if format.stop_after_first:
            rest = self._join(after)
            free = f"{once} {rest} | {self._text(excludes, after)}" if not format.at_least_one else ""
        else:
            rest = free = self.rule(f"{once}* {self._text(excludes, after)}")
        if format.at_least_one:  # The first tag then comes at once.
            return [_Way(way.text, f"{way.rest} {rest}") for way in opened]
        return [_Way("", self.rule(free))]

    def _text(self, excludes: Sequence[str], after: list[_Way], rivals: Sequence[str] = ()) -> str:
        """Free text, and then one of `after`. `rivals` are other texts that would end it."""
        if "" in excludes:
            raise _invalid("excludes holds an empty string")
        stops = list(dict.fromkeys([*excludes, *rivals, *(way.text for way in after if way.text)]))
        free = self._terminal(without(stops))
        options = []
        for text, rest in after:
            if rest and not text:
                raise _invalid("free text must be followed by a fixed string, a tag or the end of the output")
            before, *marked = self._markers.split(text, maxsplit=1)
            if marked or not text:
                lead = self._terminal(f"{free} & ({ANY} {lark_string(before)})") if before else free
                options.append(f"{lead} {self.literal(text[len(before) :])} {rest}")
            else:
                options.append(f"{self.rule(f'{free} {lark_string(text)}', '[lazy]')} {rest}")
        return self.rule(" | ".join(options))

    def _join(self, ways: list[_Way]) -> str:
        if ways in (_END, _UNKNOWN):
            return ways[0].rest
        return self.rule(
            " | ".join(f"{self.literal(text)} {rest}".strip() or _NOTHING for text, rest in ways)
        )


def _prefix_free(texts: Iterable[str]) -> set[str]:
    """Pieces from which each of the texts can be joined. None of them begins with another."""
    pieces = set(texts)
    while rests := {b: b.removeprefix(a) for a, b in pairwise(sorted(pieces)) if b.startswith(a)}:
        pieces.difference_update(rests)
        pieces.update(rests.values())
    return pieces


def _invalid(problem: str) -> RequestError:
    return RequestError(f"the structural_tag is not valid: {problem}")
