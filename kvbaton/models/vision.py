"""What a vision-language family must say."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from kvbaton.core.errors import StartupError

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image
    from torch import Tensor

    from kvbaton.models.weights import Weights

MAX_EDGE = 4096
"""No image is scaled to more pixels than a square with this side has."""
ReadJson = Callable[[str], dict[str, Any]]


class SizeLimits(NamedTuple):
    """A processor's `size`. As in transformers, SmolVLM's counts a side's pixels, and Qwen's an image's."""

    shortest_edge: int | None = None
    longest_edge: int | None = None


class ImagePlan(NamedTuple):
    """What the router decides about an image. The two numbers go to the nodes. Its family reads them."""

    edge: int
    tiles: int
    text: str
    """What stands for it in the prompt. An ordinary token must follow the last that takes an embedding."""


class ImageLayout(NamedTuple):
    num_items: int
    item_tokens: int
    columns: int = 0
    """With M-RoPE, the width of the grid that its tokens fill row by row."""


@dataclass(frozen=True)
class Encoder:
    encode: "Callable[[Tensor], Tensor]"
    """From items of one size to [item, level, token, hidden]."""
    tensors: list[Any]
    """All that it reads, in lists within lists, so that they can be replaced."""


class Vision(Protocol):
    """An image becomes items, which the encoder takes each by itself: SmolVLM's tiles, or all of it."""

    text_config: dict[str, Any]
    unread_keys: list[str]
    """Those of `config.json` outside `text_config`, as `config_keys.py` finds them."""
    placeholder: str
    """What the chat template writes for an image."""
    token_id: int
    """Of each position that takes an embedding."""
    num_levels: int
    """A token's embeddings. The first replaces its own, and each other is added after one more layer."""
    low_detail_edge: int
    """The side of a square that is one item, as `"detail": "low"` makes it."""
    token_pixels: int
    """How many pixels make one token."""
    max_item_tokens: int
    activation_bytes: int
    """A bound on what the encoder holds at once, for each token that it makes."""

    def limits(self, chosen: SizeLimits) -> SizeLimits:
        """The operator's choice, checked, with the checkpoint's values in its gaps."""

    def plan(self, width: int, height: int, limits: SizeLimits, *, low_detail: bool) -> ImagePlan: ...

    def layout(self, edge: int, tiles: int) -> ImageLayout | None:
        """None if no plan has those numbers."""

    def cut(self, image: "Image", edge: int, tiles: int) -> "np.ndarray":
        """[item, y, x, RGB] in bytes."""

    def encoder(self, weights: "Weights") -> Encoder: ...


def read_processor(read_json: ReadJson) -> dict[str, Any]:
    """The image processor's settings, where transformers 5 or transformers 4 saves them."""
    return read_json("processor_config.json").get("image_processor") or read_json("preprocessor_config.json")


def require_usual(given: dict[str, Any], usual: dict[str, Any]) -> None:
    for key, value in usual.items():
        if given.get(key, value) != value:
            raise StartupError(f"the checkpoint has {key} = {given[key]!r}; kvbaton supports only {value!r}")
