"""How the ranks of a node find each other, and each its device. The first listens at the master address."""

import contextlib
import logging
import os
import socket
import time
from datetime import timedelta
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener

import torch
import torch.distributed as distributed

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.executor.channel import Present, RankChannel, Welcome
from kvbaton.models.checkpoint import Checkpoint

PATIENCE = timedelta(hours=1)
"""For a rank that is still downloading, loading or compiling. A dead one is noticed at once."""
OWN_FLAGS = ("--device", "--node-rank", "--master-addr", "--master-port", "--gpu-memory-utilization")
log = logging.getLogger(__name__)


def choose_device(config: NodeConfig, rank: int) -> torch.device:
    """A host's ranks take its GPUs in turn, from the one that `--device` names."""
    name = config.device
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    first = {"auto": 0, "cuda": 0, **{f"cuda:{index}": index for index in range(count)}}.get(name, count)
    if first >= count:
        raise StartupError(
            f"there is no --device {name}: torch sees {count} GPUs; use auto, cpu, cuda or cuda:N"
        )
    device = torch.device("cuda", (first + rank % len(config.local_ranks)) % count)
    torch.cuda.set_device(device)
    return device


def listen(config: NodeConfig) -> Listener:
    address = (config.master_addr, config.master_port if config.nnodes > 1 else 0)
    try:
        return Listener(address, backlog=socket.SOMAXCONN, authkey=_key(config))
    except OSError as error:
        raise StartupError(
            f"cannot listen on {address[0]}:{address[1]}: {error.strerror}; see --master-addr, --master-port"
        ) from error


def gather(
    listener: Listener, config: NodeConfig, terms: dict[str, str], device: torch.device
) -> dict[int, RankChannel]:
    """On the first rank: waits for all others, and starts torch.distributed."""
    channels: dict[int, RankChannel] = {}
    while len(channels) < config.shard(0).world - 1:
        try:
            channel = RankChannel(listener.accept())
            present = channel.receive()
        except (AuthenticationError, EOFError, OSError) as error:
            log.warning("a rank was turned away (%r); all hosts need the same KVBATON_CLUSTER_SECRET", error)
            continue
        except (KeyError, ValueError) as error:
            raise StartupError(
                "a rank speaks another protocol; run one release on all of a node's hosts"
            ) from error
        differing = [name for name in terms | present.terms if terms.get(name) != present.terms.get(name)]
        if differing:
            raise StartupError(f"rank {present.rank} differs from rank 0 in {', '.join(differing)}")
        if channels.setdefault(present.rank, channel) is not channel:
            raise StartupError(f"rank {present.rank} came twice; give each host its own --node-rank")
    # NCCL refuses ranks that share a GPU.
    has_own_gpus = device.type == "cuda" and len(config.local_ranks) <= torch.cuda.device_count()
    # Left to itself, the store would listen on every interface.
    server = socket.create_server((config.master_addr, 0), backlog=socket.SOMAXCONN)
    welcome = Welcome(server.getsockname()[1], backend="nccl" if has_own_gpus else "gloo")
    for channel in channels.values():
        channel.send(welcome)
    _start_collectives(config, 0, welcome, server.detach())
    return channels


def join(config: NodeConfig, rank: int, terms: dict[str, str]) -> RankChannel:
    """On every other rank. Hosts may start in any order."""
    deadline = time.monotonic() + PATIENCE.total_seconds()
    address = (config.master_addr, config.master_port)
    while True:
        try:
            with contextlib.suppress(ConnectionRefusedError):
                channel = RankChannel(Client(address, authkey=_key(config)))
                channel.send(Present(rank, terms))
                _start_collectives(config, rank, channel.receive(), None)
                return channel
        except (AuthenticationError, EOFError, OSError) as error:
            raise StartupError(
                f"rank 0 at {address[0]}:{address[1]} did not take rank {rank} in: {error!r}"
            ) from error
        if time.monotonic() > deadline:
            raise StartupError(
                f"nothing listens at {address[0]}:{address[1]}; start the host with --node-rank 0"
            )
        time.sleep(0.2)


def terms_of(config: NodeConfig, checkpoint: Checkpoint, role: str) -> dict[str, str]:
    flags = {flag: str(value) for flag, value in config.changed_flags().items() if flag not in OWN_FLAGS}
    return flags | {"its role": role, "the model's config": checkpoint.config.digest}


def _start_collectives(config: NodeConfig, rank: int, welcome: Welcome, listening: int | None) -> None:
    if config.nnodes == 1:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    world = config.shard(rank).world
    store = distributed.TCPStore(
        config.master_addr, welcome.store_port, world, not rank, PATIENCE, master_listen_fd=listening
    )
    distributed.init_process_group(
        welcome.backend, timeout=PATIENCE, world_size=world, rank=rank, store=store
    )


def _key(config: NodeConfig) -> bytes:
    return b"kvbaton ranks " + config.secret
