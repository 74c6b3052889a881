"""A query in flight: its decoders' tokens become text here, and wait for the client's task to take them.

Tokens are handled as they arrive, so a stop string ends the work however slowly the client reads.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import grpc

from kvbaton.errors import RequestError
from kvbaton.router.cluster import Node
from kvbaton.router.metrics import Metrics
from kvbaton.text.chat import Chat
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.stop import StopStrings
from kvbaton.text.tokenizer import Tokenizer
from kvbaton.wire.v1 import generation_pb2, node_pb2

Prompt = str | list[int] | Chat
FINISH_REASONS = {generation_pb2.FINISH_REASON_STOP: "stop", generation_pb2.FINISH_REASON_LENGTH: "length"}


@dataclass(frozen=True)
class Query:
    """What a client asks for, whichever protocol it speaks."""

    model: str
    prompts: Sequence[Prompt]
    sampling: generation_pb2.Sampling
    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None

    @property
    def n(self) -> int:
        return self.sampling.n or 1


@dataclass(slots=True)
class Delta:
    """One token of one sample."""

    index: int
    """The prompt's number times n, plus the sample's."""
    token: node_pb2.Token
    text: str
    offset: int
    """Where the token starts in the sample's text."""
    finish_reason: generation_pb2.FinishReason


class Generation:
    """Each iteration gives all the tokens that are waiting. Leaving the `with` block cancels the rest."""

    def __init__(self, query: Query, tokenizer: Tokenizer, metrics: Metrics, arrived_at: float) -> None:
        self.query = query
        self.tokenizer = tokenizer
        self.metrics = metrics
        self.arrived_at = arrived_at
        self.prompts: list[list[int]] = []
        self.completion_tokens = 0
        self._requests: list[_Request] = []
        self._unfinished = 0
        self._deltas: list[Delta] = []
        self._error: RequestError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def submit(self, prompt: list[int], decoder: Node, prefiller: Node | None) -> None:
        self._requests.append(_Request(self, len(self.prompts) * self.query.n, prompt, decoder, prefiller))
        self.prompts.append(prompt)
        self._unfinished += self.query.n

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def finished(self) -> bool:
        """Every sample has ended, and its last token was taken."""
        return not self._unfinished and not self._deltas

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self.completion_tokens += 1
        if delta.finish_reason:
            self._unfinished -= 1
        self._wake()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._cancel()
        self._wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        while not self._deltas:
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        deltas, self._deltas = self._deltas, []
        return deltas

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _cancel(self) -> None:
        while self._requests:
            self._requests.pop().cancel()


@dataclass(slots=True)
class _Sample:
    detokenizer: Detokenizer
    stops: StopStrings | None
    tokens: int = 0
    characters: int = 0
    last_token_at: float = 0.0


class _Request:
    """One prompt on one decoder."""

    def __init__(
        self,
        generation: Generation,
        first_index: int,
        prompt: list[int],
        decoder: Node,
        prefiller: Node | None,
    ) -> None:
        assert decoder.exchange, "a ready decoder has a stream"
        query = generation.query
        self._generation = generation
        self._metrics = generation.metrics
        self._first_index = first_index
        self._prompt_length = len(prompt)
        self._min_tokens = query.sampling.min_tokens
        self._decoder, self._prefiller, self._exchange = decoder, prefiller, decoder.exchange
        self._answered = False
        self._samples = {
            number: _Sample(
                Detokenizer(generation.tokenizer, prompt, skip_special_tokens=query.skip_special_tokens),
                StopStrings(query.stop, include=query.include_stop_str_in_output) if query.stop else None,
            )
            for number in range(query.n)
        }
        fabric_address = prefiller.info.fabric_address if prefiller else ""
        self._id = self._exchange.submit(self, prompt, query.sampling, fabric_address)
        decoder.load += query.n
        if prefiller:
            prefiller.load += len(prompt)
        self._metrics.running.inc()

    def on_token(self, token: node_pb2.Token, now: float) -> None:
        number = token.sample
        sample = self._samples.get(number)
        if sample is None:  # It met a stop string, and the decoder had not heard yet.
            return
        if sample.tokens:
            self._metrics.inter_token_latency.observe(now - sample.last_token_at)
        elif not self._answered:
            self._on_first_token(now)
        self._metrics.generation_tokens.inc()
        sample.tokens += 1
        sample.last_token_at = now
        offset, reason = sample.characters, token.finish_reason
        text = "" if token.is_stop_token else sample.detokenizer.feed(token.token_id)
        sample.characters += len(text)
        if sample.stops:
            text, matched = sample.stops.feed(text, armed=sample.tokens > self._min_tokens)
            if matched:
                if not reason:
                    self._exchange.cancel(self._id, number)
                reason = generation_pb2.FINISH_REASON_STOP
            elif reason:
                text += sample.stops.held
        self._generation.put(Delta(self._first_index + number, token, text, offset, reason))
        if reason:
            self._finish(number, reason)

    def on_failure(self, error: RequestError) -> None:
        if self._samples:
            self._release(error.code)
            self._generation.fail(error)

    def cancel(self) -> None:
        if self._samples:
            self._exchange.cancel(self._id)
            self._release(grpc.StatusCode.CANCELLED)

    def _on_first_token(self, now: float) -> None:
        self._answered = True
        self._metrics.time_to_first_token.observe(now - self._generation.arrived_at)
        self._metrics.prompt_tokens.inc(self._prompt_length)
        self._release_prefiller()

    def _finish(self, number: int, reason: generation_pb2.FinishReason) -> None:
        del self._samples[number]
        self._decoder.load -= 1
        self._metrics.successes.labels(FINISH_REASONS[reason]).inc()
        if not self._samples:
            self._metrics.e2e_request_latency.observe(time.monotonic() - self._generation.arrived_at)
            self._release(grpc.StatusCode.OK)

    def _release(self, code: grpc.StatusCode) -> None:
        self._exchange.forget(self._id)
        self._decoder.load -= len(self._samples)
        self._samples.clear()
        self._release_prefiller()
        self._metrics.running.dec()
        if code != grpc.StatusCode.OK:
            self._metrics.failures.labels(code.name).inc()

    def _release_prefiller(self) -> None:
        if self._prefiller:
            self._prefiller.load -= self._prompt_length
            self._prefiller = None
