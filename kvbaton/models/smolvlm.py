"""SmolVLM (Idefics3): a grid of tiles and a thumbnail, each through SigLIP, its patches merged in squares."""

from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image, Resampling

from kvbaton.core.errors import StartupError
from kvbaton.models.config_json import read_count
from kvbaton.models.config_keys import unread_keys, words
from kvbaton.models.registry import INHERITED
from kvbaton.models.scaling import rescale, scale
from kvbaton.models.vision import (
    MAX_EDGE,
    Encoder,
    ImageLayout,
    ImagePlan,
    ReadJson,
    SizeLimits,
    read_processor,
    require_usual,
)

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.models.weights import Weights

AROUND, IMAGE = "<fake_token_around_image>", "<image>"
USUAL = {
    **dict.fromkeys(("do_image_splitting", "do_normalize", "do_rescale", "do_resize"), True),
    "resample": Resampling.LANCZOS,
    "hidden_act": "gelu_pytorch_tanh",
    "num_channels": 3,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
KEYS = words(
    "architectures model_type text_config vision_config image_token_id scale_factor vocab_size eos_token_id"
)
VISION_KEYS = words("""
    model_type dtype hidden_size intermediate_size num_attention_heads num_hidden_layers layer_norm_eps
    patch_size image_size size max_image_size use_base_siglip tie_word_embeddings
""")
UNUSED_TEXT_KEYS = words("perceiver_config pixel_shuffle_factor")
"""The first counts only with `use_resampler`, and `scale_factor` stands for the second."""


class Family:
    """Of a plan's two numbers, `edge` is what the longest side is scaled to, and `tiles` counts the items."""

    placeholder = IMAGE
    num_levels = 1

    def __init__(self, read_json: ReadJson) -> None:
        raw, processor = read_json("config.json"), read_processor(read_json)
        self._raw = raw.get("vision_config") or {}
        require_usual(processor | self._raw, USUAL)
        inherited = {key: raw.get(key) for key in INHERITED}
        text = {
            key: value for key, value in (raw.get("text_config") or {}).items() if key not in UNUSED_TEXT_KEYS
        }
        self.text_config = text | inherited | {"architectures": None}
        self.unread_keys = unread_keys(raw, {*KEYS, *INHERITED})
        self.unread_keys += unread_keys(self._raw, {*VISION_KEYS, *USUAL}, prefix="vision_config.")
        self.token_id = read_count(raw, "image_token_id")
        self._merged = read_count(raw, "scale_factor", 2)
        self._patch = read_count(self._raw, "patch_size")
        self._size = read_count(self._raw, "hidden_size", 1152)
        self._inner = read_count(self._raw, "intermediate_size", 3072)
        self._tile = self.low_detail_edge = read_count(self._raw, "image_size")
        self._edge = read_count(processor.get("size") or {}, "longest_edge", 4 * self._tile)
        self.token_pixels = (self._patch * self._merged) ** 2
        self.max_item_tokens = (self._tile // self._patch // self._merged) ** 2
        self.activation_bytes = 2 * self._merged**2 * (2 * self._inner + 6 * self._size)

    def limits(self, chosen: SizeLimits) -> SizeLimits:
        if chosen.shortest_edge or (chosen.longest_edge or 0) > MAX_EDGE:
            raise StartupError(
                f"this model takes only size.longest_edge, a side of up to {MAX_EDGE:,} pixels"
            )
        return SizeLimits(longest_edge=chosen.longest_edge or self._edge)

    def plan(self, width: int, height: int, limits: SizeLimits, *, low_detail: bool) -> ImagePlan:
        edge = self._tile if low_detail else limits.longest_edge
        assert edge
        columns, rows = (side // self._tile for side in self._sizes(width, height, edge)[1])
        tile = IMAGE * self.max_item_tokens
        thumbnail = f"{AROUND}<global-img>{tile}{AROUND}"
        if columns == rows == 1:
            return ImagePlan(edge, tiles=1, text=thumbnail)
        lines = (
            "".join(f"{AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        return ImagePlan(edge, tiles=columns * rows + 1, text="\n".join([*lines, "", thumbnail]))

    def layout(self, edge: int, tiles: int) -> ImageLayout | None:
        return ImageLayout(tiles, self.max_item_tokens) if tiles > 0 and 0 < edge <= MAX_EDGE else None

    def cut(self, image: Image, edge: int, tiles: int) -> np.ndarray:
        tile = self._tile
        to_edge, to_tiles = self._sizes(*image.size, edge)
        pixels = rescale(scale(image, to_edge, Resampling.LANCZOS), to_tiles, Resampling.LANCZOS)
        rows, columns = (side // tile for side in pixels.shape[:2])
        if rows == columns == 1:
            return pixels[None]
        items = np.empty((rows * columns + 1, tile, tile, 3), np.uint8)
        grid = items[:-1].reshape(rows, columns, tile, tile, 3)
        grid[:] = pixels.reshape(rows, tile, columns, tile, 3).swapaxes(1, 2)
        items[-1] = rescale(pixels, (tile, tile), Resampling.LANCZOS)
        return items

    def _sizes(self, width: int, height: int, edge: int) -> list[tuple[int, int]]:
        """Scaled to `edge`, and then stretched to whole tiles, rounding as the model's processor does."""

        def shorter(longer: int) -> int:
            return int(longer / (width / height) if width >= height else longer * (width / height))

        def whole(side: int) -> int:
            return max(1, -(-side // self._tile)) * self._tile

        even = max(1, shorter(edge) + shorter(edge) % 2)
        width, height = (edge, even) if width >= height else (even, edge)
        longer = whole(max(width, height))
        other = whole(shorter(longer))
        return [(width, height), (longer, other) if width >= height else (other, longer)]

    def encoder(self, weights: "Weights") -> Encoder:
        import torch
        from torch.nn import functional

        raw, patch, merged = self._raw, self._patch, self._merged
        side, size, inner = self._tile // patch, self._size, self._inner
        num_heads = read_count(raw, "num_attention_heads", 16)

        def affine(name: str, *shape: int) -> list["Tensor"]:
            name = f"model.vision_model.{name}"
            return [weights.take(f"{name}.weight", *shape), weights.take(f"{name}.bias", shape[0])]

        def layer(name: str) -> list[list["Tensor"]]:
            qkv = [affine(f"{name}.self_attn.{each}_proj", size, size) for each in "qkv"]
            return [
                affine(f"{name}.layer_norm1", size),
                [torch.cat(each) for each in zip(*qkv, strict=True)],
                affine(f"{name}.self_attn.out_proj", size, size),
                affine(f"{name}.layer_norm2", size),
                affine(f"{name}.mlp.fc1", inner, size),
                affine(f"{name}.mlp.fc2", size, inner),
            ]

        kernel, offset = affine("embeddings.patch_embedding", size, 3, patch, patch)
        positions = weights.take("model.vision_model.embeddings.position_embedding.weight", side**2, size)
        num_layers = read_count(raw, "num_hidden_layers", 12)
        layers = [layer(f"encoder.layers.{index}") for index in range(num_layers)]
        last_norm = affine("post_layernorm", size)
        shape = (read_count(self.text_config, "hidden_size"), size * merged**2)
        connector = weights.take("model.connector.modality_projection.proj.weight", *shape)

        def norm(x: "Tensor", scale: "Tensor", shift: "Tensor") -> "Tensor":
            return functional.layer_norm(x, (size,), scale, shift, raw.get("layer_norm_eps", 1e-6))

        def encode(tiles: "Tensor") -> "Tensor":
            patches = tiles.view(-1, side, patch, side, patch, 3).permute(0, 1, 3, 5, 2, 4)
            pixels = (patches.reshape(len(tiles), side**2, -1) / 127.5 - 1).to(kernel.dtype)
            x = functional.linear(pixels, kernel.flatten(1), offset) + positions
            for first_norm, qkv, output, second_norm, up, down in layers:
                by_head = functional.linear(norm(x, *first_norm), *qkv).unflatten(2, (3, num_heads, -1))
                mixed = functional.scaled_dot_product_attention(*by_head.permute(2, 0, 3, 1, 4))
                x += functional.linear(mixed.transpose(1, 2).flatten(2), *output)
                hidden = functional.gelu(functional.linear(norm(x, *second_norm), *up), approximate="tanh")
                x += functional.linear(hidden, *down)
            squares = norm(x, *last_norm).view(len(x), side // merged, merged, side // merged, merged * size)
            tokens = squares.transpose(2, 3).reshape(len(x), 1, self.max_item_tokens, -1)
            return functional.linear(tokens, connector)

        return Encoder(encode, [kernel, offset, positions, layers, last_norm, connector])
