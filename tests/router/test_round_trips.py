"""Any output, cut anywhere, reads the same whole and streamed, and is accepted back as history."""

import contextlib
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.models.checkpoint import Checkpoint
from kvbaton.router.api.openai_messages import MessageWriter
from kvbaton.router.api.openai_requests import ChatCompletionRequest
from kvbaton.router.api.schema import parse_object
from kvbaton.text.dialect import Dialect, DialectConfig
from kvbaton.text.formats import FORMATS
from kvbaton.text.json_repair import repaired
from kvbaton.text.output_parser import OutputForm
from kvbaton.text.tokenizer import Tokenizer
from kvbaton.text.tools import MARKERS, Tool, ToolChoice
from tests.text.dialects import CALLS, FIRST_ROUND_ONLY, HARMONY, TEMPLATES, TOOLS, WEATHER, WRITTEN
from tests.text.tokenizer_kinds import write_checkpoint

OFFERED = [Tool("weather", WEATHER), Tool("weather_now", {})]
NOISE = [*MARKERS, *"<>{}[](),:'\"\\` \n\t\0\u2028", "\\ud83d", "\\uDE00", "\\u12", "\\N", "//", "/*", "# "]
NOISE += [
    "NaN",
    "1e999",
    "-",
    "True",
    "9" * 4400,
    "[" * 1100,
    " " * 300,
    "<parameter=at>",
    "</function>",
    "```json",
]
NOISE += ['"arguments": ', '"name": "weather"', "<function=weather>", '"function": {', "\n</city>", " + "]
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


HARMONY_OUTPUT = (
    "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary<|message|>b<|end|>"
    + "<|start|>assistant"
    + FORMATS["openai"].write(CALLS)
    + "<|call|><|start|>assistant<|channel|>final<|message|>c"
)


def outputs(draw, name, reasoning):
    """A sound output cut at every character, and then damaged ones."""
    text = HARMONY_OUTPUT if name == "openai" else f"{reasoning.start}a{reasoning.end}\nb {WRITTEN[name]} c"
    yield from (text[:end] for end in range(len(text) + 1))
    sound = re.findall(r"<[^<>]*>|\[[A-Z_/]+]|\w+|.", text, re.DOTALL)
    for _ in range(300):
        words = sound[draw.choice([0, 3, 6]) :]
        for _ in range(draw.randrange(6)):
            at = draw.randint(0, len(words))
            words[at : at + draw.randrange(3)] = draw.choices(
                draw.choice([sound, NOISE]), k=draw.randrange(3)
            )
        text = "".join(words)
        yield text[: draw.choice([None, draw.randint(0, len(text))])]


def answer(form, pieces, cut):
    """The message as a client joins it, and the finish reason."""
    writer = MessageWriter(form, stream=len(pieces) > 1, include_reasoning=True)
    message, calls = {"role": "assistant"}, []
    for count, piece in enumerate(pieces, 1):
        reason = writer.add(piece, ("length" if cut else "stop") if count == len(pieces) else None, cut)
        delta = writer.take()
        for call in delta.pop("tool_calls", ()):
            if "id" in call:
                calls.append({"id": str(len(calls)), "function": call["function"]})
            else:
                calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        for key, text in delta.items():
            if text is not None:
                message[key] = message.get(key, "") + text
    return message | {"tool_calls": calls}, reason


@pytest.mark.parametrize(
    ("name", "template"),
    [*TEMPLATES.items(), ("deepseek_v3", FIRST_ROUND_ONLY), ("openai", HARMONY)],
    ids=lambda each: each[:12],
)
def test_any_output_comes_back(tmp_path, name, template):
    checkpoint = Checkpoint(str(write_checkpoint(tmp_path)))
    dialect = Dialect(checkpoint, Tokenizer(checkpoint), DialectConfig(template))
    draw, num_finished = random.Random(template), 0
    for text in outputs(draw, name, dialect.reasoning):
        thinking = draw.choice(["no", "maybe", "begun"])
        choice = ToolChoice(OFFERED, parallel=draw.random() < 0.8)
        form = OutputForm.of(thinking, FORMATS[name], choice, reasoning=dialect.reasoning)
        cut = draw.random() < 0.5
        message, reason = answer(form, [text], cut)
        ends = sorted(draw.choices(range(len(text) + 1), k=draw.choice([1, 5, min(600, 2 * len(text) + 1)])))
        pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
        assert answer(form, pieces, cut) == (message, reason), pieces

        calls = message["tool_calls"]
        for call in calls[: -1 if cut else None]:
            with contextlib.suppress(RecursionError):  # The noise can be too deep for Python to check.
                json.loads(call["function"]["arguments"], parse_int=str, parse_constant=pytest.fail)
            num_finished += 1
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "dry"} for call in calls]
        hello = {"role": "user", "content": "hello"}
        body = json.dumps({"messages": [hello, message, *results, hello], "tools": TOOLS})
        _, inputs = ChatCompletionRequest.parse(parse_object(body.encode(), "it"), ())
        assert dialect.render(inputs.prompts[0]).count("dry") == len(calls), text
    assert num_finished > 100


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(values, st.booleans(), st.sampled_from([None, 0, "\t"]))
def test_valid_json_is_not_touched(value, ascii, indent):
    text = json.dumps(value, ensure_ascii=ascii, indent=indent)
    assert repaired(text) == text


@seeded
@given(st.lists(st.sampled_from([each for each in NOISE if len(each) < 9]) | st.text(max_size=2)))
def test_any_text_is_mended_into_valid_json(pieces):
    if (mended := repaired("{" + "".join(pieces))) is not None:
        json.dumps(json.loads(mended, parse_constant=pytest.fail), ensure_ascii=False).encode()
