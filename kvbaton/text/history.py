"""Writes earlier calls and their results in a way that a chat template can show.

What a template can do is found by rendering small examples with it.
"""

import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64_hexdigest

from kvbaton.core.errors import RequestError
from kvbaton.text import deepseek
from kvbaton.text.chat import Conversation, Message
from kvbaton.text.tools import DEEPSEEK_CALLS, DEEPSEEK_CALLS_END, THINK_END, ToolFormat

PROBE_USER = {"role": "user", "content": "a"}
PROBE_CALL = ("probe", {"probe_key": "x"})
_OUTPUTS, _OUTPUTS_END = "<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>"
_OUTPUT, _OUTPUT_END = "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"
_ROUND = [DEEPSEEK_CALLS, DEEPSEEK_CALLS_END, _OUTPUTS, _OUTPUTS_END]
_HIDDEN_THINK_END = secrets.token_hex(16)
"""R1's template drops whatever comes before that tag in an assistant's message."""


class History:
    def __init__(self, try_render: Callable[[list[Message]], str]) -> None:
        """`try_render` gives "" for messages that the template refuses."""
        self._style: tuple[bool, str | None] | None = None
        self.example = ""
        """`PROBE_CALL` as the template shows it, if it does."""
        # Templates differ in whether a call's arguments are JSON text, and in what no content is.
        for style in itertools.product((False, True), ("", None)):
            text = try_render([PROBE_USER, *_probe_round(style, ["123456789"])])
            if "probe_key" in text and "'probe_key'" not in text:  # The second is Python's spelling.
                self._style = style
                self.example = text
                break
        self._short_ids = not try_render([PROBE_USER, *_probe_round(style, ["call_123456789"])])
        pair = _probe_round(style, ["123456789", "987654321"])
        self._one_call_a_message = try_render([PROBE_USER, *pair]).count("probe_key") < 2

        rounds = try_render([PROBE_USER, *pair, *pair])
        self._loses_markers = _OUTPUTS in rounds and re.findall("|".join(_ROUND), rounds) != _ROUND * 2
        self._between_outputs = "\n" if f"{_OUTPUT_END}\n{_OUTPUT}" in rounds else ""
        answered = try_render([PROBE_USER, {"role": "assistant", "content": "probe_text"}])
        turn_end = re.search("probe_text(<[^>]*>)", answered)
        self._turn_end = turn_end[1] if turn_end else ""

        call, result = _probe_round(style, ["123456789"])
        thought = {**call, "reasoning_content": "probe_thought", "reasoning": "probe_thought"}
        shown = {way: try_render([PROBE_USER, way(thought), result]) for way in _REASONING_WAYS}
        ways = [
            way for way, text in shown.items() if "probe_thought" in text and "'probe_thought'" not in text
        ]
        self._with_reasoning = ways[0] if ways else _as_given
        said = try_render([PROBE_USER, {**call, "content": "probe_said"}, {**result, "content": "probe_end"}])
        self._speaks_after_results = bool(ways) and 0 <= said.find("probe_end") < said.find("probe_said")
        both = self._with_reasoning({**thought, "content": "a"})
        self._speaks_or_thinks = bool(ways) and not try_render([PROBE_USER, both, result])
        late = try_render(
            [{**PROBE_USER, "content": "probe_said"}, {"role": "system", "content": "probe_late"}]
        )
        self._drops_late_system = "probe_said" in late and "probe_late" not in late

    def render(self, chat: Conversation, format: ToolFormat, render: Callable[[Conversation], str]) -> str:
        """`format` is for a template that cannot show calls."""
        if self._drops_late_system:
            chat = replace(chat, messages=_in_turns(chat.messages, ()))
        for form in _forms(chat):
            try:
                return self._render(form, format, render)
            except RequestError as error:
                refusal = error
        raise refusal

    def _render(self, chat: Conversation, format: ToolFormat, render: Callable[[Conversation], str]) -> str:
        messages = list(chat.messages)
        if not self._style:
            return render(replace(chat, messages=_as_text(messages, format)))
        if self._loses_markers:
            return render(self._with_deepseek_rounds(chat)).replace(_HIDDEN_THINK_END, THINK_END)
        if self._one_call_a_message:
            messages = _one_call_each(messages)
        if self._short_ids:
            messages = list(map(_with_short_ids, messages))
        messages = [_in_style(each, *self._style) if "tool_calls" in each else each for each in messages]
        return render(replace(chat, messages=self._with_thoughts(messages, chat.continue_final_message)))

    def _with_thoughts(self, messages: list[Message], is_continued: bool) -> list[Message]:
        """Words beside a call count as reasoning where the template has no place for them.

        gpt-oss's refuses a call with both. Gemma 4's puts the words after the results and ends the turn,
        although the model is to go on from there."""
        last = max((place for place, each in enumerate(messages) if each["role"] != "tool"), default=0)
        written = []
        for place, message in enumerate(messages):
            if "tool_calls" in message and message["content"]:
                reasoning = message.get("reasoning_content")
                is_awaited = place == last < len(messages) - 1
                if (self._speaks_or_thinks and reasoning) or (self._speaks_after_results and is_awaited):
                    text = "\n\n".join(filter(None, [reasoning, message["content"]]))
                    message = {**message, "content": "", "reasoning_content": text, "reasoning": text}
            is_open = is_continued and place == len(messages) - 1
            has_thought = message.get("reasoning_content") and not is_open
            written.append(self._with_reasoning(message) if has_thought else message)
        return written

    def _with_deepseek_rounds(self, chat: Conversation) -> Conversation:
        """V3's and R1's templates mark only the first round. So a turn's rounds become one message's text."""
        written: list[Message] = []
        turn: list[str] = []
        is_open = False
        """The turn has results, and goes on with the assistant's next message."""
        for is_result, run in itertools.groupby(chat.messages, lambda message: message["role"] == "tool"):
            if is_result:
                outputs = self._between_outputs.join(_OUTPUT + each["content"] + _OUTPUT_END for each in run)
                turn += [self._turn_end if turn else "", _OUTPUTS, outputs, _OUTPUTS_END]
                is_open = True
                continue
            for message in run:
                if turn and not (is_open and message["role"] == "assistant"):
                    written.append(_turn(turn))
                    turn = []
                is_open = False
                if turn or "tool_calls" in message:
                    turn.append(message["content"].rpartition(THINK_END)[2])
                    turn.append(deepseek.V3.write(_calls(message)) if _calls(message) else "")
                else:
                    written.append(message)
        if turn:
            written.append(_turn(turn))
        if is_open:
            return replace(chat, messages=written, add_generation_prompt=False, continue_final_message=True)
        return replace(chat, messages=written)


