"""NIXL or Mooncake's transfer engine over loopback TCP, doing the work that `kvbaton bench fabric` does.

usage: peer.py nixl|mooncake POOL_BYTES CALL_BYTES CALLS_IN_FLIGHT. Reads page lengths, and prints bytes a
second for each. Descriptor lists and requests are built before the clock starts, which favours the peer.
"""

import mmap
import multiprocessing
import os
import sys
import time
import zlib

import numpy as np


class Nixl:
    def __init__(self, name, address, size):
        from nixl import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
        self.agent.register_memory([(address, size, 0, "")], "DRAM")
        self.card = self.agent.get_agent_metadata()

    def meet(self, card):
        self.peer = self.agent.add_remote_agent(card)

    def serve(self, connection):
        while not connection.poll():
            for _ in range(100):
                self.agent.get_new_notifs()

    def prepare(self, sources, targets, length):
        def describe(addresses):
            rows = np.zeros((len(addresses), 3), np.uint64)
            rows[:, 0], rows[:, 1] = addresses, length
            return self.agent.get_xfer_descs(rows, "DRAM")

        return self.agent.initialize_xfer("WRITE", describe(sources), describe(targets), self.peer)

    def start(self, request):
        assert self.agent.transfer(request) != "ERR"
        return request

    def finish(self, request):
        while (state := self.agent.check_xfer_state(request)) == "PROC":
            pass
        assert state == "DONE"


class Mooncake:
    def __init__(self, name, address, size):
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(address, size) == 0
        self.card = f"127.0.0.1:{self.engine.get_rpc_port()}"

    def meet(self, card):
        self.peer = card

    def serve(self, connection):
        pass  # It has threads of its own.

    def prepare(self, sources, targets, length):
        return sources.tolist(), targets.tolist(), [length] * len(sources)

    def start(self, request):
        # This call sleeps where the asynchronous one would spin on a core that the engine's threads need.
        assert self.engine.batch_transfer_sync_write(self.peer, *request) == 0

    def finish(self, request):
        pass


def open_side(kind, name, size, connection):
    fd = os.memfd_create("pool")
    os.ftruncate(fd, size)
    pool = np.frombuffer(mmap.mmap(fd, size), np.uint8)
    pool.view(np.uint64)[:] = np.random.default_rng().integers(0, 1 << 63, size // 8, np.uint64)
    engine = {"nixl": Nixl, "mooncake": Mooncake}[kind](name, pool.ctypes.data, size)
    connection.send((engine.card, pool.ctypes.data))
    card, base = connection.recv()
    engine.meet(card)
    return engine, pool, base


def checksum(pool, pages, length):
    return zlib.crc32(pool.reshape(-1, length)[pages])


def receive(kind, size, connection):
    engine, pool, _ = open_side(kind, "receiver", size, connection)
    while True:
        engine.serve(connection)
        connection.send(checksum(pool, *connection.recv()))


def main(kind, size, call_bytes, in_flight):
    context = multiprocessing.get_context("spawn")
    connection, theirs = context.Pipe()
    context.Process(target=receive, args=(kind, size, theirs), daemon=True).start()
    engine, pool, base = open_side(kind, "sender", size, connection)
    for line in sys.stdin:
        length = int(line)
        sources, targets = (np.random.default_rng().permutation(size // length) for _ in range(2))
        starts = np.split(sources * length + pool.ctypes.data, size // call_bytes)
        ends = np.split(targets * length + base, size // call_bytes)
        requests = [engine.prepare(*call, length) for call in zip(starts, ends, strict=True)]
        started, flying = time.perf_counter(), []
        for request in requests:
            if len(flying) == in_flight:
                engine.finish(flying.pop(0))
            flying.append(engine.start(request))
        for request in flying:
            engine.finish(request)
        seconds = time.perf_counter() - started
        connection.send((targets[::64], length))
        assert connection.recv() == checksum(pool, sources[::64], length)
        print(f"rate {size / seconds}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
