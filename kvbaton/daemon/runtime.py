"""Runs a node for real: on one thread, with a clock, an executor, a messenger, and threads for slow work.

Other threads (gRPC's, the messenger's, those that prepare prompts) reach the node only through `call`.
"""

import math
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from prometheus_client import CollectorRegistry, Gauge

from decoder.constraints import OutputConstraint
from decoder.duty import Decoder
from decoder.request import Request
from kv_messenger import Fetched, Requested, Sent
from kv_messenger.duplex import Renew
from kv_messenger.receiver import Pending
from kvbaton.core import tracing
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import RequestError, outcome
from kvbaton.core.garbage import collect_if_due
from kvbaton.core.ports import count_descriptors
from kvbaton.core.prompt_extras import PromptExtras, PromptImage
from kvbaton.daemon.gate import Gate
from kvbaton.daemon.input_processor import InputProcessor
from kvbaton.daemon.updater import WeightUpdater
from kvbaton.executor.executor import RankExecutor
from kvbaton.lora.cache import LoraCache
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.multimodal.processor import ImageProcessor
from kvbaton.node.draft_planner import DraftPlanner
from kvbaton.node.lanes import Lanes
from kvbaton.node.load_report import report_load
from kvbaton.node.metrics import NodeMetrics, StateCollector
from kvbaton.node.node import Node, Tiles
from kvbaton.node.step_sizer import StepSizer
from kvbaton.node.tick import PipelinedLoop, StepLoop
from kvbaton.scheduler.batch import Batch
from kvbaton.scheduler.cache_log import CacheLog
from kvbaton.scheduler.host_tier import HostCopy
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Sequence, Status
from kvbaton.text.grammar import Grammars
from kvbaton.wire.v1.node_pb2 import LoadReport
from prefiller.duty import Prefiller

POLL_SECONDS = 0.001
"""How often a node with nothing to run looks for its grammars' answers, or tries to swap its weights."""
DELIVERY_SECONDS = 40e-6
"""About what the node, the router and a client take to pass on one token, measured on a Xeon."""
QUEUED_GRAMMARS = 64
"""Each grammar is a process, so only this many are compiled for requests that cannot run yet."""
Work = Callable[[], None]
OnFailure = Callable[[RequestError], None]


