"""One prompt in flight. Its decoder's tokens become text here, as they arrive, so a stop string ends the
work however slowly the client reads.

All that it takes to go on elsewhere is kept here: the prompt, the seed and each sequence's tokens. A request
listens to one decoder at a time, so no token can come twice.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import grpc

from kvbaton.core import logs
from kvbaton.core.config import LEAST_FETCH
from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import Sampling
from kvbaton.router.generation import FINISH_REASONS, Delta, Generation
from kvbaton.router.routing.exchange import Exchange, OutputHandler
from kvbaton.router.routing.placement import Placement
from kvbaton.router.routing.prefixes import HashedPrompt
from kvbaton.router.routing.remote_node import RemoteNode
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.stop import AnswerStopStrings, StopStrings
from kvbaton.wire.v1 import generation_pb2, node_pb2

if TYPE_CHECKING:
    from kvbaton.router.dispatcher import Dispatcher

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _SequenceState:
    detokenizer: Detokenizer
    stops: StopStrings | AnswerStopStrings | None
    output: list[int] = field(default_factory=list)
    submit: int = 0
    """Its number on the decoder's stream."""
    num_characters: int = 0
    last_token_at: float = 0.0


class RequestState:
    def __init__(
        self, generation: Generation, index: int, sampling: Sampling, dispatcher: "Dispatcher"
    ) -> None:
        inputs = generation.inputs
        self.generation = generation
        self.prompt = prompt = generation.prompts[index]
        self.prefix = HashedPrompt(prompt, inputs.cache_scope)
        self.max_length = len(prompt) + sampling.max_tokens
        """What a decoder must be able to hold."""
        self.num_output_tokens = 0
        """Received so far, for all sequences."""
        self.progressed_at = generation.arrived_at
        """When it was last known to be getting nearer to its first token."""
        self.decoder: RemoteNode | None = None
        self.after_token: Callable[[], None] | None = None
        self.sequences = {
            number: _SequenceState(generation.detokenizer(index), generation.stop_strings())
            for number in range(inputs.n)
        }
        """Those that have not ended."""
        self._index = index
        self._first_index = index * inputs.n
        self._sampling = sampling
        self._dispatcher = dispatcher
        self._metrics = dispatcher.metrics
        self._placement: Placement[RemoteNode] | None = None
        """Until the next token."""
        self._cached_tokens = 0
        self._first_token_at = 0.0
        self._route: tuple[str, str | None] = ("", None)
        """The addresses of the last decoder and prefiller that it was given to."""
        self._exchange: Exchange | None = None
        self._submits: list[int] = []
        self._metrics.count_request(inputs.model if inputs.adapter else None)

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self._sampling.prompt_logprobs is not None and not self.num_output_tokens

    def start(self, placement: Placement[RemoteNode]) -> None:
        """From the tokens so far. Once there are any, the sequences differ, and each is its own submit."""
        decoder, prefiller = placement.decoder, placement.prefiller
        exchange = decoder.exchange
        assert exchange and not self.decoder, "a ready decoder has a stream, and a request has one decoder"
        address = prefiller.info.fabric_address if prefiller else ""
        inputs = self.generation.inputs
        encoded = inputs.encoded_prompts[self._index], inputs.encoded_settings
        if trace := self.generation.trace:
            trace.note(
                "resumed" if self._route[0] else "submitted",
                prompt=self._index,
                decoder=decoder.address,
                prefiller=prefiller.address if prefiller else "",
                output_tokens=self.num_output_tokens,
            )
        for number, sequence in self.sequences.items():
            if self.num_output_tokens or not self._submits:
                submit = self._submit(number, sequence.output, address)
                submit.head = placement.head
                if placement.holder:
                    submit.holder.address = placement.holder.info.fabric_address
                    submit.holder.tokens = placement.holder_tokens
                self._submits.append(exchange.submit(self, submit, encoded))
            sequence.submit = self._submits[-1]
        self.decoder = decoder
        self._placement = placement
        self._exchange = exchange
        self._route = decoder.address, prefiller.address if prefiller else None
        decoder.load += len(self.sequences)

    def prefetch(self, exchange: Exchange, handler: OutputHandler) -> list[int]:
        """Has another decoder pull each sequence's KV from this one's. Returns the submits' numbers."""
        assert self.decoder
        inputs, submits = self.generation.inputs, []
        for number, sequence in self.sequences.items():
            submit = self._submit(number, sequence.output, prefiller="")
            submit.prefetch = True
            submit.holder.address = self.decoder.info.fabric_address
            submit.holder.tokens = len(self.prompt) + len(sequence.output)
            encoded = inputs.encoded_prompts[self._index], inputs.encoded_settings
            submits.append(exchange.submit(handler, submit, encoded))
        return submits

    def withdraw(self) -> None:
        """Takes it off its decoder. Tokens on their way are dropped; the next decoder makes them again."""
        if self.decoder and self._exchange:
            while self._submits:
                submit = self._submits.pop()
                self._exchange.forget(submit)
                if self.sequences:
                    self._exchange.cancel(submit)
            self.decoder.load -= len(self.sequences)
            self.decoder = self._exchange = None
            self._release_placement()

    def fail(self, error: RequestError) -> None:
        if self.sequences:
            # A client's own mistake can quote its text.
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                expected = error.code == grpc.StatusCode.RESOURCE_EXHAUSTED  # Overload would flood the log.
                level = logs.requests.info if expected else log.warning
                level("failed: %s", error, extra=logs.about(self.generation.inputs.request_id))
            self._end(error.code)
            self.generation.fail(error)

    def cancel(self) -> None:
        if self.sequences:
            self._end(grpc.StatusCode.CANCELLED)

    def on_token(self, token: node_pb2.Token, now: float) -> None:
        number = token.sample
        token_id = token.token_id
        sequence = self.sequences.get(number)
        if sequence is None:  # It met a stop string, and the decoder had not heard yet.
            return
        if sequence.output:
            self._metrics.observe_gap(now - sequence.last_token_at)
        elif not self.num_output_tokens:
            self._on_first_token(token, now)
        if self._placement:
            self._release_placement()
        self._metrics.generation_tokens += 1
        self.num_output_tokens += 1
        sequence.output.append(token_id)
        sequence.last_token_at = now
        offset = sequence.num_characters
        reason = token.finish_reason
        matched = None
        text = "" if token.is_stop_token else sequence.detokenizer.feed(token_id)
        sequence.num_characters += len(text)
        if sequence.stops:
            armed = len(sequence.output) > self._sampling.min_tokens
            text, matched = sequence.stops.feed(text, armed=armed, last=bool(reason))
            if matched:
                if not reason and self._exchange:
                    self._exchange.cancel(sequence.submit, number)
                reason = generation_pb2.FINISH_REASON_STOP
        self.generation.put(Delta(self._first_index + number, token, text, offset, reason, matched))
        if reason:
            self._finish(number, reason)
        elif self.after_token:
            self.after_token()

    def on_prompt_logprobs(self, start: int, rows: Sequence[generation_pb2.Logprobs]) -> None:
        if not self.num_output_tokens:  # Or a resumed sample repeats what is whole.
            parts = self.generation.prompt_logprobs[self._index]
            while parts and next(reversed(parts)) >= start:
                parts.popitem()
            parts[start] = rows

    def on_progress(self, now: float) -> None:
        self.progressed_at = now

    def on_prefetched(self, is_whole: bool) -> None:
        """Only a `Move` hears that."""

    def on_crowded(self) -> None:
        self._dispatcher.on_crowded(self)

    def on_failure(self, error: RequestError) -> None:
        self._dispatcher.on_refusal(self, error)

    def on_loss(self, why: str) -> None:
        if trace := self.generation.trace:
            trace.note("decoder lost", prompt=self._index, decoder=self._route[0], why=why)
        self._dispatcher.on_loss(self, why)

    def _submit(self, number: int, output: list[int], prefiller: str) -> node_pb2.Submit:
        inputs = self.generation.inputs
        submit = node_pb2.Submit(
            prefiller=prefiller,
            request_id=inputs.request_id,
            adapter=inputs.adapter,
            streams_prompt_logprobs=True,
            weights=self.generation.weights,
            cache_scope=self.prefix.scope,
            continues_call=self.generation.completion_tokens > 0,
        )
        if trace := self.generation.trace:
            submit.traceparent = trace.traceparent
        # Left to them, two decoders could fill these in differently.
        submit.sampling.seed = self._sampling.seed
        submit.sampling.max_tokens = self._sampling.max_tokens
        if self.num_output_tokens:
            submit.sampling.n = 1
            submit.first_sample = number
            submit.output.extend(output)
        return submit

    def _on_first_token(self, token: node_pb2.Token, now: float) -> None:
        if token.prompt_logprobs:  # From a decoder that does not stream them.
            self.on_prompt_logprobs(0, token.prompt_logprobs)
        self._first_token_at = now
        self._cached_tokens = token.cached_tokens
        self.generation.cached_tokens += token.cached_tokens
        waited = now - self.generation.arrived_at
        self._metrics.time_to_first_token.observe(waited)
        if trace := self.generation.trace:
            trace.attributes.setdefault("gen_ai.latency.time_to_first_token", waited)
        self._metrics.prompt_tokens.inc(len(self.prompt))
        self._metrics.prompt_length.observe(len(self.prompt))
        self._dispatcher.on_first_token(self)

    def _finish(self, number: int, reason: generation_pb2.FinishReason) -> None:
        assert self.decoder
        sequence = self.sequences.pop(number)
        self._metrics.output_length.observe(len(sequence.output))
        self.decoder.load -= 1
        if len(sequence.output) >= LEAST_FETCH:
            self._dispatcher.on_answer(self, sequence.output)
        self._metrics.successes.labels(FINISH_REASONS[reason]).inc()
        if not self.sequences:
            self._metrics.e2e_request_latency.observe(time.monotonic() - self.generation.arrived_at)
            self._end(grpc.StatusCode.OK)

    def _end(self, code: grpc.StatusCode) -> None:
        self.withdraw()
        self.sequences.clear()
        self._dispatcher.on_end(self)
        if code != grpc.StatusCode.OK:
            self._metrics.failures.labels(code.name).inc()
        if logs.requests.isEnabledFor(logging.INFO):
            self._log_end(code)

    def _log_end(self, code: grpc.StatusCode) -> None:
        arrived_at = self.generation.arrived_at
        facts = logs.about(
            self.generation.inputs.request_id,
            status=code.name,
            decoder=self._route[0],
            prefiller=self._route[1],
            prompt_tokens=len(self.prompt),
            cached_tokens=self._cached_tokens,
            output_tokens=self.num_output_tokens,
            first_token_seconds=round(self._first_token_at - arrived_at, 4) if self._first_token_at else None,
            seconds=round(time.monotonic() - arrived_at, 4),
        )
        logs.requests.info("ended", extra=facts)

    def _release_placement(self) -> None:
        if self._placement:
            self._placement.release()
            self._placement = None
