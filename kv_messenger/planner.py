"""From two layouts, the sender's writes and the receiver's count. Pure functions, which both sides call.

A route moves a range of heads from one rank to another. Each page of each layer on a route counts one.
The fabric merges pages that are neighbours on both sides. All tokens of a prompt but the last are sent.
"""

import itertools
from dataclasses import dataclass

from fabric_lib import Pages
from kv_messenger.layout import Layout


@dataclass(frozen=True)
class Route:
    source_rank: int
    target_rank: int
    source_head: int
    target_head: int
    """The first head, counted within each rank."""
    heads: int


@dataclass(frozen=True)
class PagedWrite:
    length: int
    source: Pages
    target: Pages


def routes(source: Layout, target: Layout, source_group: int, target_group: int, seed: int) -> list[Route]:
    """Every head of every target rank gets one source. Where several ranks hold it, `seed` picks one."""
    found = []
    for rank in range(target.tp):
        start = rank // target.replicas * target.heads
        end = start + target.heads
        for block in range(start // source.heads, -(-end // source.heads)):
            first, last = max(start, block * source.heads), min(end, (block + 1) * source.heads)
            holder = source_group * source.tp + block * source.replicas + (seed + rank) % source.replicas
            found.append(
                Route(
                    holder, target_group * target.tp + rank, first % source.heads, first - start, last - first
                )
            )
    return found


def rank_pairs(source: Layout, target: Layout) -> set[tuple[int, int]]:
    """The (source rank, target rank) of every route that any transfer can take."""
    choices = itertools.product(range(source.dp), range(target.dp), range(source.replicas))
    return {
        (route.source_rank, route.target_rank)
        for choice in choices
        for route in routes(source, target, *choice)
    }


def pages_sent(layout: Layout, prompt_tokens: int) -> int:
    return layout.pages_for(prompt_tokens - 1)


def pages_ready(layout: Layout, prompt_tokens: int, computed: int) -> int:
    """How many pages are final. One that a chunk leaves half full waits for the next chunk."""
    return (
        pages_sent(layout, prompt_tokens) if computed == prompt_tokens - 1 else computed // layout.page_size
    )


def expected_count(layout: Layout, prompt_tokens: int, held: int = 0) -> int:
    """On each route, if the receiver has the first `held` pages."""
    return layout.layers * (pages_sent(layout, prompt_tokens) - held)


def plan_layer(
    source: Layout,
    target: Layout,
    route: Route,
    layer: int,
    source_pages: list[int],
    target_pages: list[int],
    starts: tuple[int, int] = (0, 0),
) -> PagedWrite:
    """`starts` are where the two layouts begin in their pools."""
    head_bytes = source.page_bytes // source.heads
    return PagedWrite(
        route.heads * head_bytes,
        Pages(
            source_pages,
            source.page_bytes,
            starts[0] + layer * source.layer_bytes + route.source_head * head_bytes,
        ),
        Pages(
            target_pages,
            target.page_bytes,
            starts[1] + layer * target.layer_bytes + route.target_head * head_bytes,
        ),
    )
