"""The process of a rank other than the first. It decides nothing: it runs the steps that it is sent."""

import argparse
import gc
import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from fabric_lib import FabricError
from kv_messenger import Relay
from kv_messenger.actions import Action
from kvbaton.core import logs
from kvbaton.core.config import SWITCH_SECONDS, NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.core.process import uncollected
from kvbaton.executor.path_probe import PathProbe, ProbeOrder
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.scheduler.host_tier import HostCopy

EXPERT_LOAD_SECONDS = 1.0
log = logging.getLogger("kvbaton.executor")


def serve(config: NodeConfig, rank: int, role: str) -> None:
    with uncollected():
        from kvbaton.engine.engine import Engine
        from kvbaton.executor import rendezvous
        from kvbaton.executor.channel import (
            Commit,
            Copied,
            ExpertLoads,
            Finalize,
            Launch,
            Opened,
            Stage,
            Stop,
            Swap,
        )
        from kvbaton.executor.staging import stage

    checkpoint = Checkpoint.for_node(config)
    device = rendezvous.choose_device(config, rank)
    channel = rendezvous.join(config, rank, rendezvous.terms_of(config, checkpoint, role), device)
    orders: SimpleQueue[object] = SimpleQueue()
    relay: Relay | None = None

    def take_part(order: ProbeOrder) -> None:
        channel.send(path_probe.handle(order))

    def stage_weights(order: Stage) -> None:
        channel.send(stage(engine.weights, order))

    def report_copy(number: int, copying: Future[None]) -> None:
        if error := copying.exception():
            _die(error)
        channel.send(Copied(number))

    def listen() -> None:
        try:
            while not isinstance(message := channel.receive(), Stop):
                if relay and isinstance(message, Action):
                    relay.post(message)
                elif isinstance(message, ProbeOrder):
                    threading.Thread(target=take_part, args=(message,), name="probe", daemon=True).start()
                elif isinstance(message, Stage):
                    threading.Thread(target=stage_weights, args=(message,), name="stage", daemon=True).start()
                else:
                    orders.put(message)
        except (EOFError, OSError):
            _die("rank 0 is gone")
        if relay:
            relay.close()
        os._exit(0)  # The main thread may be inside a collective that the others have left.

    def report_loads() -> None:
        while True:
            time.sleep(EXPERT_LOAD_SECONDS)
            channel.send(ExpertLoads(engine.expert_loads()))

    threading.Thread(target=listen, daemon=True).start()
    engine = Engine(config, checkpoint, rank, device)
    relay = Relay(
        engine.port, lambda report: _die(report) if isinstance(report, Exception) else channel.send(report)
    )
    relay.start()
    path_probe = PathProbe(engine.port, config.host)
    gc.freeze()
    if config.enable_expert_parallel and checkpoint.config.moe:
        channel.send(ExpertLoads(engine.expert_loads()))  # So that the first scrape has every expert.
        threading.Thread(target=report_loads, daemon=True).start()
    channel.send(Opened(engine.port.fabric.address, engine.port.region.descriptor, engine.port.region.path))
    while True:
        match orders.get():
            case Launch(buffer, step):
                engine.runner.launch(buffer, step)
            case Finalize(buffer, masks):
                engine.runner.finalize(buffer, masks)
            case Commit(buffer):
                results = engine.runner.read(buffer)
                if not config.shard(rank).tp_rank:
                    channel.send(results)
            case HostCopy(number) as copy:
                assert engine.host_pool
                engine.host_pool.start(copy).add_done_callback(partial(report_copy, number))
            case Swap():
                engine.weights.swap()
                channel.send(Swap())


def _die(cause: object) -> NoReturn:
    log.error("%s", cause)
    os._exit(1)


def _follow_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The node drains first, and then stops its ranks.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()
    parser = argparse.ArgumentParser()
    parser.add_argument("role")
    parser.add_argument("rank", type=int)
    NodeConfig.add_arguments(parser)
    parser.add_argument("--host")
    arguments = parser.parse_args()
    process = f"{arguments.role} rank {arguments.rank}"
    logs.configure(process, logs.inherited_format(), level=logging.WARNING)
    try:
        serve(NodeConfig.from_arguments(arguments), arguments.rank, arguments.role)
    except (StartupError, FabricError) as error:
        _die(error)
    except Exception:
        log.exception("failed")
        os._exit(1)


if __name__ == "__main__":
    sys.setswitchinterval(SWITCH_SECONDS)
    main()
