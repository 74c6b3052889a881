"""The executor and its GPUs. A token's KV is one byte in each layer and head, which also depends on the
adapter in the sequence's slot. The next token is a checksum of what is read back, so a wrong byte changes it.
"""

import itertools
import zlib
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from kv_messenger import KvKind, planner
from kvbaton.scheduler.batch import StepOutput
from kvbaton.scheduler.sequence import Sequence, Status
from tests.simulation.bounded import StateLayer, WindowLayer

VOCABULARY = 61
GARBLED = -1
NO_ADAPTER = 0
"""Adapters are the numbers from 1."""
XOR = [bytes(value ^ key for value in range(256)) for key in range(256)]


def next_token(context, sample, adapter):
    return zlib.crc32(bytes(context), sample + 256 * adapter) % VOCABULARY


def with_lookahead(tokens):
    """A draft head's KV for all of the tokens but the last."""
    return bytes((token + 3 * following) % 256 for token, following in itertools.pairwise(tokens))


def bounded_pages(sequence):
    return sequence.window_pages + sequence.states


class KvGroup:
    """One KV group in the pools of a dp_rank."""

    def __init__(self, layout, offset, pools):
        self._size, self._page_bytes = layout.page_size, layout.page_bytes
        self.layers = [
            [
                (
                    pool,
                    offset + layer * layout.layer_bytes + head * layout.page_bytes // layout.heads,
                    64 + 17 * layer + 67 * (rank // layout.replicas * layout.heads + head),
                )
                for rank, pool in enumerate(pools)
                for head in range(layout.heads)
            ]
            for layer in range(layout.layers)
        ]
        """For each head of each layer: its pool, where it begins, and the key that sets its bytes apart."""
        self.heads = [head for layer in self.layers for head in layer]

    def write(self, heads, pages, start, values, adapter):
        for position, value in enumerate(values, start):
            place = pages[position // self._size] * self._page_bytes + position % self._size
            for pool, base, key in heads:
                pool[base + place] = value ^ key ^ 21 * adapter

    def read(self, pages, length, adapter):
        """None if the layers and heads disagree."""
        size, starts = self._size, [page * self._page_bytes for page in pages]
        readings = {
            b"".join([pool[base + at : base + at + size] for at in starts])[:length].translate(
                XOR[key ^ 21 * adapter]
            )
            for pool, base, key in self.heads
        }
        return readings.pop() if len(readings) == 1 else None

    def copy(self, source, target):
        for pool, base, _ in self.heads:
            start, goal = base + source * self._page_bytes, base + target * self._page_bytes
            pool[goal : goal + self._size] = pool[start : start + self._size]


@dataclass
class Row:
    """What the device knows of a sequence that decodes. It runs ahead of the host."""

    tokens: list[int]
    pages: list[int]
    max_length: int
    bounded_pages: list[int]
    state_length: int
    drafts: list[int] = field(default_factory=list)

    def __post_init__(self):
        self.start = self.state_length


class Span(NamedTuple):
    sequence: Sequence
    lora_slot: int
    pages: list[int]
    start: int
    tokens: list[int]
    """With one more than it computes, if that is known."""
    num_tokens: int
    bounded_pages: list[int]
    snapshots: list[tuple[int, int]] = ()

    @classmethod
    def of(cls, chunk, snapshots=()):
        sequence = chunk.sequence
        tokens = sequence.tokens[chunk.start : chunk.end + 1]
        return cls(
            sequence,
            sequence.lora_slot,
            sequence.pages[:],
            chunk.start,
            tokens,
            chunk.num_tokens,
            bounded_pages(sequence),
            snapshots,
        )


class Step:
    """What a launch copies to the device. Later changes to the sequences do not reach it."""

    def __init__(self, batch, counts_layers):
        self.copies, self.loras = batch.copies[:], dict(batch.loras)
        self.row_snapshots = list(batch.row_snapshots.values())
        self.awaited_load = batch.awaited_load
        self.query_len, self.num_drafts, self.counts_layers = batch.query_len, batch.num_drafts, counts_layers
        self.new_rows = {
            each.row: Row(
                each.tokens[:], each.pages[:], each.max_length, bounded_pages(each), len(each.tokens) - 1
            )
            for each in batch.new_decodes
        }
        # As on a real device, a step tells a row of its last page only.
        self.decodes = [
            (each, each.lora_slot, each.row, len(each.pages) - 1, each.pages[-1], each.window_pages[-1:])
            for each in batch.decodes
        ]
        self.chunks = [Span.of(chunk, batch.snapshots.get(chunk, ())) for chunk in batch.chunks]
        self.draft_chunks = [Span.of(chunk) for chunk in batch.draft_chunks]
        self.queries = []
        """The decodes as spans, each with its row, once the device has begun."""
        self.layer, self.tokens, self.drafts = 0, [], []


class Device:
    """The GPUs of one dp_rank."""

    def __init__(self, kv_groups, speculation, pools, layer_done, page_pools, tally):
        self._layer_done, self._page_pools, self._tally = layer_done, page_pools, tally
        self._cached = page_pools[KvKind.FULL]._hashes
        self._size, self._speculation = kv_groups[0].page_size, speculation
        self._has_head = bool(speculation and speculation.has_head)
        offsets = [0, *itertools.accumulate(layout.bytes for layout in kv_groups)]
        self._groups = [
            KvGroup(layout, offset, pools) for layout, offset in zip(kv_groups, offsets, strict=False)
        ]
        self._target = self._groups[0]
        self._draft = self._groups[-1] if kv_groups[1:] and not kv_groups[-1].kind else None
        self.kind, self.bounded = max(page_pools), None
        if self.kind:
            self.bounded = (WindowLayer if self.kind is KvKind.WINDOW else StateLayer)(
                kv_groups[1], self._groups[1]
            )
        self._order = planner.layer_order(kv_groups)
        self.num_layers = sum(layout.layers for layout in kv_groups)
        self.host_memory = None
        self._rows, self._adapters, self.queue = {}, {-1: NO_ADAPTER}, deque()

    def run(self, step, layers):
        """Get as far as the end of that many layers of `step`. The draft's follow the target's."""
        while step.layer < layers:
            first = self.queue[0]
            if first.awaited_load:
                self._tally["layers that ran as they came from the host"] += 1
                self.host_memory.wait(first.awaited_load, self.num_layers if first.copies else first.layer)
            if not first.layer:
                self._begin(first)
            self._forward(first)
            first.layer += 1
            if first.counts_layers:
                self._layer_done()
            if first.layer == self.num_layers:
                for span, row in first.queries:
                    self._sample(first, span, row)
                self.queue.popleft()

    def store(self, pages, tokens):
        """Outside any step: the KV of all the tokens but the last."""
        self._target.write(self._target.heads, pages, 0, tokens[:-1], NO_ADAPTER)
        if self._draft:
            values = with_lookahead(tokens) if self._has_head else tokens[:-1]
            self._draft.write(self._draft.heads, pages, 0, values, NO_ADAPTER)

    def _begin(self, step):
        self._tally["adapters that replaced another"] += len(step.loras.keys() & self._adapters.keys())
        self._adapters |= step.loras
        for kind, source, target in step.copies:
            self._tally[f"copies of {kind.name.lower()} pages"] += 1
            for group in filter(None, [self.bounded] if kind else (self._target, self._draft)):
                group.copy(source, target)
        for each in step.row_snapshots:
            row = self._rows[each.row]
            assert (each.position, each.start) == (row.state_length, row.start), "a snapshot is misnamed"
            assert each.target not in self._page_pools[self.kind]._hashes, "a step wrote to a cached page"
            self._tally["snapshots of streams"] += 1
            self.bounded.copy(each.source, each.target)
        self._rows |= step.new_rows
        if step.counts_layers and step.decodes:
            self._tally["steps that decode and serve a peer"] += 1
        for sequence, lora_slot, number, page_index, page, window_page in step.decodes:
            row = self._rows[number]
            assert page_index <= len(row.pages), "a row was not told of a page"
            row.pages[page_index:] = [page]
            if window_page:
                row.bounded_pages[page_index:] = window_page
            start = len(row.tokens) - 1
            # Drafts that were never made are zeros, and none goes beyond the sequence's last position.
            tokens = [row.tokens[-1], *row.drafts, *[0] * step.query_len]
            num_tokens = min(step.query_len, row.max_length - start)
            step.queries.append(
                (Span(sequence, lora_slot, row.pages, start, tokens, num_tokens, row.bounded_pages), row)
            )

    def _forward(self, step):
        group, layer = self._order[step.layer]
        if not group:
            for span in (*step.chunks, *(span for span, _ in step.queries)):
                self._check_writable(span, span.start, span.num_tokens)
                values, adapter = span.tokens[: span.num_tokens], self._adapters[span.lora_slot]
                self._target.write(self._target.layers[layer], span.pages, span.start, values, adapter)
        elif self._groups[group] is not self._draft:
            for span, row in (*((span, None) for span in step.chunks), *step.queries):
                self._run_bounded(span, row)
        else:
            heads = self._draft.layers[layer]
            for span in (*step.chunks, *step.draft_chunks):
                self._write_draft(heads, span, span.start, span.tokens, span.num_tokens)

    def _run_bounded(self, span, row):
        if row and span.start + 1 >= row.max_length:  # It has ended, and nobody needs this position.
            return
        context = (row or span.sequence).tokens[: span.start] + span.tokens[: span.num_tokens]
        held = {*bounded_pages(span.sequence), span.sequence.state_source}
        held |= {copy.source for each in self.queue for copy in each.copies if copy.kind}
        used = self.bounded.pages_used(span, len(context))
        assert held.issuperset(used) and -1 not in used, (
            "a step touched a page that its sequence does not hold"
        )
        cached = self._page_pools[self.kind]._hashes.keys()
        assert cached.isdisjoint(self.bounded.pages_written(span, len(context))), (
            "a step wrote to a cached page"
        )
        self._tally["snapshots of state"] += len(span.snapshots)
        self._tally["steps after a window has moved on"] += -1 in span.sequence.window_pages
        self.bounded.run(span, context, self._adapters[span.lora_slot], row)

    def _write_draft(self, heads, span, start, tokens, num_tokens):
        values = (with_lookahead(tokens) if self._has_head else tokens)[:num_tokens]
        # A draft model fills its gaps in place, even in pages that are cached.
        self._check_writable(span, start, len(values) if self._has_head else 0)
        self._draft.write(heads, span.pages, start, values, self._draft_adapter(span))

    def _draft_adapter(self, span):
        """A head reads the target's states, so its KV depends on the adapter too."""
        return self._adapters[span.lora_slot] if self._has_head else NO_ADAPTER

    def _check_writable(self, span, start, num_tokens):
        pages = span.pages
        if (
            span.sequence.pages[: len(pages)] != pages
        ):  # A fork hands its tail page to the step that copies it.
            held = {
                *span.sequence.pages,
                *(source for each in self.queue for kind, source, _ in each.copies if not kind),
            }
            assert held.issuperset(pages), "a step touched a page that its sequence does not hold"
        for position in range(start, start + num_tokens):
            assert pages[position // self._size] not in self._cached, "a step wrote to a cached page"

    def _sample(self, step, span, row):
        """Keeps the drafts that the target agrees with, and one token more."""
        adapter, sample = self._adapters[span.lora_slot], span.sequence.index
        context = self._target.read(row.pages, span.start + span.num_tokens, adapter)
        verified, kept = row.drafts[: span.num_tokens - 1], []
        while len(row.tokens) < row.max_length:
            kept.append(
                GARBLED if context is None else next_token(context[: len(row.tokens)], sample, adapter)
            )
            row.tokens.append(max(0, kept[-1]))
            if kept != verified[: len(kept)]:
                break
        step.tokens.append(kept)
        if span.sequence.status is Status.FINISHED:
            self._tally["zombie tokens"] += len(kept)
        if verified and kept:
            self._tally["drafts rejected" if kept[0] != verified[0] else "drafts accepted"] += 1
        if self._speculation:
            intact = context is not None and context.startswith(bytes(row.tokens[:-1]))
            self._propose(step, span, row, intact)
            step.drafts.append(row.drafts)

    def _propose(self, step, span, row, intact):
        """The drafter is right two times in three, if its KV is. `intact` says that the target's is."""
        adapter, newest, row.drafts = self._adapters[span.lora_slot], len(row.tokens) - 1, []
        for _ in range(step.num_drafts):
            context = row.tokens + row.drafts
            error = 0 if sum(context) % 3 else 1
            row.drafts.append((next_token(context, span.sequence.index, adapter) + error) % VOCABULARY)
        if not self._draft or not (self._has_head or step.num_drafts):  # A draft model rests.
            return
        # Neither kind sees its own last draft. A head stores a position for each that the target computed.
        if self._has_head:
            start, end = span.start, max(span.start + span.num_tokens, newest + step.num_drafts - 1)
        else:
            start, end = newest - 1, newest + step.num_drafts
        tokens = [*row.tokens, *row.drafts, *[0] * step.query_len][start:]
        self._write_draft(self._draft.heads, span, start, tokens, min(end, row.max_length) - start)
        stored = self._draft.read(row.pages, newest, self._draft_adapter(span))
        if self._has_head:
            # No output would show this, since the target rejects what is wrong.
            assert stored == with_lookahead(row.tokens) or not intact, "a draft head read wrong KV"
        elif stored != bytes(row.tokens[:newest]):
            row.drafts = [0] * step.num_drafts
        elif any(each.sequence is span.sequence for each in step.draft_chunks):
            self._tally["draft models that caught up"] += 1


class Executor:
    """A step runs as it is launched, or layer by layer, or not until it is waited for."""

    def __init__(self, devices, clock, process):
        self._devices, self._clock, self._process = devices, clock, process
        self._pace = clock.rng.choice((0, clock.pace(), None))
        self.buffers = {}

    def launch(self, buffer, batches):
        assert buffer not in self.buffers, "a buffer was launched before its last step was read"
        steps = self.buffers[buffer] = [Step(batch, bool(batch.peer_chunks)) for batch in batches]
        for device, step in zip(self._devices, steps, strict=True):
            device.queue.append(step)
            if self._pace == 0:
                device.run(step, device.num_layers)
            elif self._pace:
                for layer in range(device.num_layers):
                    self._clock.soon(self._pace, self._process, device.run, step, layer + 1)

    def finalize(self, buffer, masks):
        assert buffer in self.buffers, "a buffer was finalized before it was launched"

    def read(self, buffer):
        outputs = []
        for device, step in zip(self._devices, self.buffers.pop(buffer), strict=True):
            device.run(step, device.num_layers)
            outputs.append(StepOutput(finished_at=self._clock.now, tokens=step.tokens, drafts=step.drafts))
        return outputs
