"""Copies of scattered pages: at once on the host, and by a kernel on its own stream on a GPU."""

import ctypes
import functools
from importlib import resources
from typing import Any

import numpy as np

from fabric_lib import cuda
from fabric_lib.errors import FabricError
from fabric_lib.memory import Memory
from fabric_lib.pages import Offsets

_HOST_BATCH = 1 << 20  # numpy gathers into a temporary, which should stay in the cache
_THREADS = 256
_BLOCK_BYTES = 32 << 10
_SLOTS = 32
_SLOT_PAGES = 16384
_ARGUMENT_TYPES = (ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_ulonglong, ctypes.c_uint)


def scatter_on_host(source: Memory, starts: Offsets, target: Memory, ends: Offsets, length: int) -> None:
    # Row i of such a view is the page that starts at byte i.
    source_rows, target_rows = (
        np.ndarray((memory.size - length + 1, length), np.uint8, memory.buffer, strides=(1, 1))
        for memory in (source, target)
    )
    batch = _HOST_BATCH // length
    if batch < 4:
        for start, end in zip(starts, ends, strict=True):
            target_rows[end] = source_rows[start]
        return
    for first in range(0, len(starts), batch):
        target_rows[ends[first : first + batch]] = source_rows[starts[first : first + batch]]


def compile_kernels(architecture: str) -> bytes:
    from cuda.bindings import nvrtc

    text = resources.files("fabric_lib").joinpath("scatter.cu").read_bytes()
    try:
        _, program = nvrtc.nvrtcCreateProgram(text, b"scatter.cu", 0, [], [])
    except (RuntimeError, OSError) as error:
        raise FabricError(f"NVRTC cannot be loaded: install a CUDA build of torch ({error})") from error
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={architecture}".encode()])
        if status:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise FabricError(f"the copy kernel does not compile for {architecture}: {log.decode()}")
        image = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, image)
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _kernels(device: int) -> tuple[Any, Any]:
    major, minor = (cuda.attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    module = cuda.call("cuModuleLoadData", compile_kernels(f"sm_{major}{minor}"))
    return (
        cuda.call("cuModuleGetFunction", module, b"scatter_aligned"),
        cuda.call("cuModuleGetFunction", module, b"scatter_bytes"),
    )


class DeviceScatter:
    """Launches finish in order. `finished` counts them, in host memory, so asking costs no driver call."""

    def __init__(self, device: int) -> None:
        self._device = device
        cuda.enter(device)
        self._aligned, self._bytewise = _kernels(device)
        _, urgent = cuda.call("cuCtxGetStreamPriorityRange")
        flags = cuda.driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._stream = cuda.call("cuStreamCreateWithPriority", flags, urgent)
        size = _SLOTS * _SLOT_PAGES * 16
        self._pinned = cuda.allocate_pinned(size + 8, device)
        table = (ctypes.c_char * size).from_address(self._pinned)
        self._places = np.frombuffer(memoryview(table), np.int64).reshape(_SLOTS, _SLOT_PAGES, 2)
        self.finished = ctypes.c_int64.from_address(self._pinned + size)
        self.finished.value = self.launched = 0

    def launch(self, sources: Offsets, targets: Offsets, length: int) -> int:
        """Copy between addresses that the GPU can reach. It is done when `finished` reaches the result."""
        cuda.enter(self._device)
        group = min(max(_BLOCK_BYTES // length, 1), _THREADS)
        piece = _BLOCK_BYTES * -(-length // (_BLOCK_BYTES * 65535))  # a grid has at most 65,535 rows
        for first in range(0, len(sources), _SLOT_PAGES):
            if self.launched - self.finished.value >= _SLOTS:
                self.drain()
            pages = min(len(sources) - first, _SLOT_PAGES)
            slot = self.launched % _SLOTS
            places = self._places[slot, :pages]
            places[:, 0] = sources[first : first + pages]
            places[:, 1] = targets[first : first + pages]
            ragged = (int(np.bitwise_or.reduce(places, axis=None)) | length) % 16
            kernel = self._bytewise if ragged else self._aligned
            grid = (-(-pages // group), -(-length // piece), 1)
            values = (self._pinned + slot * _SLOT_PAGES * 16, pages, group, length, piece)
            arguments = (values, _ARGUMENT_TYPES)
            cuda.call("cuLaunchKernel", kernel, *grid, _THREADS, 1, 1, 0, self._stream, arguments, 0)
            # By default this write is fenced: the kernel's stores are visible before it is.
            cuda.call(
                "cuStreamWriteValue64", self._stream, ctypes.addressof(self.finished), self.launched + 1, 0
            )
            self.launched += 1
        return self.launched

    def drain(self) -> None:
        cuda.enter(self._device)
        cuda.call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        self.drain()
        cuda.call("cuStreamDestroy", self._stream)
        cuda.free_pinned(self._pinned, self._device)
