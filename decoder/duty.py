"""Takes requests from admission to their last token: fetches their KV, decodes them, and reports."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import grpc
import numpy as np
from msgspec import structs
from prometheus_client import Histogram

from decoder import stages
from decoder.constraints import GrammarMasks, OutputConstraint
from decoder.request import (
    Connection,
    Crowded,
    Output,
    Prefetched,
    PromptLogprobs,
    Request,
    RequestFailure,
    RequestProgress,
    TokenOutput,
)
from kv_messenger.receiver import Pending
from kvbaton.core import logs
from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import Holder
from kvbaton.core.sampling import count_mask_words
from kvbaton.node.node import MAX_WAITING, Node, PromptInputs
from kvbaton.scheduler.batch import Batch, StepOutput
from kvbaton.scheduler.sequence import Sequence, Status
from kvbaton.scheduler.stream_snapshots import SNAPSHOT_TOKENS
from kvbaton.text.grammar import Grammar, Grammars, Masks
from kvbaton.wire.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP

AFFINITY = 8
"""How many sequences more a DP rank may have than another, if it has the whole prompt cached."""
PROGRESS_SECONDS = 0.25
"""How often routers hear that a prompt is being computed."""
CROWDED_SECONDS = 0.02
"""How often routers hear of the streams that are short of pages."""
MOVED_TAIL = 2 * SNAPSHOT_TOKENS
"""A moved stream computes at most this many tokens and a page, beside its first step. With recurrent state it
may have to go on from the snapshot before its latest."""
Outputs = dict[Connection, list[Output]]
_ANYTHING = OutputConstraint()
log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Stream:
    """What only this duty needs to know of one of its sequences."""

    request: Request
    constraint: OutputConstraint
    masks: GrammarMasks | None
    """Its grammar's, if it has one. They are out of date while a token is `held`."""
    held: tuple[TokenOutput, list[int]] | None = None
    """Its newest token, until the grammar has said whether that is the last; and the drafts after it."""
    is_late: bool = False
    timer: tuple[Histogram, float] | None = None
    """The wait that its next token will end, and when that began."""


