"""Keeps every request on a decoder that can serve it, and every wait within its deadline.

A request leaves its decoder when that is lost or drains, or when its client falls far behind. It is then
stranded until a sweep starts it again, oldest first, on a decoder with the weights that began its answer.
A new call waits in the same way, with no deadline, while the decoders are paused or change their weights.

A stream whose decoder drains, takes the other role or runs short of pages sends its KV ahead in a `Move`.
"""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import grpc

from kvbaton.core import logs
from kvbaton.core.config import LEAST_FETCH
from kvbaton.core.errors import RequestError
from kvbaton.router.crashes import CrashRecord
from kvbaton.router.generation import Generation
from kvbaton.router.limits import MAX_UNREAD_TOKENS, READ_SECONDS, Limits
from kvbaton.router.metrics import RouterMetrics
from kvbaton.router.move import Move
from kvbaton.router.request_state import RequestState
from kvbaton.router.routing.cluster import Cluster
from kvbaton.router.routing.placement import Placement, place
from kvbaton.router.routing.policy import Policy
from kvbaton.router.routing.prefixes import HashedPrompt
from kvbaton.router.routing.remote_node import RemoteNode
from kvbaton.scheduler.stream_snapshots import SNAPSHOT_TOKENS

log = logging.getLogger(__name__)

PROMPTS_AT_ONCE = 32
"""Of a batch, placed before other streams have their turn."""
MIN_QUEUED_PROMPTS = 8
"""A batch has as many prompts in the queue as would fill the decoders, or this many."""
SWEEP_SECONDS = 0.25
HURRIED_SWEEP_SECONDS = 0.03
"""While suspects wait for their turns."""
BLOCKED_SECONDS = 2.0
"""A decoder whose queue has stood still for this long gets new requests only if no other has room."""
MOVE_FULLNESS = 0.85
"""A stream that could stay goes only to a decoder that it leaves less full than this."""


@dataclass(slots=True)
class _ResumeState:
    crashes: CrashRecord = field(default_factory=CrashRecord)
    cause: str = ""
    """Why it last left a decoder: a label of the resume metric."""
    why: str = ""
    """The same, for its client."""
    stranded_at: float = 0.0
    num_call_tokens: int = 0
    """What its whole call had at the last sweep."""
    move: Move | None = None
    failed_move: str = ""
    """The cause of a move that did not bring its KV, if there was one."""
    retry_move_at: int = 0
    """How many output tokens it must have before that is tried again."""


