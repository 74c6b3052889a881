"""Each family's reasoning and calls through every API, from a router that was given no flag."""

import json
import re
from dataclasses import dataclass

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from kvbaton.client import Answer, Client
from tests.router.fakes import STOP, tokens
from tests.router.scripted_model import KEY, scripted_model
from tests.router.test_tools import HELLO, summary
from tests.text.dialects import CALLS, TOOLS, WRITTEN, write_dialect

NEXT = "<|end|><|start|>assistant"


@dataclass
class Family:
    start: str
    end: str
    answer: str
    """What stands between the reasoning and an answer."""
    calls: str
    """All that follows the reasoning in a turn with calls."""
    stop: str = "</s>"
    """The token that ends such a turn."""

    def thinking(self, text):
        return f"{self.start}{text}{self.end}"


FAMILIES = {
    "openai": Family(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>",
        f"<|start|>assistant<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{json.dumps(CALLS[0][1])}{NEXT} "
        "to=functions.weather_now<|channel|>commentary json<|message|>{}",
        "<|call|>",
    ),
    "gemma4": Family("<|channel>thought", "<channel|>", "", "Wait." + WRITTEN["gemma4"], "<|tool_response>"),
    "mistral": Family("[THINK]", "[/THINK]", "", "Wait." + WRITTEN["mistral"]),
    "glm45": Family("<think>", "</think>", "\n", "\nWait.\n" + WRITTEN["glm45"], "<|observation|>"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
def family(name):
    return FAMILIES[name]


@pytest.fixture(scope="module")
def model(name, tmp_path_factory):
    with scripted_model(write_dialect(tmp_path_factory.mktemp("m"), name)) as model:
        yield model


def chat(model, **options):
    """The whole answer's choice, after checking that the client joins the stream to the same."""
    options = {"model": "", "messages": HELLO, "reasoning_effort": "high", **options}
    state = ChatCompletionStreamState()
    for chunk in model.openai.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    whole = model.openai.chat.completions.create(**options).choices[0]
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return whole


def test_a_chat_gets_calls_and_sends_them_back_with_their_reasoning(model, name, family):
    ids = model.encode(family.thinking("Rain?") + family.calls + family.stop)
    model.decoder.reset()
    model.decoder.script = lambda submit: tokens(submit, ids, finish=STOP)
    choice = chat(model, tools=TOOLS)
    reasoning, content, calls, reason = summary(choice)
    assert (reasoning, content, reason) == ("Rain?", "Wait.", "tool_calls")
    assert [(called, json.loads(arguments)) for called, arguments in calls] == CALLS
    assert family.stop == "</s>" or ids[-1] in model.submit.sampling.stop_token_ids
    call_ids = [call.id for call in choice.message.tool_calls]
    assert all(
        re.fullmatch("[a-zA-Z0-9]{9}" if name == "mistral" else r"call_\w+", each) for each in call_ids
    )

    model.say(family.answer + "Dry.")
    results = [{"role": "tool", "tool_call_id": each, "content": "dry"} for each in call_ids]
    assert chat(model, tools=TOOLS, messages=[*HELLO, choice.message, *results]).message.content == "Dry."
    assert [model.prompt.count(each) for each in ("Rain?", "Wait.", "🙂", "dry")] == [1, 1, 1, 2]


def test_the_other_apis_read_the_same(model, family):
    model.say(family.thinking("Rain?") + family.calls)
    functions = [{"type": "function", **tool["function"]} for tool in TOOLS]
    response = model.respond(input="hello", tools=functions, reasoning={"effort": "high"})
    reasoning, text, *calls = response["output"]
    assert (reasoning["content"][0]["text"], text["content"][0]["text"]) == ("Rain?", "Wait.")
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == CALLS
    counted = response["usage"]["output_tokens_details"]["reasoning_tokens"]
    assert 0 <= counted - len(model.encode(family.thinking("Rain?"))) <= 1

    tools = [{"name": each["name"], "input_schema": each.get("parameters", {})} for each in functions]
    message = model.message(messages=HELLO, tools=tools, thinking={"type": "enabled", "budget_tokens": 9})
    thinking, text, *calls = message["content"]
    assert (thinking["thinking"], text["text"], message["stop_reason"]) == ("Rain?", "Wait.", "tool_use")
    assert [(call["name"], call["input"]) for call in calls] == CALLS
    sampling = model.submit.sampling
    assert [sampling.thinking_start.ids, sampling.thinking_end.ids] == [
        model.encode(each) for each in (family.start, family.end)
    ]
    assert len(sampling.bad_token_ids) == (family is FAMILIES["openai"])  # It could open another analysis.

    with Client(model.router.grpc_address, api_key=KEY) as client:
        message = Answer.of(list(client.generate(HELLO, tools=TOOLS, reasoning_effort="high"))).message
        assert (message.reasoning, message.content) == ("Rain?", "Wait.")
        assert [(call.name, json.loads(call.arguments)) for call in message.tool_calls] == CALLS
        if family is not FAMILIES["glm45"]:  # Its tags are special tokens only here.
            unparsed = Answer.of(list(client.generate(HELLO)))
            assert unparsed.samples[0].text.startswith(family.thinking("Rain?"))


def test_stop_strings_and_forms_apply_to_the_answer(model, family):
    model.say(family.thinking("Next, a\nb.") + family.answer + "One. Next two.")
    assert summary(chat(model, stop=["Next", "\n", "final"])) == ("Next, a\nb.", "One. ", [], "stop")
    model.say(family.thinking("Hm.") + family.answer + "{}")
    assert summary(chat(model, response_format={"type": "json_object"})) == ("Hm.", "{}", [], "stop")
    assert f"<[{model.encode(family.end)[0]}]>" in model.submit.sampling.constraint.grammar


def test_reasoning_can_be_switched_off(model, name):
    model.say("\nDry." if name == "glm45" else "Dry.")
    assert summary(chat(model, reasoning_effort="none", stop="\n")) == (None, "Dry.", [], "stop")
    endings = {"openai": "final<|message|>", "gemma4": "<channel|>", "glm45": "</think>"}
    assert model.prompt.endswith(endings.get(name, "[assistant]"))
