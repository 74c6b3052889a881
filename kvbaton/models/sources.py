"""Where tensors come from: a checkpoint's files, or a seeded generator."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.core.errors import StartupError
from kvbaton.models.checkpoint import PICKLE, Folder

INDEX = "model.safetensors.index.json"
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
DTYPES = FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "I32": torch.int32, "U8": torch.uint8}


class Source(Protocol):
    is_random: bool
    """Then it makes any tensor that is asked for, though it contains none."""

    @property
    def device(self) -> torch.device: ...

    def __contains__(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...] | None: ...

    def read(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], dtype: torch.dtype | None
    ) -> Tensor:
        """A contiguous copy of a part of a tensor, on the device and in the dtype that it is stored in.
        That must be `dtype`, or without one, a float of 16 bits or more."""


class Files:
    is_random = False

    def __init__(self, checkpoint: Folder, device: torch.device) -> None:
        self._folder = checkpoint.folder
        self.device = device
        self._shards: dict[str, Any] = {}
        names = {"model.safetensors"}
        if not (self._folder / "model.safetensors").exists():
            names = set(checkpoint.read_json(INDEX).get("weight_map", {}).values())
        if not names:
            raise StartupError(
                f"{self._folder} has neither model.safetensors nor {INDEX}; "
                "download the weights, or pass --load-format dummy for random ones"
            )
        for path in [self._folder / name for name in sorted(names)]:
            try:
                shard = self._open(path)
            except (OSError, SafetensorError) as error:
                problem = f"cut short or damaged ({error})" if path.exists() else "missing"
                raise StartupError(f"the shard {path} is {problem}; download it again") from error
            self._shards.update(dict.fromkeys(shard.keys(), shard))

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._shards[name].get_slice(name).get_shape()) if name in self else None

    def read(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], dtype: torch.dtype | None
    ) -> Tensor:
        if name not in self:
            raise StartupError(f"the tensor {name} is missing from the checkpoint in {self._folder}")
        stored = self._shards[name].get_slice(name)
        _check_shape(name, stored.get_shape(), shape)
        found = stored.get_dtype()
        if dtype and DTYPES.get(found) != dtype:
            raise StartupError(f"the tensor {name} is {found}, but its quantization_config implies {dtype}")
        if not dtype and found not in FLOATS and name != "d2t":
            raise StartupError(
                f"the tensor {name} is quantized ({found}), but lacks the scales of a quantization_config "
                "that kvbaton supports"
            )
        return self._copy(name, stored, part)

    def _open(self, path: Path) -> Any:
        return safe_open(path, "pt")

    def _copy(self, name: str, stored: Any, part: tuple[slice, ...]) -> Tensor:
        """The original maps a file, which could change under a running node."""
        return stored[part or ...].to(self.device, copy=True, memory_format=torch.contiguous_format)


class LiveFiles(Files):
    """Into host memory, for a node that is serving. A trainer may overwrite a file meanwhile, and reading a
    map of it would then end the process. safetensors' own unmapped reads would hold the GIL."""

    def __init__(self, checkpoint: Folder) -> None:
        self._starts: dict[str, tuple[Path, int]] = {}
        self._versions: dict[Path, tuple[int, ...]] = {}
        super().__init__(checkpoint, torch.device("cpu"))

    def _open(self, path: Path) -> Any:
        self._versions[path] = _version(path)
        shard = super()._open(path)
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in shard.keys():  # noqa: SIM118
                self._starts[name] = path, file.tell() + header[name]["data_offsets"][0]
        return shard

    def _copy(self, name: str, stored: Any, part: tuple[slice, ...]) -> Tensor:
        path, start = self._starts[name]
        if not (dtype := DTYPES.get(stored.get_dtype())):
            raise StartupError(f"the tensor {name} is {stored.get_dtype()}, which kvbaton does not read")
        num_rows, *row_shape = stored.get_shape() or [1]
        rows = range(num_rows)[part[0] if part else slice(None)]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        data = np.fromfile(path, np.uint8, len(rows) * row_bytes, offset=start + rows.start * row_bytes)
        if _version(path) != self._versions[path]:
            raise StartupError(f"{path} changed while it was read; write each checkpoint to a new folder")
        whole_rows = torch.from_numpy(data).view(dtype).view(len(rows), *row_shape)
        return whole_rows[:, *part[1:]].contiguous()


class Pickle:
    """How EAGLE's authors publish their heads. Only tensors are unpickled, never code."""

    is_random = False

    def __init__(self, checkpoint: Folder, device: torch.device) -> None:
        self._path = checkpoint.folder / PICKLE
        self.device = device
        try:
            stored = torch.load(self._path, "cpu", weights_only=True)
            self._tensors = {name: each for name, each in stored.items() if isinstance(each, Tensor)}
        except Exception as error:  # torch raises many unrelated kinds
            raise StartupError(f"{self._path} is damaged, or holds more than tensors") from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._tensors[name].shape) if name in self else None

    def read(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], dtype: torch.dtype | None
    ) -> Tensor:
        if name not in self:
            raise StartupError(f"the tensor {name} is missing from {self._path}")
        stored = self._tensors[name].detach()
        _check_shape(name, stored.shape, shape)
        return stored[part].to(self.device, copy=True, memory_format=torch.contiguous_format)


class Dummies:
    """The same in every process on one kind of device, however the model is split."""

    FP8_SPREAD = 32.0
    is_random = True

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self.device = device
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return False

    def shape_of(self, name: str) -> None:
        return None

    def read(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], dtype: torch.dtype | None
    ) -> Tensor:
        if name == "d2t":  # A draft head's vocabulary: the target's first tokens.
            return torch.zeros(shape, dtype=torch.int64, device=self.device)
        seed = xxhash.xxh3_64_intdigest(name.encode())
        if ".experts." in name and len(shape) > 2:  # They are read one at a time.
            seed, shape, part = seed ^ part[0].start, (1, *shape[1:]), (slice(None), *part[1:])
        self._generator.manual_seed(seed)
        piece = self._draw(name, shape, dtype)[part]
        return piece.to(
            dtype or self._dtype, copy=piece.shape != shape, memory_format=torch.contiguous_format
        )

    def _draw(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        if dtype and not dtype.is_floating_point:
            # MXFP4's exponents, or else codes.
            low, high = (
                (118, 121) if name.endswith("_scales") else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            )
            return torch.randint(low, high, shape, generator=self._generator, dtype=dtype, device=self.device)
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        spread = self.FP8_SPREAD if dtype else 0.02
        if name.endswith(("_scale_inv", "weight_scale", "proj_scale", ".scales")):
            mean, spread = spread / self.FP8_SPREAD, 0.1 * spread / self.FP8_SPREAD
        whole = torch.empty(shape, dtype=self._dtype, device=self.device)
        return whole.normal_(mean, spread, generator=self._generator)


def open_source(folder: Folder, dtype: torch.dtype, device: torch.device, dummy: bool) -> Source:
    if dummy:
        return Dummies(dtype, device)
    return Pickle(folder, device) if folder.pickled else Files(folder, device)


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _check_shape(name: str, found: Sequence[int], shape: tuple[int, ...]) -> None:
    if tuple(found) != shape:
        raise StartupError(f"the tensor {name} has shape {tuple(found)}, but config.json implies {shape}")
