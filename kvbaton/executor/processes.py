"""The worker processes of a host. Each exits when its standard input closes, so none outlives its parent."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable

from kvbaton.core.config import NodeConfig
from kvbaton.core.process import count_cores, python_path

EXIT_SECONDS = 5.0


class Workers:
    def __init__(
        self, config: NodeConfig, ranks: Iterable[int], role: str, ended: Callable[[int, int], None]
    ) -> None:
        """`ended` gets each one's rank and exit status, on a thread of its own."""
        environment = {
            "OMP_NUM_THREADS": str(max(1, count_cores() // len(config.local_ranks))),
            **os.environ,
            "PYTHONPATH": python_path(),
            "KVBATON_CLUSTER_SECRET": os.fsdecode(config.secret),
        }
        self._processes = []
        for rank in ranks:
            command = [
                sys.executable,
                "-P",
                "-m",
                "kvbaton.executor.worker",
                role,
                str(rank),
                *config.to_argv(),
            ]
            command += ["--host", config.host]
            process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=sys.stderr)
            self._processes.append(process)
            threading.Thread(
                target=lambda rank=rank, wait=process.wait: ended(rank, wait()), daemon=True
            ).start()

    def stop(self, seconds: float = EXIT_SECONDS) -> None:
        """Kills those that have not left by themselves after `seconds`."""
        for process in self._processes:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                seconds = 0
