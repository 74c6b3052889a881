"""A call in flight, as its client's task sees it: tokens wait here to be taken."""

import asyncio
import math
import re
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from kvbaton.core.errors import RequestError
from kvbaton.router import traces
from kvbaton.router.inputs import PreparedInput
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.stop import AnswerStopStrings, StopStrings
from kvbaton.text.tokenizer import Tokenizer
from kvbaton.wire.v1 import generation_pb2, node_pb2

MAX_DELTAS = 256
"""Taken at a time, so that writing a backlog leaves room for other streams."""
FINISH_REASONS = {generation_pb2.FINISH_REASON_STOP: "stop", generation_pb2.FINISH_REASON_LENGTH: "length"}
ID_HEADER = "X-Request-Id"
_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


def request_id(given: object) -> str:
    """The client's own, unless it could be mistaken for something else in a log or a header."""
    return given if isinstance(given, str) and _SANE_ID.fullmatch(given) else secrets.token_hex(16)


@dataclass(slots=True)
class Delta:
    """One token of one sequence."""

    index: int
    """The prompt's number times n, plus the sequence's."""
    token: node_pb2.Token
    text: str
    offset: int
    """Where the token starts in the sequence's text."""
    finish_reason: generation_pb2.FinishReason
    stop: str | None = None
    """The stop string that it completed."""


def by_sequence(deltas: list[Delta]) -> dict[int, list[Delta]]:
    grouped: dict[int, list[Delta]] = {}
    for delta in deltas:
        grouped.setdefault(delta.index, []).append(delta)
    return grouped


class Generation(AbstractContextManager["Generation"], AsyncIterator[list[Delta]]):
    """Each iteration gives tokens that are waiting. Leaving the `with` block cancels the rest."""

    def __init__(
        self,
        inputs: PreparedInput,
        tokenizer: Tokenizer,
        arrived_at: float,
        hang_up: Callable[[], object],
    ) -> None:
        self.inputs = inputs
        self.prompts = prompts = inputs.prompts
        self.prompt_tokens = sum(map(len, prompts))
        self.prompt_logprobs: dict[int, dict[int, Sequence[generation_pb2.Logprobs]]] = defaultdict(dict)
        """By prompt, and then by where each part starts. They are whole once the prompt has a token."""
        self.tokenizer = tokenizer
        self.arrived_at = arrived_at
        self.trace = traces.admitting.get()
        self.weights: str | None = None
        """The identity of the weights that make all of its tokens. It can change until there is one."""
        self.completion_tokens = self.cached_tokens = 0
        self.unread_since = math.inf
        """When the client's task last took tokens, unless it is waiting for more."""
        self.on_stop = ExitStack()
        self.on_close = ExitStack()
        self._hang_up = hang_up
        self._unfinished = len(prompts) * inputs.n
        self._deltas: list[Delta] = []
        self._has_backlog = False
        self._error: RequestError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def unread(self) -> int:
        return len(self._deltas)

    @property
    def finished(self) -> bool:
        """Every sequence has ended, and its last token was taken."""
        return not self._unfinished and not self._deltas

    def detokenizer(self, prompt: int) -> Detokenizer:
        """For one of that prompt's sequences."""
        inputs = self.inputs
        return Detokenizer(
            self.tokenizer,
            at_start=inputs.starts_text[prompt],
            skip_special_tokens=inputs.skip_special_tokens,
            keep=inputs.marker_ids,
        )

    def stop_strings(self) -> StopStrings | AnswerStopStrings | None:
        """For one sequence."""
        inputs = self.inputs
        include = inputs.include_stop_str_in_output
        form = inputs.form
        if inputs.stop and form and (form.thinking != "no" or form.lead):
            return AnswerStopStrings(inputs.stop, form.thinking, form.reasoning, include=include)
        return StopStrings(inputs.stop, include=include) if inputs.stop else None

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self.completion_tokens += 1
        if delta.finish_reason:
            self._unfinished -= 1
        self._wake()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self.on_stop.close()
        self._wake()

    def abandon(self) -> None:
        """Drops a client that does not read. It could not be told why."""
        self.__exit__(None, None, None)
        self._hang_up()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.on_stop.close()
        self.on_close.close()
        if trace := self.trace:
            self.trace = None
            traces.end(trace, self, self._error or error)

    async def __anext__(self) -> list[Delta]:
        if self._has_backlog:
            await asyncio.sleep(0)
        while not self._deltas:
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self.unread_since = math.inf
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        deltas = self._deltas[:MAX_DELTAS]
        del self._deltas[:MAX_DELTAS]
        self._has_backlog = bool(self._deltas)
        self.unread_since = time.monotonic()
        return deltas

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
