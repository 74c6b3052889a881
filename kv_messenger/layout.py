"""Where KV lives in a node's pool."""

from dataclasses import dataclass

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}


@dataclass(frozen=True)
class Layout:
    """One KV group. On a rank it is `[layer, page, head, K or V, token, dim]`, so a page's heads adjoin."""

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

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.layers, self.pages, self.heads, self.vectors, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        """Of one page in one layer."""
        return self.heads * self.vectors * self.page_size * self.head_dim * ELEMENT_BYTES[self.dtype]

    @property
    def layer_bytes(self) -> int:
        return self.pages * self.page_bytes

    @property
    def bytes(self) -> int:
        return self.layers * self.layer_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
