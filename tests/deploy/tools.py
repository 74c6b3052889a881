"""Runs the programs that scripts/install-deploy-tools provides."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[2] / "deploy"
_PREFIX = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvbaton/deploy-tools"


def find(name):
    path = shutil.which(name, path=f"{_PREFIX}/conda/bin:{_PREFIX}/usr/bin:{os.environ['PATH']}")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}; run scripts/install-deploy-tools")
    return path


def run(name, *arguments, **options):
    done = subprocess.run([find(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
