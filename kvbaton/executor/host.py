"""What `kvbaton prefiller` and `decoder` do on a node's other hosts: run that host's ranks, and no more."""

import signal
from queue import SimpleQueue

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.executor.processes import Workers
from kvbaton.models.checkpoint import Checkpoint


def run_host(config: NodeConfig, role: str) -> int:
    Checkpoint.for_node(config)
    endings: SimpleQueue[tuple[int, int]] = SimpleQueue()
    workers = Workers(config, config.local_ranks, role, lambda *ending: endings.put(ending))
    # When a whole node is told to stop, its first host needs these ranks until it has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        for _ in config.local_ranks:
            rank, status = endings.get()
            if status:
                raise StartupError(f"rank {rank} ended with status {status}, so this host stops")
    finally:
        workers.stop(0)
    return 0
