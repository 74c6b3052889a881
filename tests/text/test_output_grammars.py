"""The grammars that hold an answer to its tools and its form, run by the decoder's own matcher."""

import contextlib
import json
import random
from collections import namedtuple

import numpy as np
import pytest

from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import Constraint
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text.formats import FORMATS
from kvbaton.text.grammar import compiler_settings
from kvbaton.text.matcher import Compiler, GrammarError
from kvbaton.text.output_grammar import GrammarWriter
from kvbaton.text.output_parser import OutputForm
from kvbaton.text.reasoning import THINK_TAGS
from kvbaton.text.tokenizer import Tokenizer
from kvbaton.text.tools import NO_PARAMETERS, Tool, ToolChoice
from tests.text.dialects import ALL_MARKERS, WEATHER, WRITTEN, write_dialect
from tests.text.test_output_parser import read
from tests.text.tokenizer_kinds import EOS

OFFERED = [Tool("weather", WEATHER, strict=True), Tool("weather_now", NO_PARAMETERS)]
Form = namedtuple(
    "Form", "thinking format choice marker_ids reasoning", defaults=[None, ToolChoice(), (), THINK_TAGS]
)


class Model:
    def __init__(self, folder):
        checkpoint = Checkpoint(str(folder))
        self.tokenizer, self.compiler = Tokenizer(checkpoint), Compiler(**compiler_settings(checkpoint))

    def matcher(self, form, content=None):
        grammar = GrammarWriter(
            OutputForm.of(*form), form.choice, self.tokenizer.added_ids(ALL_MARKERS)
        ).write(content)
        return self.compiler.compile("grammar", grammar)

    def allows(self, form, text, content=None):
        matcher = self.matcher(form, content)
        matcher.state.consume_tokens(self.tokenizer.encode(text, add_special_tokens=False))
        return matcher.state.is_accepting() and not matcher.state.is_error()

    def babble(self, form, draw):
        """Random tokens among those allowed, with a taste for what ends a string."""
        matcher, ids = self.matcher(form), []
        own_ends = {"</arg_value>", '<|"|>', "<|end|>"} & {*form.format.markers}
        ends = ('"', *(own_ends or ["\n</parameter>"]))
        endings = [self.tokenizer.encode(end, add_special_tokens=False) for end in ends]
        while True:
            mask = np.frombuffer(matcher.state.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            fitting = [end for end in endings if matcher.state.validate_tokens(end) == len(end)]
            draw.shuffle(fitting)
            for token in fitting[-1] if fitting and draw.random() < 0.3 else [draw.choice(allowed)]:
                ids.append(token)
                if matcher.advance(token):
                    return self.tokenizer.decode([each for each in ids if each != EOS])


@pytest.fixture(scope="module", params=["tokens", "spelled"])
def model(request, tmp_path_factory):
    return Model(
        write_dialect(
            tmp_path_factory.mktemp("model"), "hermes", ALL_MARKERS if request.param == "tokens" else []
        )
    )


def one_call(model, name):
    if name != "llama3_json":
        return WRITTEN[name]
    text = WRITTEN[name].partition("; ")[0]
    return text if model.tokenizer.added_ids(ALL_MARKERS) else text.removeprefix("<|python_tag|>")


@pytest.mark.parametrize("name", WRITTEN)
def test_a_required_call_is_in_the_models_own_format(model, name):
    form, text = Form("begun", FORMATS[name], ToolChoice(OFFERED, required=True)), one_call(model, name)
    assert model.allows(form, f"a < b\n</think>\n\n{text}")
    for wrong in ("hello", text.replace("3", "0"), text.replace("weather", "other"), text[:-1]):
        assert not model.allows(form, f"</think>{wrong}")
    single = Form("no", FORMATS[name], ToolChoice(OFFERED, required=True, parallel=False))
    assert model.allows(single, text) == (name == "llama3_json")


@pytest.mark.parametrize("name", WRITTEN)
def test_with_strict_tools_text_is_free_and_calls_are_not(model, name):
    form, text = Form("maybe", FORMATS[name], ToolChoice(OFFERED)), one_call(model, name)
    said = "" if text.startswith("{") else "Well <b>.\n"
    for right in ("hello {", said + text, f"<think>x</think>{said}{text}"):
        assert model.allows(form, right)
    assert not model.allows(form, said + text.replace("3", "0"))


@pytest.mark.parametrize("name", WRITTEN)
def test_whatever_a_required_grammar_allows_reads_as_valid_calls(model, name):
    coded = Tool(
        "code",
        {"properties": {"id": {"type": "string", "pattern": "^[ab]{2}$"}}, "required": ["id"]}
        | {"additionalProperties": False},
    )
    form = Form("no", FORMATS[name], ToolChoice([*OFFERED, coded], required=True))
    draw, seen = random.Random(name), set()
    for _ in range(12):
        _, content, calls, cut = read(OutputForm.of(*form), text := model.babble(form, draw))
        assert calls and not (content or cut), text
        for called, written in calls:
            seen.add(called)
            arguments = json.loads(written)
            if called == "weather":
                assert isinstance(arguments["city"], str) and 1 <= arguments["days"] <= 9
                assert arguments.get("unit", "c") in ("c", "celsius")
            else:
                assert arguments == {} if called == "weather_now" else set(arguments["id"]) <= {"a", "b"}
    assert len(seen) > 1


@pytest.mark.parametrize(
    ("kind", "text", "right"),
    [
        ("json_object", "", '{"a": 1}'),
        ("json_schema", '{"type": "integer"}', "12"),
        ("regex", r"\d/\/x\n", "1//x\n"),
        ("choice", '["🙂", "b"]', "🙂"),
        ("grammar", 'start: "a" B\nB: "b"', "ab"),
        ("grammar", 'root ::= "a" [0-9]', "a1"),
    ],
)
def test_a_form_of_content_holds_after_reasoning_and_beside_tools(model, kind, text, right):
    content = Constraint(kind, text)
    assert model.allows(Form("begun"), f"hm</think>\n\n{right}", content)
    assert not model.allows(Form("begun"), "hm</think>\n\nhello", content)
    form = Form("no", FORMATS["hermes"], ToolChoice(OFFERED))
    allowed = [model.allows(form, said, content) for said in (right, WRITTEN["hermes"], "hello")]
    assert allowed == [True, True, False]


def test_gemma_is_held_in_its_own_spelling_at_any_depth(model):
    node = {
        "type": "object",
        "properties": {
            "tags": {"type": "array", "items": {"type": ["string", "null"]}},
            "a b": {"type": "string", "maxLength": 1},
            "Next": {"$ref": "#/$defs/node"},
        },
    }
    tool = Tool("f", node | {"required": ["tags"], "$defs": {"node": node}}, strict=True)
    form = Form("no", FORMATS["gemma4"], ToolChoice([tool], required=True))
    for arguments, is_right in (
        ("{tags:[]}", True),
        ('{"a b":"x",Next:{Next:{},tags:[<|"|>"\n<|"|>,null]},tags:[]}', True),
        ("{Next:{}}", False),
        ("{,tags:[]}", False),
        ("{tags:[1]}", False),
        ('{"a b":"xy",tags:[]}', False),
    ):
        assert model.allows(form, f"<|tool_call>call:f{arguments}<tool_call|>") == is_right, arguments


@pytest.mark.parametrize("begin", ["[TOOL_CALLS][", "[TOOL_CALLS] ["])
def test_an_older_mistral_is_held_to_a_list(model, begin):
    call = '{"name": "weather_now", "arguments": {}'
    form = Form("no", FORMATS["mistral"].variant(begin + call, ()), ToolChoice(OFFERED, required=True))
    assert model.allows(form, text := f'{begin}{call}, "id": "a1B2c3D4e"}}, {call}}}]')
    assert read(OutputForm.of(*form), text) == ("", "", [["weather_now", "{}"]] * 2, False)
    assert not model.allows(form, WRITTEN["mistral"])


def test_thousands_of_choices_or_optional_properties_can_be_enforced(model):
    names = [f"n{number}" for number in range(2500)]
    schema = {"properties": {name: {"type": "null"} for name in names[:600]}, "additionalProperties": False}
    for kind, given, right, wrong in (
        ("choice", names, "n2499", "n2500"),
        ("json_schema", schema, '{"n599": null}', '{"n600": null}'),
    ):
        content = Constraint(kind, json.dumps(given))
        assert [model.allows(Form("no"), each, content) for each in (right, wrong)] == [True, False]


def test_any_schema_gives_a_grammar_or_a_clear_error(model):
    draw = random.Random(0)
    keys = ["properties", "required", "type", "enum", "const", "anyOf", "$ref", "$defs", "a", "a b"]

    def value(depth):
        if depth and draw.random() < 0.7:
            inner = {key: value(depth - 1) for key in draw.sample(keys, 2)}
            return inner if draw.random() < 0.8 else list(inner.values())
        return draw.choice(["string", "a", "#", "#/properties/a", 1, None, True, [], {}])

    for _ in range(300):
        tool = Tool("f", {"properties": {"a": value(2)}, draw.choice(keys): value(2)})
        form = Form("no", FORMATS["qwen3_coder"], ToolChoice([tool], required=True))
        assert (
            read(OutputForm.of(*form), "<function=f><parameter=a>1</parameter></function>")[2][0][1][-1]
            == "}"
        )
        with contextlib.suppress(RequestError, GrammarError):
            model.matcher(form._replace(format=FORMATS[draw.choice(["qwen3_coder", "glm47", "gemma4"])]))


def test_a_keyword_that_cannot_be_enforced_is_refused_only_in_a_strict_tool(model):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    loose, strict = (
        Form("no", FORMATS["hermes"], ToolChoice([Tool("f", schema, strict)], required=True))
        for strict in (False, True)
    )
    model.matcher(loose)
    with pytest.raises((RequestError, GrammarError), match="uniqueItems"):
        model.matcher(strict)


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize(
    "faulty",
    [
        {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
        {"type": "string", "pattern": r"\b(a)\1["},
        {"$ref": "other.json#/a"},
        {"type": "colour"},
        {"type": "integer", "minimum": "one"},
    ],
)
def test_a_tool_that_is_not_strict_is_held_to_as_much_of_its_schema_as_can_be(model, name, faulty):
    schema = {"properties": {"a": faulty, "n": {"type": "integer"}}, "required": ["a", "n"]}
    form = Form("no", FORMATS[name], ToolChoice([Tool("f", schema)], required=True))
    format = FORMATS[name]
    for n in (1, "x"):
        arguments = {"a": "b", "n": n}
        text = format.write([("f", arguments)])
        # Formats without JSON's quotes may be held to JSON.
        texts = [text, FORMATS["hermes"].write([("f", arguments)]), text.replace('<|"|>', '"')]
        texts += [f"<tool_call>f{gap}{json.dumps(arguments)}{gap}</tool_call>" for gap in ("", "\n")]
        assert any(model.allows(form, text) for text in texts) == (n == 1)


def test_an_error_quotes_only_what_the_client_wrote(model):
    with pytest.raises((RequestError, GrammarError), match="look-around") as raised:
        model.matcher(Form("begun"), Constraint("regex", "(?!a)b"))
    assert "think" not in str(raised.value) and "rule_" not in str(raised.value)
