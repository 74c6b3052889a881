"""A request on a decoder, and what it sends back."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.core.sampling import Sampling
from kvbaton.scheduler.prefix import PageHashes
from kvbaton.wire.v1.generation_pb2 import FinishReason

if TYPE_CHECKING:  # These bring torch, which a daemon imports only after it has bound its ports.
    import numpy as np

    from kvbaton.engine.sample import Logprobs
    from kvbaton.lora.cache import LoraWeights
    from kvbaton.multimodal.processor import PromptImage
    from kvbaton.text.grammar import Matcher


class Token(NamedTuple):
    request: int
    sample: int
    token_id: int
    finish_reason: FinishReason
    is_stop_token: bool
    logprobs: "Logprobs | None"
    prompt_logprobs: "list[Logprobs] | None"
    cached_tokens: int = 0


class Failure(NamedTuple):
    request: int
    error: RequestError


@dataclass(eq=False)
class Client:
    """One router. Its queue gets a list for each step, and None at the end."""

    outputs: SimpleQueue[list[Token | Failure] | None] = field(default_factory=SimpleQueue)
    requests: dict[int, "Request"] = field(default_factory=dict)


@dataclass(eq=False)
class Request:
    client: Client
    number: int
    prompt: list[int]
    sampling: Sampling
    prefiller: str
    arrived_at: float
    first_sample: int = 0
    output: list[int] = field(default_factory=list)
    """What a resumed sample has already produced."""
    details: PromptExtras = field(default_factory=PromptExtras)
    pictures: "list[PromptImage]" = field(default_factory=list)
    hashes: PageHashes | None = None
    matchers: "Future[list[Matcher]] | None" = None
    """One for each sample, if it has a constraint."""
    adapter: "Future[LoraWeights] | None" = None
    unending: "np.ndarray | None" = None
    """The mask that holds until `min_tokens`."""
    allowed: "np.ndarray | None" = None
    """The mask of `allowed_token_ids`."""
    prompt_logprobs: "list[Logprobs]" = field(default_factory=list)
    cancelled: bool = False