class NodeRuntime:
    def __init__(
        self, config: NodeConfig, checkpoint: Checkpoint, registry: CollectorRegistry, role: str = "decoder"
    ) -> None:
        """The role only names the node's ranks in logs. Every node has both duties."""
        self._config = config
        speculation = config.speculation
        self.executor = RankExecutor(config, checkpoint, role, self._notify)
        self.engine = engine = self.executor.engine
        sizes = engine.sizes
        self.cache_log = CacheLog(first_log=secrets.randbits(62))
        schedulers = [
            Scheduler(
                num_pages=sizes.num_pages,
                page_size=config.block_size,
                max_num_seqs=sizes.max_num_seqs,
                max_num_batched_tokens=sizes.max_num_batched_tokens,
                min_remote_prefill=config.least_fetch,
                max_drafts=sizes.max_drafts,
                draft_rests=bool(speculation and speculation.method == "draft_model"),
                max_loras=config.max_loras,
                bounded_groups=sizes.bounded_groups,
                log=self.cache_log,
            )
            for _ in range(config.data_parallel_size)
        ]
        metrics = NodeMetrics(registry)
        registry.register(StateCollector(schedulers, engine.stages.idle_clock))
        self.admission = checkpoint.admission(sizes.max_model_len)
        max_grammars = sizes.max_num_seqs * len(schedulers) + QUEUED_GRAMMARS
        max_grammars = min(max_grammars, count_descriptors() // 3)  # Each takes two.
        self.grammars = Grammars(checkpoint, max_grammars, sizes.max_drafts, wake=self._wake)
        loras = LoraCache(config, checkpoint.config, engine.dtype, engine.device)
        self._inputs = InputProcessor(config, checkpoint.vision, loras, lambda: engine.identity)
        self._images = ImageProcessor(checkpoint.vision, metrics.image_cut) if checkpoint.vision else None

        self.gate = Gate(lambda: engine.identity)
        self.updater = WeightUpdater(self.executor, self.gate, self._wake, self.clear_prefix_cache)
        self.node = Node(schedulers, metrics, driver=self, address=engine.port.fabric.address)
        self.decoder = Decoder(self.node, self.grammars, sizes.vocab_size)
        self.prefiller = Prefiller(self.node)
        drafts = DraftPlanner(speculation, sizes, metrics) if speculation else None
        chunk_graphs = engine.stages.chunk_graphs
        self.sizer = StepSizer(
            target=config.itl_target and config.itl_target / 1000,
            max_tokens=sizes.max_num_batched_tokens,
            batch_sizes=sizes.batch_sizes,
            chunk_lengths=chunk_graphs.lengths if chunk_graphs else [],
            metrics=metrics,
            delivery_seconds=DELIVERY_SECONDS,
        )
        for scheduler in schedulers if engine.host_pool else ():
            assert engine.host_pool
            scheduler.add_host_tier(
                engine.host_pool.sizes, engine.host_pool.byte_seconds, lambda: self.sizer.prefill_pace[1]
            )
        text = "The longest gap between tokens that the node aims for now, in seconds."
        Gauge("kvbaton_itl_target", text, registry=registry).set_function(lambda: self.sizer.current_target)
        self.lanes = None
        if engine.lanes:
            self.lanes = Lanes(
                scheduler=schedulers[0],
                sizer=self.sizer,
                max_tokens=engine.lanes.max_tokens,
                first_slowdown=1 / engine.lanes.decode_share,
                launch=self._launch_on_prefill_lane,
            )
        step_loop = StepLoop(self.node, self.decoder, self.prefiller, drafts, self.sizer, self.lanes)
        self._loop = PipelinedLoop(step_loop, self.executor, config.pipeline_depth)

        self._inbox: SimpleQueue[Work] = SimpleQueue()
        self._preparing: set[object] = set()
        """The requests and jobs that the duties have yet to get."""
        self._stopping = False
        self._busy_since = math.inf
        self.executor.messenger.start()

    @property
    def idle(self) -> bool:
        return self.decoder.idle and self.prefiller.idle and not self._preparing and self._inbox.empty()

    @property
    def has_requests(self) -> bool:
        """For any thread. It looks where a request goes, in that order, and so misses none."""
        return not self.gate.is_empty or bool(self._preparing) or not self.decoder.idle

    @property
    def stalled(self) -> bool:
        """Whether a step or the messenger has stood still for too long. For any thread."""
        lane_since = self.engine.lanes.busy_since if self.engine.lanes else math.inf
        since = min(self._busy_since, lane_since, self.executor.messenger.turned_at)
        return time.monotonic() - since > self._config.stall_timeout

    def report_load(self, role_seconds: float) -> LoadReport:
        """For any thread."""
        link_token_seconds = self.prefiller.link_token_seconds(time.monotonic())
        return report_load(self.node.schedulers, self.sizer, link_token_seconds, role_seconds)

    def run(self) -> None:
        try:
            while not self._stopping:
                self._busy_since = time.monotonic()
                if not self.tick():
                    if self.node.draining and self.idle:
                        return
                    self._busy_since = math.inf
                    collect_if_due()
                    polls = self.grammars.has_workers or self.gate.is_updating
                    try:
                        work = self._inbox.get(timeout=POLL_SECONDS if polls else None)
                    except Empty:
                        continue
                    work()
        finally:
            self.close()

    def close(self) -> None:
        self.grammars.stop()
        self.executor.close()

    def tick(self) -> bool:
        if self.grammars.has_workers:
            self.decoder.take_masks()
        for _ in range(self._inbox.qsize()):
            work = self._inbox.get()
            work()
        has_stepped = self._loop.tick(time.monotonic())
        if self.gate.is_updating and not has_stepped and not (self.lanes and self.lanes.is_busy):
            self.updater.swap_if_idle(lambda: self.idle)
        return has_stepped

    def clear_prefix_cache(self) -> None:
        """On the node's thread."""
        for scheduler in self.node.schedulers:
            scheduler.cache.clear()

    def call(self, work: Work) -> None:
        """Runs `work` on the node's thread, between steps."""
        self._inbox.put(work)

    def drain(self) -> None:
        """Refuses new work, and lets `run` return once the rest is done."""
        self.node.draining = True
        self._wake()

    def stop(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._stopping = True
        self._wake()

    def submit(self, request: Request) -> None:
        """On the thread of a router's stream. Raises if the request is refused."""
        sampling = request.sampling
        self.decoder.check(request, len(self._preparing))
        inputs, lora = self._inputs.prepare(request.prompt + request.output, request.extras)
        constraint = OutputConstraint.of(sampling, self.admission, request.prompt)
        if sampling.constraint and not request.prefetches:
            request.grammar = self.grammars.compile(sampling.constraint, request.output, sampling.n)
        masks = request.grammar.first_masks if request.grammar else None
        request.connection.requests[request.number] = request

        def add() -> None:
            if not request.cancelled:
                self.decoder.add(request, replace(inputs, lora=outcome(lora)), constraint, outcome(masks))

        self._call_after([masks, lora], add, fail=partial(self.decoder.fail, request))

    def post(self, command: object) -> None:
        self.executor.messenger.post(command)

    def copy(self, dp_rank: int, copy: HostCopy) -> None:
        copied = partial(self.node.schedulers[dp_rank].copied, copy.number)
        self.executor.copy(dp_rank, copy, done=partial(self.call, copied))

    def process_images(
        self, images: list[PromptImage], sequence: Sequence, done: Callable[[Tiles | RequestError], None]
    ) -> None:
        assert self._images

        def is_wanted() -> bool:
            return sequence.status is not Status.FINISHED

        futures = {image.digest: self._images.process(image, is_wanted) for image in images}

        def finish() -> None:
            done({digest: outcome(future) for digest, future in futures.items()})

        self._call_after(list(futures.values()), finish, fail=done)

    def _wake(self) -> None:
        self.call(lambda: None)

    def _launch_on_prefill_lane(self, batch: Batch) -> None:
        def commit(step: Future[float]) -> None:
            assert self.lanes
            self.lanes.commit(step.result())

        step = self.executor.launch_on_prefill_lane(batch)
        step.add_done_callback(lambda done: self.call(partial(commit, done)))

    def _notify(self, notice: object) -> None:
        """On the messenger's thread."""
        now = time.monotonic()
        match notice:
            case Fetched():
                self.call(partial(self.node.fetches.fetched, notice, now))
            case Pending():
                self.call(partial(self.decoder.pending, notice))
            case Requested():
                try:
                    with self.gate.admitting_peer():
                        self._prepare_job(notice, now)
                except RequestError as error:
                    self.prefiller.refuse(notice.job, error)
            case Renew():
                self.updater.renewed()
            case Sent():
                self.call(partial(self.prefiller.sent, notice, now))
            case Exception():  # A node that cannot move KV must not look healthy.
                self.call(partial(_raise, notice))

    def _prepare_job(self, notice: Requested, now: float) -> None:
        extras = PromptExtras.decode(notice.details)
        self.prefiller.check(extras.only_held)
        self.admission.check_peer_prompt(notice.tokens)
        inputs, lora = self._inputs.prepare(notice.tokens, extras)

        def add() -> None:
            self.prefiller.add(notice.job, replace(inputs, lora=outcome(lora)))

        self.call(
            partial(self.prefiller.requested, notice, now, tracing.join("prefiller", notice.traceparent))
        )
        self._call_after([lora], add, fail=partial(self.prefiller.refuse, notice.job))

    def _call_after(self, futures: list[Future[Any] | None], work: Work, fail: OnFailure) -> None:
        """`call`, once all of the futures are done. `fail` gets the error if `work` refuses its request."""
        self._preparing.add(work)
        if waiting := [each for each in futures if each and not each.done()]:
            # A future keeps its callbacks. One that still led back to it would make a cycle, and its result,
            # such as an image's tiles, would stay until a full collection.
            once = [partial(self._call_after, futures, work, fail)]
            waiting[0].add_done_callback(lambda _: once.pop()())
        else:
            self.call(partial(self._attempt, work, fail))

    def _attempt(self, work: Work, fail: OnFailure) -> None:
        try:
            work()
        except RequestError as error:
            fail(error)
        self._preparing.discard(work)


def _raise(error: Exception) -> None:
    raise error
