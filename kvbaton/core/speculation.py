"""`--speculative-config`: vLLM's keys, checked once."""

import json
from dataclasses import dataclass, fields
from typing import Any, Self

from kvbaton.core.errors import StartupError

METHODS = ("ngram", "draft_model", "mtp", "eagle3")
MAX_DRAFTS = 15
MAX_LOOKUP = 16


@dataclass(frozen=True)
class Speculation:
    method: str
    num_speculative_tokens: int
    model: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4
    disable_by_batch_size: int | None = None
    """No drafts while more sequences than this run."""
    draft_tensor_parallel_size: int | None = None
    adaptive: bool = True
    """Whether to draft fewer tokens when that is faster."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            given = json.loads(text)
        except ValueError as error:
            raise _refusal(f"not valid JSON ({error})") from error
        if not isinstance(given, dict):
            raise _refusal('expected an object, such as {"method": "ngram", "num_speculative_tokens": 3}')
        given = {key: value for key, value in given.items() if value is not None}
        known = {each.name: each.type for each in fields(cls)}
        for key, value in given.items():
            if key not in known:
                raise _refusal(f"unknown key {key!r}; the keys are {', '.join(known)}")
            kind = str if key in ("method", "model") else bool if key == "adaptive" else int
            if type(value) is not kind or (type(value) is int and value < 1):
                wanted = {str: "a string", bool: "true or false", int: "a positive integer"}[kind]
                raise _refusal(f"{key} must be {wanted}, not {json.dumps(value)}")
        given["method"] = method = _method(given)
        if method == "mtp":
            given.setdefault("num_speculative_tokens", 1)
        if "num_speculative_tokens" not in given:
            raise _refusal("num_speculative_tokens is missing")
        given.setdefault("prompt_lookup_max", max(cls.prompt_lookup_max, given.get("prompt_lookup_min", 0)))
        given.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, given["prompt_lookup_max"]))
        return cls(**given)

    def check(self, page_size: int, tp: int) -> None:
        # A step tells the device of one new page for each sequence.
        if self.num_speculative_tokens > (most := min(MAX_DRAFTS, page_size - 1)):
            raise _refusal(f"num_speculative_tokens can be {most} at most, with --block-size {page_size}")
        if self.method in ("draft_model", "eagle3") and not self.model:
            raise _refusal(f"{self.method} needs a model")
        if not self.prompt_lookup_min <= self.prompt_lookup_max <= MAX_LOOKUP:
            raise _refusal(f"prompt_lookup_max must be from prompt_lookup_min to {MAX_LOOKUP}")
        if self.draft_tensor_parallel_size not in (None, tp):
            raise _refusal("a draft is split as its target is; leave out draft_tensor_parallel_size")

    @property
    def has_head(self) -> bool:
        """Whether the draft reads the target's hidden states, each with the token that follows it."""
        return self.method in ("mtp", "eagle3")

    @property
    def lengths(self) -> list[int]:
        """The numbers of drafts that a step can make."""
        most = self.num_speculative_tokens
        return sorted({0, 1, (most + 1) // 2, most})


def _method(given: dict[str, Any]) -> str:
    model = given.get("model", "").lower()
    guess = "ngram" if model in ("ngram", "[ngram]") else "eagle3" if "eagle3" in model else "draft_model"
    method = given.get("method", guess if model else None)
    method = "mtp" if method == "deepseek_mtp" else method
    if method not in METHODS:
        raise _refusal(f"method must be one of {', '.join(METHODS)}, not {json.dumps(method)}")
    return str(method)


def _refusal(problem: str) -> StartupError:
    return StartupError(f"--speculative-config: {problem}")
