"""All of a node's ranks, as the first one drives them. With one rank there is no other process."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from fabric_lib.choice import CARDS
from kv_messenger import Duplex, Messenger
from kv_messenger.actions import Action, Report
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import RequestError
from kvbaton.core.garbage import collect_if_due
from kvbaton.engine.engine import Engine
from kvbaton.engine.loading import WeightsId
from kvbaton.engine.runner import ModelRunner
from kvbaton.engine.step import Step, read_output, write_steps
from kvbaton.executor import rendezvous
from kvbaton.executor.channel import (
    Commit,
    Copied,
    ExpertLoads,
    Finalize,
    Launch,
    Opened,
    RankChannel,
    Stage,
    Staged,
    Stop,
    Swap,
    encode,
)
from kvbaton.executor.host import Workers
from kvbaton.executor.interconnect import Interconnect
from kvbaton.executor.path_probe import PathProbe, ProbeAnswer, ProbeOrder
from kvbaton.executor.staging import stage
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.config_keys import describe
from kvbaton.multimodal.encoder_cache import EncoderCacheIndex
from kvbaton.scheduler.batch import Batch, StepOutput
from kvbaton.scheduler.host_tier import HostCopy

GATHER_SECONDS = 0.014
"""On the local fabric the receiver's GPU copies the pages. If that is the sender's GPU too, each round of
copies takes a time slice from the prefill, whatever its size, so several layers are sent together."""
log = logging.getLogger(__name__)


class RankExecutor:
    def __init__(
        self, config: NodeConfig, checkpoint: Checkpoint, role: str, notify: Callable[[object], None]
    ) -> None:
        """`notify` gets the notices of `messenger`, once the caller has started it."""
        shard = config.shard(0)
        checkpoint.config.check_split(shard)  # Here it is refused once, and not by every rank.
        for key in checkpoint.unread_keys:
            log.warning("%s", describe(key))
        if shard.world > 1:
            config = replace(checkpoint.pin(config), model=config.model)
        device = rendezvous.choose_device(config, 0)
        self._tp = shard.tp
        self._channels: dict[int, RankChannel] = {}
        self.interconnect: Interconnect | None = None
        self._workers: Workers | None = None
        self._expert_loads: dict[int, dict[int, list[int]]] = {}
        self._closing = threading.Lock()
        self._loaded = threading.Event()
        self._probe_answers: SimpleQueue[ProbeAnswer] = SimpleQueue()
        self._staged: SimpleQueue[Staged] = SimpleQueue()
        self._notify = notify
        self._copies: dict[tuple[int, int], tuple[set[int], Callable[[], None]]] = {}
        """By DP rank and number: the ranks that have yet to make it, and who waits for them."""
        self._copies_lock = threading.Lock()
        self._in_flight: dict[int, list[tuple[Batch, Step]]] = {}
        self._runners: dict[int, ModelRunner] = {}
        """This rank's, by the buffer whose step it has."""
        try:
            if shard.world > 1:
                with rendezvous.listen(config) as listener:
                    master_port = int(listener.address[1])
                    found = replace(config, master_port=master_port, model=str(checkpoint.folder))
                    self._workers = Workers(found, config.local_ranks[1:], role, self._lose)
                    terms = rendezvous.terms_of(config, checkpoint, role)
                    self._channels, self.interconnect = rendezvous.gather(listener, config, terms, device)
            self._replies = {rank: SimpleQueue[Any]() for rank in sorted(self._channels)}
            for rank in self._channels:
                threading.Thread(target=self._listen, args=(rank,), daemon=True).start()
            self.engine = Engine(config, checkpoint, 0, device)
        except BaseException:
            if self._closing.acquire(blocking=False) and self._workers:
                self._workers.stop(0)
            raise
        port, sizes, vision = self.engine.port, self.engine.sizes, checkpoint.vision
        width = checkpoint.config.hidden_size
        self._encoder_caches = [EncoderCacheIndex(vision, width, sizes) for _ in range(shard.dp) if vision]
        self.ranks = ranks = [Opened(port.fabric.address, port.region.descriptor, port.region.path)]
        ranks += [replies.get() for replies in self._replies.values()]
        _log_paths(ranks)
        self._path_probe = PathProbe(port, config.host)
        copies_on_gpu = device.type == "cuda" and port.fabric.address.startswith("local:")
        self.duplex = Duplex(
            fingerprint=self.engine.weights.id.fingerprint,
            kv_groups=sizes.kv_groups,
            addresses=[each.address for each in ranks],
            descriptors=[each.descriptor for each in ranks],
            timeout=config.transfer_timeout,
            secret=config.secret,
            verify=config.verify_kv,
            gather_seconds=GATHER_SECONDS if copies_on_gpu else 0,
        )
        self.messenger = Messenger(self.duplex, port, notify, self._forward)
        self._loaded.set()

    def launch(self, buffer: int, batches: list[Batch]) -> None:
        steps = write_steps(batches, self.engine.sizes, self._encoder_caches)
        if graphs := self.engine.stages.chunk_graphs:
            graphs.assign(steps)
        self._in_flight[buffer] = list(zip(batches, steps, strict=True))
        if self._channels:  # The others go first, since this rank may block in a collective until they join.
            messages = [encode(Launch(buffer, step)) for step in steps]
            for rank, channel in self._channels.items():
                channel.send(messages[rank // self._tp])
        lanes, on_lane = self.engine.lanes, batches[0].on_decode_lane
        self._runners[buffer] = lanes.enter(on_decode_lane=on_lane) if lanes else self.engine.runner
        self._runners[buffer].launch(buffer, steps[0])

    def launch_on_prefill_lane(self, batch: Batch) -> Future[float]:
        assert self.engine.lanes
        [step] = write_steps([batch], self.engine.sizes, indexes=[])
        return self.engine.lanes.prefill(step)

    def finalize(self, buffer: int, masks: list[np.ndarray | None]) -> None:
        for rank, channel in self._channels.items():
            channel.send(Finalize(buffer, None if rank % self._tp else masks[rank // self._tp]))
        self._runners[buffer].finalize(buffer, masks[0])

    def read(self, buffer: int) -> list[StepOutput]:
        for channel in self._channels.values():
            channel.send(Commit(buffer))
        collect_if_due()  # The last step's tokens are on their way, and this one's are not there yet.
        outputs = []
        for dp_rank, (batch, step) in enumerate(self._in_flight.pop(buffer)):
            results = (
                self._replies[dp_rank * self._tp].get() if dp_rank else self._runners[buffer].read(buffer)
            )
            outputs.append(read_output(batch, step, results, self.engine.sizes))
        return outputs

    def copy(self, dp_rank: int, copy: HostCopy, done: Callable[[], None]) -> None:
        """`done` is called on some other thread, once all ranks of that DP rank have made it."""
        ranks = range(dp_rank * self._tp, (dp_rank + 1) * self._tp)
        self._copies[dp_rank, copy.number] = set(ranks), done

        def report(copying: Future[None]) -> None:
            if copying.cancelled():  # The node is closing.
                return
            if error := copying.exception():
                self._notify(error)
            else:
                self._count_copy(0, copy.number)

        for rank in ranks:
            if rank:
                self._channels[rank].send(copy)
            elif self.engine.host_pool:
                self.engine.host_pool.start(copy).add_done_callback(report)

    def expert_loads(self) -> dict[int, list[int]]:
        """By layer, the tokens that each expert has computed. For any thread."""
        loads = self.engine.expert_loads()
        for rank in sorted(self._expert_loads):  # Without expert parallelism, this rank has seen them all.
            for layer, counts in self._expert_loads[rank].items():
                loads[layer] += counts
        return loads

    def probe(self, rank: int, order: ProbeOrder) -> ProbeAnswer:
        """From any thread, but one at a time. It waits for the trial."""
        if not rank:
            return self._path_probe.handle(order)
        self._channels[rank].send(order)
        return self._probe_answers.get()

    def stage_weights(self, path: str) -> WeightsId:
        """From any thread, but one at a time. It waits until every rank has read and checked them.
        With no path, the ranks drop what they have staged."""
        order = Stage(path)
        for channel in self._channels.values():
            channel.send(order)
        answers = [stage(self.engine.weights, order), *(self._staged.get() for _ in self._channels)]
        if error := next((each.error for each in answers if each.error), None):
            self.stage_weights("")
            raise RequestError(error)
        return self.engine.weights.id.after([each.shares for each in answers])

    def swap_weights(self, staged: WeightsId) -> None:
        """No step may be in flight."""
        for channel in self._channels.values():
            channel.send(Swap())
        self.engine.weights.swap()
        for replies in self._replies.values():
            replies.get()
        self.engine.weights.id = staged
        for index in self._encoder_caches:
            index.clear()

    def close(self) -> None:
        self._closing.acquire()
        self.messenger.close()
        if self.engine.lanes:
            self.engine.lanes.close()
        if self.engine.host_pool:
            self.engine.host_pool.close()
        for channel in self._channels.values():
            channel.send(Stop())
        if self._workers:
            self._workers.stop()

    def _count_copy(self, rank: int, number: int) -> None:
        with self._copies_lock:
            ranks, done = self._copies[key := (rank // self._tp, number)]
            ranks.remove(rank)
            if not ranks:
                del self._copies[key]
                done()

    def _forward(self, action: Action) -> None:
        self._channels[action.rank].send(action)

    def _listen(self, rank: int) -> None:
        try:
            while True:
                message = self._channels[rank].receive()
                if isinstance(message, ExpertLoads):
                    self._expert_loads[rank] = message.by_layer
                elif isinstance(message, Copied):
                    self._count_copy(rank, message.number)
                elif isinstance(message, ProbeAnswer):
                    self._probe_answers.put(message)
                elif isinstance(message, Staged):
                    self._staged.put(message)
                elif not isinstance(message, Report):
                    self._replies[rank].put(message)
                elif self._loaded.is_set():  # No peer knows this node's address before that.
                    self.messenger.post(message)
        except (EOFError, OSError):
            self._lose(rank)

    def _lose(self, rank: int, status: int | None = None) -> None:
        """The node's thread may be stuck in a collective for good, so this one ends the process."""
        if self._closing.acquire(blocking=False):
            log.error("rank %d is gone, so the node stops", rank)
            if self._workers:
                self._workers.stop(0)
            os._exit(1)


def _log_paths(ranks: list[Opened]) -> None:
    for number, rank in enumerate(ranks):
        level = logging.WARNING if rank.path.bounced and rank.address.startswith(CARDS) else logging.INFO
        log.log(level, "KV path of rank %d: %s, %s", number, rank.address, rank.path)
