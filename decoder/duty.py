"""Takes requests from admission to their last token: fetches their KV, decodes them, and reports."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import grpc
import numpy as np
from prometheus_client import Histogram

from decoder.constraints import OutputConstraint
from decoder.request import Connection, Output, Request, RequestFailure, TokenOutput
from kv_messenger import Abandon, Fetch, Fetched
from kvbaton.core import logs
from kvbaton.core.errors import RequestError
from kvbaton.node.node import MAX_WAITING, Node, PromptInputs
from kvbaton.scheduler.batch import Batch, StepOutput
from kvbaton.scheduler.sequence import Sequence, Status
from kvbaton.text.grammar import Matcher
from kvbaton.wire.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP

AFFINITY = 8
"""How many sequences more a DP rank may have than another, if it has the whole prompt cached."""
GrammarMasks = Callable[[list[tuple[Matcher | None, list[int]]], int], np.ndarray]
"""As `Grammars.masks`."""
_ANYTHING = OutputConstraint()
log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Stream:
    """What only this duty needs to know of one of its sequences."""

    request: Request
    constraint: OutputConstraint
    matcher: Matcher | None
    transfer: int = -1
    timer: tuple[Histogram, float] | None = None
    """The wait that its next token will end, and when that began."""


class Decoder:
    def __init__(self, node: Node, grammar_masks: GrammarMasks | None = None) -> None:
        self._node = node
        self._metrics = node.metrics
        self._grammar_masks = grammar_masks
        self._streams: dict[Sequence, _Stream] = {}
        self._fetches: dict[int, tuple[Sequence, float]] = {}
        """By transfer: whose KV it is, and when that was asked for."""
        self._transfers = itertools.count()

    @property
    def idle(self) -> bool:
        return not self._streams

    def check(self, request: Request, num_preparing: int) -> None:
        """Raises if the request is refused. Any thread may call it."""
        node, n = self._node, request.sampling.n
        if node.draining:
            raise RequestError("this decoder is shutting down", grpc.StatusCode.UNAVAILABLE)
        if n > (limit := node.schedulers[0].max_num_seqs):
            raise RequestError(f"n is {n}, but this decoder runs at most {limit} sequences at once")
        if num_preparing + sum(len(each.waiting) for each in node.schedulers) >= MAX_WAITING:
            message = f"{MAX_WAITING} requests are queued; try again later"
            raise RequestError(message, grpc.StatusCode.RESOURCE_EXHAUSTED)

    def add(
        self,
        request: Request,
        inputs: PromptInputs,
        constraint: OutputConstraint = _ANYTHING,
        matchers: list[Matcher] | None = None,
    ) -> None:
        """Queues a request, which has a matcher for each sample if it has a grammar."""
        if request.cancelled:
            return
        # Prompt logprobs need the logits of every position, which only a local prefill has.
        scored = request.sampling.prompt_logprobs is not None and not request.output
        for index in range(request.sampling.n):
            sequence = Sequence(
                tokens=request.prompt + request.output,
                prompt_length=len(request.prompt),
                sampling=request.sampling,
                index=request.first_sample + index,
                lora=inputs.lora,
                images=inputs.images,
                has_prefiller=bool(request.prefiller) and not scored,
            )
            request.sequences.append(sequence)
            self._streams[sequence] = _Stream(request, constraint, matchers[index] if matchers else None)
        first, *siblings = request.sequences  # The first computes the prompt for all of them.
        first.siblings = siblings
        first.hashes = inputs.hashes
        first.wants_prompt_logprobs = scored
        first.queued_at = request.arrived_at
        dp_rank = self._choose_dp_rank(first)
        for sequence in request.sequences:
            sequence.dp_rank = dp_rank
        self._node.schedulers[dp_rank].add(first)

    def cancel(self, request: Request, sample: int | None = None) -> None:
        """One of several samples can be cancelled alone once it has produced a token."""
        sequences = request.sequences
        if sample is None or request.sampling.n == 1:
            request.cancelled = True
        else:
            sequences = [each for each in sequences if each.index == sample and each.output_length]
        for sequence in sequences:
            if sequence.status is Status.RECEIVING:
                self._node.driver.post(Abandon(self._streams[sequence].transfer))
            self._end(sequence)
        self._forget_if_over(request)

    def fail(self, request: Request, error: RequestError) -> None:
        if not request.cancelled:
            self.cancel(request)
            request.connection.send([RequestFailure(request.number, error)])

    def admitted(self, sequence: Sequence, now: float) -> None:
        stream = self._streams[sequence]
        request = stream.request
        is_remote = sequence.status is Status.RECEIVING
        if logs.requests.isEnabledFor(logging.INFO):
            facts = {"tokens": len(sequence.tokens), "cached_tokens": sequence.num_cached_tokens}
            message = "fetching KV" if is_remote else "prefilling here"
            logs.requests.info(message, extra=logs.about(request.extras.request_id, **facts))
        if request.cached_tokens is None:
            request.cached_tokens = min(sequence.num_cached_tokens, sequence.prompt_length)
        if not is_remote:
            self._node.process_images(sequence, partial(self._fail_sequence, sequence))
            return
        self._node.dequeue(sequence, now)
        stream.transfer = next(self._transfers)
        self._fetches[stream.transfer] = (sequence, now)
        fetch = Fetch(
            transfer=stream.transfer,
            address=request.prefiller,
            tokens=list(sequence.tokens),
            pages=list(sequence.pages),
            group=sequence.dp_rank,
            held=sequence.num_offered_pages,
            details=request.extras.encode(),
        )
        self._node.driver.post(fetch)

    def fetched(self, notice: Fetched, now: float) -> None:
        """The messenger says that nothing more can land in a transfer's pages."""
        sequence, asked_at = self._fetches.pop(notice.transfer)
        self._node.schedulers[sequence.dp_rank].received(sequence, complete=notice.error is None)
        if notice.error is None:
            self._metrics.kv_wait.observe(now - asked_at)
        if not (stream := self._streams.get(sequence)):
            return
        if notice.error is None:
            stream.timer = (self._metrics.first_step, now)
            return
        about = logs.about(stream.request.extras.request_id)
        address = stream.request.prefiller
        log.warning("no KV from %r, so prefilling here: %r", address, notice.error, extra=about)
        self._metrics.transfer_failures.inc()
        stream.timer = (self._metrics.prefill_time, now)
        sequence.has_prefiller = False
        self._node.process_images(sequence, partial(self._fail_sequence, sequence))

    def scheduled(self, dp_rank: int, batch: Batch, now: float) -> None:
        for sequence in (*batch.new_decodes, *(chunk.sequence for chunk in batch.chunks)):
            if not sequence.serves_peer and self._node.dequeue(sequence, now):
                self._streams[sequence].timer = (self._metrics.prefill_time, now)

    def masks(self, batch: Batch) -> np.ndarray:
        assert self._grammar_masks, "a constrained request needs `grammar_masks`"
        streams = [self._streams.get(sequence) for sequence in batch.masked]  # None for one that has ended.
        matchers = [stream.matcher if stream else None for stream in streams]
        drafts = [sequence.drafts for sequence in batch.masked]
        masks = self._grammar_masks(list(zip(matchers, drafts, strict=True)), batch.query_len)
        for sequence, stream, own_masks in zip(batch.masked, streams, masks, strict=True):
            if stream and stream.matcher and stream.matcher.error:
                self.fail(stream.request, stream.matcher.error)
            elif stream:
                stream.constraint.restrict(own_masks, sequence.output_length)
        return masks.reshape(len(masks) * batch.query_len, -1)

    def committed(self, batch: Batch, output: StepOutput, counts: list[int]) -> None:
        for chunk, logprobs in output.prompt_logprobs.items():
            if stream := self._streams.get(chunk.sequence):
                stream.request.prompt_logprobs[chunk.start :] = logprobs
        outputs: dict[Connection, list[Output]] = defaultdict(list)
        for sequence, count in zip(batch.decodes, counts, strict=True):
            # Earlier in this loop a sibling may have failed, which ends this one too.
            if count and (stream := self._streams.get(sequence)):
                self._report(sequence, stream, count, output, outputs[stream.request.connection])
        for connection, own_outputs in outputs.items():
            connection.send(own_outputs)
        num_reported = sum(map(len, outputs.values()))
        self._metrics.generation_tokens.inc(num_reported)
        if num_wasted := sum(map(len, output.tokens)) - num_reported:
            self._metrics.zombie_tokens.inc(num_wasted)

    def _report(
        self, sequence: Sequence, stream: _Stream, count: int, output: StepOutput, outputs: list[Output]
    ) -> None:
        """Adds a sequence's `count` newest tokens to `outputs`, up to the one that completes its grammar."""
        request = stream.request
        if stream.timer:
            histogram, since = stream.timer
            histogram.observe(output.finished_at - since)
            stream.timer = None
        start = len(sequence.tokens) - count
        for offset, token_id in enumerate(sequence.tokens[start:]):
            token = TokenOutput(request.number, sequence.index, token_id)
            try:
                self._check_stop(token, stream)
            except RequestError as error:
                self.cancel(request)
                outputs.append(RequestFailure(request.number, error))
                return
            if request.sampling.logprobs is not None:
                token.logprobs = output.logprobs[sequence][offset]
            if start + offset == sequence.prompt_length:
                token.prompt_logprobs = request.prompt_logprobs
                token.cached_tokens = request.cached_tokens or 0
            outputs.append(token)
            if token.finish_reason:
                break
        sequence.wants_prompt_logprobs = False
        if token.finish_reason or sequence.status is Status.FINISHED:
            token.finish_reason = token.finish_reason or FINISH_REASON_LENGTH
            self._end(sequence)
            self._forget_if_over(request)

    def _check_stop(self, token: TokenOutput, stream: _Stream) -> None:
        """Marks the token if it is a stop token, or completes the grammar."""
        if token.token_id < 0:
            message = "the model's scores are not finite; try --dtype bfloat16"
            raise RequestError(message, grpc.StatusCode.INTERNAL)
        if token.token_id in stream.request.sampling.stop_token_ids:
            token.finish_reason = FINISH_REASON_STOP
            token.is_stop_token = True
        elif stream.matcher and stream.matcher.advance(token.token_id):
            token.finish_reason = FINISH_REASON_STOP
            token.is_stop_token = token.token_id in stream.constraint.eos_token_ids

    def _choose_dp_rank(self, sequence: Sequence) -> int:
        schedulers = self._node.schedulers
        if len(schedulers) == 1:
            return 0
        page_worth = AFFINITY * schedulers[0].page_size / len(sequence.tokens)
        costs = [each.load - page_worth * len(each.match(sequence)) for each in schedulers]
        return costs.index(min(costs))

    def _fail_sequence(self, sequence: Sequence, error: RequestError) -> None:
        if stream := self._streams.get(sequence):
            self.fail(stream.request, error)

    def _end(self, sequence: Sequence) -> None:
        self._node.finish(sequence)
        self._streams.pop(sequence, None)

    def _forget_if_over(self, request: Request) -> None:
        has_ended = request.sequences and not any(each in self._streams for each in request.sequences)
        if request.cancelled or has_ended:
            request.connection.requests.pop(request.number, None)
