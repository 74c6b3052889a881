"""The planner's writes, carried out on pools in which every byte knows where it belongs."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kv_messenger import Fetch, Layout, planner
from kv_messenger.actions import Armed, Expect, Fence
from kv_messenger.handshake import check
from kv_messenger.messages import RangeRequest, decode
from kvbaton.core.shard import Shard
from kvbaton.models.config import ModelConfig
from tests.kv_messenger.wire import ADDRESS, LAYOUT, Wire, arrived, hello
from tests.support.big_models import DEEPSEEK_R1, QWEN3_CODER_480B, QWEN3_CODER_480B_FP8

UNWRITTEN = -1


def split(layout, heads, tp, dp=1):
    return replace(layout, heads=max(1, heads // tp), tp=tp, dp=dp, replicas=max(1, tp // heads))


@st.composite
def layout_pairs(draw):
    heads = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 12]))
    common = Layout(
        layers=draw(st.integers(1, 3)),
        pages=0,
        heads=0,
        page_size=draw(st.integers(1, 4)),
        head_dim=draw(st.integers(1, 2)),
        dtype=draw(st.sampled_from(["float32", "bfloat16", "float8_e4m3fn"])),
        vectors=draw(st.integers(1, 2)) if heads == 1 else 2,
    )
    sizes = st.sampled_from([tp for tp in range(1, 13) if heads % tp == 0 or tp % heads == 0])
    return [
        split(replace(common, pages=draw(st.integers(4, 7))), heads, draw(sizes), draw(st.integers(1, 3)))
        for _ in range(2)
    ]


def labelled(layout, group, pages):
    """The ranks' pools. A byte of the prompt holds its place in the unsplit cache."""
    heads, head_bytes = layout.heads * layout.tp // layout.replicas, layout.page_bytes // layout.heads
    shape = (layout.layers, len(pages), heads, head_bytes)
    whole = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    pools = np.full(
        (layout.dp, layout.tp, layout.layers, layout.pages, layout.heads, head_bytes), UNWRITTEN, np.int32
    )
    for rank, pool in enumerate(pools[group]):
        first = (
            Shard(layout.tp, rank=rank).in_group(layout.replicas).index * layout.heads
        )  # As the models do.
        pool[:, pages] = whole[:, :, first : first + layout.heads]
    return pools.reshape(layout.dp * layout.tp, layout.bytes)


def check_transfer(source, target, groups, seed, source_pages, target_pages, chunk_ends):
    tokens = chunk_ends[-1] + 1
    sending, wanted = labelled(source, groups[0], source_pages), labelled(target, groups[1], target_pages)
    got, counts, done = np.full_like(wanted, UNWRITTEN), Counter(), 0
    routes = planner.routes(source, target, *groups, seed)
    for computed in chunk_ends:
        ready = slice(done, done := planner.pages_ready(source, tokens - 1, computed))
        assert min(done * source.page_size, tokens - 1) <= computed, "a page was sent half-written"
        for layer, route in ((layer, route) for layer in range(source.layers) for route in routes):
            read = planner.locate([source], 0, layer, route.source_head, source_pages[ready])
            written = planner.locate([target], 0, layer, route.target_head, target_pages[ready])
            for start, goal in zip(starts(read), starts(written), strict=True):
                place = got[route.target_rank, goal : goal + route.length]
                assert (place == UNWRITTEN).all(), "a byte was written twice"
                place[:] = sending[route.source_rank, start : start + route.length]
                assert (place != UNWRITTEN).all(), "a byte came from outside the prompt"
                counts[route.source_rank, route.target_rank] += 1
    assert np.array_equal(got, wanted)
    assert set(counts.values()) == {target.layers * target.pages_for(tokens - 1)}
    assert len(counts) == len(routes), "two routes share a link, and so a counter"
    assert counts.keys() <= planner.rank_pairs([source], [target])


def starts(pages):
    return [pages.offset + index * pages.stride for index in pages.indices]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(layout_pairs(), st.randoms(use_true_random=True))
def test_every_byte_is_written_once_from_the_right_source_and_the_count_matches(layouts, rng):
    source, target = layouts
    check(hello(source), hello(target))
    sent = rng.randint(1, 4 * source.page_size)
    pages = [rng.sample(range(layout.pages), layout.pages_for(sent)) for layout in layouts]
    chunk_ends = sorted({sent, *rng.choices(range(1, sent + 1), k=rng.randint(0, 3))})
    groups = [rng.randrange(layout.dp) for layout in layouts]
    check_transfer(source, target, groups, rng.getrandbits(20), *pages, chunk_ends)


