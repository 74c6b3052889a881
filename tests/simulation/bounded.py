"""A window or a state group on the simulated device: one layer, which checks whatever it reads."""

import zlib


class WindowLayer:
    def __init__(self, layout, group):
        """`group` is its `KvGroup`."""
        self._layout, self._group = layout, group

    def pages_used(self, span, end):
        first = max(0, span.start - self._layout.window + 1) // self._layout.page_size
        return span.bounded_pages[first : self._layout.pages_for(end)]

    def pages_written(self, span, end):
        return span.bounded_pages[span.start // self._layout.page_size : self._layout.pages_for(end)]

    def run(self, span, context, adapter, row):
        """`context` has the tokens up to the span's end."""
        group, size = self._group, self._layout.page_size
        group.write(group.heads, span.bounded_pages, span.start, context[span.start :], adapter)
        first = max(0, span.start - self._layout.window + 1) // size * size
        found = group.read(self.pages_used(span, len(context)), len(context) - first, adapter)
        assert found == bytes(context[first:]), "a wrong token would come of what a window holds"

    def store(self, page, tokens):
        """The last page of those tokens."""
        self._group.write(self._group.heads, [page], 0, tokens[-self._layout.page_size :], 0)

    def copy(self, source, target):
        self._group.copy(source, target)


class StateLayer:
    """The state is a checksum of the tokens so far. As on a real device, a row's lags by one step."""

    def __init__(self, layout, group):
        self._page_bytes = layout.page_bytes
        self._heads = group.heads

    def pages_used(self, span, end):
        return span.bounded_pages[:1]

    def pages_written(self, span, end):
        return [span.bounded_pages[0], *(page for _, page in span.snapshots)]

    def run(self, span, context, adapter, row):
        page = span.bounded_pages[0]
        position, end = (row.state_length, span.start) if row else (span.start, len(context))
        for pool, at, key in self._places(page) if position else ():
            is_right = pool[at] == _state(context[:position], adapter, key)
            assert is_right, "a wrong token would come of what a state holds"
        for position, target in (*span.snapshots, (end, page)):
            self.store(target, context[:position], adapter)
        if row:
            row.state_length = end

    def store(self, page, tokens, adapter=0):
        for pool, at, key in self._places(page):
            pool[at] = _state(tokens, adapter, key)

    def copy(self, source, target):
        for (pool, start, _), (_, goal, _) in zip(self._places(source), self._places(target), strict=True):
            pool[goal] = pool[start]

    def _places(self, page):
        return [(pool, base + page * self._page_bytes, key) for pool, base, key in self._heads]


def _state(tokens, adapter, key):
    return zlib.crc32(bytes(tokens), key + 256 * adapter) % 256
