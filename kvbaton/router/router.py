"""The one request path under gRPC and HTTP: admit, prepare, dispatch."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from random import Random
from typing import TypeVar

import grpc

from kvbaton.core.errors import RequestError
from kvbaton.core.garbage import BodyCounter
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.router.dispatcher import Dispatcher
from kvbaton.router.generation import Generation
from kvbaton.router.inputs import PreparedInput
from kvbaton.router.limits import MAX_UPLOAD_BYTES, WORKER_BYTES, WORKER_CPU_SECONDS, WORKERS_PER_LANE, Limits
from kvbaton.router.live_weights import LiveWeights
from kvbaton.router.lora_registry import LoraRegistry
from kvbaton.router.media import ImageFetcher, ImageReader, MediaConfig, RemoteImagesError
from kvbaton.router.metrics import RouterMetrics
from kvbaton.router.preparer import Lane, Preparer, WrongLaneError
from kvbaton.router.routing.admin import ClusterAdmin
from kvbaton.router.routing.cluster import Cluster
from kvbaton.router.routing.policy import Policy
from kvbaton.router.workers import WorkerLostError, Workers
from kvbaton.text.dialect import Dialect, DialectConfig
from kvbaton.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

LOOP_BYTES = 2 << 10
"""Up to here, preparing a request takes about as long as a handover to a worker and back."""
SHORT_BYTES = 256 << 10
CPU_SECONDS = {Lane.SHORT: 1.0, Lane.LONG: WORKER_CPU_SECONDS}
T = TypeVar("T")


class Router:
    def __init__(
        self,
        checkpoint: Checkpoint,
        names: Sequence[str],
        limits: Limits,
        secret: bytes,
        policy: Policy,
        dialect: DialectConfig,
        adapters: LoraRegistry,
        media: MediaConfig,
        ignored_fields: frozenset[str],
        changes_roles: bool,
        seed: int | None,
    ) -> None:
        self._seeds = None if seed is None else Random(seed)
        self._names = names
        self.adapters = adapters
        self.tokenizer = Tokenizer(checkpoint)
        self.cluster = Cluster(checkpoint.config.digest, secret)
        self.admin = ClusterAdmin(self.cluster, changes_roles)
        self.metrics = RouterMetrics(self.cluster, names[0])
        self._limits = limits
        self._dispatcher = Dispatcher(self.cluster, limits, self.metrics, policy)
        self.weights = LiveWeights(self.cluster, self._dispatcher, self.admin.changing_roles)
        self._images = ImageFetcher(media)
        self._num_preparing = self._preparing_bytes = 0
        self.bodies = BodyCounter()
        self.dialect = Dialect(checkpoint, self.tokenizer, dialect)
        self._preparer = Preparer(
            tokenizer=self.tokenizer,
            dialect=self.dialect,
            images=ImageReader(checkpoint.vision, media),
            admission=checkpoint.admission(checkpoint.config.max_positions),
            max_positions=checkpoint.config.max_positions,
            ignored_fields=ignored_fields,
        )
        self._workers = Workers(partial(_run, self._preparer))
        self._turns = {lane: asyncio.Semaphore(WORKERS_PER_LANE) for lane in CPU_SECONDS}

    @property
    def names(self) -> list[str]:
        return [*self._names, *self.adapters.by_name]

    @property
    def max_model_len(self) -> int:
        return self.cluster.max_model_len or self._preparer.max_positions

    def check_model(self, name: str) -> None:
        if name and name not in self._names and name not in self.adapters.by_name:
            raise RequestError(
                f"the model {name!r:.200} is not served here; use {self.names[0]!r}",
                grpc.StatusCode.NOT_FOUND,
            )

    def admit(self) -> None:
        """Refuses a request that cannot be served now. It is cheap, and comes before any work on one."""
        self.cluster.require_ready()
        self._check_queue(len(self._dispatcher.waiting) + self._num_preparing)
        # Behind such a wait, a newcomer would likely reach its deadline, and be refused only then.
        if (waited := self._dispatcher.standstill) > self._limits.queue_timeout / 2:
            raise _overloaded(
                f"every decoder is full, and its oldest queued request has waited {waited:.0f} s"
            )

    async def prepare(self, work: Callable[[Preparer, bytes], T], data: bytes) -> T:
        """What `work` makes of a request's bytes. It and its result must be fit to be pickled.

        Only a small request is prepared on the loop. One that outgrows its lane starts again in the next.
        """
        lane = Lane.LOOP if len(data) <= LOOP_BYTES else Lane.SHORT if len(data) <= SHORT_BYTES else Lane.LONG
        fetched: dict[str, bytes] = {}
        self.bodies.add(len(data))
        while True:
            job = (work, data, lane, self.max_model_len, fetched)
            try:
                if lane is Lane.LOOP:
                    return _run(self._preparer, *job)
                with self._preparing(len(data) + sum(map(len, fetched.values()))):
                    async with self._turns[lane]:
                        return await self._workers.run(CPU_SECONDS[lane], *job)
            except WrongLaneError as error:
                [lane] = error.args
            except RemoteImagesError as error:
                with self._preparing(len(data)):
                    fetched = await self._images.fetch(*error.args)
                self.bodies.add(sum(map(len, fetched.values())))
            except WorkerLostError:
                if lane is Lane.LONG:
                    raise RequestError(
                        f"reading the request takes over the limit of {WORKER_BYTES} bytes of memory or "
                        f"{WORKER_CPU_SECONDS:g} s, or overflows the stack; make it smaller or simpler"
                    ) from None
                lane = Lane.LONG

    async def generate(
        self, inputs: PreparedInput, arrived_at: float, hang_up: Callable[[], object]
    ) -> Generation:
        """Call `admit` before `prepare`. Either every prompt is taken or none.

        Use the result in a `with` block. `hang_up` drops the client, if it stops reading.
        """
        self.check_model(inputs.model)
        inputs.model = inputs.model or self._names[0]
        inputs.adapter = self.adapters.by_name.get(inputs.model)
        self.cluster.require_ready()
        pairs = zip(inputs.prompts, inputs.samplings, strict=True)
        if not self.cluster.ready_nodes("decoder", max(len(ids) + each.max_tokens for ids, each in pairs)):
            message = "the decoders that could hold this request have just left; send it again"
            raise RequestError(message, grpc.StatusCode.UNAVAILABLE)
        if inputs.new_fields and not all(node.info.version for node in self.cluster.ready_nodes("decoder")):
            raise RequestError(f"a decoder is too old for {inputs.new_fields[0]}; upgrade the nodes")
        if self._seeds:
            inputs.draw_seeds(self._seeds)
        generation = Generation(inputs, self.tokenizer, arrived_at, hang_up)
        with ExitStack() as if_cancelled:
            if_cancelled.push(generation)
            await self._dispatcher.submit(generation)
            if_cancelled.pop_all()
        return generation

    def check_room(self, num_bytes: int) -> None:
        """For bodies beside those that are being prepared."""
        if self._preparing_bytes + num_bytes > MAX_UPLOAD_BYTES:
            message = "too many large requests are arriving at once; try again later"
            raise RequestError(message, grpc.StatusCode.RESOURCE_EXHAUSTED)

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits for the others to end."""
        self.cluster.shut()
        log.info("stopping, after at most %g s for %d requests", seconds, len(self._dispatcher.generations))
        deadline = time.monotonic() + seconds
        while self._dispatcher.generations and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        self.cluster.shut()
        message = "the router is stopping; send the request again"
        self._dispatcher.fail_all(RequestError(message, grpc.StatusCode.UNAVAILABLE))
        await self.cluster.close()
        self._workers.close()

    @contextmanager
    def _preparing(self, num_bytes: int) -> Iterator[None]:
        """A request that waits for a worker or an image counts as queued."""
        self._check_queue(self._num_preparing)
        self.check_room(num_bytes)
        self._num_preparing += 1
        self._preparing_bytes += num_bytes
        try:
            yield
        finally:
            self._num_preparing -= 1
            self._preparing_bytes -= num_bytes

    def _check_queue(self, queued: int) -> None:
        if queued >= self._limits.queue_length(self.cluster.max_num_seqs):
            raise _overloaded(f"{queued} requests are queued")


def _run(
    preparer: Preparer,
    work: Callable[[Preparer, bytes], T],
    data: bytes,
    lane: Lane,
    max_model_len: int,
    fetched: dict[str, bytes],
) -> T:
    admission = replace(preparer.admission, max_model_len=max_model_len)
    try:
        return work(replace(preparer, admission=admission, lane=lane, fetched=fetched), data)
    except RecursionError:  # JSON that could just be parsed may still be too deep to write out again.
        raise RequestError("the request is nested too deeply") from None


def _overloaded(why: str) -> RequestError:
    return RequestError(
        f"the cluster is overloaded: {why}; try again later", grpc.StatusCode.RESOURCE_EXHAUSTED
    )
