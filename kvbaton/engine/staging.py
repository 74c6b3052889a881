"""New weights in host memory, checked against the tensors that they will overwrite.

CUDA graphs hold the addresses of a model's tensors, so new weights are copied into those.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.core.errors import StartupError

PIECE_BYTES = 8 << 20
"""No kernel can be launched while memory is being pinned, so that is done in pieces of about this size."""
Staged = dict[str, list[Tensor]]
"""By name, a tensor's rows in pieces."""


@dataclass(frozen=True)
class _Place:
    shape: tuple[int, ...]
    dtype: torch.dtype
    base: str
    """The tensor that owns its memory, as the embedding does a tied head's. Usually it is itself."""
    strides: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} of shape {self.shape}"


class TensorLayout:
    """Where a rank's tensors lie, as they were loaded. It holds none of them."""

    def __init__(self, parts: dict[str, object]) -> None:
        self._places = _places(parts)

    def stage(self, parts: dict[str, object]) -> Staged:
        """By name, those of the new tensors that must be copied. Raises if they do not fit."""
        found = _places(parts)
        for name in dict.fromkeys([*self._places, *found]):
            ours, theirs = (str(each.get(name, "missing")) for each in (self._places, found))
            if ours != theirs:
                raise StartupError(
                    f"its {name} is {theirs}, but the served model's is {ours}; quantize both in the same way"
                )
        new = dict(_tensors(parts))
        staged = {}
        for name, place in self._places.items():
            if place.base == name:
                staged[name] = _pieces(new[name])
                if not _is_finite(new[name]):
                    raise StartupError(f"its {name} has values that are not finite as {place}")
            elif not new[name].equal(new[place.base].as_strided(place.shape, place.strides, place.offset)):
                raise StartupError(f"its {name} differs from {place.base}, but the served model ties them")
        return staged


def overwrite(parts: dict[str, object], staged: Staged) -> None:
    """Only queues the copies, on a GPU."""
    live = dict(_tensors(parts))
    for name, pieces in staged.items():
        # Any further rows are the adapters'.
        for rows, new in zip(live[name].split(len(pieces[0])), pieces, strict=False):
            rows[: len(new)].copy_(new, non_blocking=True)


def _pieces(tensor: Tensor) -> list[Tensor]:
    return list(tensor.split(max(1, PIECE_BYTES * len(tensor) // max(1, tensor.nbytes))))


def _places(parts: dict[str, object]) -> dict[str, _Place]:
    owners: dict[int, str] = {}
    places = {}
    for name, tensor in _tensors(parts):
        storage = tensor.untyped_storage()
        if tensor.nbytes == storage.nbytes() > 0:
            owners.setdefault(storage.data_ptr(), name)
        base = owners.get(storage.data_ptr(), name)
        offset = int(tensor.storage_offset())
        places[name] = _Place(tuple(tensor.shape), tensor.dtype, base, tensor.stride(), offset)
    return places


def _tensors(part: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """All weights that a part of a model holds, however deep. An expert's `load` is a counter."""
    if isinstance(part, Tensor):
        yield name, part
        return
    if isinstance(part, list | tuple):
        members = {str(index): each for index, each in enumerate(part)}
    else:
        members = part if isinstance(part, dict) else getattr(part, "__dict__", {})
    for key, each in members.items():
        if key != "load" and not key.startswith("_"):
            yield from _tensors(each, f"{name}.{key}" if name else key)


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # It has no infinity, and each sign's largest byte is NaN.
        return bool(tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255)
    return all(each.isfinite() for each in tensor.aminmax())
