"""What a decoder tells a prefiller about a prompt besides its tokens. The messenger carries it as bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import msgpack


class Image(NamedTuple):
    """As in node.proto."""

    data: bytes
    edge: int
    tiles: int


class PromptExtras(NamedTuple):
    request_id: str = ""
    cache_salt: str = ""
    adapter_path: str = ""
    adapter_digest: str = ""
    images: Sequence[Image] = ()

    def encode(self) -> bytes:
        return msgpack.packb(self)

    @classmethod
    def decode(cls, data: bytes) -> "PromptExtras":
        """Raises ValueError or TypeError."""
        details = cls(*msgpack.unpackb(data)) if data else cls()
        images = [Image(*each) for each in details.images]
        if set(map(type, details[:-1])) != {str} or any(
            list(map(type, each)) != [bytes, int, int] for each in images
        ):
            raise TypeError("a prompt's details are malformed")
        return details._replace(images=images)
