"""The encoder of Qwen3-VL and Qwen3.5: a ViT over the whole image, with RoPE by row and by column.

With DeepStack, some layers in the middle also give an embedding for each token.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvbaton.core.errors import StartupError
from kvbaton.models.weights import Weights

ROOTS = ("model.visual", "visual")
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN, which builds a plan for each new size of image."""


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def project(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def norm(self, x: Tensor) -> Tensor:
        """Over as many neighbouring numbers as it has gains."""
        size = len(self.weight)
        return functional.layer_norm(x.view(-1, size), (size,), self.weight, self.bias, 1e-6).view(x.shape)


class _Mlp(NamedTuple):
    before: _Affine
    up: _Affine
    down: _Affine

    def __call__(self, x: Tensor, approximate: str) -> Tensor:
        return self.down.project(
            functional.gelu(self.up.project(self.before.norm(x)), approximate=approximate)
        )


class _Block(NamedTuple):
    before: _Affine
    qkv: _Affine
    out: _Affine
    mlp: _Mlp


class QwenVit:
    def __init__(self, weights: Weights, shape: dict[str, int], tapped: list[int], theta: float) -> None:
        """`shape` has the counts of `vision_config`, and `tapped` the layers that DeepStack reads."""
        size, inner = shape["hidden_size"], shape["intermediate_size"]
        self._patch, self._merged = shape["patch_size"], shape["spatial_merge_size"]
        self._num_heads = shape["num_heads"]
        self._theta = theta
        root, square_size = _find_root(weights), size * self._merged**2

        def affine(name: str, *dims: int) -> _Affine:
            name = f"{root}.{name}"
            return _Affine(weights.take(f"{name}.weight", *dims), weights.take(f"{name}.bias", dims[0]))

        def block(name: str) -> _Block:
            up, down = (
                affine(f"{name}.mlp.linear_fc1", inner, size),
                affine(f"{name}.mlp.linear_fc2", size, inner),
            )
            return _Block(
                before=affine(f"{name}.norm1", size),
                qkv=affine(f"{name}.attn.qkv", 3 * size, size),
                out=affine(f"{name}.attn.proj", size, size),
                mlp=_Mlp(affine(f"{name}.norm2", size), up, down),
            )

        def merger(name: str, norm_size: int) -> _Mlp:
            return _Mlp(
                before=affine(f"{name}.norm", norm_size),
                up=affine(f"{name}.linear_fc1", square_size, square_size),
                down=affine(f"{name}.linear_fc2", shape["out_hidden_size"], square_size),
            )

        kernel, bias = affine("patch_embed.proj", size, 3, shape["temporal_patch_size"], *[self._patch] * 2)
        # An image is a video whose frames are all the same, so their kernels add up.
        self.embedding = _Affine(kernel.sum(2).flatten(1), bias)
        self.positions = weights.take(f"{root}.pos_embed.weight", shape["num_position_embeddings"], size)
        self.blocks = [block(f"blocks.{index}") for index in range(shape["depth"])]
        self.merger = merger("merger", size)
        self.deepstack = {
            str(layer): merger(f"deepstack_merger_list.{index}", square_size)
            for index, layer in enumerate(tapped)
        }

    def encode(self, images: Tensor) -> Tensor:
        patch = self._patch
        count, rows, columns = len(images), images.shape[1] // patch, images.shape[2] // patch
        patches = images.view(count, rows, patch, columns, patch, 3).permute(0, 1, 3, 5, 2, 4)
        x = self.embedding.project((patches.flatten(3) / 127.5 - 1).to(self.positions.dtype))
        x += self._positions_of(rows, columns)
        cos, sin = self._cos_sin(rows, columns)
        levels = []
        with sdpa_kernel(BACKENDS):
            for index, block in enumerate(self.blocks):
                x += self._attend(block, x, cos, sin)
                x += block.mlp(x, "tanh")
                if merger := self.deepstack.get(str(index)):
                    levels.append(merger(self._squares(x), "none"))
        return torch.stack([self.merger(self._squares(x), "none"), *levels], 1)

    def _attend(self, block: _Block, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = block.qkv.project(block.before.norm(x)).view(len(x), len(cos), 3, self._num_heads, -1)
        qk = qkv[:, :, :2]
        torch.addcmul(qk * cos, qk.roll(qk.shape[-1] // 2, -1), sin, out=qk)
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        return block.out.project(mixed.transpose(1, 2).reshape(x.shape))

    def _positions_of(self, rows: int, columns: int) -> Tensor:
        """The learned square of embeddings, stretched over the image."""
        side = math.isqrt(len(self.positions))
        learned = self.positions.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = functional.interpolate(learned, (rows, columns), mode="bilinear", align_corners=True)
        return stretched.permute(0, 2, 3, 1)

    def _cos_sin(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """[patch, 1, 1, dim] in float32. Half of the pairs turn by the row, and half by the column."""
        device, num_pairs = self.positions.device, self.positions.shape[1] // self._num_heads // 4
        frequency = 1.0 / self._theta ** (torch.arange(num_pairs, device=device) / num_pairs)
        patch = torch.arange(rows * columns, device=device)[:, None, None, None]
        angles = torch.cat([patch // columns * frequency, patch % columns * frequency], -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def _squares(self, x: Tensor) -> Tensor:
        """From [image, row, column, size] to [image, token, its patches side by side]."""
        count, rows, _, size = x.shape
        merged = self._merged
        squares = x.view(count, rows // merged, merged, -1, merged * size).transpose(2, 3)
        return squares.reshape(count, -1, merged**2 * size)


def _find_root(weights: Weights) -> str:
    for root in ROOTS:
        if weights.is_random or f"{root}.pos_embed.weight" in weights:
            return root
    raise StartupError(
        f"config.json describes a vision encoder, but the checkpoint has no tensors under {ROOTS[0]}; "
        "pass --language-model-only to serve its text alone"
    )
