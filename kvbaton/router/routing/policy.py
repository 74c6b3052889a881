"""Which decoder and which prefiller take a request. No I/O and no clock, so simulations run it as it is."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from kvbaton.router.routing.prefixes import CacheEstimate, HashedPrompt

POLICIES = ("cache-aware", "least-load", "round-robin")
TOKEN_WORTH = 8
"""The queued tokens that a prompt accepts on a prefiller for each that is cached there. More than one,
because work that is saved is saved for all who come after, and a second copy evicts something else."""
SPARE_SEQUENCES, SPARE_SHARE = 2, 0.25
"""A decoder that has the whole prompt may be ahead of another by this many sequences, plus this share of
the mean. So a popular prefix spreads as soon as there is load."""
MAX_CATCH_UP = 100_000
"""The tokens of work by which a prefiller, such as a new one, can be behind the others."""


class NodeLoad:
    """What a policy knows of a node. Its owner keeps `load` true, and replaces `cache` after a restart."""

    def __init__(self, cache_tokens: int = 0, max_num_seqs: int = 0) -> None:
        self.load = 0
        """Unfinished sequences on a decoder; tokens still to compute on a prefiller."""
        self.max_num_seqs = max_num_seqs
        """The sequences that a decoder runs at once, or 0 if that is not known."""
        self.cache = CacheEstimate(cache_tokens)
        self.turn = 0
        """Of equals, the lowest goes first."""


T = TypeVar("T", bound=NodeLoad)


class Policy:
    def __init__(self, name: str = POLICIES[0]) -> None:
        assert name in POLICIES, name
        self._weighs_cache = name == "cache-aware"
        self._weighs_load = name != "round-robin"

    def decoder(self, nodes: Sequence[T], prompt: HashedPrompt) -> T:
        spare = SPARE_SEQUENCES + SPARE_SHARE * sum(node.load for node in nodes) / len(nodes)

        def worth(node: T) -> float:
            return 0 if 0 < node.max_num_seqs <= node.load else spare / len(prompt.tokens)

        node, _ = self._choose(nodes, prompt, worth)
        node.turn = max(each.turn for each in nodes) + 1
        return node

    def prefiller(self, nodes: Sequence[T], prompt: HashedPrompt) -> tuple[T, int]:
        """Also the tokens that it will have to compute, to add to its load until it has."""
        node, cached = self._choose(nodes, prompt, lambda _: TOKEN_WORTH)
        work = len(prompt.tokens) - cached
        latest = max(each.turn for each in nodes)
        # Turns that go by work make up for the conversations that stay where they are.
        node.turn = max(node.turn, latest - MAX_CATCH_UP) + work if self._weighs_cache else latest + 1
        return node, work

    def _choose(self, nodes: Sequence[T], prompt: HashedPrompt, worth: Callable[[T], float]) -> tuple[T, int]:
        """The least load, less the `worth` of each cached token."""
        weighs_cache = self._weighs_cache and len(nodes) > 1
        offers = [(node, node.cache.match(prompt) if weighs_cache else 0) for node in nodes]
        # What a node has of a prompt is often only an opening that all prompts share. Following that would
        # leave the other nodes, and their caches, empty for as long as the load is light.
        offers = [(node, cached if cached * 8 >= len(prompt.tokens) else 0) for node, cached in offers]

        def cost(offer: tuple[T, int]) -> tuple[float, int]:
            node, cached = offer
            load = node.load if self._weighs_load else 0
            return load - cached * worth(node), node.turn

        node, cached = min(offers, key=cost)
        if weighs_cache:
            node.cache.add(prompt)
        return node, cached
