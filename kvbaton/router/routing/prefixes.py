"""What a router knows of a node's prefix cache: what the node reports, and what was sent there since."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property

from kvbaton.core.blocks import Block
from kvbaton.wire.v1.node_pb2 import CacheCursor, CacheReport

MAX_GUESSES, MAX_REPORTED = 1 << 18, 1 << 20
"""The blocks that are kept for one node, whatever it says that it holds."""
GUESS_REPORTS = 20
"""A guess lasts for this many reports, by when its prompt has most likely been computed."""


class HashedPrompt:
    """Hashed when first asked, which is never if no node has a cache."""

    def __init__(self, tokens: Sequence[int], scope: bytes = b"") -> None:
        self.tokens = tokens
        self.scope = scope

    @cached_property
    def blocks(self) -> list[Block]:
        """The full ones before the last token."""
        return Block.root(self.scope).following(self.tokens, len(self.tokens) - 1)


class CacheEstimate:
    """A node of an earlier release reports nothing. Its guesses last until they outgrow its capacity."""

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        """In tokens. 0 for a node with no prefix cache."""
        self.cursor = CacheCursor()
        """Where the node's next report must begin."""
        self._guesses: OrderedDict[int, tuple[int, int]] = OrderedDict()
        """By label: a block's tokens, and the number of reports before it was guessed."""
        self._num_guessed_tokens = self._num_reports = 0
        self._reported: set[int] = set()
        self._arriving = self._reported
        """Another set while a new log is being read, since that may take several reports."""

    def match(self, prompt: HashedPrompt) -> int:
        """How many of its first tokens the node should have."""
        guesses, reported, length = self._guesses, self._reported, 0
        for label, end in prompt.blocks if guesses or reported else ():
            if label not in reported and label not in guesses:
                break
            length = end
        return length

    def match_with_gaps(self, prompt: HashedPrompt) -> int:
        """The same, for a node that tells only of some of the blocks that it has."""
        guesses, reported = self._guesses, self._reported
        for label, end in reversed(prompt.blocks) if guesses or reported else ():
            if label in reported or label in guesses:
                return end
        return 0

    def add(self, prompt: HashedPrompt) -> None:
        if not self.capacity:
            return
        guesses, blocks = self._guesses, prompt.blocks
        for index in reversed(range(len(blocks))):  # So a block outlives those after it.
            label, end = blocks[index]
            size = end - blocks[index - 1].end if index else end
            self._num_guessed_tokens += size - guesses.pop(label, (0, 0))[0]
            guesses[label] = size, self._num_reports
        while self._num_guessed_tokens > self.capacity or len(guesses) > MAX_GUESSES:
            self._drop_oldest_guess()

    def take_report(self, report: CacheReport) -> None:
        if report.start != self.cursor:
            if report.start.offset:  # It answers an earlier question, which another report has too.
                return
            self._arriving = set()
        for change in report.changes:
            if not change & 1:
                self._arriving.discard(change)
            elif len(self._arriving) < MAX_REPORTED:
                self._arriving.add(change - 1)
        self.cursor = CacheCursor(log=report.start.log, offset=report.start.offset + len(report.changes))
        if report.has_more:
            return
        self._reported = self._arriving
        self._num_reports += 1
        while self._guesses and next(iter(self._guesses.values()))[1] < self._num_reports - GUESS_REPORTS:
            self._drop_oldest_guess()

    def _drop_oldest_guess(self) -> None:
        _, (size, _) = self._guesses.popitem(last=False)
        self._num_guessed_tokens -= size
