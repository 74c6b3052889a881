"""What a process needs to know about itself, and how it makes its large imports cheaper."""

import gc
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    try:  # A container sees all of the host's cores, whatever its quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))


def python_path() -> str:
    """For a child process, so that it imports what we import, whatever its working directory holds."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


@contextmanager
def uncollected() -> Iterator[None]:
    """Modules live as long as the process, and searching them for garbage is a fifth of torch's import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
