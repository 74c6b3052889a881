"""The one request path under gRPC and HTTP: tokenize, check, choose nodes, submit."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence

import grpc

from kvbaton.errors import RequestError
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.router.cluster import Cluster
from kvbaton.router.generation import Generation, Prompt, Query
from kvbaton.router.metrics import Metrics
from kvbaton.text.chat import Chat, ChatTemplate
from kvbaton.text.stop import check_stop_strings
from kvbaton.text.tokenizer import Tokenizer

MAX_REQUEST_BYTES = 16 << 20
MAX_CHOICES = 1024
"""Prompts times n."""
MAX_CHARACTERS_PER_TOKEN = 128
"""No real text averages more, so a longer one is refused without spending seconds on tokenizing it."""
INLINE_CHARACTERS = 1024
"""Up to here, tokenizing takes about as long as a handover to a thread and back."""


class Router:
    def __init__(self, checkpoint: Checkpoint, names: Sequence[str]) -> None:
        self.names = names
        self.tokenizer = Tokenizer(checkpoint)
        self.cluster = Cluster(checkpoint.config.digest)
        self.metrics = Metrics()
        self._template = ChatTemplate(checkpoint)
        self._admission = checkpoint.admission(checkpoint.config.max_positions)

    @property
    def max_model_len(self) -> int:
        return self.cluster.max_model_len or self._admission.max_model_len

    def check_model(self, name: str) -> None:
        if name and name not in self.names:
            raise RequestError(
                f"the model {name!r:.200} is not served here; use {self.names[0]!r}",
                grpc.StatusCode.NOT_FOUND,
            )

    async def generate(self, query: Query) -> Generation:
        """Either every prompt is submitted or none. Use the result in a `with` block."""
        arrived_at = time.monotonic()
        self.check_model(query.model)
        if query.stop:
            self.tokenizer.require("a stop string")
            check_stop_strings(query.stop)
        if len(query.prompts) > 1 and (choices := len(query.prompts) * query.n) > MAX_CHOICES:
            raise RequestError(
                f"prompts times n is {choices}; the limit is {MAX_CHOICES}, so split the batch"
            )
        prompts = await self.tokenize(query.prompts, query.add_special_tokens)
        admission = dataclasses.replace(self._admission, max_model_len=self.max_model_len)
        for prompt in prompts:
            admission.check(prompt, query.sampling)

        # Nothing awaits from here on, so the nodes that are ready stay so.
        self.cluster.require_ready()
        generation = Generation(query, self.tokenizer, self.metrics, arrived_at)
        for prompt in prompts:
            decoder = self.cluster.choose("decoder", len(prompt))
            assert decoder, "the prompt was admitted against every ready decoder's limit"
            generation.submit(prompt, decoder, self.cluster.choose("prefiller", len(prompt)))
        return generation

    async def tokenize(self, prompts: Sequence[Prompt], add_special_tokens: bool | None) -> list[list[int]]:
        max_model_len = self.max_model_len

        def encode_all() -> list[list[int]]:
            return [self._encode(prompt, add_special_tokens, max_model_len) for prompt in prompts]

        if sum(map(_characters, prompts)) <= INLINE_CHARACTERS:
            return encode_all()
        return await asyncio.to_thread(encode_all)

    def _encode(self, prompt: Prompt, add_special_tokens: bool | None, max_model_len: int) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)  # A chat template writes its own.
        self.tokenizer.require("text")
        text = prompt if isinstance(prompt, str) else self._template.render(prompt)
        if len(text) > max_model_len * MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"this model's maximum context length is {max_model_len} tokens, but the prompt has "
                f"{len(text)} characters; shorten the prompt"
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _characters(prompt: Prompt) -> int:
    """Roughly how much text there is to tokenize."""
    if isinstance(prompt, Chat):
        turns = sum(len(text) + 16 for message in prompt.messages for text in message.values())
        return turns + len(str(prompt.template_kwargs))
    return len(prompt) if isinstance(prompt, str) else 0
