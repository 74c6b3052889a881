"""One prompt in flight. Its decoder's tokens become text here, as they arrive, so a stop string ends the
work however slowly the client reads.

All that it takes to go on elsewhere is kept here: the prompt, the seed and each sample's tokens. A request
listens to one decoder at a time, so no token can come twice.
"""

import logging
import time
from dataclasses import dataclass, field
from typing import Protocol

import grpc

from kvbaton.core import logs
from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import Sampling
from kvbaton.router.generation import FINISH_REASONS, Delta, Generation
from kvbaton.router.metrics import Metrics
from kvbaton.router.routing.exchange import Exchange
from kvbaton.router.routing.node import Node
from kvbaton.router.routing.prefixes import Prompt
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.stop import StopStrings
from kvbaton.wire.v1 import generation_pb2, node_pb2

log = logging.getLogger(__name__)


class Keeper(Protocol):
    """What a request tells the dispatcher."""

    def answered(self, request: "Request") -> None: ...

    def refused(self, request: "Request", error: RequestError) -> None: ...

    def lost(self, request: "Request", why: str) -> None: ...

    def ended(self, request: "Request") -> None: ...


@dataclass(slots=True)
class _Sample:
    detokenizer: Detokenizer
    stops: StopStrings | None
    output: list[int] = field(default_factory=list)
    submit: int = 0
    """Its number on the decoder's stream."""
    characters: int = 0
    last_token_at: float = 0.0


