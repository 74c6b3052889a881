"""`kvbaton router`: the front door, for nodes that were started elsewhere."""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import re
import resource
import signal
from collections.abc import Awaitable, Callable

import uvloop

from kvbaton.config import port
from kvbaton.errors import StartupError
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.ports import Ports
from kvbaton.router.router import Router
from kvbaton.router.servers import listening

log = logging.getLogger(__name__)

GRPC_PORT = 50051


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the nodes' model; its weights are not needed here")
    for flag, role in (("--prefill", "prefillers'"), ("--decode", "decoders'")):
        parser.add_argument(
            flag,
            metavar="ADDR",
            type=_address,
            nargs="+",
            action="extend",
            default=[],
            required=flag == "--decode",
            help=f"the {role} gRPC addresses, as HOST:PORT",
        )
    add_front_door_arguments(parser)


def add_front_door_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port", type=port, default=8000, help="for HTTP; 0 picks one (default: %(default)s)"
    )
    parser.add_argument("--grpc-port", type=port, help=f"0 picks one (default: {GRPC_PORT}, if it is free)")
    parser.add_argument(
        "--served-model-name", metavar="NAME", nargs="+", help="what clients call the model (default: MODEL)"
    )


def run(arguments: argparse.Namespace) -> int:
    async def attach(router: Router, _: Ports) -> None:
        for role, addresses in (("prefiller", arguments.prefill), ("decoder", arguments.decode)):
            for address in dict.fromkeys(addresses):
                router.cluster.add(role, address)
        router.cluster.open()
        await asyncio.Event().wait()

    ports = free_ports(arguments)
    run_front_door(make_router(Checkpoint(arguments.model), arguments), ports, attach)
    return 0


def free_ports(arguments: argparse.Namespace) -> Ports:
    ports = Ports(arguments.host, arguments.port, arguments.grpc_port or 0)
    ports.check_free()
    if arguments.grpc_port is None:
        usual = Ports(ports.host, ports.http, GRPC_PORT)
        try:
            usual.check_free()
            return usual
        except StartupError:  # Someone who wants HTTP only should not have to find a second port.
            log.warning("port %d is in use, so gRPC gets another; choose one with --grpc-port", GRPC_PORT)
    return ports


def make_router(checkpoint: Checkpoint, arguments: argparse.Namespace) -> Router:
    return Router(checkpoint, arguments.served_model_name or [arguments.model])


def run_front_door(router: Router, ports: Ports, attend: Callable[[Router, Ports], Awaitable[None]]) -> None:
    """Serves until `attend`, which gives the router its nodes, raises, or until a signal says to stop."""

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with listening(router, ports) as bound:
            print(bound.announcement, flush=True)
            tasks = [asyncio.ensure_future(attend(router, bound)), asyncio.ensure_future(stop.wait())]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            for task in done:
                task.result()

    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # We report a lost node ourselves.
    _allow_many_sockets()
    gc.freeze()  # A full collection would otherwise walk every imported module, and stall every stream.
    uvloop.run(main())


def _allow_many_sockets() -> None:
    """Each stream is a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= 65535:
        raise argparse.ArgumentTypeError(f"must be a node's HOST:PORT, with its --grpc-port, not {text!r}")
    return text
