"""`kvbaton router`: the front door, for nodes that were started elsewhere."""

import argparse
import asyncio
import gc
import logging
import os
import re
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop

from kvbaton.cli.chat_flags import add_chat_arguments, read_chat_arguments
from kvbaton.cli.flags import add_process_arguments, seconds
from kvbaton.cli.media_flags import add_media_arguments, read_media_arguments
from kvbaton.core.config import API_KEY_VARIABLE, NodeConfig, cluster_secret, port, positive
from kvbaton.core.errors import StartupError
from kvbaton.core.ports import Ports, allow_many_sockets
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.router.api.access import ApiKeys, Tls
from kvbaton.router.api.servers import ApiListener, listening
from kvbaton.router.limits import MIN_QUEUE, QUEUED_PER_SEQUENCE, Limits
from kvbaton.router.lora_registry import LoRARegistry
from kvbaton.router.router import Router
from kvbaton.router.routing.discovery import Discovery
from kvbaton.router.routing.policy import POLICIES, Policy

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
            help=f"the {role} gRPC addresses, as HOST:PORT; a name stands for all of its addresses",
        )
    add_front_door_arguments(parser)
    adapters = parser.add_argument_group("adapters")
    NodeConfig.add_flags(adapters, ["lora_modules", "lora_folder", "max_lora_rank"])


def add_front_door_arguments(parser: argparse.ArgumentParser) -> None:
    add_process_arguments(parser, 8000)
    parser.add_argument("--grpc-port", type=port, help=f"0 picks one (default: {GRPC_PORT}, if it is free)")
    parser.add_argument(
        "--served-model-name", metavar="NAME", nargs="+", help="what clients call the model (default: MODEL)"
    )
    parser.add_argument(
        "--policy",
        type=lambda text: text.replace("_", "-"),
        choices=POLICIES,
        default=POLICIES[0],
        help="how nodes are chosen (default: %(default)s)",
    )
    add_chat_arguments(parser)
    add_media_arguments(parser)
    access = parser.add_argument_group("access")
    access.add_argument(
        "--api-key", metavar="KEY", nargs="+", help=f"clients must send one (default: ${API_KEY_VARIABLE})"
    )
    access.add_argument("--ssl-certfile", metavar="PEM", type=Path, help="serve both ports over TLS")
    access.add_argument("--ssl-keyfile", metavar="PEM", type=Path, help="(default: the certificate's file)")
    limits = parser.add_argument_group("limits")
    limits.add_argument(
        "--max-queued-requests",
        metavar="N",
        type=positive,
        help="prompts that may wait for a first token "
        f"(default: {QUEUED_PER_SEQUENCE} times the decoders' --max-num-seqs, and at least {MIN_QUEUE})",
    )
    for flag, default, text in (
        ("--queue-timeout", Limits.queue_timeout, "how long a prompt may wait for its first token"),
        ("--resume-timeout", Limits.resume_timeout, "how long a request may wait for another decoder"),
    ):
        limits.add_argument(
            flag, metavar="SECONDS", type=seconds, default=default, help=f"{text} (default: {default:g})"
        )


def run(arguments: argparse.Namespace) -> int:
    async def attach(_: ApiListener) -> None:
        given = [("prefiller", address) for address in arguments.prefill]
        discovery = Discovery(router.cluster, given + [("decoder", address) for address in arguments.decode])
        router.cluster.open()
        await discovery.run()

    listener = make_listener(arguments)
    router = make_router(Checkpoint(arguments.model), arguments, cluster_secret())
    run_front_door(router, listener, arguments.drain_timeout, attach)
    return 0


def make_listener(arguments: argparse.Namespace) -> ApiListener:
    keys = ApiKeys(arguments.api_key or [])
    certfile, keyfile = arguments.ssl_certfile, arguments.ssl_keyfile
    if keyfile and not certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    listener = ApiListener(_free_ports(arguments), keys, certfile and Tls.load(certfile, keyfile or certfile))
    if listener.ports.exposed and not keys:
        log.warning("whoever reaches %s can use the model; set --api-key", arguments.host)
    elif listener.ports.exposed and not listener.tls:
        log.warning("API keys reach %s unencrypted; set --ssl-certfile, or use a TLS proxy", arguments.host)
    return listener


def _free_ports(arguments: argparse.Namespace) -> Ports:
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


def make_router(checkpoint: Checkpoint, arguments: argparse.Namespace, secret: bytes) -> Router:
    if not arguments.queue_timeout:
        raise StartupError("--queue-timeout must be above 0")
    limits = Limits(arguments.max_queued_requests, arguments.queue_timeout, arguments.resume_timeout)
    names = arguments.served_model_name or [arguments.model]
    adapters = LoRARegistry(
        checkpoint.config, names, arguments.lora_modules, arguments.lora_folder, arguments.max_lora_rank
    )
    dialect = read_chat_arguments(arguments)
    media = read_media_arguments(arguments)
    router = Router(checkpoint, names, limits, secret, Policy(arguments.policy), dialect, adapters, media)
    reasoning = "taken apart" if router.dialect.reasons else "not looked for"
    log.info("the format of tool calls is %s, and reasoning is %s", router.dialect.format_name, reasoning)
    return router


def run_front_door(
    router: Router,
    listener: ApiListener,
    drain_seconds: float,
    attend: Callable[[ApiListener], Awaitable[None]],
) -> None:
    """Serves until `attend`, which gives the router its nodes, raises, or until a signal says to stop.

    SIGTERM drains. SIGINT, or a second signal, stops at once.
    """

    async def main() -> None:
        terminated, stop = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGTERM, lambda: (stop if terminated.is_set() else terminated).set())

        async def drain() -> None:
            await terminated.wait()
            await router.drain(drain_seconds)

        async with listening(router, listener) as bound:
            print(bound.ports.announcement, flush=True)
            tasks = [asyncio.ensure_future(work) for work in (attend(bound), drain(), stop.wait())]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            for task in done:
                task.result()

    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # We report a lost node ourselves.
    allow_many_sockets()
    gc.freeze()  # A full collection would otherwise walk every imported module, and stall every stream.
    uvloop.run(main())


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= 65535:
        raise argparse.ArgumentTypeError(f"must be a node's HOST:PORT, with its --grpc-port, not {text!r}")
    return text
