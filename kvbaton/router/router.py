"""The one request path under gRPC and HTTP: admit, tokenize, check, dispatch."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import grpc

from kvbaton.core.errors import RequestError
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.router.adapters import Adapters
from kvbaton.router.dispatcher import Dispatcher
from kvbaton.router.generation import Generation, Prompt, Query
from kvbaton.router.limits import MAX_CHOICES, Limits
from kvbaton.router.media import Media, MediaFlags, Seen
from kvbaton.router.metrics import Metrics
from kvbaton.router.routing.cluster import Cluster
from kvbaton.router.routing.policy import Policy
from kvbaton.text.chat import Chat
from kvbaton.text.dialect import Dialect, DialectFlags
from kvbaton.text.stop import check_stop_strings
from kvbaton.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_CHARACTERS_PER_TOKEN = 128
"""No real text averages more, so a longer one is refused without spending seconds on tokenizing it."""
INLINE_CHARACTERS = 1024
"""Up to here, tokenizing takes about as long as a handover to a thread and back."""


class Router:
    def __init__(
        self,
        checkpoint: Checkpoint,
        names: Sequence[str],
        limits: Limits,
        secret: bytes,
        policy: Policy | None = None,
        dialect: DialectFlags | None = None,
        adapters: Adapters | None = None,
        media: MediaFlags | None = None,
    ) -> None:
        self._names, self.adapters = names, adapters or Adapters(checkpoint.config, names)
        self.tokenizer = Tokenizer(checkpoint)
        self.cluster = Cluster(checkpoint.config.digest, secret)
        self.metrics = Metrics()
        self._limits = limits
        self._dispatcher = Dispatcher(self.cluster, limits, self.metrics, policy or Policy())
        self._media = Media(checkpoint.vision, media or MediaFlags())
        self._tokenizing = 0
        self.dialect = Dialect(checkpoint, self.tokenizer, dialect or DialectFlags())
        self._admission = checkpoint.admission(checkpoint.config.max_positions)
        self._admission_within = functools.lru_cache(1)(
            lambda length: dataclasses.replace(self._admission, max_model_len=length)
        )

    @property
    def names(self) -> list[str]:
        return [*self._names, *self.adapters.by_name]

    @property
    def max_model_len(self) -> int:
        return self.cluster.max_model_len or self._admission.max_model_len

    def check_model(self, name: str) -> None:
        if name and name not in self._names and name not in self.adapters.by_name:
            raise RequestError(
                f"the model {name!r:.200} is not served here; use {self.names[0]!r}",
                grpc.StatusCode.NOT_FOUND,
            )

    def admit(self) -> None:
        """Refuses a request that cannot be served now. It is cheap, and comes before any work on one."""
        self.cluster.require_ready()
        queue = self._dispatcher.unanswered
        self._check_queue(len(queue) + self._tokenizing)
        # Behind such a wait, a newcomer would likely reach its deadline, and be refused only then.
        waited = time.monotonic() - next(iter(queue)).generation.arrived_at if queue else 0
        if waited > self._limits.queue_timeout / 2:
            raise _overloaded(f"the oldest queued request has waited {waited:.0f} s")

    async def generate(self, query: Query, hang_up: Callable[[], object]) -> Generation:
        """Call `admit` just before. Either every prompt is submitted or none.

        Use the result in a `with` block. `hang_up` drops the client, if it stops reading.
        """
        arrived_at = time.monotonic()
        self.check_model(query.model)
        if adapter := self.adapters.by_name.get(query.model):
            query = dataclasses.replace(query, adapter=adapter)
        if query.stop:
            self.tokenizer.require("a stop string")
            check_stop_strings(query.stop)
        if len(query.prompts) > 1 and (choices := len(query.prompts) * query.n) > MAX_CHOICES:
            raise RequestError(
                f"prompts times n is {choices}; the limit is {MAX_CHOICES}, so split the batch"
            )
        if seen := await self._see(query.prompts[0]):
            if query.truncate_prompt_tokens is not None:
                raise RequestError("truncate_prompt_tokens could cut an image in two; leave it out")
            query = dataclasses.replace(query, images=[each.image for each in seen])
        prompts = await self.tokenize(query.prompts, query.add_special_tokens, seen)
        admission = self._admission_within(self.max_model_len)
        if query.truncate_prompt_tokens is not None:
            prompts = _truncated(prompts, query, admission.max_model_len)
        samplings = [admission.check(prompt, query.sampling) for prompt in prompts]
        if query.tool_choice and isinstance(chat := query.prompts[0], Chat):
            form, grammar = self.dialect.plan(chat, prompts[0], query.tool_choice, samplings[0].constraint)
            query = dataclasses.replace(query, form=form) if form else query
            if grammar:
                query.sampling.constraint.grammar = grammar
                admission.check(prompts[0], query.sampling)

        # Nothing awaits from here on, so the nodes that are ready stay so.
        self.cluster.require_ready()
        if query.adapter or query.sampling.allowed_token_ids:
            self.cluster.require_current("adapters and allowed_token_ids")
        generation = Generation(query, prompts, self.tokenizer, arrived_at, hang_up)
        self._dispatcher.submit(generation, samplings)
        return generation

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits for the others to end."""
        self.cluster.shut()
        log.info("stopping, after at most %g s for %d requests", seconds, len(self._dispatcher.generations))
        deadline = time.monotonic() + seconds
        while self._dispatcher.generations and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        self.cluster.shut()
        message = "the router is stopping; send the request again"
        self._dispatcher.fail_all(RequestError(message, grpc.StatusCode.UNAVAILABLE))
        await self.cluster.close()

    async def tokenize(
        self, prompts: Sequence[Prompt], add_special_tokens: bool | None, seen: Sequence[Seen] = ()
    ) -> list[list[int]]:
        max_model_len, seen = self.max_model_len, seen or await self._see(prompts[0])

        def encode_all() -> list[list[int]]:
            return [self._encode(prompt, add_special_tokens, max_model_len, seen) for prompt in prompts]

        if not seen and sum(map(_characters, prompts)) <= INLINE_CHARACTERS:
            return encode_all()
        with self._preparing():
            return await asyncio.to_thread(encode_all)

    async def detokenize(self, ids: list[int]) -> str:
        size, limit = self._admission.vocab_size, self._admission.max_model_len
        if len(ids) > limit:
            raise RequestError(f"tokens has {len(ids)} ids; the limit is the model's context, {limit}")
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise RequestError(f"a token id in tokens is out of range; use 0 to {size - 1}")
        return await asyncio.to_thread(self.tokenizer.decode, ids)

    async def _see(self, prompt: Prompt) -> list[Seen]:
        if not (isinstance(prompt, Chat) and prompt.images):
            return []
        with self._preparing():
            return await self._media.read(prompt.images)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """A request that waits for a thread counts as queued."""
        self._check_queue(self._tokenizing)
        self._tokenizing += 1
        try:
            yield
        finally:
            self._tokenizing -= 1

    def _check_queue(self, queued: int) -> None:
        seats = sum(node.info.max_num_seqs for node in self.cluster.able("decoder"))
        if queued >= self._limits.queue_length(seats):
            raise _overloaded(f"{queued} requests are queued")

    def _encode(
        self, prompt: Prompt, add_special_tokens: bool | None, max_model_len: int, seen: Sequence[Seen]
    ) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)  # A chat template writes its own.
        self.tokenizer.require("text")
        text = prompt if isinstance(prompt, str) else self.dialect.render(prompt)
        if seen:
            text = self._media.spell(text, seen)
        if len(text) > max_model_len * MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"this model's maximum context length is {max_model_len} tokens, but the prompt has "
                f"{len(text)} characters; shorten the prompt"
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _truncated(prompts: list[list[int]], query: Query, max_model_len: int) -> list[list[int]]:
    if not (keep := query.truncate_prompt_tokens):
        raise RequestError("truncate_prompt_tokens must be -1, or at least 1")
    if keep < 0:
        keep = max(1, max_model_len - (query.sampling.max_tokens or 1))
    return [prompt[-keep:] for prompt in prompts]


def _overloaded(why: str) -> RequestError:
    return RequestError(
        f"the cluster is overloaded: {why}; try again later", grpc.StatusCode.RESOURCE_EXHAUSTED
    )


def _characters(prompt: Prompt) -> int:
    """Roughly how much text there is to tokenize."""
    if isinstance(prompt, Chat):
        turns = sum(len(str(value)) + 16 for message in prompt.messages for value in message.values())
        return turns + len(str(prompt.template_kwargs)) + len(str(prompt.tools))
    return len(prompt) if isinstance(prompt, str) else 0
