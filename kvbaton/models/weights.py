"""Hands a model this rank's pieces of its tensors, and fingerprints them on the way."""

import torch
from torch import Tensor

from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Piece, Shard
from kvbaton.kernels.interface import Matrix
from kvbaton.kernels.shapes import FP8_BLOCK
from kvbaton.models.config import ModelConfig
from kvbaton.models.fingerprint import Fingerprint
from kvbaton.models.sources import SCALES, Dummies, Source

OUTPUTS, INPUTS = 0, 1
"""The axes of a matrix."""
OLD_ROOT = "language_model.model."
ROOTS = ("model.", "model.language_model.", "model.text_model.", OLD_ROOT)


class Weights:
    def __init__(
        self, source: Source, shard: Shard, fp8: bool, dtype: torch.dtype, device: torch.device, root: str
    ) -> None:
        """`root` is what the source's names have in place of `model.`, as when a language model is nested.
        `device` is where the model will run, which need not be where the source puts the tensors."""
        self.shard = shard
        self.dtype = dtype
        self.fingerprint = Fingerprint(source.device)
        self.is_random = isinstance(source, Dummies)
        self._source = source
        self._fp8 = fp8
        self._on_cpu = device.type == "cpu"
        self._root = root

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._source

    def take(
        self, name: str, *shape: int, piece: Piece | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """All of a tensor, or a piece of its first axis."""
        return self._read(name, shape, piece or self.shard.whole, 0).to(dtype or self.dtype)

    def gain(self, name: str, size: int, config: ModelConfig) -> Tensor:
        """Of a norm. One that is stored less its offset stays in float32, where adding that loses nothing."""
        if not config.norm_offset:
            return self.take(name, size)
        return self.take(name, size, dtype=torch.float32) + config.norm_offset

    def take_stacked(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        """A part of a tensor whose first axis is the experts. No other rank takes that part."""
        slices = tuple(slice(each.start, each.stop) for each in part)
        tensor = self._source.read(self._stored(name), shape, slices, False)
        row, column = [*(each.start for each in part[1:]), 0][:2]
        for expert, own in zip(part[0], () if tensor.is_meta else tensor, strict=False):
            self.fingerprint.add(f"{name}.{expert}", own, row, column)
        return tensor.to(self.dtype)

    def kv_scales(self, prefix: str) -> Tensor | None:
        """What an attention layer's FP8 keys and values are multiplied by, if the checkpoint says."""
        return None

    def matrix(self, name: str, outputs: int, inputs: int, piece: Piece, axis: int) -> Matrix:
        """A projection, which the checkpoint may hold in FP8."""
        if not (self._fp8 and name + SCALES in self):
            return Matrix(self._read(name, (outputs, inputs), piece, axis).to(self.dtype))
        values = self._read(name, (outputs, inputs), piece, axis, fp8=True)
        blocks = (-(-outputs // FP8_BLOCK), -(-inputs // FP8_BLOCK))
        matrix = Matrix(values, self._read(name + SCALES, blocks, piece, axis).float())
        if self._on_cpu:
            return Matrix(dequantize(matrix, self.dtype))
        if inputs % FP8_BLOCK:
            raise StartupError(
                f"the FP8 tensor {name} has {inputs} inputs, and a GPU needs a multiple of {FP8_BLOCK}; "
                "use an unquantized checkpoint, or --device cpu"
            )
        return matrix

    def _read(self, name: str, shape: tuple[int, ...], piece: Piece, axis: int, fp8: bool = False) -> Tensor:
        held = piece_slice(piece, shape[axis])
        part = (slice(None), held) if axis == INPUTS else (held,)
        tensor = self._source.read(self._stored(name), shape, part, fp8)
        if piece.first_copy and not tensor.is_meta:
            row, column = (0, held.start) if axis == INPUTS else (held.start, 0)
            self.fingerprint.add(name, tensor, row, column)
        return tensor

    def _stored(self, name: str) -> str:
        if name.startswith("lm_head.") and self._root == OLD_ROOT:
            return f"language_model.{name}"
        return name.replace("model.", self._root, 1) if name.startswith("model.") else name


def find_root(source: Source) -> str:
    """Where a checkpoint has its language model."""
    return next((root for root in ROOTS if f"{root}norm.weight" in source), ROOTS[0])


def piece_slice(piece: Piece, size: int) -> slice:
    return slice(piece.of(size).start, piece.of(size).stop)


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if matrix.scales is None:
        return matrix.values
    outputs, inputs = matrix.values.shape[-2:]
    scales = matrix.scales.repeat_interleave(FP8_BLOCK, -2).repeat_interleave(FP8_BLOCK, -1)
    return (matrix.values.float() * scales[..., :outputs, :inputs]).to(dtype)


def join(matrices: list[Matrix], dtype: torch.dtype) -> Matrix:
    """One under another. They stay in FP8 if all of them are, and their blocks still line up."""
    if len(matrices) == 1:
        return matrices[0]
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    if len(scales) < len(matrices) or any(matrix.values.shape[0] % FP8_BLOCK for matrix in matrices[:-1]):
        return Matrix(torch.cat([dequantize(matrix, dtype) for matrix in matrices]))
    return Matrix(torch.cat([matrix.values for matrix in matrices]), torch.cat(scales))
