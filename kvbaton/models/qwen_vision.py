"""The images of Qwen3-VL and Qwen3.5: each keeps about its own size, and a square of patches is one token.

Of a plan's two numbers, `edge` is the scaled image's width, and `tiles` counts its squares.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image, Resampling

from kvbaton.core.errors import RequestError, StartupError
from kvbaton.models.config_json import read_count
from kvbaton.models.config_keys import unread_keys, words
from kvbaton.models.registry import INHERITED, language_config
from kvbaton.models.scaling import scale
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
    from kvbaton.models.weights import Weights

MAX_PIXELS = MAX_EDGE**2
MAX_ASPECT_RATIO = 200
USUAL = {
    **dict.fromkeys(("do_normalize", "do_rescale", "do_resize"), True),
    "resample": Resampling.BICUBIC,
    "rescale_factor": 1 / 255,
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
KEYS = words("""
    architectures model_type text_config vision_config eos_token_id image_token_id
    video_token_id vision_start_token_id vision_end_token_id
""")
SHAPE = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
"""The counts in `vision_config`, with their defaults."""
VISION_KEYS = words("model_type dtype torch_dtype deepstack_visual_indexes rope_parameters")


class Family:
    placeholder = "<|image_pad|>"
    low_detail_edge = 512

    def __init__(self, read_json: ReadJson) -> None:
        raw, processor = read_json("config.json"), read_processor(read_json)
        vision, is_vl = raw["vision_config"], raw["model_type"].startswith("qwen3_vl")
        self._shape = shape = {key: read_count(vision, key, default) for key, default in SHAPE.items()}
        patching = {"patch_size": shape["patch_size"], "merge_size": shape["spatial_merge_size"]}
        require_usual(
            vision | processor, USUAL | patching | ({} if is_vl else {"deepstack_visual_indexes": []})
        )
        self._tapped = vision.get("deepstack_visual_indexes", [8, 16, 24] if is_vl else [])
        self._theta = float((vision.get("rope_parameters") or {}).get("rope_theta", 10_000))
        self._square = shape["patch_size"] * shape["spatial_merge_size"]
        size = processor.get("size") or {}
        least = read_count(processor, "min_pixels", size.get("shortest_edge") or 256**2)
        most = read_count(processor, "max_pixels", size.get("longest_edge") or MAX_PIXELS)
        self._limits = least, min(most, MAX_PIXELS)

        self.text_config = _with_mrope(language_config(raw), [24, 20, 20] if is_vl else [11, 11, 10])
        hidden_size = read_count(self.text_config, "hidden_size")
        require_usual(shape, {"out_hidden_size": hidden_size})
        self.unread_keys = unread_keys(raw, {*KEYS, *INHERITED})
        self.unread_keys += unread_keys(vision, {*VISION_KEYS, *SHAPE, *USUAL}, prefix="vision_config.")
        self.token_id = read_count(raw, "image_token_id", 151655 if is_vl else 248056)
        self.num_levels = 1 + sum(layer < shape["depth"] for layer in self._tapped)
        self.token_pixels = self._square**2
        self.max_item_tokens = MAX_PIXELS // self.token_pixels
        of_patch = 2 * shape["intermediate_size"] + 6 * shape["hidden_size"]
        self.activation_bytes = 2 * (
            shape["spatial_merge_size"] ** 2 * of_patch + self.num_levels * hidden_size
        )

    def limits(self, chosen: SizeLimits) -> SizeLimits:
        most = chosen.longest_edge or self._limits[1]
        least = chosen.shortest_edge or min(self._limits[0], most)
        if not self.token_pixels <= most <= MAX_PIXELS:
            raise StartupError(
                f"this model's longest_edge counts an image's pixels, from {self.token_pixels:,} to "
                f"{MAX_PIXELS:,}, and cannot be {most:,}"
            )
        # Scaling up rounds up, and must still end within what nodes take.
        if least > (highest := min(most, MAX_PIXELS // 2)):
            raise StartupError(f"shortest_edge is {least:,} pixels, and can be at most {highest:,}")
        return SizeLimits(least, most)

    def plan(self, width: int, height: int, limits: SizeLimits, *, low_detail: bool) -> ImagePlan:
        """It rounds as the model's processor does."""
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise RequestError(
                f"an image of {width} x {height} pixels is over {MAX_ASPECT_RATIO} times as long as it is "
                "wide, which this model does not take; crop or pad it"
            )
        least, most = limits
        assert least and most
        if low_detail:
            least, most = min(least, self.low_detail_edge**2), min(most, self.low_detail_edge**2)
        square, sides = self._square, (width, height)
        columns, rows = (round(side / square) for side in sides)
        if columns * rows * self.token_pixels > most:
            shrink = math.sqrt(width * height / most)
            columns, rows = (max(1, math.floor(side / shrink / square)) for side in sides)
        elif columns * rows * self.token_pixels < least:
            grow = math.sqrt(least / (width * height))
            columns, rows = (math.ceil(side * grow / square) for side in sides)
        return ImagePlan(
            edge=columns * square, tiles=columns * rows, text=self.placeholder * (columns * rows)
        )

    def layout(self, edge: int, tiles: int) -> ImageLayout | None:
        columns, rest = divmod(edge, self._square)
        if rest or not 0 < columns <= tiles <= self.max_item_tokens or tiles % columns:
            return None
        return ImageLayout(num_items=1, item_tokens=tiles, columns=columns)

    def cut(self, image: Image, edge: int, tiles: int) -> np.ndarray:
        return scale(image, (edge, tiles * self.token_pixels // edge), Resampling.BICUBIC)[None]

    def encoder(self, weights: "Weights") -> Encoder:
        from kvbaton.models.qwen_vit import QwenVit

        vit = QwenVit(weights, self._shape, self._tapped, self._theta)
        return Encoder(vit.encode, [vit])


def _with_mrope(text: dict[str, Any], default_section: list[int]) -> dict[str, Any]:
    name = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = {"mrope_section": default_section} | (text.get(name) or {})
    require_usual(rope, {"mrope_interleaved": True})
    if [type(each) for each in rope["mrope_section"]] != [int] * 3:
        raise StartupError(
            f"config.json: mrope_section must be three integers, not {rope['mrope_section']!r}"
        )
    return text | {name: rope}
