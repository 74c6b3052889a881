"""Takes a running request's KV to another decoder. The request keeps decoding where it is meanwhile."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from kvbaton.core.errors import RequestError
from kvbaton.router.routing.remote_node import RemoteNode
from kvbaton.wire.v1 import generation_pb2, node_pb2

if TYPE_CHECKING:
    from kvbaton.router.request_state import RequestState

MOVE_SECONDS = 10.0
SWITCH_SECONDS = 0.05
"""A stream changes decoders just after a token, so that its pause does not begin with part of a step. It
waits this long for one."""


class Move:
    """It hears the target's answers to the prefetches."""

    def __init__(
        self,
        request: "RequestState",
        target: RemoteNode,
        cause: str,
        now: float,
        done: Callable[[bool], None],
    ) -> None:
        """`done` is told whether the target has the KV, unless `cancel` comes first."""
        assert target.exchange
        self.target = target
        self.cause = cause
        self.deadline = now + MOVE_SECONDS
        self.is_answered = False
        """Whether the target has pulled what there was."""
        self._exchange = target.exchange
        self._done = done
        self._request = request
        self._may_retry = True
        self._submits: list[int] = []
        self._num_left = 0
        self._switch: asyncio.Handle | None = None
        self._ask()

    def cancel(self) -> None:
        if self._switch:
            self._switch.cancel()
            self._request.after_token = None
        self.target.load -= len(self._submits)
        while self._submits:
            submit = self._submits.pop()
            self._exchange.forget(submit)
            self._exchange.cancel(submit)

    def end(self, has_kv: bool) -> None:
        self.cancel()
        self._done(has_kv)

    def on_prefetched(self, is_whole: bool) -> None:
        self._num_left -= 1
        if not is_whole and self._may_retry:  # The stream may have left behind the window that was asked for.
            self._may_retry = False
            self.cancel()
            self._ask()
        elif not (is_whole and self._num_left):
            self.is_answered = True
            if is_whole and self.cause != "preemption":  # A stream that has lost its pages makes no token.
                self._switch = asyncio.get_running_loop().call_later(SWITCH_SECONDS, self.end, True)
                self._request.after_token = self._switch_soon
            else:
                self.end(is_whole)

    def on_failure(self, error: RequestError) -> None:
        self.end(has_kv=False)

    def on_loss(self, why: str) -> None:
        self.end(has_kv=False)

    def on_token(self, token: node_pb2.Token, now: float) -> None:
        """A prefetch has none, nor any of the next two."""

    def on_progress(self, now: float) -> None: ...

    def on_prompt_logprobs(self, start: int, rows: Sequence[generation_pb2.Logprobs]) -> None: ...

    def on_crowded(self) -> None: ...

    def _switch_soon(self) -> None:
        """After the other samples' tokens of that step."""
        self.cancel()
        self._switch = asyncio.get_running_loop().call_soon(self.end, True)

    def _ask(self) -> None:
        self._submits = self._request.prefetch(self._exchange, self)
        self._num_left = len(self._submits)
        self.target.load += len(self._submits)