class Request:
    def __init__(
        self, generation: Generation, index: int, sampling: Sampling, keeper: Keeper, metrics: Metrics
    ) -> None:
        query = generation.query
        self.generation = generation
        self.prompt = prompt = generation.prompts[index]
        self.prefix = Prompt(prompt, query.cache_scope)
        self.length = len(prompt) + sampling.max_tokens
        """What a decoder must be able to hold."""
        self.tokens = 0
        """Received so far, for all samples."""
        self.decoder: Node | None = None
        markers = query.form.marker_ids if query.form else ()
        self.samples = {
            number: _Sample(
                Detokenizer(
                    generation.tokenizer, prompt, skip_special_tokens=query.skip_special_tokens, keep=markers
                ),
                StopStrings(query.stop, include=query.include_stop_str_in_output) if query.stop else None,
            )
            for number in range(query.n)
        }
        """Those that have not ended."""
        self._first_index = index * query.n
        self._seed, self._min_tokens = sampling.seed, sampling.min_tokens
        self._keeper, self._metrics = keeper, metrics
        self._prefiller: Node | None = None
        self._prefill_work = self._cached_tokens = 0
        self._first_token_at = 0.0
        self._route: tuple[str, str | None] = ("", None)
        """The addresses of the last decoder and prefiller that it was given to."""
        self._exchange: Exchange | None = None
        self._submits: list[int] = []
        metrics.running.inc()

    def start(self, decoder: Node, prefiller: Node | None, prefill_work: int) -> None:
        """From the tokens so far. Once there are any, the samples differ, and each is a submit of its own."""
        exchange = decoder.exchange
        assert exchange and not self.decoder, "a ready decoder has a stream, and a request has one decoder"
        address = prefiller.info.fabric_address if prefiller else ""
        for number, sample in self.samples.items():
            if self.tokens or not self._submits:
                self._submits.append(exchange.submit(self, self._submit(number, sample.output, address)))
            sample.submit = self._submits[-1]
        self.decoder, self._prefiller, self._exchange = decoder, prefiller, exchange
        self._route = decoder.address, prefiller.address if prefiller else None
        decoder.load += len(self.samples)
        if prefiller:
            self._prefill_work = prefill_work
            prefiller.load += prefill_work

    def withdraw(self) -> None:
        """Takes it off its decoder. Tokens on their way are dropped; the next decoder makes them again."""
        if self.decoder and self._exchange:
            while self._submits:
                submit = self._submits.pop()
                self._exchange.forget(submit)
                if self.samples:
                    self._exchange.cancel(submit)
            self.decoder.load -= len(self.samples)
            self.decoder = self._exchange = None
            self._release_prefiller()

    def fail(self, error: RequestError) -> None:
        if self.samples:
            # A client's own mistake can quote its text.
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                expected = error.code == grpc.StatusCode.RESOURCE_EXHAUSTED  # Overload would flood the log.
                level = logs.requests.info if expected else log.warning
                level("failed: %s", error, extra=logs.about(self.generation.query.request_id))
            self._end(error.code)
            self.generation.fail(error)

    def cancel(self) -> None:
        if self.samples:
            self._end(grpc.StatusCode.CANCELLED)

    def on_token(self, token: node_pb2.Token, now: float) -> None:
        number, token_id = token.sample, token.token_id
        sample = self.samples.get(number)
        if sample is None:  # It met a stop string, and the decoder had not heard yet.
            return
        if sample.output:
            self._metrics.observe_gap(now - sample.last_token_at)
        elif not self.tokens:
            self._on_first_token(token, now)
        if self._prefiller:
            self._release_prefiller()
        self._metrics.generation_tokens += 1
        self.tokens += 1
        sample.output.append(token_id)
        sample.last_token_at = now
        offset, reason, matched = sample.characters, token.finish_reason, None
        text = "" if token.is_stop_token else sample.detokenizer.feed(token_id)
        sample.characters += len(text)
        if sample.stops:
            text, matched = sample.stops.feed(text, armed=len(sample.output) > self._min_tokens)
            if matched:
                if not reason and self._exchange:
                    self._exchange.cancel(sample.submit, number)
                reason = generation_pb2.FINISH_REASON_STOP
            elif reason:
                text += sample.stops.held
        self.generation.put(Delta(self._first_index + number, token, text, offset, reason, matched))
        if reason:
            self._finish(number, reason)

    def on_failure(self, error: RequestError) -> None:
        self._keeper.refused(self, error)

    def on_loss(self, why: str) -> None:
        self._keeper.lost(self, why)

    def _submit(self, number: int, output: list[int], prefiller: str) -> node_pb2.Submit:
        query = self.generation.query
        submit = node_pb2.Submit(
            prompt=self.prompt,
            sampling=query.sampling,
            prefiller=prefiller,
            request_id=query.request_id,
            adapter=query.adapter,
            images=query.images,
        )
        # Left to them, two decoders could fill these in differently.
        submit.sampling.seed, submit.sampling.max_tokens = self._seed, self.length - len(self.prompt)
        if self.tokens:
            submit.sampling.n, submit.first_sample = 1, number
            submit.output.extend(output)
        return submit

    def _on_first_token(self, token: node_pb2.Token, now: float) -> None:
        self._first_token_at, self._cached_tokens = now, token.cached_tokens
        self.generation.cached_tokens += token.cached_tokens
        self._metrics.time_to_first_token.observe(now - self.generation.arrived_at)
        self._metrics.prompt_tokens.inc(len(self.prompt))
        self._keeper.answered(self)

    def _finish(self, number: int, reason: generation_pb2.FinishReason) -> None:
        assert self.decoder
        del self.samples[number]
        self.decoder.load -= 1
        self._metrics.successes.labels(FINISH_REASONS[reason]).inc()
        if not self.samples:
            self._metrics.e2e_request_latency.observe(time.monotonic() - self.generation.arrived_at)
            self._end(grpc.StatusCode.OK)

    def _end(self, code: grpc.StatusCode) -> None:
        self.withdraw()
        self.samples.clear()
        self._keeper.ended(self)
        self._metrics.running.dec()
        if code != grpc.StatusCode.OK:
            self._metrics.failures.labels(code.name).inc()
        if logs.requests.isEnabledFor(logging.INFO):
            self._log_end(code)

    def _log_end(self, code: grpc.StatusCode) -> None:
        arrived_at = self.generation.arrived_at
        facts = logs.about(
            self.generation.query.request_id,
            status=code.name,
            decoder=self._route[0],
            prefiller=self._route[1],
            prompt_tokens=len(self.prompt),
            cached_tokens=self._cached_tokens,
            output_tokens=self.tokens,
            first_token_seconds=round(self._first_token_at - arrived_at, 4) if self.tokens else None,
            seconds=round(time.monotonic() - arrived_at, 4),
        )
        logs.requests.info("ended", extra=facts)

    def _release_prefiller(self) -> None:
        if self._prefiller:
            self._prefiller.load -= self._prefill_work
            self._prefiller = None
