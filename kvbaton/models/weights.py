"""Where a model takes its tensors from: safetensors files, or a seeded generator."""

from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.errors import StartupError
from kvbaton.models.checkpoint import Checkpoint

INDEX = "model.safetensors.index.json"


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...

    @property
    def digest(self) -> str:
        """Of every tensor taken so far."""


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        self._folder, self._dtype, self._device = checkpoint.folder, dtype, device
        self._hash = xxhash.xxh3_128()
        self._shards: dict[str, Any] = {}
        single = (self._folder / "model.safetensors").exists()
        names = (
            ["model.safetensors"] if single else checkpoint.read_json(INDEX).get("weight_map", {}).values()
        )
        if not names:
            raise StartupError(
                f"{self._folder} has neither model.safetensors nor {INDEX}; "
                "download the weights, or pass --load-format dummy for random ones"
            )
        for name in sorted(set(names)):
            try:
                shard = safe_open(self._folder / name, "pt")
            except (OSError, SafetensorError) as error:
                problem = f"cut short or damaged ({error})" if (self._folder / name).exists() else "missing"
                raise StartupError(
                    f"the shard {self._folder / name} is {problem}; download it again"
                ) from error
            self._shards.update(dict.fromkeys(shard.keys(), shard))

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise StartupError(f"the tensor {name} is missing from the checkpoint in {self._folder}")
        tensor = self._shards[name].get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"the tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise StartupError(
                f"the tensor {name} is quantized ({tensor.dtype}), which kvbaton does not support"
            )
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        # A copy: the original maps a file, which could change under a running node.
        return tensor.to(self._device, copy=True).to(self._dtype)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()


class DummyWeights:
    """The same in every process on one kind of device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._hash = xxhash.xxh3_128()

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        tensor.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.02, generator=generator)
        # Generators differ among devices and releases, and that would show here.
        self._hash.update(tensor.flatten()[-64:].view(torch.uint8).cpu().numpy().data)
        return tensor

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()
