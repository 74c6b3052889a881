"""One rank's KV pages in host memory, and the copies to and from them. Each direction has a thread and a
stream of its own, so neither waits for the steps."""

import itertools
import logging
import mmap
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from kv_messenger import KvKind, Layout, planner
from kvbaton.core.errors import StartupError
from kvbaton.kernels.choice import choose_page_loader
from kvbaton.scheduler.host_tier import HostCopy, TierSize

PIECE_BYTES = 32 << 20
"""A store gathers this much on the device at a time."""
TRIAL_BYTES = 64 << 20
log = logging.getLogger(__name__)


class HostPool:
    def __init__(self, pools: list[tuple[Layout, Tensor]], num_pages: dict[KvKind, int]) -> None:
        """The device's pools must be unused, since the pace of loading is measured on them."""
        layouts = [layout for layout, _ in pools]
        self.sizes = {
            kind: TierSize(count, sum(each.bytes // each.pages for each in layouts if each.kind is kind))
            for kind, count in num_pages.items()
        }
        self._kinds = [layout.kind for layout in layouts]
        self._order = planner.layer_order(layouts)
        self._device = device = pools[0][1].device
        self._on_device = [pool.flatten(2).view(torch.int32) for _, pool in pools]
        self._on_host = [
            _allocate((num_pages[kind], len(pool), pool.shape[2]), device)
            for kind, pool in zip(self._kinds, self._on_device, strict=True)
        ]
        """[page, layer, word], so that a run of pages is stored in one copy."""
        self._load_pages = choose_page_loader(device)
        self._loader, self._storer = (
            ThreadPoolExecutor(1, name, self._enter_thread) for name in ("load", "store")
        )
        self._layers: dict[int, list[Future[torch.cuda.Event | None]]] = {}
        """By load, until it has ended: what tells of each layer."""
        self.byte_seconds = self._time_loading(layouts)

    def start(self, copy: HostCopy) -> Future[None]:
        if copy.to_host:
            return self._storer.submit(self._store, copy)
        self._layers[copy.number] = [Future() for _ in self._order]
        return self._loader.submit(self._load, copy)

    def wait(self, load: int, layer: int = -1) -> None:
        """What this thread queues next waits for that layer of a load, and for all before it."""
        if (layers := self._layers.get(load)) and (event := layers[min(layer, len(layers) - 1)].result()):
            event.wait()

    def close(self) -> None:
        for thread in (self._loader, self._storer):
            thread.shutdown(cancel_futures=True)
        for pool in self._on_host if self._device.type == "cuda" else ():
            if pool.numel():
                torch.cuda.cudart().cudaHostUnregister(pool.data_ptr())

    def _enter_thread(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))

    def _load(self, copy: HostCopy) -> None:
        layers = self._layers[copy.number]
        try:
            pairs = {
                kind: self._upload(np.array([copy.host_pages[kind], pages], np.int64).T)
                for kind, pages in copy.device_pages.items()
                if pages
            }
            for (group, layer), arrived in zip(self._order, layers, strict=True):
                if (own := pairs.get(self._kinds[group])) is not None:
                    self._load_pages(self._on_host[group][:, layer], self._on_device[group][layer], own)
                arrived.set_result(self._record())
            self._finish()
        except Exception as error:  # Or a step would wait for ever.
            for arrived in layers:
                if not arrived.done():
                    arrived.set_exception(error)
            raise
        del self._layers[copy.number]

    def _store(self, copy: HostCopy) -> None:
        for kind, host, device in zip(self._kinds, self._on_host, self._on_device, strict=True):
            if not (copy.device_pages[kind] and host.numel()):
                continue
            targets, sources = np.array(
                sorted(zip(copy.host_pages[kind], copy.device_pages[kind], strict=True))
            ).T
            longest = max(1, PIECE_BYTES // host[0].nbytes)
            breaks = {*(np.flatnonzero(np.diff(targets) != 1) + 1).tolist(), *range(0, len(targets), longest)}
            pages = self._upload(sources)
            for start, end in itertools.pairwise([*sorted(breaks), len(targets)]):
                gathered = device.transpose(0, 1).index_select(0, pages[start:end])
                host[targets[start] :][: end - start].copy_(gathered, non_blocking=True)
        self._finish()

    def _upload(self, values: np.ndarray) -> Tensor:
        staged = torch.from_numpy(np.ascontiguousarray(values))
        return (
            staged.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else staged
        )

    def _record(self) -> torch.cuda.Event | None:
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def _finish(self) -> None:
        if event := self._record():
            event.synchronize()

    def _time_loading(self, layouts: list[Layout]) -> float:
        """The seconds for each byte. The first round compiles, and the faster of the others counts."""
        pages = {}
        for layout in layouts:
            size = self.sizes[layout.kind]
            pages[layout.kind] = list(
                range(min(layout.pages, size.num_pages, 1 + TRIAL_BYTES // max(1, size.page_bytes)))
            )
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.start(HostCopy(0, True, pages, pages)).result()
        seconds = []
        for _ in range(3):
            began_at = time.monotonic()
            self.start(HostCopy(0, False, pages, pages)).result()
            seconds.append(time.monotonic() - began_at)
        byte_seconds = min(seconds[1:]) / sum(
            len(own) * self.sizes[kind].page_bytes for kind, own in pages.items()
        )
        total = sum(each.nbytes for each in self._on_host) / 2**30
        text = "host tier: %d pages, %.2f GiB on each rank, which loads %.1f GB/s"
        log.info(text, self.sizes[KvKind.FULL].num_pages, total, 1e-9 / byte_seconds)
        return byte_seconds


def _allocate(shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """torch's own pinned memory would round the size up to a power of two."""
    num_bytes = 4 * shape[0] * shape[1] * shape[2]
    if not num_bytes:
        return torch.empty(shape, dtype=torch.int32)
    try:
        memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)
        pool = torch.frombuffer(memory, dtype=torch.int32).view(shape)
        if device.type == "cuda":
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(pool.data_ptr(), num_bytes, 0))
    except (OSError, OverflowError, RuntimeError) as error:
        raise StartupError(
            f"cannot get {num_bytes / 2**30:.1f} GiB of host memory for KV ({error}); "
            "lower --kv-offloading-size"
        ) from error
    return pool
