"""What it costs a busy GPU when small copies come from its own process, or from another one.

This is why each rank has its own fabric port: processes share a GPU by time slices.
"""

import multiprocessing
import threading
import time

import torch

SECONDS = 1.0


def copy_often(ready, stop):
    """As a receiver does for each layer: a few MiB every two milliseconds, on a stream of its own."""
    with torch.cuda.stream(stream := torch.cuda.Stream(priority=-1)):
        source, target = torch.ones(2, 1 << 20, device="cuda")
        while not stop.is_set():
            torch.add(source, 0, out=target)
            stream.synchronize()
            ready.set()
            time.sleep(0.002)


def step_milliseconds(graph):
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        graph.replay()
        torch.cuda.current_stream().synchronize()
        steps += 1
    return 1000 * (time.perf_counter() - start) / steps


def main():
    weights = torch.randn(64, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.cuda.synchronize()
    weights[0, :8] @ weights[0].T
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for weight in weights:
            weights[0, :8] @ weight.T
    print(f"{torch.cuda.get_device_name()}: ms a step\n{'alone':<28}{step_milliseconds(graph):.3f}")
    spawn = multiprocessing.get_context("spawn")
    for name, kind in {
        "copies from this process": threading.Thread,
        "copies from another": spawn.Process,
    }.items():
        ready, stop = spawn.Event(), spawn.Event()
        (copier := kind(target=copy_often, args=(ready, stop))).start()
        ready.wait()
        print(f"{name:<28}{step_milliseconds(graph):.3f}")
        stop.set()
        copier.join()


if __name__ == "__main__":
    main()
