"""Compiles this folder's C. Nothing is cached on disk: it is for this very processor, and takes a second."""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

FLAGS = ("-O3", "-march=native", "-shared", "-fPIC")
log = logging.getLogger(__name__)


def compile_library(name: str, *flags: str, warning: str) -> ctypes.CDLL | None:
    """Calls into the result release the GIL. With no compiler that works, it logs `warning` instead."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    source = Path(__file__).with_name(name)
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/{source.stem}.so"
            command = [*compiler, *FLAGS, *flags, str(source), "-o", library]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(library)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("%s: %s", warning, error)
        return None
