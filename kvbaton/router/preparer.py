"""From what a client asks for to what decoders are sent: rendering, tokenizing, checking and encoding.

All of it is plain code with no loop, so that it can run in a worker. What it returns is cheap to take over.
"""

import enum
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from xxhash import xxh3_64_intdigest

from kvbaton.core.config import LOGPROBS_MODES
from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import MAX_BAD_WORDS, Admission, Constraint, Sampling
from kvbaton.router import limits
from kvbaton.router.inputs import Echo, GenerationInput, PreparedInput, PromptType
from kvbaton.router.media import ImageReader, LoadedImage
from kvbaton.text.chat import Conversation
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.dialect import Dialect
from kvbaton.text.json_schema import enforceable_text
from kvbaton.text.output_parser import OutputForm
from kvbaton.text.stop import check_stop_strings
from kvbaton.text.structural_tag import structural_grammar
from kvbaton.text.tokenizer import Tokenizer
from kvbaton.wire.v1 import generation_pb2, node_pb2

MAX_CHARACTERS_PER_TOKEN = 128
"""No real text averages more, so a longer one is refused without tokenizing any of it."""
MAX_BAD_WORD_CHARACTERS = 256


class Lane(enum.IntEnum):
    """Where a request is prepared. The two kinds of worker keep short work from waiting for long work."""

    LOOP = 0
    SHORT = 1
    LONG = 2


class WrongLaneError(Exception):
    """The request has turned out to need the lane that is the argument."""


