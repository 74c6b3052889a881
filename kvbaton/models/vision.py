"""What a vision-language family must say."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image
    from torch import Tensor

    from kvbaton.models.weights import Weights

MAX_EDGE = 4096


@dataclass(frozen=True)
class Encoder:
    encode: "Callable[[Tensor], Tensor]"
    """From tiles to [tile, token, hidden]."""
    tensors: list[Any]
    """All that it reads, in lists within lists, so that they can be replaced."""


class Vision(Protocol):
    """An image becomes square tiles, and each tile a fixed number of embeddings for the language model."""

    text_config: dict[str, Any]
    unread_keys: list[str]
    """Those of `config.json` outside `text_config`, as `config_keys.py` finds them."""
    placeholder: str
    """What the chat template writes for an image."""
    token_id: int
    """Of each position that takes an embedding."""
    tile_edge: int
    tile_tokens: int
    edge: int
    """The longest side that an image is scaled to, unless the operator or the request says otherwise."""

    def describe(self, width: int, height: int, edge: int) -> tuple[int, str]:
        """An image's number of tiles, and the text that stands for it. That must end in an ordinary token."""

    def cut(self, image: "Image", edge: int) -> "np.ndarray":
        """[tile, y, x, RGB] in bytes."""

    def encoder(self, weights: "Weights") -> Encoder: ...
