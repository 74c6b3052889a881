"""The package away from the checkout: installed from a wheel and from a git URL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ["decoder", "fabric_lib", "kv_messenger", "kvbaton", "prefiller"]
PIP = [sys.executable, "-m", "pip", "--quiet"]
# What is installed already stands in for the dependencies, so that nothing is downloaded.
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=500, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they are now, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    # Inside a git hook, GIT_DIR and the like point at the real repository.
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    clean |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        run(*git, *step, env=clean)
    return folder


def install(source, repository, target):
    """Returns the options that run a command against that copy alone."""
    run(*PIP, "install", *OFFLINE, "--target", target, source)
    for name in PACKAGES:
        for pattern in ("*.py", "*.pyi", "py.typed"):
            wanted = {path.relative_to(repository) for path in (repository / name).rglob(pattern)}
            assert {path.relative_to(target) for path in (target / name).rglob(pattern)} == wanted
    options = {"cwd": target.parent, "env": os.environ | {"PYTHONPATH": str(target), "HF_HUB_OFFLINE": "1"}}
    assert run(sys.executable, "-c", "import kvbaton; print(kvbaton.__file__)", **options).startswith(
        str(target)
    )
    return options


def test_from_a_wheel_and_with_no_hub_the_demo_runs_a_tiny_model_and_says_so(repository, tmp_path):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
    [wheel] = tmp_path.glob("*.whl")
    options = install(wheel, repository, tmp_path / "site")
    options["env"] |= {"HF_HUB_CACHE": str(tmp_path / "empty")}
    (tmp_path / "decoder.py").write_text("raise SystemExit('a file of the user was imported')")
    output = run(tmp_path / "site/bin/kvbaton", "demo", "[bold]why?", "--max-tokens", "8", **options)
    assert "a tiny generated model" in output
    assert "> [bold]why?" in output
    assert "7 more tokens" in output
    assert re.search(r"pushed [1-9][\d,]* KiB", output)
    total, *parts = (
        float(re.search(rf"{row} +(\S+)", output)[1])
        for row in ("total", "waiting for the KV cache", "computing and sending", "last token")
    )
    assert all(0 < part < total for part in parts)


def test_from_a_git_url_the_commands_load(repository, tmp_path):
    options = install(f"git+file://{repository}", repository, tmp_path / "site")
    for command in ("serve", "prefiller", "decoder", "router"):
        assert "MODEL" in run(tmp_path / "site/bin/kvbaton", command, "--help", **options)
