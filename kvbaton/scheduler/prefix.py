"""Names a page by all that its KV depends on: its own tokens, and through a chain every token before them."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256

from kvbaton.core.blocks import Block


@dataclass
class PageHashes:
    """The hashes of one growing sequence's pages. They are cryptographic, because a collision would be a
    wrong answer, and users choose the tokens."""

    page_size: int
    root: bytes = b""
    """What else all of its KV depends on, such as a salt."""
    marks: Mapping[int, bytes] = field(default_factory=dict)
    """By page index: what else that page and the later ones depend on."""
    lookahead: int = 0
    """1 where a draft head's KV is in the pages: at each position it depends on the next token."""
    values: list[bytes] = field(default_factory=list)
    block: Block | None = None
    """The last one so far, if its pages are reported to routers."""
    labels: dict[int, list[int]] = field(default_factory=dict)
    """By page index: of the blocks that end there."""

    def copy(self) -> "PageHashes":
        return replace(self, values=list(self.values), labels=dict(self.labels))

    def extend(self, tokens: Sequence[int], pages: int) -> list[bytes]:
        """Makes sure that `values` has the first `pages` hashes, and returns it."""
        size, values, first = self.page_size, self.values, len(self.values)
        if pages > first:
            data = array("i", tokens[first * size : pages * size + self.lookahead]).tobytes()
            last = values[-1] if values else sha256(self.root).digest()
            for index in range(pages - first):
                own = data[4 * index * size : 4 * ((index + 1) * size + self.lookahead)]
                values.append(last := sha256(last + own + self.marks.get(first + index, b"")).digest())
            for block in self.block.following(tokens, pages * size) if self.block else ():
                self.labels.setdefault((block.end - 1) // size, []).append(block.label)
                self.block = block
        return values

    def before(self, position: int) -> bytes:
        """Of the page that ends there."""
        return self.values[position // self.page_size - 1]

    def of_prompt(self, tokens: Sequence[int]) -> list[bytes]:
        """Of the pages that a prompt can find in a cache: the full ones before its last token."""
        pages = (len(tokens) - 1) // self.page_size
        return self.extend(tokens, pages)[:pages]
