"""Reasoning, content and tool calls, read from a model's text."""

import json
import random
import re

import pytest

from kvbaton.text.output_parser import OutputForm, OutputParser
from kvbaton.text.tools import FORMATS, MARKERS, Tool, ToolChoice
from tests.text.dialects import CALLS, WEATHER, WRITTEN

OFFERED = [Tool("weather", WEATHER), Tool("weather_now", {})]


def read(form, *pieces):
    """(reasoning, content, [[name, arguments]], whether the last call was cut short)"""
    reader, texts, calls = OutputParser(form), {"reasoning": "", "content": ""}, []
    for number, piece in enumerate(pieces, 1):
        for kind, text in reader.feed(piece, last=number == len(pieces)):
            if kind == "name":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                texts[kind] += text
    return texts["reasoning"], texts["content"], calls, reader.in_call


def form(name, thinking="maybe", **choice):
    return OutputForm(thinking, FORMATS.get(name), ToolChoice(OFFERED, **choice))


@pytest.mark.parametrize("name", WRITTEN)
def test_each_format_gives_its_calls(name):
    said = "" if name == "llama3_json" else "Let me see."
    text = f"<think>\nHm, <b>.\n</think>\n\n{said}\n\n{WRITTEN[name]}\n"
    reasoning, content, calls, cut = read(form(name), text)
    assert (reasoning, content, cut) == ("Hm, <b>.", said, False)
    assert [(called, json.loads(arguments)) for called, arguments in calls] == CALLS
    assert read(form(name, parallel=False), text)[2:] == (calls[:1], False)
    assert read(form(name), FORMATS[name].write(CALLS))[2] == calls


@pytest.mark.parametrize("name", WRITTEN)
def test_arguments_come_as_they_are_written_and_a_cut_call_is_known(name):
    _, content, [(called, arguments)], cut = read(form(name), WRITTEN[name].partition("é")[0])
    assert (content, called, arguments, cut) == ("", "weather", '{"city": " 12 \\"', True)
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
        ("llama3_json", '{"answer": 42}'),
        ("llama3_json", 'Like {"name": "weather", "parameters": {}}'),
        ("deepseek_v3", "<｜tool▁calls▁begin｜> nothing"),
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
        ("llama3_json", '{"type": "function", "name": "weather", "parameters": null}', {}),
        (
            "qwen3_coder",
            "<function=weather><parameter=note>7</parameter><parameter=days>NaN</parameter>"
            "<parameter=city>\n\n</parameter><parameter=other>1</parameter></function>",
            {"note": "7", "days": "NaN", "city": "", "other": "1"},
        ),
    ],
)
def test_calls_as_models_really_write_them(name, text, arguments):
    _, content, [(called, written)], cut = read(form(name), *text)
    assert (content, called, json.loads(written), cut) == ("", "weather", arguments, False)


def test_reasoning_that_the_prompt_began_needs_no_opening_tag():
    assert read(form(None, "begun"), "so\n</think>\n\n  x</think>")[:2] == ("so", "  x</think>")
    assert read(form(None, "begun"), "never done")[:2] == ("never done", "")
    assert read(form(None, "no"), "<think>a</think>")[:2] == ("", "<think>a</think>")


@pytest.mark.parametrize("name", WRITTEN)
def test_any_split_of_any_text_gives_the_result_of_the_whole(name):
    draw = random.Random(name)
    sound = re.findall(r"<[^<>]*>|\w+|.", f"<think>a</think>\nb {WRITTEN[name]} c", re.DOTALL)
    for _ in range(1500):
        words = sound[draw.choice([0, 6]) : draw.choice([None, draw.randrange(len(sound))])]
        for _ in range(draw.randrange(4)):
            at = draw.randint(0, len(words))
            words[at : at + draw.randrange(3)] = draw.choices(
                [*sound, *MARKERS, "<", " "], k=draw.randrange(3)
            )
        text, asked = (
            "".join(words),
            form(name, draw.choice(["no", "maybe", "begun"]), parallel=draw.random() < 0.8),
        )
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.choice([1, 5, len(text)])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(asked, *pieces) == read(asked, text), pieces
