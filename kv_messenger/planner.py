"""From two layouts, the sender's writes and the receiver's count. Pure functions.

The unit of counting is one page of one layer. All tokens of a prompt but the last are sent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fabric_lib import Pages
from kv_messenger.layout import Layout


@dataclass(frozen=True)
class PagedWrite:
    length: int
    source: Pages
    target: Pages


def pages_sent(layout: Layout, prompt_tokens: int) -> int:
    return layout.pages_for(prompt_tokens - 1)


def pages_ready(layout: Layout, prompt_tokens: int, computed: int) -> int:
    """How many pages are final. One that a chunk leaves half full waits for the next chunk."""
    return (
        pages_sent(layout, prompt_tokens) if computed == prompt_tokens - 1 else computed // layout.page_size
    )


def expected_count(layout: Layout, prompt_tokens: int) -> int:
    return layout.layers * pages_sent(layout, prompt_tokens)


def plan_layer(
    source: Layout, target: Layout, layer: int, source_pages: Sequence[int], target_pages: Sequence[int]
) -> PagedWrite:
    return PagedWrite(
        source.page_bytes,
        Pages(source_pages, source.page_bytes, layer * source.layer_bytes),
        Pages(target_pages, target.page_bytes, layer * target.layer_bytes),
    )
