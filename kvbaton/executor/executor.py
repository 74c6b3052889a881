"""All of a node's ranks, as the first one drives them. With one rank there is no other process."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from kv_messenger import Hello, Messenger
from kv_messenger.actions import Report
from kv_messenger.peers import Side
from kvbaton.core.config import NodeConfig
from kvbaton.engine.engine import Engine
from kvbaton.engine.step import Step
from kvbaton.executor import rendezvous
from kvbaton.executor.channel import Commit, Finalize, Launch, Opened, RankChannel, Stop, encode
from kvbaton.executor.processes import Workers
from kvbaton.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Executor:
    def __init__(self, config: NodeConfig, checkpoint: Checkpoint, *, decodes: bool) -> None:
        shard = config.shard(0)
        checkpoint.config.page_layout(shard, config.block_size, "float32")  # Refuses a bad split just once.
        device = rendezvous.choose_device(config, 0)
        self._tp = shard.tp
        self._lines: dict[int, RankChannel] = {}
        self._workers: Workers | None = None
        self._messenger: Messenger | None = None
        self._closing = threading.Lock()
        try:
            if shard.world > 1:
                with rendezvous.listen(config) as listener:
                    found = replace(
                        config, master_port=int(listener.address[1]), model=str(checkpoint.folder)
                    )
                    self._workers = Workers(
                        found, config.local_ranks[1:], decodes, lambda rank, _: self._lose(rank)
                    )
                    self._lines = rendezvous.gather(
                        listener, config, rendezvous.terms_of(config, checkpoint, decodes), device
                    )
            self._answers: dict[int, SimpleQueue[Any]] = {rank: SimpleQueue() for rank in sorted(self._lines)}
            for rank in self._lines:
                threading.Thread(target=self._listen, args=(rank,), daemon=True).start()
            self.engine = Engine(config, checkpoint, 0, device, decodes=decodes)
        except BaseException:
            if self._closing.acquire(blocking=False) and self._workers:
                self._workers.stop(0)
            raise
        port = self.engine.port
        opened = [
            Opened(port.fabric.address, port.region.descriptor),
            *(each.get() for each in self._answers.values()),
        ]
        ranks = [each.descriptor if decodes else each.address.encode() for each in opened]
        sizes = self.engine.sizes
        self.hello = Hello(self.engine.fingerprint, sizes.layout, ranks, draft=sizes.draft)

    def messenger(self, side: Side, notify: Callable[[object], None]) -> Messenger:
        """Not yet started."""
        self._messenger = Messenger(
            side, self.engine.port, notify, lambda action: self._lines[action.rank].send(action)
        )
        return self._messenger

    def launch(self, buffer: int, steps: list[Step]) -> None:
        if self._lines:  # The others first: this rank may block in a collective until they join it.
            orders = [encode(Launch(buffer, step)) for step in steps]
            for rank, line in self._lines.items():
                line.send(orders[rank // self._tp])
        self.engine.runner.launch(buffer, steps[0])

    def finalize(self, buffer: int, masks: list[np.ndarray | None]) -> None:
        for rank, line in self._lines.items():
            line.send(Finalize(buffer, None if rank % self._tp else masks[rank // self._tp]))
        self.engine.runner.finalize(buffer, masks[0])

    def read(self, buffer: int) -> list[np.ndarray]:
        """Each group's results."""
        for line in self._lines.values():
            line.send(Commit(buffer))
        own = self.engine.runner.read(buffer)
        return [own, *(answers.get() for rank, answers in self._answers.items() if not rank % self._tp)]

    def close(self) -> None:
        self._closing.acquire()
        if self._messenger:
            self._messenger.close()
        for line in self._lines.values():
            line.send(Stop())
        if self._workers:
            self._workers.stop()

    def _listen(self, rank: int) -> None:
        try:
            while True:
                message = self._lines[rank].receive()
                if not isinstance(message, Report):
                    self._answers[rank].put(message)
                elif self._messenger:
                    self._messenger.post(message)
        except (EOFError, OSError):
            self._lose(rank)

    def _lose(self, rank: int) -> None:
        """The node's thread may be stuck in a collective for good, so this one ends the process."""
        if self._closing.acquire(blocking=False):
            log.error("rank %d is gone, so the node stops", rank)
            if self._workers:
                self._workers.stop(0)
            os._exit(1)
