"""What a prompt has besides its tokens. A node that asks a peer for KV sends these along."""

from dataclasses import dataclass

import msgspec
import numpy as np

from kvbaton.core.errors import RequestError


class ImageFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """As `Image` in node.proto."""

    data: bytes
    edge: int
    tiles: int


class Holder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A node that should have the beginning of a prompt."""

    address: str
    tokens: int
    dp_rank: int | None = None
    """If this is known, `tokens` is exact. Otherwise the node may have more."""


class PromptExtras(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A field that this node does not know could change the KV, so it refuses the fetch."""

    request_id: str = ""
    cache_salt: str = ""
    lora_path: str = ""
    lora_digest: str = ""
    images: tuple[ImageFile, ...] = ()
    priority: int = 0
    cache_scope: bytes | None = None
    holder: Holder | None = None
    only_held: bool = False
    """Whether the peer must refuse, and not compute, what it lacks."""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "PromptExtras":
        try:
            return msgspec.msgpack.decode(data, type=cls) if data else cls()
        except ValueError as error:
            raise RequestError(f"a prompt's extras are malformed: {error}") from error


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image that a node has found the place of in its prompt."""

    digest: bytes
    file: ImageFile
    positions: np.ndarray
    """The positions that take its embeddings, item after item."""
    item_tokens: int
    columns: int = 0
    """With M-RoPE, the width of its grid of tokens."""
    rope_shift: int = 0
    """What RoPE adds to the positions after it. With M-RoPE an image counts only as its longer side."""
