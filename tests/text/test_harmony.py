"""gpt-oss's channels: how they are read, enforced and written into a prompt."""

import random

import pytest

from kvbaton.core.errors import RequestError, StartupError
from kvbaton.core.sampling import Constraint
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text import harmony
from kvbaton.text.chat import Conversation
from kvbaton.text.dialect import Dialect, DialectConfig
from kvbaton.text.output_parser import OutputForm
from kvbaton.text.tools import ToolChoice
from tests.text.dialects import TOOLS, write_dialect
from tests.text.test_dialects import HELLO, called, result
from tests.text.test_output_grammars import OFFERED, Form, Model
from tests.text.test_output_parser import read

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>a < b{NEXT}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
ARGUMENTS = '{"city": "Oslo", "days": 3}'
HEADERS = [
    "<|channel|>commentary to=functions.weather <|constrain|>json",
    "<|channel|>commentary to=functions.weather<|constrain|>json",
    "<|channel|>commentary to=functions.weather",
    " to=functions.weather<|channel|>commentary json",
]


def form(thinking="maybe", tools=OFFERED, **choice):
    format = harmony.CALLS if tools else None
    return Form(thinking, format, ToolChoice(tools, **choice), (), harmony.REASONING)


@pytest.fixture(scope="module", params=[True, False], ids=["tokens", "spelled"])
def model(request, tmp_path_factory):
    return Model(write_dialect(tmp_path_factory.mktemp("model"), "openai", request.param))


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    folder = write_dialect(tmp_path_factory.mktemp("model"), "openai")
    tokenizer = Model(folder).tokenizer
    return lambda **flags: Dialect(Checkpoint(str(folder)), tokenizer, DialectConfig(**flags))


@pytest.mark.parametrize(
    "header",
    [
        *HEADERS,
        "<|channel|>analysis to=functions.weather code",
        "<|channel|>commentary to=functions.weather<|channel|>commentary",
        "<|channel|>commentary to=weather",
    ],
)
def test_a_recipient_makes_a_call_wherever_it_stands(header):
    for before, reasoning, content in (("", "", ""), (THOUGHT + PREAMBLE, "a < b", "Wait.")):
        text = f"{before}{header}<|message|>{ARGUMENTS}<|call|>"
        assert read(OutputForm.of(*form()), *text) == (reasoning, content, [["weather", ARGUMENTS]], False)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL} b\n<|return|>", "a < b\na < b", "Wait.\n b\n"),
        (f"<|channel|>analysis<|message|>a{FINAL}b", "a", "b"),
        (f"{FINAL}Use <|end|>, <|channel|>x or <|start|>.", "", "Use <|end|>, <|channel|>x or <|start|>."),
        ("<|channel|>commentary to=functions.other<|message|>{}", "", "{}"),
        ("<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", ""),
        (f"{THOUGHT}<|channel|>final Hello", "a < b", "Hello"),
        (" to be or not", "", " to be or not"),
    ],
)
def test_channels_are_reasoning_or_content(text, reasoning, content):
    assert read(OutputForm.of(*form()), *text, cut=False) == (reasoning, content, [], False)


def test_a_header_that_is_cut_short_is_no_text():
    text = f"{THOUGHT}{HEADERS[0]}"
    for end in range(text.index("<|end|>") + len("<|end|>"), len(text)):
        assert read(OutputForm.of(*form()), text[:end]) == ("a < b", "", [], False)


@pytest.mark.parametrize("header", HEADERS)
def test_calls_are_held_to_their_schema(model, header):
    call = f"{header}<|message|>{ARGUMENTS}"
    texts = [call, THOUGHT + call, THOUGHT + PREAMBLE + call, f"{THOUGHT}{FINAL}Hi", call.replace("3", "0")]
    assert [model.allows(form(required=True), text) for text in texts] == [True, True, False, False, False]
    assert [model.allows(form(), text) for text in texts] == [True, True, True, True, False]
    assert model.allows(form("no", required=True), NEXT + call)


def test_a_form_of_content_holds_in_the_final_channel(model):
    content = Constraint("json_object", "")
    for text in (f"{THOUGHT}{FINAL}{{}}", "<|channel|>final <|constrain|>json<|message|>{}"):
        assert model.allows(form(tools=()), text, content)
    for text in ("{}", f"{FINAL}Hi", f"{PREAMBLE}{FINAL}{{}}"):
        assert not model.allows(form(), text, content)
    assert model.allows(form("no"), "{}", content)


def test_whatever_a_required_grammar_allows_is_one_call(model):
    draw = random.Random(0)
    for _ in range(12):
        text = model.babble(form(required=True), draw)
        _, content, calls, cut = read(OutputForm.of(*form()), text)
        assert (content, len(calls), cut) == ("", 1, False), text


@pytest.mark.parametrize(("effort", "level"), [(None, "medium"), ("minimal", "low"), ("max", "high")])
def test_an_effort_becomes_a_level_that_the_model_knows(make, effort, level):
    text = make().render(Conversation(HELLO, reasoning_effort=effort))
    assert f"Effort {level}." in text and text.endswith(f"hello{NEXT}")


def test_with_no_effort_the_analysis_is_empty_and_calls_stay_possible(make):
    text = make().render(Conversation(HELLO, tools=TOOLS, reasoning_effort="none"))
    assert "Effort low." in text and text.endswith(f"analysis<|message|>{NEXT}")
    with pytest.raises(RequestError, match="reasoning_effort must be"):
        make().render(Conversation(HELLO, reasoning_effort="some"))


def test_the_template_loses_no_instruction_call_or_thought(make):
    instructions = [{"role": role, "content": role[0]} for role in ("system", "developer")]
    turn = called("1", "2", content="Wait.") | {"reasoning_content": "Hm."}
    messages = [*instructions, *HELLO, instructions[1], turn, result("1", "a"), result("2", "b")]
    call = 'assistant to=functions.weather<|channel|>commentary json<|message|>{"city": "Köln"}<|call|>'
    assert make().render(Conversation(messages)).split("<|start|>")[2:] == [
        "system<|message|>s\n\nd<|end|>",
        "user<|message|>hello\n\nd<|end|>",
        "assistant<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>",
        *(call, "tool<|message|>a<|end|>", call, "tool<|message|>b<|end|>", "assistant"),
    ]


def test_its_calls_and_its_reasoning_go_together(make):
    assert make(tool_call_parser="openai", reasoning_parser="openai_gptoss").reasons
    assert make(reasoning_parser="none").reasons and make(tool_call_parser="none").reasons
    assert not make(tool_call_parser="none", reasoning_parser="none").reasons
    with pytest.raises(StartupError, match="only with each other"):
        make(reasoning_parser="qwen3")
