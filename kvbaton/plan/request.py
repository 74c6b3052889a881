"""A request as the simulation needs it. Hashing is slow, so it is done once for all the runs of a search."""

from array import array
from typing import Any, NamedTuple, Self

from kvbaton.bench.trace import Arrival
from kvbaton.router.routing.prefixes import Prompt
from kvbaton.scheduler.prefix import PageHashes


class TraceRequest(NamedTuple):
    arrival: Arrival
    prompt: Prompt
    """For the router."""
    page_hashes: list[bytes]
    """For the nodes."""

    @classmethod
    def hashed(cls, arrival: Arrival, index: int, page_size: int) -> Self:
        tokens: Any = array("i")
        for name in arrival.blocks:
            tokens += array("i", [name]) * min(arrival.block_tokens, arrival.prompt_tokens - len(tokens))
        tokens += array("i", [-1 - index]) * (arrival.prompt_tokens - len(tokens))
        prompt = Prompt(range(len(tokens)))  # Of the tokens themselves, only their number is kept.
        prompt.blocks = Prompt(tokens).blocks
        return cls(arrival, prompt, PageHashes(page_size).extend(tokens, len(tokens) // page_size))

    @classmethod
    def unhashed(cls, arrival: Arrival) -> Self:
        return cls(arrival, Prompt(range(arrival.prompt_tokens)), [])
