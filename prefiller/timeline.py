"""Keeps the histories of the latest transfers, and draws those of one request in Chrome's trace format."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from kv_messenger.history import History

MAX_TRANSFERS, MAX_NUMBERS = 4096, 1 << 21
"""The numbers take 16 MiB."""
_TRACKS = ("queue", "layers computed", "layers sent")


class TransferRecord(NamedTuple):
    request_id: str
    tokens: int
    arrived_at: float
    history: History


class Timelines:
    def __init__(self) -> None:
        self._transfers: deque[TransferRecord] = deque()
        self._numbers = 0

    def add(self, transfer: TransferRecord) -> None:
        self._transfers.append(transfer)
        self._numbers += len(transfer.history)
        while len(self._transfers) > MAX_TRANSFERS or self._numbers > MAX_NUMBERS:
            self._numbers -= len(self._transfers.popleft().history)

    def trace(self, request_id: str, to_unix: float = 0.0) -> dict[str, Any] | None:
        """From any thread. Each prompt of the request is a process in the trace. Adding `to_unix` to a time
        makes it Unix time, so that the traces of several hosts can be joined."""
        found = [each for each in self._transfers.copy() if each.request_id == request_id]
        events = [
            event | {"pid": process}
            for process, transfer in zip(itertools.count(1, 1 + len(_TRACKS)), found, strict=False)
            for event in _events(transfer, process + 1, to_unix)
        ]
        return {"traceEvents": events} if events else None


def _events(transfer: TransferRecord, first_track: int, to_unix: float) -> Iterator[dict[str, Any]]:
    """Perfetto wants every process and thread to have a number of its own."""

    def micros(seconds: float) -> int:
        return round((seconds + to_unix) * 1e6)

    def span(track: int, name: str, start: float, end: float, **details: int) -> dict[str, Any]:
        times = {"ts": micros(start), "dur": micros(end) - micros(start)}
        return {"ph": "X", "tid": first_track + track, "name": name, **times, "args": details}

    def total(name: str, when: float, size: int) -> dict[str, Any]:
        return {"ph": "C", "name": name, "ts": micros(when), "args": {"bytes": size}}

    title = f"{transfer.request_id}: {transfer.tokens} tokens"
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    for track, name in enumerate(_TRACKS):
        yield {"ph": "M", "tid": first_track + track, "name": "thread_name", "args": {"name": name}}
    size, link_free_at = 0, 0.0
    for piece in transfer.history.pieces():
        if not size:
            yield span(0, "waiting", transfer.arrived_at, piece.began_at or piece.posted_at)
        size += piece.bytes
        name = f"layer {piece.layer}"
        if piece.began_at is None:
            name += ", cached"
        else:
            yield span(1, name, piece.began_at, piece.posted_at)
        yield total("ready", piece.posted_at, size)
        if piece.landed_at is not None:
            yield span(2, name, max(piece.posted_at, link_free_at), piece.landed_at, bytes=piece.bytes)
            yield total("landed", piece.landed_at, size)
            link_free_at = piece.landed_at
