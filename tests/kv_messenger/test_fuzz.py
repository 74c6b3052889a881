"""Whatever a peer sends, and whenever, at worst its own links close."""

from dataclasses import fields, is_dataclass
from typing import get_args, get_origin

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kv_messenger import Abandon, Announce, Fetched, KvKind, Progress, Requested, Sent
from kv_messenger.messages import (
    PROTOCOL,
    Challenge,
    Join,
    Knock,
    Message,
    ProtocolError,
    RangeRequest,
    Terms,
    decode,
    encode,
)
from tests.kv_messenger.wire import FETCH, LAYOUT, Wire, advanced, closed, hello, received, replace

KINDS = get_args(Message)
SPLIT = hello(replace(LAYOUT, heads=1, tp=2, dp=2))
DEEP = b"\x91" * 1020 + b"\x01"
"""Lists nested deeper than `repr` can follow."""

integers = st.integers(-1, 3) | st.sampled_from([-(2**63), 2**20, 2**31, 2**63, 2**64 - 1])
binaries = st.binary(max_size=3) | st.binary(min_size=16, max_size=16)
anything = st.recursive(
    st.none() | st.booleans() | st.floats() | integers | st.text(max_size=3) | binaries,
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=10,
)


def fields_of(kind):
    return fields(kind) if is_dataclass(kind) else msgspec.structs.fields(kind)


def well_typed(kind):
    if kind in KINDS or is_dataclass(kind):
        return st.builds(kind, *(well_typed(field.type) for field in fields_of(kind)))
    if get_args(kind):
        return st.lists(well_typed(get_args(kind)[0]), max_size=4).map(get_origin(kind))
    if kind is KvKind:
        return st.sampled_from(KvKind)
    return {int: integers, bytes: binaries, str: st.text(max_size=3), bool: st.booleans()}[kind]


messages = st.one_of(*map(well_typed, KINDS))
payloads = st.one_of(
    st.binary(),
    anything.map(msgspec.msgpack.encode),
    st.builds(
        lambda kind, values: msgspec.msgpack.encode([PROTOCOL, [kind.__name__, *values]]),
        st.sampled_from(KINDS),
        st.lists(anything),
    ),
    st.builds(
        lambda whole, at, new: whole[:at] + new + whole[at + 1 :],
        messages.map(encode),
        st.integers(0, 30),
        binaries,
    ),
)


def one_field_changed(value):
    def change(field):
        inner = getattr(value, field.name)
        changed = well_typed(field.type)
        if field.name == "kv_groups":
            changed |= one_field_changed(inner[0]).map(lambda layout: [layout])
        return changed.map(lambda new: replace(value, **{field.name: new}))

    return st.one_of(*map(change, fields_of(type(value))))


def started():
    wire = Wire(SPLIT, SPLIT, verify=True)
    wire.handle(wire.receiver, FETCH)
    return wire


def count_stages():
    wire, stages = started(), 0
    while wire.queue:
        wire.run(events=1)
        stages += 1
    assert wire.seen(wire.sender, Requested)
    return stages


STAGES = count_stages()


def play_out(wire):
    """Whatever was accepted is computed; then every link is cut, and nothing may be left waiting."""
    jobs = wire.run().seen(wire.sender, Requested)
    for group in range(SPLIT.paging.dp):
        chunks = [Progress(each.job, len(each.tokens) - 1, [0, 1]) for each in jobs if each.group == group]
        wire.handle(wire.sender, Announce(chunks, group))
        wire.handle(wire.sender, advanced(group * SPLIT.paging.tp, LAYOUT.layers))
    wire.wait(1)
    for side, links in wire.links.items():
        for link in links:
            wire.handle(side, closed(link, "cut"))
    assert len(wire.seen(wire.sender, Sent)) == len(jobs)
    [fetched] = wire.seen(wire.receiver, Fetched)
    assert fetched.error is not None, "it succeeded, although no page has arrived"


@settings(max_examples=300, deadline=None, derandomize=True)
@given(payloads)
def test_any_payload_is_a_message_or_a_protocol_error(payload):
    try:
        message = decode(payload)
    except ProtocolError:
        return
    assert decode(encode(message)) == message


@pytest.mark.parametrize("payload", [DEEP, b"\x93\x01" + DEEP + DEEP], ids=["as the version", "as the rest"])
def test_deep_nesting_is_a_protocol_error(payload):
    """Not left to hypothesis, which raises the recursion limit."""
    with pytest.raises(ProtocolError):
        decode(payload)


@settings(deadline=None, derandomize=True)
@given(messages)
def test_every_message_survives_the_wire(message):
    assert decode(encode(message)) == message


@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_any_real_message_may_come_at_any_stage(role):
    honest = started().run()
    honest.handle(honest.receiver, Abandon(FETCH.transfer))
    honest.wait(1)
    real = {type(each): each for side in honest.outcomes for each in honest.said(side, Message)}
    for stage in range(STAGES + 1):
        for message in real.values():
            wire = started().run(events=stage)
            wire.say(getattr(wire, role), message)
            play_out(wire)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data())
def test_nonsense_on_any_link_at_any_stage_never_raises(data):
    wire = started().run(events=data.draw(st.integers(0, STAGES)))
    for payload in data.draw(st.lists(messages.map(encode) | payloads, min_size=1, max_size=3)):
        side = getattr(wire, data.draw(st.sampled_from(["sender", "receiver"])))
        wire.handle(side, received(data.draw(st.sampled_from(wire.links[side])), payload))
    play_out(wire)


@pytest.mark.parametrize("kind", [Knock, Challenge, Terms, Join, RangeRequest])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_an_expected_message_with_one_wrong_field_never_raises(kind, data):
    wire = started()
    wire.tamper = lambda message: (
        data.draw(one_field_changed(message) | st.just(message)) if isinstance(message, kind) else message
    )
    play_out(wire)
