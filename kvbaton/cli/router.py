"""`kvbaton router`: the front door, for nodes that were started elsewhere."""

import argparse
import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable

import uvloop

from kvbaton.cli.flags import add_node_addresses, log_needless
from kvbaton.cli.router_flags import GRPC_PORT, add_front_door_arguments
from kvbaton.core import tracing
from kvbaton.core.config import CHECKPOINT_FLAGS, NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.core.garbage import ROUTER_THRESHOLD, collect_rarely
from kvbaton.core.ports import Ports, allow_many_sockets
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.router.api.access import ApiKeys, Tls
from kvbaton.router.api.cors import Cors
from kvbaton.router.api.servers import ApiListener, listening
from kvbaton.router.limits import Limits
from kvbaton.router.lora_registry import LoraRegistry
from kvbaton.router.media import MediaConfig
from kvbaton.router.router import Router
from kvbaton.router.routing.discovery import Discovery
from kvbaton.router.routing.policy import Policy
from kvbaton.text.dialect import DialectConfig

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the nodes' model; its weights are not needed here")
    NodeConfig.add_flags(parser, [*CHECKPOINT_FLAGS, "otlp_traces_endpoint"])
    add_node_addresses(parser, required=True)
    add_front_door_arguments(parser)
    adapters = parser.add_argument_group("adapters")
    NodeConfig.add_flags(adapters, ["lora_modules", "lora_folder", "max_lora_rank"])


def run(arguments: argparse.Namespace) -> int:
    async def attach(_: ApiListener) -> None:
        given = [("prefiller", address) for address in arguments.prefill]
        discovery = Discovery(router.cluster, given + [("decoder", address) for address in arguments.decode])
        router.cluster.open()
        await discovery.run()

    listener = make_listener(arguments)
    config = NodeConfig.from_arguments(arguments)
    router = make_router(Checkpoint.of(config), arguments, config.secret)
    with tracing.exporting("router", arguments.otlp_traces_endpoint):
        run_front_door(router, listener, arguments.drain_timeout, attach)
    return 0


def make_listener(arguments: argparse.Namespace) -> ApiListener:
    # Before gRPC's first use. Or it would start threads in the router's workers, which never call it.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    keys = ApiKeys(arguments.api_key or [])
    admin_keys = ApiKeys([] if arguments.admin_key is None else [arguments.admin_key], "admin")
    certfile, keyfile = arguments.ssl_certfile, arguments.ssl_keyfile
    if keyfile and not certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    tls = certfile and Tls.load(certfile, keyfile or certfile)
    cors = Cors(
        origins=arguments.allowed_origins,
        methods=arguments.allowed_methods,
        headers=arguments.allowed_headers,
        credentials=arguments.allow_credentials,
    )
    ports = _free_ports(arguments)
    listener = ApiListener(ports, keys, admin_keys, tls, root_path=arguments.root_path, cors=cors)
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
    log_needless(arguments)
    if not arguments.queue_timeout:
        raise StartupError("--queue-timeout must be above 0")
    if (changes_roles := arguments.roles == "auto") and not secret:
        raise StartupError(
            "nodes change their roles only with KVBATON_CLUSTER_SECRET; set it for --roles auto"
        )
    limits = Limits(arguments.max_queued_requests, arguments.queue_timeout, arguments.resume_timeout)
    names = arguments.served_model_name or [arguments.model]
    adapters = LoraRegistry(
        checkpoint.config, names, arguments.lora_modules, arguments.lora_folder, arguments.max_lora_rank
    )
    dialect = DialectConfig(
        chat_template=arguments.chat_template,
        template_kwargs=arguments.default_chat_template_kwargs,
        tool_call_parser=arguments.tool_call_parser,
        reasoning_parser=arguments.reasoning_parser,
        enable_auto_tool_choice=arguments.enable_auto_tool_choice,
    )
    media = MediaConfig(
        arguments.allowed_media_domains, arguments.limit_mm_per_prompt, arguments.mm_processor_kwargs
    )
    ignored = frozenset(arguments.ignore_request_fields)
    router = Router(
        checkpoint,
        names,
        limits,
        secret,
        Policy(arguments.policy, has_state=bool(checkpoint.config.delta_net)),
        dialect,
        adapters,
        media,
        ignored,
        changes_roles,
        arguments.seed,
    )
    if keys := checkpoint.unread_generation_keys:
        log.warning("generation_config.json has %.300r, which kvbaton does not act on", keys)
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
            jobs = (attend(bound), router.admin.run(), drain(), stop.wait())
            tasks = [asyncio.ensure_future(job) for job in jobs]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            for task in done:
                task.result()

    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # We report a lost node ourselves.
    allow_many_sockets()
    collect_rarely(ROUTER_THRESHOLD)
    uvloop.run(main())
