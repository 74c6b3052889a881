"""The memory that a node shares with one grammar's worker, in which it asks for masks and gets them.

A system call for each stream would take much of a step's time. So the node writes all of a step's questions,
and then rings one bell, which every worker hears. A worker writes its masks, and then a `NOTICE` into one
pipe, from which the node reads many at a time. No worker holds a lock, so any may stall or be killed.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from zlib import crc32

import msgspec

NOTICE = struct.Struct("qii")
"""A grammar's number, a sample, and how many masks it now has. A pipe never splits so short a write."""
_HEADER = struct.Struct("II")
"""A question's checksum and length."""


class MailboxShape(msgspec.Struct, frozen=True):
    num_samples: int
    max_masks: int
    """Of one sample: for its next token, and after each draft."""
    num_words: int
    """Of one mask."""


class Advance(msgspec.Struct, array_like=True):
    sample: int
    turn: int
    """It tells a question from the sample's last, which may have had the same tokens."""
    tokens: list[int]
    drafts: list[int]


_ADVANCES = msgspec.msgpack.Decoder(Advance)


class Mailbox:
    """Each sample has room for one question, and for the masks that answer it."""

    def __init__(self, descriptor: int, shape: MailboxShape) -> None:
        """`descriptor` is of a file in memory, and may be closed afterwards: the map keeps a copy."""
        self._question_bytes = 32 + 16 * shape.max_masks  # A token or a draft takes 5 at most.
        self._answer_bytes = 4 * shape.num_words * shape.max_masks
        size = shape.num_samples * (self._question_bytes + self._answer_bytes)
        os.ftruncate(descriptor, size)
        self._memory = mmap.mmap(descriptor, size)
        self.masks = memoryview(self._memory)[shape.num_samples * self._question_bytes :]
        """In the order of the fields of `shape`."""
        self._turns = [0] * shape.num_samples

    def ask(self, sample: int, tokens: list[int], drafts: list[int]) -> None:
        """For the node, which must not read this sample's masks again before the notice."""
        self._turns[sample] += 1
        body = msgspec.msgpack.encode(Advance(sample, self._turns[sample], tokens, drafts))
        question = _HEADER.pack(crc32(body), len(body)) + body
        start = sample * self._question_bytes
        self._memory[start : start + self._question_bytes] = question.ljust(self._question_bytes, b"\0")

    def questions(self) -> Iterator[Advance]:
        """For the worker: those that are new. One that is half written is left for the next bell."""
        for sample, last_turn in enumerate(self._turns):
            start = sample * self._question_bytes
            checksum, length = _HEADER.unpack_from(self._memory, start)
            body = self._memory[start + _HEADER.size : start + _HEADER.size + length]
            if body and crc32(body) == checksum and (advance := _ADVANCES.decode(body)).turn > last_turn:
                self._turns[sample] = advance.turn
                yield advance

    def answer(self, sample: int, masks: list[bytes]) -> None:
        start = sample * self._answer_bytes
        room = self.masks[start : start + self._answer_bytes]
        data = b"".join(masks)
        room[: len(data)] = data