@dataclass(frozen=True)
class Preparer:
    tokenizer: Tokenizer
    dialect: Dialect
    images: ImageReader
    admission: Admission
    """With the `max_model_len` of the decoders."""
    max_positions: int
    ignored_fields: frozenset[str]
    lane: Lane = Lane.LOOP
    fetched: Mapping[str, bytes] = field(default_factory=dict)
    """The request's images that are on other hosts, by URL."""

    def prepare(self, inputs: GenerationInput) -> PreparedInput:
        wire = inputs.sampling
        chat = inputs.prompts[0] if isinstance(inputs.prompts[0], Conversation) else None
        if wire.HasField("constraint") or (chat and chat.tool_choice and chat.tool_choice.is_held):
            self._require(Lane.SHORT)  # A few bytes of grammar can take seconds.
        if inputs.stop:
            self.tokenizer.require("a stop string")
            check_stop_strings(inputs.stop)
        self.admission.fill_in(wire, inputs.given_penalties)
        self._encode_bad_words(wire)
        self._mark_thinking(wire)
        asked_stop_ids = frozenset(wire.stop_token_ids)
        if chat and not wire.ignore_eos:
            wire.stop_token_ids.extend(sorted(self.dialect.stop_ids - asked_stop_ids))
        _check_batch(inputs)
        images = self._read_images(inputs.prompts[0])
        if images and inputs.truncate_prompt_tokens is not None:
            raise RequestError("truncate_prompt_tokens could cut an image in two; leave it out")
        prompts = self._prompts(inputs, images)
        shared = self.admission.check(prompts[0], wire)
        _check_prompt_logprobs(sum(map(len, prompts)), shared)
        samplings = [self._own_sampling(prompt, wire, shared) for prompt in prompts]
        form = self._constrain(chat, prompts[0], inputs, shared)

        if chat:  # A constraint counts every byte, even a leading space.
            starts_text = [not (chat.continue_final_message or shared.constraint)]
        else:
            skipped = self.tokenizer.special_ids if inputs.skip_special_tokens else frozenset()
            starts_text = list(map(skipped.issuperset, prompts))
        echoed = zip(inputs.prompts, prompts, strict=True) if inputs.echo else ()
        settings = node_pb2.Submit(sampling=wire, images=[each.image for each in images])
        return PreparedInput(
            model=inputs.model,
            prompts=prompts,
            samplings=samplings,
            encoded_prompts=[node_pb2.Submit(prompt=each.tolist()).SerializeToString() for each in prompts],
            encoded_settings=settings.SerializeToString(),
            stop=inputs.stop,
            stop_token_ids=asked_stop_ids,
            include_stop_str_in_output=inputs.include_stop_str_in_output,
            skip_special_tokens=inputs.skip_special_tokens,
            starts_text=starts_text,
            form=form,
            marker_ids=form.marker_ids if form else self._unparsed_markers(chat),
            echoes=[self._echo(given, ids, inputs) for given, ids in echoed],
            # The first image alone, so that a chat which adds another still finds its node.
            image_hash=xxh3_64_intdigest(images[0].image.data) if images else None,
            has_seed=wire.HasField("seed"),
            new_fields=_new_fields(shared),
        )

    def tokenize(self, prompt: str | Conversation, add_special_tokens: bool | None) -> Sequence[int]:
        """The text need not fit the context."""
        text = self._text(prompt, self._read_images(prompt))
        ids = self._encode(prompt, text, add_special_tokens, limits.MAX_TOKENIZED)
        if ids is None:
            raise RequestError(
                f"the text has over {limits.MAX_TOKENIZED} tokens, which is the limit; split it"
            )
        return ids

    def detokenize(self, ids: list[int]) -> str:
        if len(ids) > self.max_positions:
            raise RequestError(
                f"tokens has {len(ids)} ids; the limit is the model's context, {self.max_positions}"
            )
        self.admission.check_ids("tokens", ids)
        return self.tokenizer.decode(ids)

    def _require(self, lane: Lane) -> None:
        if self.lane < lane:
            raise WrongLaneError(lane)

    def _encode_bad_words(self, wire: generation_pb2.Sampling) -> None:
        """As in vLLM, a word is also banned after a space, if that only changes its first token."""
        if len(wire.bad_words) > MAX_BAD_WORDS:
            raise RequestError(f"bad_words has {len(wire.bad_words)} entries; the limit is {MAX_BAD_WORDS}")
        for word in wire.bad_words:
            self.tokenizer.require("bad_words")
            if not 0 < len(word := word.lstrip()) <= MAX_BAD_WORD_CHARACTERS:
                raise RequestError(
                    f"each of bad_words must have 1 to {MAX_BAD_WORD_CHARACTERS} characters after its spaces"
                )
            plain = self.tokenizer.encode(word, add_special_tokens=False)
            spaced = self.tokenizer.encode(f" {word}", add_special_tokens=False)
            wire.bad_token_ids.add(ids=plain)
            if len(spaced) == len(plain) and spaced[:1] != plain[:1]:
                wire.bad_token_ids.add(ids=spaced)
        wire.ClearField("bad_words")

    def _mark_thinking(self, wire: generation_pb2.Sampling) -> None:
        if not wire.HasField("thinking_token_budget"):
            return
        reasoning = self.dialect.reasoning
        if self.dialect.reasons or self.tokenizer.added_ids([reasoning.end]):
            wire.thinking_start.ids[:] = self.tokenizer.encode(reasoning.start, add_special_tokens=False)
            wire.thinking_end.ids[:] = self.tokenizer.encode(reasoning.end, add_special_tokens=False)
            if reasoning.restart:
                wire.bad_token_ids.add(ids=self.tokenizer.encode(reasoning.restart, add_special_tokens=False))
        else:  # A model that does not reason meets any budget.
            wire.ClearField("thinking_token_budget")

    def _unparsed_markers(self, chat: Conversation | None) -> Sequence[int]:
        return self.dialect.reasoning_ids if chat and not chat.tool_choice else ()

    def _read_images(self, prompt: PromptType) -> list[LoadedImage]:
        if not (isinstance(prompt, Conversation) and prompt.images):
            return []
        self.images.check(prompt.images, self.fetched)
        self._require(Lane.LONG)  # A few bytes can hold many pixels.
        return self.images.read(prompt.images, self.fetched)

    def _prompts(self, inputs: GenerationInput, images: list[LoadedImage]) -> list["array[int]"]:
        max_model_len = self.admission.max_model_len
        if (keep := inputs.truncate_prompt_tokens) == 0:
            raise RequestError("truncate_prompt_tokens must be -1, or at least 1")
        if keep and keep < 0:
            keep = max(1, max_model_len - (inputs.sampling.max_tokens or 1))
        limit = min(max(limits.MAX_BATCH_TOKENS, max_model_len), limits.MAX_SAMPLE_TOKENS // inputs.n)
        prompts = []
        total = 0
        for prompt in inputs.prompts:
            ids: Sequence[int] | None
            if isinstance(prompt, list):
                ids = prompt
            else:
                text = self._text(prompt, images)
                ids = self._encode(prompt, text, inputs.add_special_tokens, None if keep else max_model_len)
                if ids is None:
                    raise self._too_long(text)
            if keep and len(ids) > keep:
                ids = self._truncate(prompt, ids, keep, inputs)
            self.admission.fit(ids, inputs.sampling)
            prompts.append(array("i", ids))
            if (total := total + len(ids)) > limit:
                raise RequestError(
                    f"the prompts have over {limit} tokens together, the limit where n is {inputs.n}; "
                    "split the request"
                )
        return prompts

    def _truncate(
        self, prompt: PromptType, ids: Sequence[int], keep: int, inputs: GenerationInput
    ) -> Sequence[int]:
        side = inputs.truncation_side
        before: list[int] = []
        after: list[int] = []
        if side and _adds_special_tokens(prompt, inputs.add_special_tokens):
            before, after = self.tokenizer.wrapping()
        if (room := keep - len(before) - len(after)) < 0:
            return ids[:keep] if side == "right" else ids[-keep:]
        start = len(before) if side == "right" else len(ids) - len(after) - room
        return [*before, *ids[start : start + room], *after]

    def _text(self, prompt: str | Conversation, images: Sequence[LoadedImage]) -> str:
        self.tokenizer.require("text")
        text = prompt if isinstance(prompt, str) else self.dialect.render(prompt)
        if images:
            text = self.images.expand_placeholders(text, images)
        if len(text) > self.admission.max_model_len * MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(text)
        return text

    def _encode(
        self, prompt: PromptType, text: str, add_special_tokens: bool | None, limit: int | None
    ) -> Sequence[int] | None:
        adds = _adds_special_tokens(prompt, add_special_tokens)
        return self.tokenizer.encode_within(text, limit, add_special_tokens=adds)

    def _too_long(self, text: str) -> RequestError:
        return RequestError(
            f"this model's maximum context length is {self.admission.max_model_len} tokens, but the prompt "
            f"has {len(text)} characters, which make more; shorten the prompt"
        )

    def _own_sampling(
        self, prompt: Sequence[int], wire: generation_pb2.Sampling, shared: Sampling
    ) -> Sampling:
        """Without the lists and the constraint, which only decoders need."""
        return Sampling(
            max_tokens=self.admission.max_tokens(len(prompt), wire),
            min_tokens=shared.min_tokens,
            n=shared.n,
            temperature=shared.temperature,
            top_p=shared.top_p,
            seed=shared.seed if wire.HasField("seed") else secrets.randbits(63),
            logprobs=shared.logprobs,
            prompt_logprobs=shared.prompt_logprobs,
            cache_salt=shared.cache_salt,
        )

    def _constrain(
        self,
        chat: Conversation | None,
        prompt: Sequence[int],
        inputs: GenerationInput,
        shared: Sampling,
    ) -> OutputForm | None:
        """Puts the constraint that decoders must enforce into `inputs.sampling`."""
        wire = inputs.sampling
        content = shared.constraint
        if content and content.kind == "json_schema":
            content = replace(content, text=enforceable_text(content.text, inputs.closes_objects))
            wire.constraint.json_schema = content.text
        elif content and content.kind == "structural_tag":
            content = Constraint(
                "grammar", structural_grammar(content.text, self.tokenizer, inputs.closes_objects)
            )
            wire.constraint.grammar = content.text
        form = None
        if chat and chat.tool_choice:
            form, grammar = self.dialect.plan(chat, prompt, chat.tool_choice, content)
            if grammar:
                wire.constraint.grammar = grammar
        if wire.HasField("constraint"):
            self.admission.check(prompt, wire)
        return form

    def _echo(self, given: PromptType, ids: Sequence[int], inputs: GenerationInput) -> Echo:
        detokenizer = Detokenizer(self.tokenizer, at_start=True, skip_special_tokens=False)
        pieces = list(map(detokenizer.feed, ids))
        decoded = "".join(pieces)
        cut = inputs.truncate_prompt_tokens is not None and not decoded.endswith(str(given))
        text = given if isinstance(given, str) and not cut else decoded
        offsets = array("i")
        offset = len(text) - len(decoded)  # The tokenizer may have added something in front.
        for piece in pieces:
            offsets.append(max(0, offset))
            offset += len(piece)
        return Echo(text, offsets)


def _adds_special_tokens(prompt: PromptType, asked: bool | None) -> bool:
    """A chat template writes its own."""
    return not isinstance(prompt, list) and (isinstance(prompt, str) if asked is None else asked)


def _new_fields(sampling: Sampling) -> list[str]:
    uses = {
        "bad_words": sampling.bad_token_ids,
        "thinking_token_budget": sampling.thinking,
        "logprob_token_ids": sampling.logprob_token_ids,
        "--logprobs-mode": sampling.logprobs_mode != LOGPROBS_MODES[0]
        and (sampling.logprobs, sampling.prompt_logprobs) != (None, None),
    }
    return [name for name, is_used in uses.items() if is_used]


def _check_batch(inputs: GenerationInput) -> None:
    """Each prompt takes its own copy of the settings to a decoder."""
    count = len(inputs.prompts)
    wire = inputs.sampling
    num_ids = len(wire.logit_bias) + len(wire.allowed_token_ids) + len(wire.stop_token_ids)
    num_ids += sum(len(run.ids) for run in wire.bad_token_ids)
    for what, product, limit in (
        ("n", count * inputs.n if count > 1 else 0, limits.MAX_CHOICES),
        (
            "the ids in logit_bias, allowed_token_ids, stop_token_ids and bad_words",
            count * num_ids,
            limits.MAX_BATCH_IDS,
        ),
        ("the constraint's bytes", count * wire.constraint.ByteSize(), limits.MAX_BATCH_CONSTRAINT_BYTES),
    ):
        if product > limit:
            raise RequestError(f"prompts times {what} is {product}; the limit is {limit}, so split the batch")


def _check_prompt_logprobs(num_tokens: int, sampling: Sampling) -> None:
    if sampling.prompt_logprobs is not None:
        count = num_tokens * sampling.n * (1 + sampling.prompt_logprobs)
        if count > limits.MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"the prompts' tokens, times n, times their logprobs, make {count}; the limit is "
                f"{limits.MAX_PROMPT_LOGPROBS}, so ask for fewer"
            )
