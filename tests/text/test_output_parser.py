"""Reasoning, content and tool calls, read from a model's text."""

import json

import pytest

from kvbaton.text.formats import FORMATS
from kvbaton.text.output_parser import OutputForm, OutputParser
from kvbaton.text.tools import Tool, ToolChoice
from tests.text.dialects import CALLS, WEATHER, WRITTEN

OFFERED = [Tool("weather", WEATHER), Tool("weather_now", {})]
XML_FILE = '<all>\n  <parameter name="a">1</parameter>\n  <parameter name="b">\n  </parameter>\n</all>'


def read(form, *pieces, cut=True):
    """(reasoning, content, [[name, arguments]], whether the last call was cut short)"""
    reader, texts, calls = OutputParser(form), {"reasoning": "", "content": ""}, []
    for number, piece in enumerate(pieces, 1):
        for kind, text in reader.feed(piece, last=number == len(pieces), cut=cut):
            if kind == "name":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                texts[kind] += text
    return texts["reasoning"], texts["content"], calls, reader.in_call


def form(name, thinking="maybe", **choice):
    return OutputForm.of(thinking, FORMATS.get(name), ToolChoice(OFFERED, **choice))


@pytest.mark.parametrize("name", WRITTEN)
def test_each_format_gives_its_calls(name):
    said = "" if name == "llama3_json" else "Let me see."
    text = f"<think>\nHm, <b>.\n</think>\n\n{said}\n\n{WRITTEN[name]}\n"
    reasoning, content, calls, cut = read(form(name), text)
    assert (reasoning, content, cut) == ("Hm, <b>.", said, False)
    assert [(called, json.loads(arguments)) for called, arguments in calls] == CALLS
    assert read(form(name, parallel=False), text)[2:] == (calls[:1], False)
    rewritten = read(form(name), FORMATS[name].write(CALLS))[2]
    assert [(called, json.loads(arguments)) for called, arguments in rewritten] == CALLS


