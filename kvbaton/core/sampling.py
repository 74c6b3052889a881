"""A request's sampling settings, checked once where they enter a process."""

import json
import math
import secrets
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kvbaton.core.config import LOGPROBS_MODES
from kvbaton.core.errors import RequestError
from kvbaton.wire.v1 import generation_pb2

MAX_SAMPLES = 128
MAX_LOGPROBS = 20
MAX_CONSTRAINT_BYTES = 256 << 10
MAX_SALT = 1024
MAX_BAD_WORDS = 128
MAX_BAD_TOKENS = 2048
"""Of all of them together. A word makes up to two runs, with a space before it and without."""
MAX_MARKER_TOKENS = 16
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
"""The settings that a checkpoint can give defaults for, as they are without one."""
PENALTIES = ("presence_penalty", "frequency_penalty")
"""On the wire their 0 is the same as no value, so only a router can give them defaults."""
GREEDY_BELOW = 1e-5
"""Lower temperatures would overflow the scores, and pick the likeliest token anyway."""


def count_mask_words(vocab_size: int) -> int:
    """A mask has a bit for each token, in words of 32."""
    return -(-vocab_size // 32)


@dataclass(frozen=True)
class Constraint:
    kind: str
    """The name of a field of `kvbaton.v1.Constraint`."""
    text: str
    """A schema, pattern or grammar; for a choice, the options as a JSON list."""


@dataclass(frozen=True, eq=False)
class LogitBias:
    """As arrays, because it may name every token, and each sample's first step reads it."""

    ids: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class ThinkingBudget:
    num_tokens: int
    start: list[int]
    end: list[int]
    """The tokens that open reasoning, and those that close it."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    n: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: LogitBias | None = None
    stop_token_ids: frozenset[int] = frozenset()
    """Includes the model's end-of-sequence tokens, unless the request ignores them."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None
    cache_salt: str = ""
    allowed_token_ids: frozenset[int] = frozenset()
    """Empty allows all."""
    bad_token_ids: Sequence[Sequence[int]] = ()
    thinking: ThinkingBudget | None = None
    logprob_token_ids: Sequence[int] = ()
    logprobs_mode: str = LOGPROBS_MODES[0]

    @property
    def masked(self) -> bool:
        """Whether each of its tokens needs a mask."""
        return bool(self.constraint or self.allowed_token_ids or self.bad_token_ids or self.thinking)

    @property
    def has_custom_logprobs(self) -> bool:
        is_custom = bool(self.logprob_token_ids) or self.logprobs_mode != LOGPROBS_MODES[0]
        return is_custom and self.logprobs is not None

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


@dataclass(frozen=True)
class Admission:
    """What a model and its nodes accept, and the defaults that they fill in."""

    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    defaults: Mapping[str, float]
    has_chosen_defaults: bool = False
    """Whether flags have set them, and not the checkpoint alone."""
    max_new_tokens: int | None = None
    logprobs_mode: str | None = None

    def fill_in(self, wire: generation_pb2.Sampling, given_penalties: Collection[str] = ()) -> None:
        """On a router: what its flags have chosen holds whatever the decoders' flags say."""
        for name in PENALTIES:
            if not (name in given_penalties or getattr(wire, name)):
                setattr(wire, name, self.defaults.get(name, 0))
        for name, neutral in NEUTRAL.items() if self.has_chosen_defaults else ():
            if not wire.HasField(name):
                value = self.defaults.get(name, neutral)
                setattr(wire, name, int(min(value, self.vocab_size)) if name == "top_k" else value)
        if wire.HasField("logprobs") or wire.HasField("prompt_logprobs"):
            wire.logprobs_mode = wire.logprobs_mode or self.logprobs_mode or ""

    def check(self, prompt: Sequence[int], wire: generation_pb2.Sampling) -> Sampling:
        max_tokens = self.fit(prompt, wire)
        self.check_ids("stop_token_ids", wire.stop_token_ids)
        self.check_ids("allowed_token_ids", wire.allowed_token_ids)
        _within("the length of cache_salt", len(wire.cache_salt), 0, MAX_SALT)

        def setting(name: str, low: float, high: float) -> float:
            default = self.defaults.get(name, NEUTRAL.get(name, 1))
            return _within(name, getattr(wire, name) if wire.HasField(name) else default, low, high)

        def alternatives(name: str) -> int | None:
            return int(setting(name, 0, min(MAX_LOGPROBS, self.vocab_size))) if wire.HasField(name) else None

        if (constraint := _constraint(wire.constraint)) and wire.allowed_token_ids:
            raise RequestError("allowed_token_ids cannot go with structured output or enforced tool calls")
        temperature = setting("temperature", 0, 100)
        top_k = int(setting("top_k", -1, math.inf))
        logprobs = alternatives("logprobs")
        if chosen := self._logprob_token_ids(wire):
            logprobs = max(logprobs or 0, 1 + len(chosen))
        if (mode := wire.logprobs_mode or self.logprobs_mode or LOGPROBS_MODES[0]) not in LOGPROBS_MODES:
            raise RequestError(f"logprobs_mode must be one of {', '.join(LOGPROBS_MODES)}, not {mode!r:.40}")
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=wire.min_tokens,
            n=int(setting("n", 1, MAX_SAMPLES)),
            temperature=temperature if temperature >= GREEDY_BELOW else 0.0,
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            top_p=setting("top_p", 0, 1),
            min_p=setting("min_p", 0, 1),
            seed=wire.seed if wire.HasField("seed") else secrets.randbits(63),
            presence_penalty=_within("presence_penalty", wire.presence_penalty, -2, 2),
            frequency_penalty=_within("frequency_penalty", wire.frequency_penalty, -2, 2),
            repetition_penalty=setting("repetition_penalty", 0.01, 100),
            logit_bias=self._bias(wire.logit_bias) if wire.logit_bias else None,
            stop_token_ids=frozenset(wire.stop_token_ids).union(
                () if wire.ignore_eos else self.eos_token_ids
            ),
            logprobs=logprobs,
            prompt_logprobs=alternatives("prompt_logprobs"),
            constraint=constraint,
            cache_salt=wire.cache_salt,
            allowed_token_ids=frozenset(wire.allowed_token_ids),
            bad_token_ids=self._bad_token_ids(wire),
            thinking=self._thinking(wire) if wire.HasField("thinking_token_budget") else None,
            logprob_token_ids=chosen,
            logprobs_mode=mode,
        )

    def fit(self, prompt: Sequence[int], wire: generation_pb2.Sampling) -> int:
        """The part of `check` that differs between the prompts of a batch. Returns `max_tokens`."""
        if not prompt:
            raise RequestError("the prompt is empty; send at least one token")
        room = self.max_model_len - len(prompt)
        max_tokens = self.max_tokens(len(prompt), wire)
        if max_tokens > room:
            raise RequestError(
                f"this model's maximum context length is {self.max_model_len} tokens, but the prompt has "
                f"{len(prompt)} and the output may take {max_tokens}; shorten the prompt or lower max_tokens"
            )
        self.check_ids("prompt", prompt)
        _within("max_tokens", max_tokens, 1, room)
        _within("min_tokens", wire.min_tokens, 0, max_tokens)
        return max_tokens

    def max_tokens(self, prompt_length: int, wire: generation_pb2.Sampling) -> int:
        asked = wire.max_tokens if wire.HasField("max_tokens") else max(self.max_model_len - prompt_length, 1)
        return asked if self.max_new_tokens is None else min(asked, self.max_new_tokens)

    def _logprob_token_ids(self, wire: generation_pb2.Sampling) -> list[int]:
        _within("the length of logprob_token_ids", len(wire.logprob_token_ids), 0, MAX_LOGPROBS)
        self.check_ids("logprob_token_ids", wire.logprob_token_ids)
        if wire.logprob_token_ids and not wire.HasField("logprobs"):
            raise RequestError("logprob_token_ids needs logprobs; set that too")
        return list(dict.fromkeys(wire.logprob_token_ids))

    def _bad_token_ids(self, wire: generation_pb2.Sampling) -> list[list[int]]:
        _within("the length of bad_token_ids", len(wire.bad_token_ids), 0, 2 * MAX_BAD_WORDS)
        num_tokens = sum(len(run.ids) for run in wire.bad_token_ids)
        _within("the number of tokens in bad_words", num_tokens, 0, MAX_BAD_TOKENS)
        return [self._run("bad_words", run, MAX_BAD_TOKENS) for run in wire.bad_token_ids]

    def _thinking(self, wire: generation_pb2.Sampling) -> ThinkingBudget:
        start = self._run("thinking_start", wire.thinking_start, MAX_MARKER_TOKENS)
        end = self._run("thinking_end", wire.thinking_end, MAX_MARKER_TOKENS)
        return ThinkingBudget(wire.thinking_token_budget, start, end)

    def _run(self, name: str, run: generation_pb2.TokenRun, most: int) -> list[int]:
        _within(f"the number of tokens in an entry of {name}", len(run.ids), 1, most)
        self.check_ids(name, run.ids)
        return list(run.ids)

    def _bias(self, given: Mapping[int, float]) -> LogitBias:
        ids = sorted(given)
        self.check_ids("logit_bias", ids)
        values = (_within("a logit_bias value", given[each], -100, 100) for each in ids)
        return LogitBias(np.array(ids, np.int32), np.fromiter(values, np.float32))

    def check_peer_prompt(self, tokens: Sequence[int]) -> None:
        if len(tokens) > self.max_model_len:
            raise RequestError(
                f"the prompt has {len(tokens)} tokens, and this prefiller's limit is {self.max_model_len}"
            )
        self.check_ids("the prompt", tokens)

    def check_ids(self, name: str, ids: Sequence[int]) -> None:
        if not ids:
            return
        if isinstance(ids, array):  # NumPy reads it in place.
            least, most = np.min(ids), np.max(ids)
        else:
            least, most = min(ids), max(ids)
        if least < 0 or most >= self.vocab_size:
            bad = next(token for token in ids if not 0 <= token < self.vocab_size)
            raise RequestError(f"token id {bad} in {name} is out of range; use 0 to {self.vocab_size - 1}")


def _within(name: str, value: float, low: float, high: float) -> float:
    if not low <= value <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be {allowed}, not {value}")
    return value


def _constraint(wire: generation_pb2.Constraint) -> Constraint | None:
    kind = wire.WhichOneof("kind")
    if kind is None or (kind == "json_object" and not wire.json_object):
        return None
    if (size := wire.ByteSize()) > MAX_CONSTRAINT_BYTES:
        raise RequestError(f"the {kind} has {size} bytes; the limit is {MAX_CONSTRAINT_BYTES}")
    if kind == "choice":
        if not wire.choice.options:
            raise RequestError("choice is empty; give at least one option")
        return Constraint(kind, json.dumps(list(wire.choice.options)))
    return Constraint(kind, "" if kind == "json_object" else getattr(wire, kind))
