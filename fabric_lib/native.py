"""Compiles the package's C on first use and caches it, so that installing needs no compiler."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from fabric_lib.errors import FabricError

_HERE = Path(__file__).parent
_FLAGS = ("-O2", "-std=gnu11", "-D_GNU_SOURCE", "-shared", "-fPIC", "-Werror=implicit-function-declaration")


class Wait(ctypes.Structure):
    """`struct wait` of wait.h."""

    _fields_ = (
        ("fd", ctypes.c_int),
        ("timeout", ctypes.c_double),
        ("cells", ctypes.c_void_p * 2),
        ("goals", ctypes.c_int64 * 2),
    )


def load(sources: list[str], libraries: list[str]) -> ctypes.CDLL:
    """Calls into the result release the GIL. CC, CFLAGS and LDFLAGS are honoured."""
    compiler, cflags, ldflags = (
        shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS", "LDFLAGS")
    )
    command = [*(compiler or ["cc"]), *_FLAGS, *cflags, *sources, *ldflags, *libraries]
    digest = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver())).encode())
    for path in sorted(_HERE.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fabric_lib"
    library = cache / f"{digest.hexdigest()[:24]}.so"
    try:
        if library.exists():
            return ctypes.CDLL(str(library))
        with contextlib.suppress(OSError):  # A container's home may be read-only.
            cache.mkdir(parents=True, exist_ok=True)
        keep = os.access(cache, os.W_OK)
        with tempfile.TemporaryDirectory(dir=cache if keep else None) as folder:
            built = Path(folder, library.name)
            result = subprocess.run([*command, "-o", built], cwd=_HERE, capture_output=True, text=True)
            if result.returncode:
                errors = [line for line in result.stderr.splitlines() if "error" in line or "cannot" in line]
                raise FabricError(errors[0] if errors else f"{command[0]} failed")
            # Several nodes may be building at once, and a rename is atomic.
            return ctypes.CDLL(str(built.replace(library) if keep else built))
    except OSError as error:
        raise FabricError(str(error)) from error
