"""What a decoder tells a prefiller about a prompt besides its tokens. The messenger carries it as bytes."""

from dataclasses import astuple, dataclass
from typing import Self

import msgpack

from kvbaton.scheduler.prefix import PageHashes


@dataclass(frozen=True)
class Details:
    request_id: str = ""
    cache_salt: str = ""
    adapter_path: str = ""
    adapter_digest: str = ""

    def encode(self) -> bytes:
        return msgpack.packb(astuple(self))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises ValueError or TypeError."""
        return cls(*map(str, msgpack.unpackb(data))) if data else cls()

    def hashes(self, page_size: int, lookahead: int = 0) -> PageHashes:
        return PageHashes(
            page_size, msgpack.packb([self.cache_salt, self.adapter_digest]), lookahead=lookahead
        )
