"""Where a prompt is prefilled: on a prefiller, on its decoder, or its head on one and its tail on the other.

It goes where its first token comes soonest. A decoder offers only the room that its ITL target leaves, so
that choice never breaks the target. No I/O and no clock, so `kvbaton plan` runs it as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from kvbaton.core.config import LEAST_FETCH
from kvbaton.router.routing.policy import NodeLoad, Policy, T
from kvbaton.router.routing.prefixes import HashedPrompt

PREFERRED_SHARE, PREFERRED_SECONDS = 0.8, 0.02
"""A decoder must beat this share of the prefiller's time, less these seconds, because its streams slow down
while it prefills. So an idle prefiller gets every prompt."""


@dataclass(eq=False)
class Placement(Generic[T]):
    decoder: T
    prefiller: T | None = None
    head: int = 0
    """If not 0, the prefiller sends only this many tokens, and the decoder computes the rest."""
    holder: T | None = None
    holder_tokens: int = 0
    """The node that computes the prompt should pull this much from the holder."""

    @property
    def kind(self) -> str:
        return "shared" if self.head else "prefiller" if self.prefiller else "decoder"

    def release(self) -> None:
        """The prompt has its first token, or has been taken back."""
        for node in (self.decoder, self.prefiller):
            if node:
                node.prompts.pop(self, None)


def place(
    policy: Policy,
    decoder: T,
    held: int,
    prefillers: Sequence[T],
    prompt: HashedPrompt,
    is_fixed: bool,
    holders: Sequence[T] = (),
) -> Placement[T]:
    """`held` tokens should be in the decoder's cache. `is_fixed`: it goes to a prefiller if it can.
    `holders` are the nodes that can be pulled from."""
    length = len(prompt.tokens)
    # The decoder's estimate has had the whole prompt since it was chosen, so only `held` says what is there.
    holder, most = policy.holder([node for node in holders if node is not decoder], prompt)
    if decoder in holders and held >= most:
        holder, most = decoder, held
    placement, cached = Placement(decoder), 0
    if prefillers:
        prefiller, cached = policy.prefiller(prefillers, prompt)
        pulled = most if holder and _pays(prefiller, holder, most - cached) else cached
        here = most if holder and _pays(decoder, holder, most - held) and holder is not prefiller else held
        kind = "prefiller" if is_fixed else _soonest(decoder, here, prefiller, pulled, length)
        if kind == "shared" and pulled > cached:  # Its head would pass through the prefiller for nothing.
            kind = "decoder"
        if kind == "prefiller":
            if pulled > cached:
                placement.holder, placement.holder_tokens = holder, pulled
            cached = pulled
            placement.prefiller = prefiller
            prefiller.prompts[placement] = length - cached
            policy.charge(prefiller, prefillers, prompt, length - cached)
            return placement
        if kind == "shared":
            placement.prefiller = prefiller
            placement.head = held = cached
    if holder and not placement.prefiller and _pays(decoder, holder, most - held):
        placement.holder = holder
        placement.holder_tokens = held = most
    decoder.prompts[placement] = length - held
    policy.prefills_here(decoder, prompt)
    return placement


def _pays(node: NodeLoad, holder: NodeLoad, num_tokens: int) -> bool:
    """Whether to pull those tokens instead of computing them. A near tie is a pull, which saves work."""
    lost = num_tokens * (holder.report.link_token_seconds - node.report.token_seconds)
    return num_tokens >= LEAST_FETCH and (lost < PREFERRED_SECONDS or not node.report.token_seconds)


def _soonest(decoder: NodeLoad, held: int, prefiller: NodeLoad, cached: int, length: int) -> str:
    # A node that has timed no prompt is taken to be as fast as the other.
    there = prefiller.recent_token_seconds or decoder.report.token_seconds
    here = decoder.report.token_seconds or there
    link = prefiller.report.link_token_seconds
    # KV is sent while it is computed, so the slower of the two counts.
    remote = max(_delay(prefiller, length - cached) * there, _delay(prefiller, length - held) * link)
    if not prefiller.load:  # One that was a decoder until lately has streams too.
        remote = PREFERRED_SHARE * remote - PREFERRED_SECONDS
    options = [(remote, "prefiller"), (_delay(decoder, length - held) * here, "decoder")]
    # The tail waits for the head, so sharing pays only for a head that needs no computing.
    if cached > held:
        fetch = _delay(prefiller, 0) * there + (cached - held) * link
        options.append((fetch + _delay(decoder, length - cached) * here + PREFERRED_SECONDS, "shared"))
    return min(options)[1]


def _delay(node: NodeLoad, num_tokens: int) -> float:
    return num_tokens + node.queued(num_tokens)
