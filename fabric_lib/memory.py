"""Memory that another process can map, and the counter through which a forward pass reports its layers."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Callable
from typing import Any

from fabric_lib import cuda
from fabric_lib.errors import FabricError


class Memory:
    """`size` bytes at `address`, on GPU `device` or, if that is None, on the host. Made by `allocate`."""

    def __init__(self, fd: int, size: int, device: int | None, address: int = 0, extent: int = 0) -> None:
        self.size = size
        self.device = device
        self.address = address
        self.fd = fd
        self.extent = extent
        """With `fd`, what `attach` needs in another process."""
        self._view: memoryview | None = None
        if device is None:
            self._view = memoryview(mmap.mmap(fd, size))
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._view))

    @property
    def buffer(self) -> memoryview:
        if self._view is None:
            raise FabricError("only host memory that is still open has a buffer")
        return self._view

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device is None:
            raise AttributeError("host memory has no CUDA array interface: use its buffer")
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}

    def close(self) -> None:
        """Close the fabrics that it is registered with first. GPU tensors over it become invalid."""
        if self.fd < 0:
            return
        os.close(self.fd)
        self.fd = -1
        self._view = None  # The host mapping goes with the last array that looks into it.
        if self.device is not None:
            cuda.unmap(self.address, self.extent, self.device)


def allocate(size: int, device: int | None) -> Memory:
    """Host memory starts as zeros and costs nothing until it is touched. GPU memory starts undefined."""
    if size <= 0:
        raise FabricError(f"cannot allocate {size} bytes")
    try:
        if device is not None:
            fd, address, extent = cuda.create(size, device)
            os.set_inheritable(fd, False)
            return Memory(fd, size, device, address, extent)
        fd = os.memfd_create("fabric_lib", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(fd, size)
            # A file that shrank would kill with SIGBUS whoever has mapped it.
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            return Memory(fd, size, None)
        except OSError:
            os.close(fd)
            raise
    except (OSError, OverflowError, FabricError) as error:
        place = "the host" if device is None else f"GPU {device}"
        raise FabricError(f"cannot allocate {size:,} bytes on {place}: {error}") from error


def attach(fd: int, size: int, extent: int, device: int | None) -> Memory:
    """Map another process's memory. The result owns `fd`."""
    try:
        if device is None:
            return Memory(fd, size, None)
        return Memory(fd, size, device, cuda.map_file(fd, extent, device), extent)
    except (OSError, ValueError, FabricError) as error:
        os.close(fd)
        raise FabricError(f"cannot map the peer's memory: {error}") from error


class LayerCounter:
    """An int64 in host memory that starts at 0. With a `device`, kernels can add to it at `address`."""

    def __init__(self, device: int | None) -> None:
        self.device = device
        if device is None:
            self._cell = ctypes.c_int64()
        else:
            # Never freed: a captured graph may hold the address for as long as the process lives.
            self._cell = ctypes.c_int64.from_address(cuda.allocate_pinned(8, device))
            self._cell.value = 0
        self.address = ctypes.addressof(self._cell)
        self._wake: Callable[[], None] | None = None

    @property
    def value(self) -> int:
        return self._cell.value

    def bump(self) -> None:
        """Add one from the CPU, and wake the fabric that watches. One thread bumps."""
        self._cell.value += 1
        if self._wake is not None:
            self._wake()
