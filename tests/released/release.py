"""The tree of the first release, and a comparison with what was recorded of it in data/."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.cluster import Process

COMMIT = "5d120d8"
ROOT = Path(__file__).parents[2]
DATA = Path(__file__).with_name("data")


@dataclass(frozen=True)
class Tree:
    """Runs the sources in one folder, whichever copy of kvbaton is installed."""

    folder: Path

    def python(self, *arguments):
        result = subprocess.run(
            [*self._prefix, sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=500
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start(self, *arguments, environment=None):
        return Process(*arguments, prefix=self._prefix, environment=environment)

    def describe(self):
        return json.loads(self.python("-P", Path(__file__).with_name("describe.py")))

    @property
    def _prefix(self):
        return ["env", "-C", str(self.folder), f"PYTHONPATH={self.folder}"]


TODAY = Tree(ROOT)


def unpack(folder):
    # Inside a git hook, GIT_DIR and the like may point at another repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True, env=environment)
    assert archive.returncode == 0, (
        f"these tests run commit {COMMIT}, which this checkout lacks ({archive.stderr.decode().strip()}); "
        "in a shallow clone, run `git fetch --unshallow`"
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    tree = Tree(folder)
    for package in ("kvbaton", "kv_messenger", "fabric_lib", "prefiller", "decoder"):
        origin = tree.python("-c", f"import importlib.util as u; print(u.find_spec({package!r}).origin)")
        assert Path(origin.strip()).is_relative_to(folder)
    return tree


def pinned(name):
    return json.loads((DATA / f"{name}.json").read_text())


def broken(then, now, where=""):
    """What was removed or changed. Objects and lists may grow, but a list of what is `required` may not."""
    if isinstance(then, dict) and isinstance(now, dict):
        gone = [f"{where} {key} is gone" for key in then if key not in now]
        kept = [key for key in then if key in now]
        return gone + [fault for key in kept for fault in broken(then[key], now[key], f"{where} {key}")]
    if isinstance(then, list) and isinstance(now, list):
        if where.endswith(" required"):
            return [f"{where} gained {each}" for each in now if each not in then]
        return [f"{where} lost {each}" for each in then if each not in now]
    return [] if then == now else [f"{where} was {then!r}, and is {now!r}"]
