"""From two layouts, the sender's writes and the receiver's count. Pure functions, which both sides call.

A route moves a range of heads of one KV group from one rank to another. Each page of each layer on a route
counts one. The fabric merges pages that are neighbours on both sides.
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
class ListedPages(Pages):
    """Never an array, so that another rank can decode it."""

    indices: list[int]


@dataclass(frozen=True)
class PagedWrite:
    length: int
    source: ListedPages
    target: ListedPages


def routes(
    source: Layout, target: Layout, source_dp_rank: int, target_dp_rank: int, seed: int
) -> list[Route]:
    """Every head of every target rank gets one source. Where several ranks hold it, `seed` picks one."""
    found = []
    for tp_rank in range(target.tp):
        start = tp_rank // target.replicas * target.heads
        end = start + target.heads
        replica = (seed + tp_rank) % source.replicas
        for shard in range(start // source.heads, -(-end // source.heads)):
            first = max(start, shard * source.heads)
            route = Route(
                source_rank=source_dp_rank * source.tp + shard * source.replicas + replica,
                target_rank=target_dp_rank * target.tp + tp_rank,
                source_head=first % source.heads,
                target_head=first - start,
                heads=min(end, (shard + 1) * source.heads) - first,
            )
            found.append(route)
    return found


def rank_pairs(sources: list[Layout], targets: list[Layout]) -> set[tuple[int, int]]:
    """The (source rank, target rank) of every route that any transfer can take, in any KV group."""
    return {
        (route.source_rank, route.target_rank)
        for source, target in zip(sources, targets, strict=True)
        for choice in itertools.product(range(source.dp), range(target.dp), range(source.replicas))
        for route in routes(source, target, *choice)
    }


def offsets(kv_groups: list[Layout]) -> list[int]:
    """Where each KV group begins in a rank's pool."""
    return [0, *itertools.accumulate(layout.bytes for layout in kv_groups[:-1])]


def pages_ready(layout: Layout, end: int, computed: int) -> int:
    """How many pages of a range that stops at `end` are final. A half-full one waits for the next chunk."""
    return layout.pages_for(end) if computed >= end else computed // layout.page_size


def plan_layer(
    source: Layout,
    target: Layout,
    route: Route,
    layer: int,
    source_pages: list[int],
    target_pages: list[int],
    source_offset: int = 0,
    target_offset: int = 0,
) -> PagedWrite:
    """The offsets are where the KV group begins in the two pools."""
    head_bytes = source.page_bytes // source.heads
    source_offset += layer * source.layer_bytes + route.source_head * head_bytes
    target_offset += layer * target.layer_bytes + route.target_head * head_bytes
    return PagedWrite(
        length=route.heads * head_bytes,
        source=ListedPages(source_pages, source.page_bytes, source_offset),
        target=ListedPages(target_pages, target.page_bytes, target_offset),
    )
