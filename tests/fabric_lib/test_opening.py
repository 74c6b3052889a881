"""Memory, choosing a fabric, and the commands, as a user meets them."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from fabric_lib import FabricError, Pages, allocate, open_fabric
from kvbaton.bench import fabric_probe
from tests.fabric_lib.nodes import ROOT


def command(*arguments):
    return [sys.executable, "-m", "kvbaton", *map(str, arguments)]


def kvbaton(*arguments, **environment):
    return subprocess.run(
        command(*arguments), cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", ["local", "tcp", "shm"])
def test_a_registered_pool_costs_only_the_pages_that_are_touched(name):
    with contextlib.closing(open_fabric(name)) as fabric:
        memory = allocate(64 << 30, None)
        fabric.register(memory)
        memory.buffer[-1] = 7
        assert os.fstat(memory.fd).st_blocks * 512 <= 2 << 20
    memory.close()


def test_an_array_outlives_the_closing_of_its_host_memory():
    memory = allocate(1000, None)
    array = np.frombuffer(memory.buffer, np.uint8)
    assert (array.ctypes.data, len(array)) == (memory.address, 1000)
    memory.close()
    memory.close()
    array[:] = 3
    assert array.sum() == 3000


@pytest.mark.parametrize("size", [0, -1, 1 << 62, 1 << 70])
def test_an_impossible_size_is_refused(size):
    with pytest.raises(FabricError, match="cannot allocate"):
        allocate(size, None)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1"])
def test_auto_is_local_on_loopback(host):
    with contextlib.closing(open_fabric("auto", host=host)) as fabric:
        assert fabric.address.startswith("local://")


def test_auto_on_a_wildcard_host_gives_an_address_that_a_peer_can_use():
    with contextlib.closing(open_fabric("auto", host="0.0.0.0")) as fabric:
        assert not fabric.address.startswith("local://")
        assert "0.0.0.0" not in fabric.address


def test_an_unknown_fabric_is_refused_with_the_choices():
    with pytest.raises(FabricError, match="auto, local, tcp"):
        open_fabric("rdma")


@pytest.mark.parametrize("name", ["local", "tcp"])
def test_poll_waits_for_its_timeout_or_a_wake(name):
    with contextlib.closing(open_fabric(name)) as fabric:
        started = time.monotonic()
        assert fabric.poll(0.05) == []
        assert time.monotonic() - started >= 0.05
        fabric.wake()
        assert fabric.poll(30) == []
        threading.Timer(0.02, fabric.wake).start()
        assert fabric.poll(30) == []
        assert time.monotonic() - started < 20
        with pytest.raises(FabricError, match="over the limit"):
            fabric.send(1, bytes(33 << 20))
    fabric.wake()
    with pytest.raises(FabricError, match="closed"):
        fabric.poll(0)


def test_doctor_writes_over_every_fabric_that_is_here():
    result = kvbaton("doctor", "--device", "cpu")
    for name in ("local", "shm", "tcp"):
        assert f"ok    {name} write" in result.stdout, result.stdout + result.stderr


def test_without_libfabric_or_a_compiler_local_works_and_the_rest_say_what_to_install(tmp_path):
    bare = {"CC": str(tmp_path / "missing"), "XDG_CACHE_HOME": str(tmp_path)}
    assert "ok    local write" in kvbaton("doctor", "--device", "cpu", **bare).stdout
    result = kvbaton("bench", "fabric", "--fabric", "tcp", **bare)
    assert result.returncode == 1
    assert "apt-get install libfabric-dev gcc" in result.stderr
    assert "Traceback" not in result.stderr


def test_doctor_writes_to_a_listening_doctor_and_says_when_none_listens():
    listen = command("doctor", "--listen", "--fabric", "tcp", "--device", "cpu")
    with subprocess.Popen(listen, cwd=ROOT, stdout=subprocess.PIPE, text=True) as listener:
        try:
            address = next(line for line in listener.stdout if "--connect" in line).split()[-1]
            assert "intact" in kvbaton("doctor", "--connect", address, "--device", "cpu").stdout
            assert listener.wait(20) == 0
        finally:
            listener.kill()
    result = kvbaton("doctor", "--connect", address, "--device", "cpu")
    assert result.returncode == 1
    assert "FIX   tcp write" in result.stdout


def test_bench_reports_each_page_size(tmp_path):
    path = tmp_path / "result.json"
    result = kvbaton("bench", "fabric", "--page-kib", 32, 48, "--rounds", 1, "--json", path)
    assert result.returncode == 0, result.stderr
    report = json.loads(path.read_text())
    assert (report["version"], report["fabric"]) == (1, "local")
    assert [row["page_bytes"] for row in report["results"]] == [32768, 49152]


def test_the_probe_notices_wrong_pages(monkeypatch):
    with (
        fabric_probe.receiver("local", "127.0.0.1", None, 1 << 20) as address,
        contextlib.closing(fabric_probe.Probe("local", "127.0.0.1", None, address)) as probe,
    ):
        monkeypatch.setattr(fabric_probe, "Pages", lambda indices, stride: Pages(np.sort(indices), stride))
        with pytest.raises(FabricError, match="differ"):
            probe.scatter(4096, 1 << 20)
