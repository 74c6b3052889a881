"""Which decoder and which prefiller suit a request. No I/O and no clock, so simulations run it as it is."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from kvbaton.router.routing.prefixes import CacheEstimate, HashedPrompt
from kvbaton.wire.v1.node_pb2 import LoadReport

POLICIES = ("cache-aware", "least-load", "round-robin")
TOKEN_WORTH = 8
"""The queued tokens that a prompt accepts on a prefiller for each that is cached there. More than one,
because work that is saved is saved for all who come after, and a second copy evicts something else."""
SPARE_SEQUENCES, SPARE_SHARE = 2, 0.25
"""A decoder that has the whole prompt may be ahead of another by this many sequences, plus this share of
the mean. So a popular prefix spreads as soon as there is load."""
SPARE_SECONDS = 0.1
"""Prompts that are queued on a decoder for this long count against it as much as that."""
QUEUED_STEPS = 1.5
"""A prompt that overtakes all others still waits for the steps in the pipeline."""
MAX_CATCH_UP = 100_000
"""The tokens of work by which a prefiller, such as a new one, can be behind the others."""


class NodeLoad:
    """What a policy knows of a node. Its owner keeps `load` true, and replaces `cache` after a restart."""

    def __init__(self, cache_tokens: int = 0, max_num_seqs: int = 0) -> None:
        self.load = 0
        """The unfinished sequences that this router has given it."""
        self.prompts: dict[object, int] = {}
        """The tokens that it is to compute of each prompt from this router that has no token yet."""
        self.max_num_seqs = max_num_seqs
        """The sequences that it runs at once, or 0 if that is not known."""
        self.cache = CacheEstimate(cache_tokens)
        self.report = LoadReport()
        self.unseen_tokens = 0
        """What it had to compute for other routers at its last report."""
        self.decode_turn = self.prefill_turn = 0
        """Of equals, the lowest goes first."""

    @property
    def backlog(self) -> int:
        return sum(self.prompts.values()) + self.unseen_tokens

    @property
    def recent_token_seconds(self) -> float:
        """Its pace as a prefiller, or 0 if it has been idle for long. One that was timed as slow would
        otherwise get no prompts, and so never be timed again."""
        report = self.report
        return (
            report.token_seconds if report.link_token_seconds or report.backlog_tokens or self.load else 0.0
        )

    def queued(self, num_tokens: int) -> float:
        """In tokens: what a prompt that long would wait for here, and what it would add to the waits of the
        longer prompts that it overtakes."""
        most = max(num_tokens, QUEUED_STEPS * self.report.step_tokens)
        return sum(min(each, most) for each in (*self.prompts.values(), self.unseen_tokens))

    def take_report(self, report: LoadReport) -> None:
        self.report = report
        self.unseen_tokens = max(0, report.backlog_tokens - sum(self.prompts.values()))


T = TypeVar("T", bound=NodeLoad)


class Policy:
    def __init__(self, name: str = POLICIES[0], has_state: bool = False) -> None:
        """With recurrent state, a decoder cannot go on from a prompt that was prefilled elsewhere, but only
        from the snapshots of answers that it reports."""
        assert name in POLICIES, name
        self._has_state = has_state
        self._weighs_cache = name == "cache-aware"
        self._weighs_load = name != "round-robin"

    def decoder(self, nodes: Sequence[T], prompt: HashedPrompt) -> tuple[T, int]:
        """Chooses one for good, and says how much of the prompt it should have cached."""
        spare = SPARE_SEQUENCES + SPARE_SHARE * sum(node.load for node in nodes) / len(nodes)
        length = len(prompt.tokens)

        def cost(node: T, cached: int) -> tuple[float, int]:
            is_full = 0 < node.max_num_seqs <= node.load
            credit = 0 if is_full else cached / length
            queued = max(0, node.queued(length) - cached * TOKEN_WORTH)
            debit = queued * node.report.token_seconds / SPARE_SECONDS
            return node.load + spare * (debit - credit) if self._weighs_load else 0, node.decode_turn

        node, cached = self._choose(nodes, prompt, cost)
        node.decode_turn = max(each.decode_turn for each in nodes) + 1
        self.decoded(node, prompt)
        return node, cached

    def decoded(self, node: T, prompt: HashedPrompt) -> None:
        """That decoder gets the KV of those tokens without prefilling them."""
        if not self._has_state:
            self._remember(node, prompt)

    def prefills_here(self, decoder: T, prompt: HashedPrompt) -> None:
        if self._has_state:
            self._remember(decoder, prompt)

    def prefiller(self, nodes: Sequence[T], prompt: HashedPrompt) -> tuple[T, int]:
        """The best one, and how much of the prompt it should have cached. If it is used, call `charge`."""
        fastest = min((node.recent_token_seconds or math.inf) for node in nodes)
        length = len(prompt.tokens)

        def cost(node: T, cached: int) -> tuple[float, int]:
            # One that still has streams is several times slower. Small differences are noise.
            slowness = max(1, round(node.recent_token_seconds / fastest))
            work = (node.backlog + length - cached) * slowness - cached * (TOKEN_WORTH - 1)
            return work if self._weighs_load else 0, node.prefill_turn

        return self._choose(nodes, prompt, cost)

    def holder(self, nodes: Sequence[T], prompt: HashedPrompt) -> tuple[T | None, int]:
        """The one that has the most of the prompt, and how much. Of equals, the least busy."""
        offers = [(node, self._match(node, prompt)) for node in nodes]
        return max(
            offers, key=lambda offer: (offer[1], -offer[0].load - len(offer[0].prompts)), default=(None, 0)
        )

    def charge(self, node: T, nodes: Sequence[T], prompt: HashedPrompt, num_tokens: int) -> None:
        """That prefiller, of those, computes this many tokens of the prompt."""
        latest = max(each.prefill_turn for each in nodes)
        # Turns that go by work make up for the conversations that stay where they are.
        by_work = max(node.prefill_turn, latest - MAX_CATCH_UP) + num_tokens
        node.prefill_turn = by_work if self._weighs_cache else latest + 1
        self._remember(node, prompt)

    def _match(self, node: T, prompt: HashedPrompt) -> int:
        return node.cache.match_with_gaps(prompt) if self._has_state else node.cache.match(prompt)

    def _remember(self, node: T, prompt: HashedPrompt) -> None:
        if self._weighs_cache:
            node.cache.add(prompt)

    def _choose(
        self, nodes: Sequence[T], prompt: HashedPrompt, cost: Callable[[T, int], tuple[float, int]]
    ) -> tuple[T, int]:
        offers = [(node, self._match(node, prompt) if self._weighs_cache else 0) for node in nodes]
        # What a node has of a prompt is often only an opening that all prompts share. Following that would
        # leave the other nodes, and their caches, empty for as long as the load is light.
        return min(offers, key=lambda offer: cost(offer[0], offer[1] * (offer[1] * 8 >= len(prompt.tokens))))