def test_three_ranks_to_two_split_the_middle_ranks_heads():
    source, target = split(LAYOUT, 6, tp=3), split(LAYOUT, 6, tp=2)
    routes = planner.routes(source, target, 0, 0, seed=0)
    assert [(each.source_rank, each.target_rank, each.heads) for each in routes] == [
        (0, 0, 2),
        (1, 0, 1),
        (1, 1, 1),
        (2, 1, 2),
    ]
    check_transfer(source, target, (0, 0), 0, [3, 1], [0, 5], [3, 7])


@pytest.mark.parametrize("splits", [((8, 1), (8, 1)), ((8, 1), (1, 8)), ((1, 8), (1, 8))], ids=str)
@pytest.mark.parametrize(
    ("config", "dtype", "token_bytes"),
    [
        (DEEPSEEK_R1, "bfloat16", 61 * (512 + 64) * 2),
        (QWEN3_CODER_480B, "bfloat16", 62 * 8 * 2 * 128 * 2),
        (QWEN3_CODER_480B_FP8, "float8_e4m3fn", 62 * 8 * 2 * 128),
    ],
    ids=["deepseek-r1", "qwen3-coder", "qwen3-coder-fp8"],
)
def test_the_big_models_give_valid_plans_on_eight_ranks(config, dtype, token_bytes, splits):
    model = ModelConfig.parse(config)
    source, target = (
        replace(model.page_layouts(Shard(tp, dp, expert_parallel=True), 1, dtype)[0], pages=2)
        for tp, dp in splits
    )
    check(hello(source), hello(target))
    assert target.bytes * target.tp == 2 * token_bytes * target.replicas
    check_transfer(source, target, (source.dp - 1, target.dp // 2), 5, [1], [0], [1])


def loads(source, target, numbers, at_once):
    """Heads sent by each source rank, when a real receiver picks the seeds and the groups."""
    wire, sent, open_counters = Wire(hello(source), hello(target)), Counter(), []
    receiver = wire.fetch(Fetch(1 << 40, ADDRESS, [1, 2], [0])).receiver
    assert not wire.seen(receiver, Fence)
    open_counters.append(wire.seen(receiver, Expect))
    for turn, number in enumerate(numbers):
        if len(open_counters) == at_once:
            for expect in open_counters.pop(0):
                receiver.handle(arrived(expect.link, expect.tag), 0)
        open_counters.append(receiver.handle(Fetch(number, ADDRESS, [number, 2], [0], turn % target.dp), 0))
        [send] = [out for each in open_counters[-1] for out in receiver.handle(Armed(each.link, each.tag), 0)]
        ask = decode(send.payload)
        for route in planner.routes(source, target, ask.source_dp_rank, ask.target_dp_rank, ask.seed):
            sent[route.source_rank] += route.heads
    return [sent[rank] for rank in range(source.tp * source.dp)]


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize("stride", [1, 2, 3, 8], ids="one of {} prefillers in turn".format)
@pytest.mark.parametrize(
    ("heads", "sending", "receiving"),
    [(1, (8, 1), (1, 8)), (1, (8, 1), (2, 1)), (1, (1, 8), (1, 8)), (1, (4, 2), (1, 1)), (2, (6, 1), (1, 1))],
    ids=str,
)
def test_replicas_and_groups_carry_even_load(heads, sending, receiving, stride, at_once):
    source, target = split(LAYOUT, heads, *sending), split(LAYOUT, heads, *receiving)
    sent = loads(source, target, range(0, 800 * stride, stride), at_once)
    assert max(sent) <= 1.15 * np.mean(sent) and min(sent) >= 0.85 * np.mean(sent), sent


def test_the_turns_of_a_chat_go_to_the_group_that_has_its_opening():
    wire, numbers = Wire(hello(split(LAYOUT, 2, 1, 4))), itertools.count()
    for length in (9, 15, 20, 40):
        for chat in range(8):
            wire.fetch(Fetch(next(numbers), ADDRESS, [chat] * length, list(range(LAYOUT.pages_for(length)))))
            expect = wire.seen(wire.receiver, Expect)[-1]
            wire.handle(wire.receiver, arrived(expect.link, expect.tag))
    groups = [each.source_dp_rank for each in wire.said(wire.receiver, RangeRequest)]
    assert groups == groups[:8] * 4
    assert len(set(groups)) > 1
