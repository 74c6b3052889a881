"""A request as a client asks for it, and as it is once prepared."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from kvbaton.core.sampling import Sampling
from kvbaton.text.chat import Conversation
from kvbaton.text.output_parser import OutputForm
from kvbaton.wire.v1 import generation_pb2, node_pb2

PromptType = str | list[int] | Conversation


@dataclass(frozen=True)
class GenerationInput:
    """Whichever protocol the client speaks."""

    model: str
    prompts: Sequence[PromptType]
    sampling: generation_pb2.Sampling
    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    """Keep only this many; -1 for as many as leave room for the output."""
    truncation_side: str | None = None
    """The side that is cut, by default the left. If it is given, the tokenizer's own additions are kept."""
    given_penalties: Sequence[str] = ()
    """Those that the request sets, even to 0."""
    closes_objects: bool = False
    """Whether a schema's objects allow only the properties that they list."""
    echo: bool = False

    @property
    def n(self) -> int:
        return self.sampling.n or 1


class Echo(NamedTuple):
    text: str
    offsets: Sequence[int]
    """Where each of the prompt's tokens starts in it."""


@dataclass(kw_only=True)
class PreparedInput:
    """Checked and encoded. Whatever can be long is an array or bytes, which cost the loop nothing."""

    model: str
    prompts: Sequence[Sequence[int]]
    samplings: Sequence[Sampling]
    encoded_prompts: Sequence[bytes]
    encoded_settings: bytes
    """These two are parts of a `Submit`."""
    stop: Sequence[str]
    stop_token_ids: frozenset[int]
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    starts_text: Sequence[bool]
    """For each prompt: its output continues no text, and so has no leading space."""
    form: OutputForm | None
    marker_ids: Collection[int] = ()
    """Special tokens that keep their text."""
    echoes: Sequence[Echo]
    image_hash: int | None
    has_seed: bool = False
    new_fields: Sequence[str] = ()
    """What it uses that a node would pass over if that is too old to report its version."""
    request_id: str = ""
    adapter: node_pb2.Adapter | None = None
    """What `model` named when the call came."""

    @property
    def n(self) -> int:
        return self.samplings[0].n

    def draw_seeds(self, seeds: Random) -> None:
        """For --seed. A request's own seed comes first."""
        if not self.has_seed:
            self.samplings = [replace(each, seed=seeds.getrandbits(63)) for each in self.samplings]

    @property
    def cache_scope(self) -> bytes:
        """All but the tokens that decides whether two prompts share cached pages."""
        adapter = self.adapter.digest if self.adapter else ""
        return f"{adapter} {self.image_hash} {self.samplings[0].cache_salt}".encode()