@pytest.mark.parametrize("name", WRITTEN)
def test_arguments_come_as_they_are_written_and_a_cut_call_is_known(name):
    _, content, [(called, arguments)], cut = read(form(name), WRITTEN[name].partition("é")[0])
    begun = '{"at":[true],"city":' if name == "gemma4" else '{"city": '
    assert (content, called, arguments, cut) == ("", "weather", begun + '" 12 \\"', True)
    assert OutputParser(form(name)).feed(WRITTEN[name].partition("é")[0])[-1][0] == "arguments"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "  a < b <tool and <think> \n"),
        ("hermes", "Write \n<tool_call> then JSON, and </tool_call>."),
        ("hermes", '<tool_call>\n{"nam'),
        ("hermes", '<tool_call>{"name": 5}</tool_call>'),
        ("qwen3_coder", "x <function=\ny"),
        ("llama3_json", ' {"name": "Alice", "parameters": {}}'),
        ("qwen3_coder", "Write <function=foo> to start"),
        ("qwen3_coder", "Write <function=weather> to start"),
        ("qwen3_coder", "So:\n<tool_call>\n<function=foo>\n</function>\n</tool_call>\n"),
        ("hermes", 'As in <tool_call>{"name": "foo", "arguments": {}}</tool_call>, see?'),
        ("llama3_json", "Run <|python_tag|> print(1)"),
        ("llama3_json", "[1, 2] ```json"),
        ("deepseek_v31", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>foo<｜tool▁sep｜>{}<｜tool▁call▁end｜>"),
        ("llama3_json", '{"answer": 42}'),
        ("llama3_json", 'Like {"name": "weather", "parameters": {}}'),
        ("deepseek_v3", "<｜tool▁calls▁begin｜> nothing"),
        ("mistral", "Write [TOOL_CALLS] and then [ARGS]{}, or [TOOL_CALLS]foo[ARGS]{}"),
        ("mistral", '[TOOL_CALLS] [{"name": "foo", "arguments": {}}] [1]'),
        ("glm45", "So:\n<tool_call>foo\n<arg_key>a</arg_key>\n</tool_call> or <tool_call> weather is"),
        ("gemma4", '<|tool_call>call:foo{a:<|"|>b<|"|>}<tool_call|> call:weather{}'),
        (None, "\n<thinking> <tool_call> "),
    ],
)
def test_what_is_no_call_is_content_to_the_letter(name, text):
    assert read(form(name), *text) == ("", text, [], False)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "weather"}</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>{"name": "weather", "arguments": "{\\"a\\": 1}"}</tool_call>', {"a": 1}),
        (
            "hermes",
            '<tool_call>{"name": "weather", "arguments": {"a": "</tool_call>"}}}',
            {"a": "</tool_call>"},
        ),
        ("hermes", '<tool_call>{"name": "weather"}</tool_call>', {}),
        ("mistral", '[TOOL_CALLS] [{"name": "weather", "arguments": {"a": 1}, "id": "abcdefghi"}]', {"a": 1}),
        ("mistral", '[TOOL_CALLS]weather{"a": "[TOOL_CALLS]"}', {"a": "[TOOL_CALLS]"}),
        (
            "glm47",
            "<tool_call>weather<arg_key>a</arg_key><arg_value></tool_call>1</arg_value></tool_call>",
            {"a": "</tool_call>1"},
        ),
        ("glm47", "<tool_call>weather<arg_key>days<arg_value>1</tool_call>", {"days": 1}),
        ("glm45", '<tool_call>weather\n{"a": 1}\n</tool_call>', {"a": 1}),
        (
            "gemma4",
            '<|tool_call>call:weather{<|"|>a b<|"|>:[{c:None,"d":\'e\'}]}<tool_call|>',
            {"a b": [{"c": None, "d": "e"}]},
        ),
        ("gemma4", '<|tool_call>call:weather{a:<|"|>b\\n}<tool_call|>', {"a": "b\\n"}),
        ("gemma4", "<|tool_call>call:weather<tool_call|>", {}),
        ("hermes", '<tool_call>{"name": "weather"}, "arguments": {"a": 1}}</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>\n<tool_call>\n{"name": "weather"}\n</tool_call>\n</tool_call>', {}),
        ("llama3_json", '{"type": "function", "name": "weather", "parameters": null}', {}),
        (
            "qwen3_coder",
            "<function=weather><parameter=note>7</parameter><parameter=days>NaN</parameter>"
            "<parameter=city>\n\n</parameter><parameter=other>1</parameter></function>",
            {"note": "7", "days": "NaN", "city": "", "other": "1"},
        ),
        *(
            ("qwen3_coder", f"<tool_call>\n<function=weather>\n{text}", arguments)
            for text, arguments in [
                ("<parameter=a>\n1.py\n<parameter=b>\nx\n</parameter>\n</function>", {"a": "1.py", "b": "x"}),
                ("<parameter=days>3<parameter=city>x\n</function>\n</tool_call>", {"days": 3, "city": "x"}),
                ("<parameter=city>\nx\n</tool_call>", {"city": "x"}),
                ("<parameter=city>\nx\n</parameter>\n</parameter>\nhm\n", {"city": "x"}),
                (
                    "<parameter=city>\n</function>\n<parameter=city></parameter>",
                    {"city": "</function>\n<parameter=city>"},
                ),
                ("<parameter=at>\n['a']\n</parameter>", {"at": ["a"]}),
                (
                    "<parameter=at>\n({'a': None}, \"it's\", True)\n</parameter>",
                    {"at": [{"a": None}, "it's", True]},
                ),
                ("<parameter=at>\n[{'a': true},]\n</parameter>", {"at": [{"a": True}]}),
                ("<parameter=at>\n[a] b\n</parameter>", {"at": "[a] b"}),
                ("<parameter=city>\n['a']\n</parameter>", {"city": "['a']"}),
                ('{"city": "x"}\n</function>\n</tool_call>', {"city": "x"}),
                (
                    '<parameter name="city">x</parameter><parameter name="days">+3</parameter>',
                    {"city": "x", "days": 3},
                ),
                ("<parameter=city\nx\n</parameter>\n</function>", {"city": "x"}),
                (
                    "<parameter=city>\nx\n</city>\n<parameter=days>\n3\n</days>\n</function>",
                    {"city": "x", "days": 3},
                ),
                ("<parameter=city>\n<city>\n</city>\n</parameter>", {"city": "<city>\n</city>"}),
                (f"<parameter=city>\n{XML_FILE}\n</parameter>", {"city": XML_FILE}),
            ]
        ),
        *(
            ("hermes", f'<tool_call>\n{{"name": "weather", {text}\n</tool_call>', arguments)
            for text, arguments in [
                ("'arguments': {'a': 'it\\'s', b: True, 'c': None}}", {"a": "it's", "b": True, "c": None}),
                ('"arguments": {"a": [1, 2,], "b": 2 "c": {"d": 3,', {"a": [1, 2], "b": 2, "c": {"d": 3}}),
                ('"arguments": {"a": [1}}', {"a": [1]}),
                ('"arguments": {"a": "{x}}}', {"a": "{x}"}),
                ('"arguments": {"a": "x', {"a": "x"}),
                ('"arguments": {"a": "x\n\\d "y" \\ud800"}}', {"a": 'x\n\\d "y" \ufffd'}),
                ('"arguments": {"a": NaN, // why\n"b": New York}}', {"a": "NaN", "b": "New York"}),
                ('"arguments": "{\'a\': 1"}', {"a": 1}),
                ('"city": "x"}', {"city": "x"}),
                *(
                    (f'{key}{{"a": 1}}}}', {"a": 1})
                    for key in ("", "arguments: ", '"arguments" ', '"args": ', '// so\n"input": ')
                ),
                ('"arguments": []}', {}),
                (
                    '"arguments": {"a": .5, "b": 2., "c": 007, "d": 1 + 2}}',
                    {"a": 0.5, "b": 2, "c": "007", "d": "1 + 2"},
                ),
                (
                    '"arguments": {"a": "f("x", "y")", "b": "d["k"] = 1"}}',
                    {"a": 'f("x", "y")', "b": 'd["k"] = 1'},
                ),
                ('"arguments": {"a": "5" wide", "b": "6" tall"}}', {"a": '5" wide', "b": '6" tall'}),
            ]
        ),
        ("hermes", '<tool_call>{why: "x", name: "functions.weather", arguments: {a: 1}}', {"a": 1}),
        (
            "llama3_json",
            '{"type": "function", "function": {"name": "weather", "parameters": {"a": 1}}}',
            {"a": 1},
        ),
        ("llama3_json", '{"type": "function", "function": "weather", "parameters": {"a": 1}}', {"a": 1}),
        ("qwen3_coder", '<function=weather>{"a": 1}</function>', {"a": 1}),
        ("qwen3_coder", "<tool_call>\n<function=weather\n<parameter=days>\n3\n</parameter>", {"days": 3}),
        *(
            (name, f"<｜tool▁call▁begin｜>{text}<｜tool▁call▁end｜>", {"a": 1})
            for name in ("deepseek_v3", "deepseek_v31")
            for text in (
                'weather<｜tool▁sep｜>"{\\"a\\": 1}"',
                "function<｜tool▁sep｜>weather\n```python\n{'a': 1}\n```",
            )
        ),
        ("hermes", '<tool_call>{{"name": "weather", "arguments": {{"a": 1}}}}</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>```json\n[{"name": "weather"}]\n```</tool_call>', {}),
        ("deepseek_v31", '<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"a": 1<｜tool▁calls▁end｜>', {"a": 1}),
    ],
)
def test_calls_as_models_really_write_them(name, text, arguments):
    _, content, [(called, written)], cut = read(form(name), *text, cut=False)
    assert (content, called, json.loads(written), cut) == ("", "weather", arguments, False)


