"""Where tensors come from: a checkpoint's files, or a seeded generator."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.core.errors import StartupError
from kvbaton.models.checkpoint import PICKLE, Folder

INDEX = "model.safetensors.index.json"
SCALES = "_scale_inv"
"""After the name of an FP8 matrix, the name of its scales."""


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], fp8: bool) -> Tensor:
        """A contiguous copy of a part of a tensor, on the device and in the dtype that it is stored in."""


class Files:
    def __init__(self, checkpoint: Folder, device: torch.device) -> None:
        self._folder = checkpoint.folder
        self._device = device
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
                shard = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                problem = f"cut short or damaged ({error})" if path.exists() else "missing"
                raise StartupError(f"the shard {path} is {problem}; download it again") from error
            self._shards.update(dict.fromkeys(shard.keys(), shard))

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], fp8: bool) -> Tensor:
        if name not in self:
            raise StartupError(f"the tensor {name} is missing from the checkpoint in {self._folder}")
        stored = self._shards[name].get_slice(name)
        _check_shape(name, stored.get_shape(), shape)
        dtype = stored.get_dtype()
        if fp8 and dtype != "F8_E4M3":
            raise StartupError(f"the tensor {name} has scales, but is {dtype} and not FP8")
        if not fp8 and dtype not in ("F16", "BF16", "F32", "F64") and name.endswith(("weight", "bias")):
            raise StartupError(
                f"the tensor {name} is quantized ({dtype}); kvbaton supports only FP8 projections, "
                f"with {name}{SCALES} and a quantization_config"
            )
        # A copy: the original maps a file, which could change under a running node.
        return stored[part].to(self._device, copy=True, memory_format=torch.contiguous_format)


class Pickle:
    """How EAGLE's authors publish their heads. Only tensors are unpickled, never code."""

    def __init__(self, checkpoint: Folder, device: torch.device) -> None:
        self._path = checkpoint.folder / PICKLE
        self._device = device
        try:
            stored = torch.load(self._path, "cpu", weights_only=True)
            self._tensors = {name: each for name, each in stored.items() if isinstance(each, Tensor)}
        except Exception as error:  # torch raises many unrelated kinds
            raise StartupError(f"{self._path} is damaged, or holds more than tensors") from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], fp8: bool) -> Tensor:
        if name not in self:
            raise StartupError(f"the tensor {name} is missing from {self._path}")
        stored = self._tensors[name].detach()
        _check_shape(name, stored.shape, shape)
        return stored[part].to(self._device, copy=True, memory_format=torch.contiguous_format)


class Dummies:
    """The same in every process on one kind of device, however the model is split."""

    FP8_SPREAD = 32.0

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return name.endswith(SCALES)

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], fp8: bool) -> Tensor:
        if name == "d2t":  # A draft head's vocabulary: the target's first tokens.
            return torch.zeros(shape, dtype=torch.int64, device=self._generator.device)
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        spread = self.FP8_SPREAD if fp8 else 0.02
        if name.endswith(SCALES):
            mean, spread = spread / self.FP8_SPREAD, 0.1 * spread / self.FP8_SPREAD
        self._generator.manual_seed(xxhash.xxh3_64_intdigest(name.encode()))
        whole = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        piece = whole.normal_(mean, spread, generator=self._generator)[part]
        dtype = torch.float8_e4m3fn if fp8 else self._dtype
        return piece.to(dtype, copy=piece.shape != shape, memory_format=torch.contiguous_format)


def open_source(folder: Folder, dtype: torch.dtype, device: torch.device, dummy: bool) -> Source:
    if dummy:
        return Dummies(dtype, device)
    return Pickle(folder, device) if folder.pickled else Files(folder, device)


def _check_shape(name: str, found: Sequence[int], shape: tuple[int, ...]) -> None:
    if tuple(found) != shape:
        raise StartupError(f"the tensor {name} has shape {tuple(found)}, but config.json implies {shape}")
