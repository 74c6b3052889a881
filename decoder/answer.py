"""The samples of a request, as a decoder's scheduler has them."""

from dataclasses import dataclass

from decoder.request import Request
from kvbaton.core.errors import outcome
from kvbaton.engine.sample import Sample
from kvbaton.text.grammar import Matcher


@dataclass(eq=False, kw_only=True)
class Answer(Sample):
    request: Request
    matcher: Matcher | None
    transfer: int = -1
    asked_at: float = 0.0
    since: float = 0.0
    """When its KV arrived, until the next token."""
    prefills_since: float = 0.0
    """When this node began to compute its KV instead, until the next token."""
    reported: int = 0
    """Its output so far, which during a commit is behind its tokens."""
    cached_tokens: int | None = None
    """What the prefix cache had of its prompt at first: not what it found again after a preemption."""


def answers_to(request: Request) -> list[Answer]:
    """The first is to be queued, and forks the others. Raises if its grammar or its adapter was refused."""
    prompt, sampling = request.prompt, request.sampling
    matchers = outcome(request.matchers) if request.matchers else None
    adapter = outcome(request.adapter) if request.adapter else None
    # Prompt logprobs need the logits of every position, which only a local prefill has.
    scored = sampling.prompt_logprobs is not None and not request.output
    lead, *siblings = (
        Answer(
            tokens=prompt + request.output,
            prompt_length=len(prompt),
            limit=len(prompt) + sampling.max_tokens,
            stop_tokens=sampling.stop_token_ids,
            remote=bool(request.prefiller) and not scored,
            sampling=sampling,
            adapter=adapter,
            pictures=request.pictures,
            remote_until=int(request.pictures[-1].positions[-1]) + 1 if request.pictures else 0,
            reported=len(request.output),
            index=request.first_sample + index,
            request=request,
            matcher=matchers[index] if matchers else None,
        )
        for index in range(sampling.n)
    )
    lead.siblings, lead.hashes = siblings, request.hashes
    lead.queued_at, lead.scores_prompt = request.arrived_at, scored
    return [lead, *siblings]
