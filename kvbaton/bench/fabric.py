"""`kvbaton bench fabric`: how fast scattered pages move between two processes."""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

import fabric_lib
from fabric_lib import Memory, cuda
from kvbaton.bench.fabric_probe import WRITES_IN_FLIGHT, Probe, receiver
from kvbaton.bench.files import write_json
from kvbaton.core.config import positive
from kvbaton.core.errors import StartupError

RESULT_VERSION = 1
MIB = 1 << 20
COPIES = 16


def parse_device(text: str) -> int | None:
    kind, _, index = text.partition(":")
    if text == "cpu":
        return None
    if kind == "cuda" and (index or "0").isdecimal():
        return int(index or 0)
    raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fabric", choices=fabric_lib.FABRICS, default="auto")
    add("--host", default="127.0.0.1", help="this host's address")
    add("--device", type=parse_device, help="where both pools are: cpu (the default), cuda or cuda:N")
    add(
        "--connect",
        metavar="ADDRESS",
        help="write to a `kvbaton doctor --listen`, not to a process on this host",
    )
    add("--page-kib", type=positive, nargs="+", default=[4, 16, 32, 64, 256])
    add("--write-mib", type=positive, nargs="+", help="bytes in one call (default: 32, and 512 within a GPU)")
    add("--rounds", type=positive, default=5, help="the median of this many is reported")
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def _contiguous_copy(source: Memory, device: int, rounds: int) -> float:
    """Bytes a second of one cuMemcpy of the whole pool."""
    with contextlib.closing(fabric_lib.allocate(source.size, device)) as target:
        rates = []
        for _ in range(rounds + 1):
            started = time.perf_counter()
            for _ in range(COPIES):
                cuda.call("cuMemcpyDtoD", target.address, source.address, source.size)
            cuda.call("cuCtxSynchronize")
            rates.append(COPIES * source.size / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def run(arguments: argparse.Namespace) -> int:
    host = arguments.host
    device = arguments.device
    with contextlib.ExitStack() as stack:
        pool = (256 if device is None else 1024) * MIB
        address = arguments.connect or stack.enter_context(receiver(arguments.fabric, host, device, pool))
        name = address.partition("://")[0] if arguments.fabric == "auto" else arguments.fabric
        probe = stack.enter_context(contextlib.closing(Probe(name, host, device, address)))
        if max(arguments.page_kib) << 10 > probe.memory.size:
            raise StartupError(f"a page cannot be larger than the pool of {probe.memory.size // MIB} MiB")
        within_gpu = name == "local" and device is not None
        copy = _contiguous_copy(probe.memory, device, arguments.rounds) if within_gpu else None

        place = "the CPU" if device is None else cuda.device_name(device)
        print(f"{name} fabric on {place}: a pool of {probe.memory.size // MIB} MiB, shuffled on both sides,")
        print(f"{WRITES_IN_FLIGHT} calls in flight, median of {arguments.rounds} rounds")
        if copy:
            print(f"one contiguous device copy: {copy / 1e9:.0f} GB/s")
        heading = f"\n{'page KiB':>8} {'call MiB':>9} {'GB/s':>9} {'page writes/s':>14}"
        print(f"{heading}  of a copy" if within_gpu else heading)
        passes = 32 if within_gpu else 1
        rows = []
        probe.scatter(MIB, 32 * MIB)  # The first touch of a pool costs page faults.
        for write_mib in arguments.write_mib or ([32, 512] if within_gpu else [32]):
            for page_kib in arguments.page_kib:
                length = page_kib << 10
                rates = [probe.scatter(length, write_mib * MIB, passes) for _ in range(arguments.rounds)]
                rate = statistics.median(rates)
                share = f" {rate / copy:9.2f}x" if copy else ""
                print(
                    f"{page_kib:8} {write_mib:9} {rate / 1e9:9.2f} {rate / length:14,.0f}{share}", flush=True
                )
                shape = {"page_bytes": length, "write_bytes": write_mib * MIB}
                rows.append(
                    {**shape, "bytes_per_second": rate, "pages_per_second": rate / length, "rounds": rates}
                )
    if arguments.json:
        result = {"version": RESULT_VERSION, "fabric": name, "device": place, "results": rows}
        write_json(arguments.json, result | {"copy_bytes_per_second": copy})
    return 0
