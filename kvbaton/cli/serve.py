"""`kvbaton serve`: a whole cluster on this host. The nodes are child processes, and the router runs here."""

import argparse
import asyncio
import logging
import os
from dataclasses import replace
from functools import partial

from kvbaton.cli.child import Child, stop
from kvbaton.cli.placement import count_cores, count_gpus, count_ranks, place
from kvbaton.cli.router import add_front_door_arguments, free_ports, make_router, run_front_door
from kvbaton.config import NodeConfig, positive
from kvbaton.errors import StartupError
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.ports import Ports
from kvbaton.router.cluster import Node
from kvbaton.router.router import Router

log = logging.getLogger(__name__)

STOP_SECONDS = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prefillers", metavar="N", type=_count, default=1, help="with 0, decoders prefill (default: 1)"
    )
    parser.add_argument("--decoders", metavar="N", type=positive, default=1, help="(default: 1)")
    for side, nodes in (("prefill", "prefillers"), ("decode", "decoders")):
        for kind, flag in (("tp", "--tensor-parallel-size"), ("dp", "--data-parallel-size")):
            parser.add_argument(
                f"--{side}-{kind}", metavar="N", type=positive, help=f"the {nodes}' own {flag}"
            )
    add_front_door_arguments(parser)
    NodeConfig.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    config = NodeConfig.from_arguments(arguments)
    ports = free_ports(arguments)
    checkpoint = Checkpoint(config.model, weights=config.load_format != "dummy")
    router = make_router(checkpoint, arguments)

    roles = ["prefiller"] * arguments.prefillers + ["decoder"] * arguments.decoders
    # Given the folder, nodes neither ask the hub again nor find a newer revision there.
    config = replace(config, model=str(checkpoint.folder.absolute()))
    configs = [_sharded(config, arguments.prefill_tp, arguments.prefill_dp)] * arguments.prefillers
    configs += [_sharded(config, arguments.decode_tp, arguments.decode_dp)] * arguments.decoders
    configs = place(configs, 0 if config.device == "cpu" else count_gpus())
    # torch gives each process a thread for every core, and they spin while they wait for each other.
    threads = os.environ.get("OMP_NUM_THREADS") or str(
        max(1, count_cores() // sum(map(count_ranks, configs)))
    )
    children: dict[Child, str] = {}
    try:
        for role, placed in zip(roles, configs, strict=True):
            argv = [role, *placed.to_argv(), "--host", "127.0.0.1", "--port", "0", "--grpc-port", "0"]
            children[Child(argv, {"OMP_NUM_THREADS": threads})] = role
        run_front_door(router, ports, partial(_supervise, children))
    finally:
        stop(children, STOP_SECONDS)
    return 0


def _sharded(config: NodeConfig, tp: int | None, dp: int | None) -> NodeConfig:
    return replace(
        config,
        tensor_parallel_size=tp or config.tensor_parallel_size,
        data_parallel_size=dp or config.data_parallel_size,
    )


async def _supervise(children: dict[Child, str], router: Router, ports: Ports) -> None:
    await _wait_until_ready(children, router)
    router.cluster.open()
    log.info("serving %r at http://%s/v1", router.names[0], ports.address(ports.http))
    running = dict(children)
    while True:
        await asyncio.sleep(0.2)
        for child in [child for child in running if child.ending]:
            news = f"the {running.pop(child)} with pid {child.process.pid} {child.ending}"
            if "decoder" not in running.values():
                raise StartupError(f"{news}, and no decoder is left")
            log.warning("%s; the other nodes go on", news)


async def _wait_until_ready(children: dict[Child, str], router: Router) -> None:
    """There is no deadline: loading weights and compiling kernels can take many minutes."""
    nodes: dict[Child, Node] = {}
    while len(nodes) < len(children) or any(node.state != "ready" for node in nodes.values()):
        await asyncio.sleep(0.05)
        for child, role in children.items():
            if child.ending:
                raise StartupError(f"a {role} {child.ending} while the cluster started; see its error above")
            if child not in nodes and child.grpc_address:
                nodes[child] = router.cluster.add(role, child.grpc_address)
            if child in nodes and nodes[child].state == "incompatible":
                raise StartupError(f"a {role} does not match the router; did the checkpoint change just now?")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be 0 or a positive integer, not {text!r}")
    return int(text)
