"""Where KV lives in a node's pool."""

import math
from dataclasses import dataclass
from enum import IntEnum

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}


class KvKind(IntEnum):
    """What a KV group keeps of a sequence. Groups of one kind share their page numbers."""

    FULL = 0
    """A page for every position."""
    WINDOW = 1
    """Only the pages that later tokens attend to."""
    STATE = 2
    """One page, which is the recurrent state after all positions so far."""


@dataclass(frozen=True)
class Layout:
    """One KV group. On a rank it is `[layer, page, head, K or V, token, dim]`, so a page's heads adjoin.
    State is `[layer, page, head, dim]`."""

    layers: int
    pages: int
    heads: int
    """On one rank."""
    page_size: int
    head_dim: int
    dtype: str
    vectors: int = 2
    """A key and a value, or MLA's one latent."""
    tp: int = 1
    dp: int = 1
    """Each dp_rank is `tp` ranks, and a sequence has the same page numbers on all of them."""
    replicas: int = 1
    """How many neighbouring ranks hold the same heads."""
    kind: KvKind = KvKind.FULL
    window: int = 0
    """In a window group: the positions that a token attends to, counting its own."""
    order: tuple[int, ...] = ()
    """How many layers a step computes before each of these. By default they follow the earlier groups'."""

    @property
    def shape(self) -> tuple[int, ...]:
        if self.kind is KvKind.STATE:
            return (self.layers, self.pages, self.heads, self.head_dim)
        return (self.layers, self.pages, self.heads, self.vectors, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        """Of one page in one layer."""
        return math.prod(self.shape[2:]) * ELEMENT_BYTES[self.dtype]

    @property
    def layer_bytes(self) -> int:
        return self.pages * self.page_bytes

    @property
    def bytes(self) -> int:
        return self.layers * self.layer_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, position: int) -> int:
        """The first page that a sequence needs to go on from the start of the page with this position."""
        if not self.window:
            return 0
        return max(0, position - position % self.page_size - self.window + 1) // self.page_size
