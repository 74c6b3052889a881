"""Takes requests from admission to their last token: reserves pages, fetches KV, decodes and reports."""

import itertools
import logging
import time
from collections import defaultdict
from functools import partial

import grpc
import numpy as np
from prometheus_client import CollectorRegistry

from decoder.answer import Answer, answers_to
from decoder.drafting import Drafting
from decoder.request import Client, Failure, Request, Token
from kv_messenger import Abandon, Fetch, Fetched, Receiver
from kvbaton.core import logs
from kvbaton.core.config import NUM_BUFFERS, NodeConfig
from kvbaton.core.errors import RequestError
from kvbaton.daemon.runtime import MAX_WAITING, Node, Work
from kvbaton.engine.sample import Logprobs
from kvbaton.executor.executor import Executor
from kvbaton.kernels import columns
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.scheduler.batch import Batch, Stage
from kvbaton.text.grammar import Grammars, mask_of, mask_without, narrow
from kvbaton.wire.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED

AFFINITY = 8
"""How many sequences more an attention group may have, if it has the whole prompt cached."""
log = logging.getLogger(__name__)


class Decoder(Node[Answer]):
    def __init__(self, config: NodeConfig, checkpoint: Checkpoint, registry: CollectorRegistry) -> None:
        team = Executor(config, checkpoint, decodes=True)
        receiver = Receiver(team.hello, config.transfer_timeout, config.secret, config.verify_kv)
        super().__init__(config, checkpoint, team, receiver, registry)
        self.admission = checkpoint.admission(team.engine.sizes.max_model_len)
        self._grammars = Grammars(checkpoint)
        self._answers: dict[Request, list[Answer]] = {}
        self._receiving: dict[int, Answer] = {}
        self._transfers = itertools.count()
        metrics = self.metrics
        self._generated = metrics.counter("generation_tokens", "Tokens generated.")
        self._zombies = metrics.counter(
            "zombie_tokens", "Tokens computed for sequences that had already ended."
        )
        self._failures = metrics.counter("kv_transfer_failures", "Transfers replaced by a local prefill.")
        self._kv_wait = metrics.seconds("kv_wait", "From asking a prefiller until all KV has arrived.")
        self._first_step = metrics.seconds("first_step", "From the arrival of KV to the first token.")
        self._prefill_time = metrics.seconds("request_prefill_time", "First launch to first token, if local.")
        self._drafting = Drafting(config.speculation, team.engine.sizes, metrics)
        self._launched_at = [0.0] * NUM_BUFFERS
        self.messenger.start()

    @property
    def idle(self) -> bool:
        return not self._answers

    def submit(self, request: Request) -> None:
        """On the client's thread. Raises if the request is refused."""
        sampling, requests = request.sampling, request.client.requests
        if self.draining:
            raise RequestError("this decoder is shutting down", grpc.StatusCode.UNAVAILABLE)
        if sampling.n > (rows := self.engine.sizes.rows):
            raise RequestError(f"n is {sampling.n}, but this decoder runs at most {rows} sequences at once")
        if sum(len(each.waiting) for each in self.schedulers) + len(self.preparing) >= MAX_WAITING:
            raise RequestError(
                f"{MAX_WAITING} requests are queued; try again later", grpc.StatusCode.RESOURCE_EXHAUSTED
            )
        request.hashes, request.pictures = self.prompts.read(request.prompt + request.output, request.details)
        requests[request.number] = request
        if sampling.min_tokens:
            # End-of-sequence completes a grammar even in a request that ignores it.
            ends = sampling.stop_token_ids.union(self.admission.eos_token_ids if sampling.constraint else ())
            request.unending = mask_without(ends, self.admission.vocab_size)
        if sampling.allowed_token_ids:
            request.allowed = mask_of(sampling.allowed_token_ids, self.admission.vocab_size)
        if sampling.constraint:
            request.matchers = self._grammars.compile(sampling.constraint, sampling.n, request.output)
        request.adapter = self.prompts.adapter(request.details)
        self.call_after([request.matchers, request.adapter], partial(self._enqueue, request))

    def cancel(self, request: Request, sample: int | None = None) -> None:
        """One of several samples can be cancelled alone once it has produced a token."""
        answers = self._answers.get(request, [])
        if sample is None or request.sampling.n == 1:
            request.cancelled = True
            if request.matchers:
                request.matchers.cancel()
        else:
            answers = [answer for answer in answers if answer.index == sample and answer.output_length]
        for answer in answers:
            if answer.stage is Stage.RECEIVING:
                self.messenger.post(Abandon(answer.transfer))
            if answer.stage is not Stage.FINALIZED:
                self.schedulers[answer.group].finish(answer)
        self._forget_if_over(request)

    def admitted(self, sample: Answer) -> None:
        if logs.requests.isEnabledFor(logging.INFO):
            facts = {"tokens": len(sample.tokens), "cached_tokens": sample.hit}
            how = "fetching KV" if sample.stage is Stage.RECEIVING else "prefilling here"
            logs.requests.info(how, extra=logs.about(sample.request.details.request_id, **facts))
        for answer in (sample, *sample.siblings):
            if answer.cached_tokens is None:
                answer.cached_tokens = min(sample.hit, sample.prompt_length)
        if sample.stage is Stage.RECEIVING:
            self.started(sample)
            sample.transfer, sample.asked_at = next(self._transfers), time.monotonic()
            self._receiving[sample.transfer] = sample
            request, place = sample.request, (sample.pages[:], sample.group, sample.offered)
            self.messenger.post(
                Fetch(sample.transfer, request.prefiller, sample.tokens[:], *place, request.details.encode())
            )

    def started(self, sample: Answer) -> None:
        if sample.queued_at is not None:
            sample.prefills_since = time.monotonic()
        super().started(sample)

    def notice(self, notice: object) -> None:
        if isinstance(notice, Fetched):
            self.call(partial(self._fetched, notice, time.monotonic()))

    def reject(self, sample: Answer, error: RequestError) -> None:
        if sample.stage is not Stage.FINALIZED:
            self._fail(sample.request, error)

    def plan(self) -> list[Batch[Answer]]:
        return self._drafting.plan(self.schedulers)

    def launch(self, slot: int, works: list[Work[Answer]]) -> None:
        self._launched_at[slot] = time.monotonic()
        super().launch(slot, works)

    def commit(self, slot: int, works: list[Work[Answer]]) -> None:
        super().commit(slot, works)
        self._drafting.time(works, self._launched_at[slot])

    def masks(self, work: Work[Answer]) -> np.ndarray | None:
        answers, width = [work.batch.decodes[index] for index in work.step.masked], work.batch.width
        if not answers:
            return None
        masks = self._grammars.masks([(answer.matcher, answer.drafts) for answer in answers], width)
        for answer, own in zip(answers, masks, strict=True):
            if answer.stage is Stage.FINALIZED:
                continue
            if answer.request.allowed is not None:
                own[:] = answer.request.allowed
            if answer.matcher and (error := answer.matcher.error):
                self._fail(answer.request, error)
            elif answer.request.unending is not None:
                for mask in own[: max(0, answer.sampling.min_tokens - answer.output_length)]:
                    narrow(mask, answer.request.unending)
        return masks.reshape(len(answers) * width, -1)

    def committed(self, work: Work[Answer], results: np.ndarray) -> None:
        scheduler, batch, step = work
        for chunk, lines in zip(batch.chunks, step.scored, strict=True):
            if lines:
                request = chunk.sequence.request
                read = partial(Logprobs.read, alternatives=request.sampling.prompt_logprobs or 0)
                request.prompt_logprobs[chunk.start :] = map(read, results[slice(*lines)])
        width, kept = batch.width, self._drafting.read(batch, results)
        tokens = results[: len(batch.decodes) * width, columns.SAMPLED].tolist()
        live = scheduler.commit(batch, tokens, kept)
        outputs: dict[Client, list[Token | Failure]] = defaultdict(list)
        for line in live:
            answer = batch.decodes[line // width]
            # Earlier in this loop a sibling may have failed, or its grammar may have ended it.
            if not answer.request.cancelled and answer.reported < answer.output_length:
                outputs[answer.request.client].append(self._report(answer, tokens[line], results, line))
        for client, output in outputs.items():
            client.outputs.put(output)
        self._generated.inc(reported := sum(map(len, outputs.values())))
        self._zombies.inc(sum(kept or [len(tokens)]) - reported)

    def _report(self, answer: Answer, token: int, results: np.ndarray, line: int) -> Token | Failure:
        request, sampling = answer.request, answer.sampling
        is_stop_token = stops = token in answer.stop_tokens
        try:
            if token < 0:
                raise RequestError(
                    "the model's scores are not finite; try --dtype bfloat16", grpc.StatusCode.INTERNAL
                )
            if answer.matcher and not stops:
                stops = answer.matcher.advance(token)
                is_stop_token = stops and token in self.admission.eos_token_ids
        except RequestError as error:
            self.cancel(request)
            return Failure(request.number, error)
        answer.reported += 1
        if stops:
            del answer.tokens[answer.prompt_length + answer.reported :]
            if answer.stage is not Stage.FINALIZED:
                self.schedulers[answer.group].finish(answer)
        reason = FINISH_REASON_UNSPECIFIED
        if answer.stage is Stage.FINALIZED and answer.reported == answer.output_length:
            reason = FINISH_REASON_STOP if stops else FINISH_REASON_LENGTH
            self._forget_if_over(request)
        if answer.since:
            self._first_step.observe(time.monotonic() - answer.since)
        elif answer.prefills_since:
            self._prefill_time.observe(time.monotonic() - answer.prefills_since)
        answer.since, answer.prefills_since, answer.scores_prompt = 0.0, 0.0, False
        logprobs = None if sampling.logprobs is None else Logprobs.read(results[line], sampling.logprobs)
        opening = (request.prompt_logprobs, answer.cached_tokens or 0) if answer.reported == 1 else (None, 0)
        return Token(request.number, answer.index, token, reason, is_stop_token, logprobs, *opening)

    def _enqueue(self, request: Request) -> None:
        if request.cancelled:
            return
        try:
            lead, *siblings = self._answers[request] = answers_to(request)
        except RequestError as error:
            self._fail(request, error)
            return
        group = 0
        if len(self.schedulers) > 1:
            worth = AFFINITY * self.engine.sizes.layout.page_size / len(lead.tokens)
            costs = [each.load - worth * len(each.match(lead)) for each in self.schedulers]
            group = costs.index(min(costs))
        for answer in (lead, *siblings):
            answer.group = group
        self.schedulers[group].add(lead)

    def _fetched(self, fetched: Fetched, now: float) -> None:
        answer = self._receiving.pop(fetched.transfer)
        if fetched.error is None:
            self._kv_wait.observe(now - answer.asked_at)
        elif answer.stage is Stage.RECEIVING:
            request = answer.request
            about = logs.about(request.details.request_id)
            log.warning(
                "no KV from %r, so prefilling here: %r", request.prefiller, fetched.error, extra=about
            )
            self._failures.inc()
            answer.remote = False
        answer.since, answer.prefills_since = (now, 0.0) if fetched.error is None else (0.0, now)
        self.schedulers[answer.group].received(answer, complete=fetched.error is None)
        self.cut_images(answer)

    def _fail(self, request: Request, error: RequestError) -> None:
        self.cancel(request)
        request.client.outputs.put([Failure(request.number, error)])

    def _forget_if_over(self, request: Request) -> None:
        answers = self._answers.get(request)
        if request.cancelled or (answers and all(answer.stage is Stage.FINALIZED for answer in answers)):
            self._answers.pop(request, None)
            request.client.requests.pop(request.number, None)
