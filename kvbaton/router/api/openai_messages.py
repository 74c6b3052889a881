"""An assistant's reasoning, content and tool calls, as OpenAI's message or as the deltas that join to it."""

from typing import Any

from kvbaton.router.generation import Delta
from kvbaton.router.inputs import PreparedInput
from kvbaton.text.output_parser import Kind, OutputForm, OutputParser
from kvbaton.wire.v1.generation_pb2 import FINISH_REASON_LENGTH


def is_cut(delta: Delta, inputs: PreparedInput) -> bool:
    """Whether that token ends its sequence while the model had more to say."""
    was_asked = delta.token.is_stop_token and delta.token.token_id in inputs.stop_token_ids
    return delta.finish_reason == FINISH_REASON_LENGTH or delta.stop is not None or was_asked


class MessageWriter:
    """Of one sequence."""

    def __init__(self, form: OutputForm, *, stream: bool, include_reasoning: bool) -> None:
        self._parser = OutputParser(form)
        self._format = form.format
        self._named = form.named
        self._stream = stream
        self._include_reasoning = include_reasoning
        self._parts: list[tuple[Kind, list[str]]] = []
        """Those that were not taken yet. Neighbours of one kind are together."""
        self._num_calls = 0
        self._has_parts = self._has_ended = False

    def add(self, text: str, finish_reason: str | None, cut: bool) -> str | None:
        """Returns the reason to report. `cut` says that the model had more to say."""
        self._has_ended = bool(finish_reason)
        for kind, part in self._parser.feed(text, last=self._has_ended, cut=cut):
            self._has_parts = True
            if kind == "name" or not self._parts or self._parts[-1][0] != kind:
                self._parts.append((kind, []))
            self._parts[-1][1].append(part)
        # OpenAI says "stop" after a call that the request named.
        if finish_reason == "stop" and self._parser.num_calls and not (self._parser.in_call or self._named):
            return "tool_calls"
        return finish_reason

    def take(self) -> dict[str, Any]:
        """What the message has gained since the last time."""
        message: dict[str, Any] = {} if self._stream else {"content": None}
        calls: list[dict[str, Any]] = []
        for kind, pieces in self._parts:
            part = "".join(pieces)
            if kind == "name":
                assert self._format
                call = {"id": self._format.new_call_id(), "type": "function"}
                index = {"index": self._num_calls} if self._stream else {}
                calls.append({**index, **call, "function": {"name": part, "arguments": ""}})
                self._num_calls += 1
            elif kind == "arguments":
                calls = calls or [{"index": self._num_calls - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += part
            elif kind == "content" or self._include_reasoning:
                message[kind] = (message.get(kind) or "") + part
        self._parts.clear()
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]  # Clients know one name or the other.
        if calls:
            message["tool_calls"] = calls
        if self._has_ended and not self._has_parts:
            message["content"] = ""
        return message
