"""Where KV lives in a node's pool."""

from dataclasses import dataclass

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Layout:
    """A pool is `[layer, page, head, K or V, token, dim]`: any range of a page's heads is one write."""

    layers: int
    pages: int
    heads: int
    page_size: int
    head_dim: int
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.layers, self.pages, self.heads, 2, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        """Of one page in one layer."""
        return self.heads * 2 * self.page_size * self.head_dim * ELEMENT_BYTES[self.dtype]

    @property
    def layer_bytes(self) -> int:
        return self.pages * self.page_bytes

    @property
    def bytes(self) -> int:
        return self.layers * self.layer_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