class Decoder:
    def __init__(self, node: Node, grammars: Grammars | None = None, vocab_size: int = 0) -> None:
        """Without `grammars` and `vocab_size` it serves no request that needs masks."""
        self._node = node
        self._metrics = node.metrics
        self._grammars = grammars
        self._num_words = count_mask_words(vocab_size)
        self._constrained: dict[Grammar, Request] = {}
        self._progress_at = 0.0
        self._streams: dict[Sequence, _Stream] = {}
        self._crowded_at = [0.0] * len(node.schedulers)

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
        first_masks: list[np.ndarray] | None = None,
    ) -> None:
        """Queues a request, which has `first_masks` if it has a grammar. Raises if that has failed since."""
        if request.cancelled:
            return
        if request.grammar and request.grammar.error:  # While the request waited for its adapter.
            raise request.grammar.error
        masks = GrammarMasks(first_masks, drafts=[]) if first_masks else None
        if request.grammar:
            self._constrained[request.grammar] = request
        # Prompt logprobs need the logits of every position, which only a local prefill has.
        scored = request.sampling.prompt_logprobs is not None and not request.output
        tokens = request.prompt + request.output
        for index in range(request.sampling.n):
            sequence = Sequence(
                tokens=tokens,
                prompt_length=len(request.prompt),
                sampling=request.sampling,
                index=request.first_sample + index,
                lora=inputs.lora,
                images=inputs.images,
                has_prefiller=bool(request.prefiller) and not scored,
                head=request.head,
                pull=None
                if request.prefiller or scored
                else self._node.pull_for(request.extras.holder, len(tokens)),
                priority=inputs.priority,
            )
            request.sequences.append(sequence)
            self._streams[sequence] = _Stream(request, constraint, masks)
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
            self._end(sequence)
        self._forget_if_over(request)

    def fail(self, request: Request, error: RequestError) -> None:
        if not request.cancelled:
            request.connection.send([self._give_up(request, error)])

    def admitted(self, sequence: Sequence, now: float) -> None:
        stream = self._streams[sequence]
        request = stream.request
        is_remote = sequence.status is Status.RECEIVING
        if logs.requests.isEnabledFor(logging.INFO):
            facts = {"tokens": len(sequence.tokens), "cached_tokens": sequence.num_cached_tokens}
            message = "fetching KV" if is_remote else "prefilling here"
            logs.requests.info(message, extra=logs.about(request.extras.request_id, **facts))
        end = sequence.fetch_end(self._node.schedulers[sequence.dp_rank].page_size)
        if request.cached_tokens is None and not request.prefetches:
            is_shared = end < len(sequence.tokens) - 1
            self._metrics.placements[
                "decoder" if not is_remote or sequence.pull else "shared" if is_shared else "prefiller"
            ].inc()
            request.cached_tokens = min(sequence.num_cached_tokens, sequence.prompt_length)
        if not is_remote:
            self._go_on(sequence)
            return
        self._node.dequeue(sequence, now)
        extras, address = request.extras, request.prefiller
        if sequence.pull and extras.holder:
            address = extras.holder.address
        elif sequence.num_cached_tokens >= max(1, extras.holder.tokens if extras.holder else 0):
            # The prefiller may lack some of what is here, such as the last answer.
            own = Holder(self._node.address, sequence.num_cached_tokens, sequence.dp_rank)
            extras = structs.replace(extras, holder=own)
        stages.enter(request, "fetch", now, prefiller=address, tokens=end)
        self._node.fetches.start(sequence, address, extras, now, self._fetched, request.traceparent)

    def pending(self, notice: Pending) -> None:
        transfers = self._node.fetches.transfers
        self._report_each(
            RequestProgress, (transfers[each].sequence for each in notice.transfers if each in transfers)
        )

    def _fetched(self, sequence: Sequence, error: str | None, now: float) -> None:
        if not (stream := self._streams.get(sequence)):
            return
        stages.fetched(stream.request, error, now)
        has_tail = sequence.num_computed_tokens < len(sequence.tokens) - 1
        stream.timer = (self._metrics.prefill_time if has_tail else self._metrics.first_step, now)
        if error is not None and sequence.has_prefiller:
            about = logs.about(stream.request.extras.request_id)
            log.warning("no KV from %r, so prefilling here: %r", stream.request.prefiller, error, extra=about)
            self._metrics.transfer_failures.inc()
            sequence.has_prefiller = False
        self._go_on(sequence)

    def _go_on(self, sequence: Sequence) -> None:
        """It has all the KV that it will get from elsewhere."""
        request = self._streams[sequence].request
        if not request.prefetches:
            self._node.process_images(sequence, partial(self._fail_sequence, sequence))
            return
        scheduler = self._node.schedulers[sequence.dp_rank]
        # Only what is in the prefix cache outlasts this sequence.
        num_missing = len(sequence.tokens) - 1 - len(scheduler.match(sequence)) * scheduler.page_size
        is_whole = num_missing <= scheduler.page_size + max(MOVED_TAIL, scheduler.min_remote_prefill)
        self.cancel(request)
        request.connection.send([Prefetched(request.number, is_whole)])

    def scheduled(self, dp_rank: int, batch: Batch, now: float) -> None:
        for sequence in (*batch.new_decodes, *(chunk.sequence for chunk in batch.chunks)):
            if not sequence.serves_peer and self._node.dequeue(sequence, now):
                stream = self._streams[sequence]
                stream.timer = (self._metrics.prefill_time, now)
                stages.enter(stream.request, "prefill", now)
        if batch.chunks and now > self._progress_at:
            self._progress_at = now + PROGRESS_SECONDS
            running = self._node.schedulers[dp_rank].running
            self._report_each(
                RequestProgress, (each for each in running if each.row < 0 and not each.num_pending_images)
            )
        if now > self._crowded_at[dp_rank]:
            self._crowded_at[dp_rank] = now + CROWDED_SECONDS
            self._report_each(Crowded, self._node.schedulers[dp_rank].at_risk())

    def masks(self, batch: Batch, spare_seconds: float) -> np.ndarray:
        self.take_masks(spare_seconds)
        masks = np.zeros((len(batch.masked), batch.query_len, self._num_words), np.int32)
        for sequence, own_masks in zip(batch.masked, masks, strict=True):
            stream = self._streams.get(sequence)  # None for one that has ended.
            if not stream:
                continue
            if stream.held:
                sequence.sits_out = stream.is_late  # Most masks are there by the next step.
                stream.is_late = True
                batch.late.add(sequence)
                self._metrics.late_masks.inc()
                continue
            if stream.masks:
                stream.masks.write(own_masks, sequence.drafts)
            else:
                own_masks[:] = -1
            try:
                stream.constraint.apply(own_masks, sequence)
            except RequestError as error:
                self.fail(stream.request, error)
            if sequence in batch.kept_in_page:
                page_size = self._node.schedulers[sequence.dp_rank].page_size
                room_in_page = page_size - (len(sequence.tokens) - 1) % page_size
                own_masks[room_in_page:] = 0
        return masks.reshape(len(masks) * batch.query_len, -1)

    def take_masks(self, spare_seconds: float | None = None) -> None:
        """Takes what the grammars have worked out, and sends the tokens that waited for that."""
        for answers in self._grammars.take(spare_seconds) if self._grammars else ():
            self._release_held(answers)

    def _release_held(self, answers: list[Masks]) -> None:
        outputs: Outputs = defaultdict(list)
        for grammar, sample, masks in answers:
            if not (request := self._constrained.get(grammar)):
                continue
            if isinstance(masks, RequestError):
                outputs[request.connection].append(self._give_up(request, masks))
                continue
            sequence = request.sequences[sample]
            if not ((stream := self._streams.get(sequence)) and stream.held):
                continue
            token, drafts = stream.held
            stream.held = None
            stream.masks = GrammarMasks(masks, drafts)
            sequence.sits_out = stream.is_late = False
            if not masks:
                token.finish_reason = FINISH_REASON_STOP
                token.is_stop_token = token.token_id in stream.constraint.eos_token_ids
            self._release(sequence, request, token, outputs[request.connection])
        self._send(outputs)

    def committed(self, batch: Batch, output: StepOutput, counts: list[int]) -> None:
        for chunk, logprobs in output.prompt_logprobs.items():
            if not (stream := self._streams.get(chunk.sequence)):
                continue
            if stream.request.streams_prompt_logprobs:
                stream.request.connection.send([PromptLogprobs(stream.request.number, chunk.start, logprobs)])
            else:
                stream.request.prompt_logprobs[chunk.start :] = logprobs
        outputs: Outputs = defaultdict(list)
        num_counted = 0
        for sequence, count in zip(batch.decodes, counts, strict=True):
            # Earlier in this loop a sibling may have failed, which ends this one too.
            if count and (stream := self._streams.get(sequence)):
                self._report(sequence, stream, count, output, outputs[stream.request.connection])
                num_counted += count
        self._metrics.generation_tokens.inc(num_counted)
        self._send(outputs)
        if num_wasted := sum(map(len, output.tokens)) - num_counted:
            self._metrics.zombie_tokens.inc(num_wasted)

    def _report(
        self, sequence: Sequence, stream: _Stream, count: int, output: StepOutput, outputs: list[Output]
    ) -> None:
        """Adds a sequence's `count` newest tokens to `outputs`. Under a grammar the last one is held.
        No earlier one can complete the grammar, since the mask after it would have been empty."""
        request = stream.request
        if stream.timer:
            histogram, since = stream.timer
            histogram.observe(output.finished_at - since)
            stream.timer = None
            stages.enter(request, "decode", output.finished_at)
        start = len(sequence.tokens) - count
        token_ids = sequence.tokens[start:]
        if token_ids[-1] < 0:
            message = "the model's scores are not finite; try --dtype bfloat16"
            outputs.append(self._give_up(request, RequestError(message, grpc.StatusCode.INTERNAL)))
            return
        for offset, token_id in enumerate(token_ids):
            token = TokenOutput(request.number, sequence.index, token_id)
            if request.sampling.logprobs is not None:
                token.logprobs = output.logprobs[sequence][offset]
            if start + offset == sequence.prompt_length:
                token.prompt_logprobs = request.prompt_logprobs
                token.cached_tokens = request.cached_tokens or 0
            if offset < count - 1:
                outputs.append(token)
        sequence.wants_prompt_logprobs = False
        if token.token_id in request.sampling.stop_token_ids:
            token.finish_reason = FINISH_REASON_STOP
            token.is_stop_token = True
        elif request.grammar and self._grammars:
            stream.held = (token, sequence.drafts)
            sample = sequence.index - request.first_sample
            self._grammars.advance(request.grammar, sample, token_ids, sequence.drafts)
            return
        self._release(sequence, request, token, outputs)

    def _release(
        self, sequence: Sequence, request: Request, token: TokenOutput, outputs: list[Output]
    ) -> None:
        """Adds a sequence's newest token to `outputs`, and ends the sequence if that is its last."""
        outputs.append(token)
        if token.finish_reason or sequence.status is Status.FINISHED:
            token.finish_reason = token.finish_reason or FINISH_REASON_LENGTH
            self._end(sequence)
            self._forget_if_over(request)

    def _report_each(self, kind: type[RequestProgress | Crowded], sequences: Iterable[Sequence]) -> None:
        outputs: Outputs = defaultdict(list)
        for sequence in sequences:
            if stream := self._streams.get(sequence):
                outputs[stream.request.connection].append(kind(stream.request.number))
        self._send(outputs)

    def _send(self, outputs: Outputs) -> None:
        for connection, own_outputs in outputs.items():
            if own_outputs:
                connection.send(own_outputs)

    def _choose_dp_rank(self, sequence: Sequence) -> int:
        schedulers = self._node.schedulers
        if len(schedulers) == 1:
            return 0
        page_worth = AFFINITY * schedulers[0].page_size / len(sequence.tokens)
        costs = [each.load - page_worth * len(each.match(sequence)) for each in schedulers]
        return costs.index(min(costs))

    def _give_up(self, request: Request, error: RequestError) -> RequestFailure:
        stages.end(request, error)
        self.cancel(request)
        return RequestFailure(request.number, error)

    def _fail_sequence(self, sequence: Sequence, error: RequestError) -> None:
        if stream := self._streams.get(sequence):
            self.fail(stream.request, error)

    def _end(self, sequence: Sequence) -> None:
        self._node.finish(sequence)
        self._streams.pop(sequence, None)

    def _forget_if_over(self, request: Request) -> None:
        has_ended = request.sequences and not any(each in self._streams for each in request.sequences)
        if request.cancelled or has_ended:
            stages.end(request)
            request.connection.requests.pop(request.number, None)
            if request.grammar and self._grammars:
                self._constrained.pop(request.grammar, None)
                self._grammars.close(request.grammar)