def _as_given(message: Message) -> Message:
    return message


def _as_thinking(message: Message) -> Message:
    """As gpt-oss's template takes it."""
    return {**message, "thinking": message["reasoning_content"]}


def _as_part(message: Message) -> Message:
    """As Mistral's templates take it."""
    parts = [{"type": "thinking", "thinking": message["reasoning_content"]}]
    parts += [{"type": "text", "text": message["content"]}] if message["content"] else []
    return {**message, "content": parts}


_REASONING_WAYS = (_as_given, _as_thinking, _as_part)


def _forms(chat: Conversation) -> Iterator[Conversation]:
    """The chat as it came, and then each other form that a template which refused it may take.

    Many templates want one system message and then alternating turns. Agents keep to neither. Some count a
    result as the user's turn, and only for those are the user's words put into a result. A few
    know no system message at all."""
    yield chat
    for user_turns in (("user",), ("user", "tool")):
        if (messages := _in_turns(chat.messages, user_turns)) != list(chat.messages):
            chat = replace(chat, messages=messages)
            yield chat
    if chat.messages and chat.messages[0]["role"] in ("system", "developer"):
        first, *rest = chat.messages
        yield replace(chat, messages=_in_turns([{**first, "role": "user"}, *rest], ("user",)))


def _in_turns(messages: Sequence[Message], user_turns: Sequence[str]) -> list[Message]:
    """A system message joins the message before it, or else becomes the user's.

    A user's message joins the one before it if that has a role in `user_turns`."""
    runs: list[list[Message]] = []
    for message in messages:
        before = runs[-1][0]["role"] if runs else None
        is_system = message["role"] in ("system", "developer")
        is_same_turn = message["role"] == "user" and before in user_turns
        if (is_system and before not in (None, "assistant")) or is_same_turn:
            runs[-1].append(message)
        else:
            runs.append([{**message, "role": "user"} if is_system and before else message])
    return [
        {**run[0], "content": "\n\n".join(each["content"] for each in run)} if run[1:] else run[0]
        for run in runs
    ]


def _turn(pieces: list[str]) -> Message:
    return {"role": "assistant", "content": "".join(pieces).replace(THINK_END, _HIDDEN_THINK_END)}


def _probe_round(style: tuple[bool, str | None], ids: Sequence[str]) -> list[Message]:
    function = {"name": PROBE_CALL[0], "arguments": PROBE_CALL[1]}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results: list[Message] = [{"role": "tool", "tool_call_id": each, "content": "b"} for each in ids]
    return [_in_style({"role": "assistant", "content": "", "tool_calls": calls}, *style), *results]


def _calls(message: Message) -> list[tuple[str, Any]]:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [(function["name"], function["arguments"]) for function in functions]


def _in_style(message: Message, as_text: bool, no_content: str | None) -> Message:
    calls = message["tool_calls"]
    if as_text:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [
            call | {"function": call["function"] | {"arguments": text}}
            for call, text in zip(calls, texts, strict=True)
        ]
    # A template that looks for calls only where there is no content would otherwise drop them.
    return {**message, "content": message["content"] if no_content == "" else None, "tool_calls": calls}


def _as_text(messages: list[Message], format: ToolFormat) -> list[Message]:
    written: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            written.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            if calls := _calls(message):
                text = "\n".join(filter(None, [message["content"], format.write(calls)]))
                message = {key: each for key, each in message.items() if key != "tool_calls"}
                message["content"] = text
            written.append(message)
    return written


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Llama's template takes one call a message. Each call is then followed by its own result."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    written: list[Message] = []
    for message, results in turns:
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            written += [message, *results]
            continue
        places = {call["id"]: place for place, call in enumerate(calls)}
        rounds: list[list[Message]] = [
            [{"role": "assistant", "content": "", "tool_calls": [c]}] for c in calls
        ]
        rounds[0] = [{**message, "tool_calls": calls[:1]}]
        for index, result in enumerate(results):
            in_order = min(index, len(calls) - 1)
            has_ids = len(places) == len(calls)
            rounds[places.get(result.get("tool_call_id"), in_order) if has_ids else in_order].append(result)
        written += itertools.chain(*rounds)
    return written


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse an id that is not nine letters and digits."""

    def short(given: str) -> str:
        return given if len(given) == 9 else xxh3_64_hexdigest(given.encode())[:9]

    if "tool_calls" in message:
        return {**message, "tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return (
        {**message, "tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message
    )