class Dispatcher:
    def __init__(self, cluster: Cluster, limits: Limits, metrics: RouterMetrics, policy: Policy) -> None:
        self.generations: dict[Generation, deque[int]] = {}
        """Those whose clients have not been given everything, with their prompts that are held back."""
        self.waiting: dict[RequestState, None] = {}
        """The queue: requests with no token yet, oldest first."""
        self.metrics = metrics
        self._cluster = cluster
        self._limits = limits
        self._policy = policy
        self._states: dict[RequestState, _ResumeState] = {}
        self._standstills: dict[RemoteNode, float] = {}
        """By decoder: the longest that one of its queued requests had made no progress, at the last sweep."""
        self._timer: asyncio.TimerHandle | None = None
        cluster.watchers.append(self._sweep_soon)
        metrics.waiting.set_function(lambda: len(self.waiting) + self._num_held)
        metrics.running.set_function(lambda: len(self._states) + self._num_held)

    @property
    def standstill(self) -> float:
        """For how long every ready decoder has been full, with a queue that does not move."""
        return min(
            self._standstills.get(node, 0) if node.load >= node.max_num_seqs else 0
            for node in self._cluster.ready_nodes("decoder")
        )

    @property
    def _num_held(self) -> int:
        return sum(map(len, self.generations.values()))

    async def submit(self, generation: Generation) -> None:
        """Most of a large batch is held back, and a prompt of it is queued for each that leaves the queue.
        So the batch neither fills the queue nor keeps later requests waiting until it is done."""
        held = self.generations[generation] = deque(range(len(generation.prompts)))
        generation.on_close.callback(self.generations.pop, generation)
        generation.on_stop.callback(held.clear)
        count = max(MIN_QUEUED_PROMPTS, self._cluster.max_num_seqs // generation.inputs.n)
        for index in range(min(count, len(held))):
            if index and not index % PROMPTS_AT_ONCE:
                await asyncio.sleep(0)
            self._queue_next(generation)

    def fail_all(self, error: RequestError) -> None:
        for request in list(self._states):
            request.fail(error)

    def under_way(self) -> list[RequestState]:
        """Those that are on a decoder, and those whose call has tokens and so is bound to its weights."""
        return [
            request for request in self._states if request.decoder or request.generation.completion_tokens
        ]

    def on_first_token(self, request: RequestState) -> None:
        del self.waiting[request]
        self._queue_next(request.generation)

    def on_end(self, request: RequestState) -> None:
        if move := self._states.pop(request).move:
            move.cancel()
        self.waiting.pop(request, None)

    def on_answer(self, request: RequestState, output: list[int]) -> None:
        """The next turn may come before its decoder has reported those pages."""
        if request.decoder and request.decoder.info.pulls and request.decoder.cache.capacity:
            whole = HashedPrompt([*request.prompt, *output], request.prefix.scope)
            self._policy.decoded(request.decoder, whole)

    def on_crowded(self, request: RequestState) -> None:
        self._send_ahead(request, "preemption")

    def on_refusal(self, request: RequestState, error: RequestError) -> None:
        assert request.decoder
        state = self._states[request]
        if error.code == grpc.StatusCode.ABORTED:
            request.decoder.refused_call()
            self._strand(request, state.cause, "its decoder has other weights now", time.monotonic())
            return
        if error.code == grpc.StatusCode.UNAVAILABLE:
            request.decoder.refused_work()
        elif not (error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and state.cause):
            request.fail(error)
            return
        # The clock of an earlier refusal runs on, or it could go round for ever.
        since = state.stranded_at if state.cause == "refused" else time.monotonic()
        self._strand(request, "refused", f"the decoder at {request.decoder.address} said: {error}", since)

    def on_loss(self, request: RequestState, why: str) -> None:
        assert request.decoder
        crashes = self._states[request].crashes
        why = f"the decoder at {request.decoder.address} {why}"
        planned = request.decoder.info.state == "stopping"
        if not planned:
            crashes.add(request.num_output_tokens, len(request.sequences))
        if crashes.is_poison:
            about = logs.about(request.generation.inputs.request_id)
            log.error(
                "a request with a prompt of %d tokens keeps losing decoders", len(request.prompt), extra=about
            )
            message = f"{crashes.total} decoders failed while they ran this request, so it is not tried again"
            request.fail(RequestError(f"{message}; last, {why}", grpc.StatusCode.ABORTED))
        else:
            self._strand(request, "drain" if planned else "loss", why, time.monotonic())
            self._sweep_soon()

    def _queue_next(self, generation: Generation) -> None:
        if not (held := self.generations[generation]):
            return
        index = held.popleft()
        request = RequestState(generation, index, generation.inputs.samplings[index], self)
        generation.on_stop.callback(request.cancel)
        self._states[request] = _ResumeState()
        self.waiting[request] = None
        if decoders := self._decoders_for(request):
            self._start(request, decoders)
        else:
            cause = "" if self._is_held(request) else "drain"
            self._strand(request, cause, "its decoders left before it was submitted", time.monotonic())

    def _strand(self, request: RequestState, cause: str, why: str, since: float) -> None:
        request.withdraw()
        state = self._states[request]
        if state.move:
            state.move.cancel()
        state.move = None
        state.failed_move = ""
        state.cause = cause
        state.why = why
        state.stranded_at = since

    def _decoders_for(self, request: RequestState) -> list[RemoteNode]:
        generation = request.generation
        ready = self._cluster.ready_nodes("decoder", request.max_length, generation.weights)
        taking = [node for node in ready if node.takes_new_calls]
        return taking or (ready if generation.completion_tokens else [])

    def _is_held(self, request: RequestState) -> bool:
        """Whether it is a new call, and only waits for its decoders to take those again."""
        ready = self._cluster.ready_nodes("decoder", request.max_length)
        is_new = not request.generation.completion_tokens
        return is_new and bool(ready) and not any(node.takes_new_calls for node in ready)

    def _change_weights(self, generation: Generation, now: float) -> None:
        """A call with no token yet can go to other weights, if all of its prompts do."""
        if generation.weights is None:
            return
        generation.weights = None
        for request in self.waiting:
            if request.generation is generation and request.decoder:
                self._strand(request, "drain", "no decoder had its weights any more", now)

    def _start(self, request: RequestState, decoders: list[RemoteNode], *, suspect: bool = False) -> None:
        moving = [node for node in decoders if self._standstills.get(node, 0) < BLOCKED_SECONDS]
        has_room = any(node.load < node.max_num_seqs for node in moving)
        decoder, held = self._policy.decoder(moving if has_room else decoders, request.prefix)
        request.generation.weights = decoder.info.weights
        # A suspect is kept from the prefillers, since it might kill those too.
        longest = len(request.prompt) + max(len(sequence.output) for sequence in request.sequences.values())
        is_local = suspect or request.wants_prompt_logprobs
        prefillers = [] if is_local else self._cluster.prefillers_for(decoder, longest)
        # No step has room for the vision encoder beside its streams.
        is_fixed = decoder.info.fixes_placement or request.generation.inputs.image_hash is not None
        holders = [] if is_local else self._cluster.holders_for(decoder)
        self._start_at(
            request, place(self._policy, decoder, held, prefillers, request.prefix, is_fixed, holders)
        )

    def _send_ahead(self, request: RequestState, cause: str) -> bool:
        """Starts a move to the emptiest decoder that has room. Returns whether one is under way."""
        state, source = self._states[request], request.decoder
        has_failed = state.failed_move == cause and request.num_output_tokens < state.retry_move_at
        if state.move or has_failed or not (source and request.num_output_tokens):
            return bool(state.move)
        serves_pulls = source.info.pulls and source.info.caches_prefixes
        if not serves_pulls or source.state not in ("ready", "stopping"):
            return False
        length = sum(len(request.prompt) + len(each.output) for each in request.sequences.values())

        def fullness(node: RemoteNode) -> float:
            return node.report.fullness + length / max(1, node.info.pages_total * node.info.page_size)

        targets = [
            node
            for node in self._decoders_for(request)
            if node is not source and node.info.pulls and node.info.caches_prefixes
            if node.load + len(request.sequences) <= node.max_num_seqs
            and (cause == "drain" or fullness(node) < MOVE_FULLNESS)
        ]
        if targets:
            target = min(targets, key=lambda node: (node.load, fullness(node)))
            target.report.fullness = fullness(target)  # Until its next report.
            state.move = Move(request, target, cause, time.monotonic(), partial(self._finish_move, request))
        return bool(targets)

    def _finish_move(self, request: RequestState, has_kv: bool) -> None:
        state, source = self._states[request], request.decoder
        move, state.move = state.move, None
        assert move and source
        # One that is about to lose its pages would be computed again anyway.
        goes = has_kv or (move.is_answered and move.cause == "preemption")
        if not (goes and move.target in self._decoders_for(request)):
            state.failed_move = move.cause
            # A stream with recurrent state can move only once it has a snapshot.
            state.retry_move_at = 2 * request.num_output_tokens + SNAPSHOT_TOKENS
            self._sweep_soon()
            return
        self._strand(request, move.cause, f"it moved from the decoder at {source.address}", time.monotonic())
        if not has_kv:
            self._start(request, [move.target])
            return
        self.metrics.moves.labels(move.cause).inc()
        # What it has made since is pulled too, if that is much.
        length = len(request.prompt) + max(len(each.output) for each in request.sequences.values())
        self._start_at(
            request, Placement(move.target, holder=source, holder_tokens=max(0, length - LEAST_FETCH))
        )

    def _start_at(self, request: RequestState, placement: Placement[RemoteNode]) -> None:
        decoder = placement.decoder
        request.start(placement)
        if cause := self._states[request].cause:
            self.metrics.resumes.labels(cause).inc()
            about = logs.about(request.generation.inputs.request_id, decoder=decoder.address)
            logs.requests.info("resumed, because %s", self._states[request].why, extra=about)

    def _sweep_soon(self, seconds: float = 0.0) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._sweep)

    def _sweep(self) -> None:
        now = time.monotonic()
        self._sweep_soon(SWEEP_SECONDS)
        for generation in [each for each in self.generations if now - each.unread_since > READ_SECONDS]:
            generation.abandon()
        trying = {
            request.decoder
            for request, state in self._states.items()
            if state.crashes.total and request.decoder and state.crashes.is_suspect(request.num_output_tokens)
        }
        self._time_queue(now)
        for request, state in list(self._states.items()):
            if not request.sequences:  # It ended with another prompt of its batch, earlier in this loop.
                continue
            if request.generation.unread >= MAX_UNREAD_TOKENS:
                self._strand(request, "slow_client", "the client read slowly", now)
            elif not request.decoder or request.decoder.state != "ready":
                self._move(request, state, trying, now)
            elif request.decoder.role != "decoder":
                self._send_ahead(request, "role")
            if state.move and now > state.move.deadline:
                state.move.end(has_kv=False)

    def _time_queue(self, now: float) -> None:
        """A prompt of a batch makes progress, too, while the others get tokens."""
        self._standstills = {}
        for request in list(self.waiting):
            if not (state := self._states.get(request)):  # It ended with another prompt of its batch.
                continue
            if state.num_call_tokens < request.generation.completion_tokens:
                state.num_call_tokens = request.generation.completion_tokens
                request.on_progress(now)
            waited = now - request.progressed_at
            if waited > self._limits.queue_timeout:
                message = f"no token came, and no progress was made, within {self._limits.queue_timeout:g} s"
                request.fail(RequestError(f"{message}; try again later", grpc.StatusCode.RESOURCE_EXHAUSTED))
            elif request.decoder:
                self._standstills[request.decoder] = max(waited, self._standstills.get(request.decoder, 0))

    def _move(self, request: RequestState, state: _ResumeState, trying: set[RemoteNode], now: float) -> None:
        """`trying` has the decoders that have a suspect."""
        generation = request.generation
        if not request.decoder and self._is_held(request):
            state.stranded_at = now
            request.on_progress(now)
            return
        ready = self._decoders_for(request)
        if not ready and not request.decoder and not generation.completion_tokens:
            self._change_weights(generation, now)
            ready = self._decoders_for(request)
        suspect = state.crashes.is_suspect(request.num_output_tokens)
        free = [node for node in ready if not (suspect and node in trying)]
        if request.decoder:  # It drains, and is still a better place than another's queue.
            free = [node for node in free if node.load + len(request.sequences) <= node.info.max_num_seqs]
            if self._send_ahead(request, "drain") or not free:
                return
            self._strand(request, "drain", f"the decoder at {request.decoder.address} is stopping", now)
        if now - state.stranded_at > self._limits.resume_timeout and (not ready or state.cause == "refused"):
            has_other_weights = not ready and self._cluster.ready_nodes("decoder", request.max_length)
            which = " with the weights that began the answer" if has_other_weights else ""
            waited = f"no decoder{which} took over within {self._limits.resume_timeout:g} s"
            request.fail(RequestError(f"{state.why}, and {waited}; try again", grpc.StatusCode.UNAVAILABLE))
        elif free:
            self._start(request, free, suspect=suspect)
            if suspect and request.decoder:
                trying.add(request.decoder)
        elif ready:
            state.stranded_at = now
            self._sweep_soon(HURRIED_SWEEP_SECONDS)