def test_a_long_list_in_pythons_spelling_is_a_list():
    value = [{"a": 'it\'s "b"\n', "c": None, "d": [True, 1.5]}] * 200
    text = f"<function=weather>\n<parameter=at>\n{value}\n</parameter>\n</function>"
    assert json.loads(read(form("qwen3_coder"), *text)[2][0][1]) == {"at": value}


def test_llama_may_speak_before_its_call():
    text = 'Checking. <|python_tag|>{"name": "weather", "parameters": {}}'
    assert read(form("llama3_json"), *text) == ("", "Checking.", [["weather", "{}"]], False)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_inside_reasoning_counts_only_if_that_is_never_closed(name):
    thought = f"x\n{WRITTEN[name]}"
    calls = read(form(name), WRITTEN[name])[2]
    assert read(form(name), *f"<think>{thought}", cut=False) == ("x", "", calls, False)
    assert read(form(name), *f"<think>{thought}\n</think>No.") == (thought, "No.", [], False)
    assert read(form(name), *f"<think>{thought} or rather") == (f"{thought} or rather", "", [], False)


def test_reasoning_that_the_prompt_began_needs_no_opening_tag():
    assert read(form(None, "begun"), "so\n</think>\n\n  x</think>")[:2] == ("so", "  x</think>")
    assert read(form(None, "begun"), "never done")[:2] == ("never done", "")
    assert read(form(None, "no"), "<think>a</think>")[:2] == ("", "<think>a</think>")
