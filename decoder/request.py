"""A request on a node, and what the node sends back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.core.sampling import Sampling
from kvbaton.core.tracing import Trace
from kvbaton.scheduler.batch import TokenLogprobs
from kvbaton.scheduler.sequence import Sequence
from kvbaton.text.grammar import Grammar
from kvbaton.wire.v1.generation_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason


@dataclass(slots=True)
class TokenOutput:
    """As `Token` in node.proto."""

    request: int
    sample: int
    token_id: int
    finish_reason: FinishReason = FINISH_REASON_UNSPECIFIED
    is_stop_token: bool = False
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    cached_tokens: int = 0


class PromptLogprobs(NamedTuple):
    """As in node.proto."""

    request: int
    start: int
    rows: list[TokenLogprobs]


class RequestFailure(NamedTuple):
    request: int
    error: RequestError


class RequestProgress(NamedTuple):
    """It has no token yet, but its prompt is being computed, or the prompts that are ahead of it."""

    request: int


class Prefetched(NamedTuple):
    """As in node.proto."""

    request: int
    is_whole: bool


class Crowded(NamedTuple):
    """It will lose its pages, or has, unless it goes to another decoder."""

    request: int


Output = TokenOutput | PromptLogprobs | RequestFailure | RequestProgress | Prefetched | Crowded


@dataclass(eq=False)
class Connection:
    """To one router. `send` gets all of a step's outputs for it at once."""

    send: Callable[[list[Output]], None]
    requests: dict[int, "Request"] = field(default_factory=dict)
    """Those that are not over, by number."""


@dataclass(eq=False, kw_only=True)
class Request:
    connection: Connection
    number: int
    prompt: list[int]
    sampling: Sampling
    arrived_at: float
    prefiller: str = ""
    """The fabric address of the node to ask for the prompt's KV."""
    head: int = 0
    """As in `Sequence`."""
    extras: PromptExtras = field(default_factory=PromptExtras)
    streams_prompt_logprobs: bool = False
    prefetches: bool = False
    """Whether it only pulls its KV into the prefix cache."""
    first_sample: int = 0
    output: list[int] = field(default_factory=list)
    """What a resumed sample has already produced."""
    trace: Trace | None = None
    traceparent: str = ""
    """For the prefiller: this node's span, or the router's if this node records none."""

    grammar: Grammar | None = None
    sequences: list[Sequence] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    cached_tokens: int | None = None
    """What the prefix cache had of the prompt at first, and not what it had after a preemption."""
    cancelled: bool = False
