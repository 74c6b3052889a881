"""From two layouts, the sender's writes and the receiver's count. Pure functions, which both sides call.

A route moves a range of heads of one KV group from one rank to another. Each page of each layer on a route
counts one. The fabric merges pages that are neighbours on both sides.
"""

import itertools
from collections.abc import Container
from dataclasses import dataclass

from fabric_lib import Pages
from kv_messenger.layout import KvKind, Layout


@dataclass(frozen=True)
class Route:
    source_rank: int
    target_rank: int
    source_head: int
    target_head: int
    """The first head, counted within each rank."""
    heads: int
    length: int
    """The bytes that these heads take in a page."""


@dataclass(frozen=True)
class ListedPages(Pages):
    """Never an array, so that another rank can decode it."""

    indices: list[int]


def routes(
    source: Layout, target: Layout, source_dp_rank: int, target_dp_rank: int, seed: int
) -> list[Route]:
    """Every head of every target rank gets one source.

    Where several ranks hold a head, the target ranks that want it share those out, each starting with the one
    of its own number. That keeps the links few, and within a rail where the network has rails. If a share
    is more than one rank, `seed` picks among them.
    """
    num_wanting = target.dp * target.replicas
    found = []
    for tp_rank in range(target.tp):
        start = tp_rank // target.replicas * target.heads
        end = start + target.heads
        place = target_dp_rank * target.replicas + tp_rank % target.replicas
        share = range(place % source.replicas, source.replicas, num_wanting)
        replica = share[seed % len(share)]
        for shard in range(start // source.heads, -(-end // source.heads)):
            first = max(start, shard * source.heads)
            heads = min(end, (shard + 1) * source.heads) - first
            route = Route(
                source_rank=source_dp_rank * source.tp + shard * source.replicas + replica,
                target_rank=target_dp_rank * target.tp + tp_rank,
                source_head=first % source.heads,
                target_head=first - start,
                heads=heads,
                length=source.page_bytes // source.heads * heads,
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


def linked_seeds(
    sources: list[Layout],
    targets: list[Layout],
    linked: Container[tuple[int, int]],
    target_dp_rank: int,
    seed: int,
) -> dict[int, int]:
    """For each source dp_rank that can do with the `linked` pairs, the first seed from `seed` that does."""
    found: dict[int, int] = {}
    seeds = range(seed, seed + max(source.replicas for source in sources))
    for source_dp_rank, each in itertools.product(range(sources[0].dp), seeds):
        if source_dp_rank not in found and all(
            (route.source_rank, route.target_rank) in linked
            for source, target in zip(sources, targets, strict=True)
            for route in routes(source, target, source_dp_rank, target_dp_rank, each)
        ):
            found[source_dp_rank] = each
    return found


def pages_sent(layout: Layout, held: int, end: int) -> range:
    """The indices, in a sequence's list of a group's pages, of those that a range up to `end` sends."""
    if layout.kind is KvKind.STATE:
        return range(1)
    return range(max(held, layout.first_page(end)), layout.pages_for(end))


def pages_ready(layout: Layout, end: int, computed: int) -> int:
    """How many pages of a range that stops at `end` are final. A half-full one waits for the next chunk."""
    if layout.kind is KvKind.STATE:
        return int(computed >= end)
    return layout.pages_for(end) if computed >= end else computed // layout.page_size


def layer_order(kv_groups: list[Layout]) -> list[tuple[int, int]]:
    """Each layer's KV group and its index there, in the order in which a step computes them."""
    places: dict[int, tuple[int, int]] = {}
    for group, layout in enumerate(kv_groups):
        order = layout.order or range(len(places), len(places) + layout.layers)
        places |= {place: (group, layer) for layer, place in enumerate(order)}
    return [places[place] for place in range(len(places))]


def checked_routes(kv_groups: list[Layout], routes: list[list[Route]]) -> list[tuple[int, Route]]:
    """Those that checksums cover, with their groups. A later group of a kind is a draft's, whose KV cannot
    change the output."""
    kinds = [layout.kind for layout in kv_groups]
    return [
        (group, route)
        for group, layout in enumerate(kv_groups)
        if layout.layers and kinds.index(layout.kind) == group
        for route in routes[group]
    ]


def locate(kv_groups: list[Layout], group: int, layer: int, head: int, pages: list[int]) -> ListedPages:
    """Where a head begins in each of these pages of one layer of a KV group, in a rank's pool."""
    layout = kv_groups[group]
    offset = sum(earlier.bytes for earlier in kv_groups[:group]) + layer * layout.layer_bytes
    return ListedPages(pages, layout.page_bytes, offset + layout.page_bytes // layout.heads * head)
