"""Hands a model this rank's pieces of its tensors, and fingerprints them on the way."""

import torch
from torch import Tensor

from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Piece, Shard
from kvbaton.kernels.interface import Matrix
from kvbaton.kernels.shapes import FP8_BLOCK
from kvbaton.models.config import ModelConfig
from kvbaton.models.fingerprint import Fingerprint
from kvbaton.models.quant.coded import Coded
from kvbaton.models.quant.joining import join
from kvbaton.models.quant.registry import FORMATS
from kvbaton.models.quant.scheme import Quantization
from kvbaton.models.quant.stored import StoredMatrix
from kvbaton.models.sources import Source

OUTPUTS, INPUTS = 0, 1
"""The axes of a matrix."""
OLD_ROOT = "language_model.model."
ROOTS = ("model.", "model.language_model.", "model.text_model.", OLD_ROOT)
SENSITIVE = ("in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight")
"""DeltaNet's gates, which quantizers leave alone."""
KV_SCALES = (("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale", "kv_scale"))
"""As compressed-tensors, ModelOpt and the first AutoFP8 name them."""


class Weights:
    def __init__(
        self,
        source: Source,
        shard: Shard,
        quantization: Quantization | None,
        dtype: torch.dtype,
        device: torch.device,
        root: str,
    ) -> None:
        """`root` is what the source's names have in place of `model.`, as when a language model is nested.
        `device` is where the model will run, which need not be where the source puts the tensors."""
        self.shard = shard
        self.dtype = dtype
        self.fingerprint = Fingerprint(source.device)
        self.is_random = source.is_random
        self._source = source
        self._quantization = quantization
        self._on_cpu = device.type == "cpu"
        self._root = root

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._source

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._source.shape_of(self._stored(name))

    def take(
        self, name: str, *shape: int, piece: Piece | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """All of a tensor, or a piece of its first axis. If it is quantized, it is widened."""
        piece, dtype = piece or self.shard.whole, dtype or self.dtype
        if len(shape) == 2:
            matrix = self.find(name, *shape, piece, OUTPUTS)
            if self._scales_of(matrix):
                return self.read(matrix).widened(dtype).contiguous()
        held = piece_slice(piece, shape[0])
        tensor = self._source.read(self._stored(name), shape, (held,), None)
        if piece.first_copy and not tensor.is_meta:
            self.fingerprint.add(name, tensor, held.start, 0)
        return tensor.to(dtype)

    def gain(self, name: str, size: int, config: ModelConfig) -> Tensor:
        """Of a norm. One that is stored less its offset stays in float32, where adding that loses nothing."""
        if not config.norm_offset:
            return self.take(name, size)
        return self.take(name, size, dtype=torch.float32) + config.norm_offset

    def kv_scales(self, prefix: str) -> Tensor | None:
        """What an attention layer's FP8 keys and values are multiplied by, if the checkpoint says. Of scales
        for each head, the largest serves all."""
        for names in KV_SCALES:
            if f"{prefix}.{names[0]}" in self:
                scales = torch.stack([self._largest(f"{prefix}.{name}") for name in names])
                if not (scales.isfinite() & (scales > 0)).all():
                    raise StartupError(
                        f"the KV scales of {prefix} are {scales.tolist()}, and must be positive"
                    )
                return scales
        return None

    def matrix(self, name: str, outputs: int, inputs: int, piece: Piece, axis: int) -> Matrix:
        return self.join([self.read(self.find(name, outputs, inputs, piece, axis))])

    def find(self, name: str, outputs: int, inputs: int, piece: Piece, axis: int) -> StoredMatrix:
        """A piece of a matrix, along one of its axes. Nothing is read yet."""
        return StoredMatrix(
            source=self._source,
            fingerprint=self.fingerprint if piece.first_copy else None,
            name=name,
            stored_name=self._stored(name),
            shape=(outputs, inputs),
            part=(range(outputs), piece.of(inputs)) if axis == INPUTS else (piece.of(outputs), range(inputs)),
        )

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        """Where the tensors cannot say, it is as in published checkpoints."""
        if not (scheme := self._quantization) or scheme.kind == "plain":
            return False
        if not (self.is_random or scheme.at_load):
            return bool(self._scales_of(matrix))
        if scheme.kind == "mxfp4":
            return bool(matrix.num_stacked)
        return not matrix.name.endswith(SENSITIVE) and not (
            scheme.at_load and matrix.shape[INPUTS] % FP8_BLOCK
        )

    def read(self, matrix: StoredMatrix) -> Coded:
        if not (self._quantization and self.is_quantized(matrix)):
            return matrix.plain()
        if self._quantization.at_load:
            return matrix.plain().in_fp8()
        format_ = FORMATS[self._quantization.method]
        return format_.read(matrix, self._quantization, self._scales_of(matrix) or format_.SCALES[0])

    def join(self, parts: list[Coded], num_stacked: int = 0) -> Matrix:
        return join(parts, self.dtype, self._on_cpu, num_stacked)

    def _scales_of(self, matrix: StoredMatrix) -> str | None:
        if not self._quantization or self._quantization.at_load:
            return None
        return next(filter(matrix.has, FORMATS[self._quantization.method].SCALES), None)

    def _largest(self, name: str) -> Tensor:
        count = torch.Size(self.shape_of(name) or ()).numel()
        return self.find(name, count, 1, self.shard.whole, OUTPUTS).table("").float().max()

    def _stored(self, name: str) -> str:
        if name.startswith("lm_head.") and self._root == OLD_ROOT:
            return f"language_model.{name}"
        return name.replace("model.", self._root, 1) if name.startswith("model.") else name


def find_root(source: Source) -> str:
    """Where a checkpoint has its language model."""
    return next((root for root in ROOTS if f"{root}norm.weight" in source), ROOTS[0])


def piece_slice(piece: Piece, size: int) -> slice:
    return slice(piece.of(size).start, piece.of(size).stop)
