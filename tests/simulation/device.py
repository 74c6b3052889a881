"""A group's GPUs. A token's KV is one byte in each layer and head, so any wrong byte gives a wrong token."""

import functools
import zlib
from collections import deque

VOCABULARY = 61
GARBLED = -1


def next_token(context, sample):
    return zlib.crc32(bytes(context), sample) % VOCABULARY


@functools.cache
def cipher(layer, head):
    """From tokens to their KV, and back."""
    key = 64 + 17 * layer + 67 * head
    return bytes(value ^ key for value in range(256))


class Step:
    """What a launch copies to the device. Later changes to the sequences do not reach it."""

    def __init__(self, batch):
        self.copies = batch.copies
        self.joins = {each.row: (len(each.tokens) - 1, each.tokens[-1]) for each in batch.joins}
        self.decodes = [(each, each.pages[:], each.row) for each in batch.decodes]
        self.spans = [
            (
                each.sequence,
                each.sequence.pages[:],
                each.start,
                bytes(each.sequence.tokens[each.start : each.end]),
            )
            for each in batch.chunks
        ]
        self.layer, self.sampled = 0, []


class Device:
    def __init__(self, layout, pools, layer_done, cached):
        self._layout, self._layer_done, self._cached = layout, layer_done, cached
        self._size, self._page_bytes = layout.page_size, layout.page_bytes
        self._rows, self.queue = {}, deque()
        self._planes = [
            [
                (
                    pool,
                    layer * layout.layer_bytes + head * layout.page_size,
                    cipher(layer, rank // layout.replicas * layout.heads + head),
                )
                for rank, pool in enumerate(pools)
                for head in range(layout.heads)
            ]
            for layer in range(layout.layers)
        ]

    def run(self, step, layers):
        """Get as far as the end of that many layers of `step`."""
        while step.layer < layers:
            first = self.queue[0]
            if not first.layer:
                self._begin(first)
            self._write(first)
            first.layer += 1
            self._layer_done()
            if first.layer == self._layout.layers:
                self._sample(self.queue.popleft())

    def store(self, pages, tokens):
        """Outside any step."""
        for planes in self._planes:
            for position, token in enumerate(tokens):
                place = pages[position // self._size] * self._page_bytes + position % self._size
                for pool, base, table in planes:
                    pool[base + place] = table[token]

    def _begin(self, step):
        size = self._size
        for source, target in step.copies:
            for planes in self._planes:
                for pool, base, _ in planes:
                    start, goal = base + source * self._page_bytes, base + target * self._page_bytes
                    pool[goal : goal + size] = pool[start : start + size]
        self._rows |= step.joins
        for sequence, pages, row in step.decodes:
            position, token = self._rows[row]
            step.spans.append((sequence, pages, position, bytes([token])))

    def _write(self, step):
        size, page_bytes = self._size, self._page_bytes
        for sequence, pages, start, tokens in step.spans:
            if (
                sequence.pages[: len(pages)] != pages
            ):  # A fork hands its tail page to the step that copies it.
                held = {*sequence.pages, *(source for each in self.queue for source, _ in each.copies)}
                assert held.issuperset(pages), "a step touched a page that its sequence does not hold"
            for position, token in enumerate(tokens, start):
                page = pages[position // size]
                assert page not in self._cached, "a step wrote to a cached page"
                place = page * page_bytes + position % size
                for pool, base, table in self._planes[step.layer]:
                    pool[base + place] = table[token]

    def _sample(self, step):
        size = self._size
        for sequence, pages, row in step.decodes:
            length, starts = self._rows[row][0] + 1, [page * self._page_bytes for page in pages]
            contexts = {
                b"".join([pool[base + at : base + at + size] for at in starts])[:length].translate(table)
                for planes in self._planes
                for pool, base, table in planes
            }
            token = next_token(contexts.pop(), sequence.index) if len(contexts) == 1 else GARBLED
            self._rows[row] = (length, token % VOCABULARY)
            step.sampled.append(token)
