"""A profile is what `kvbaton bench profile` measured on one node. `StepTimes` interpolates it."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from kvbaton.bench.files import read_json, write_json
from kvbaton.core.errors import StartupError, problem_and_path
from kvbaton.models.config import ModelConfig

VERSION = 1
_WRITER = "kvbaton bench profile"
Size = Annotated[int, msgspec.Meta(gt=0, le=10**8)]


class Reading(msgspec.Struct, frozen=True):
    tokens: Size
    """In the step: one for each stream, or a chunk of one prompt."""
    context: Annotated[int, msgspec.Meta(ge=0, le=10**8)]
    """The tokens that each stream, or the chunk, comes after."""
    ms: Annotated[float, msgspec.Meta(gt=0, le=1e8)]


class Profile(msgspec.Struct, frozen=True, rename={"max_num_seqs": "seats"}):
    device: str
    shape: str
    gpus: Size
    kv_dtype: str
    page_size: Size
    pages: Size
    max_num_seqs: Size
    step_tokens: Size
    max_model_len: Size
    pipeline_depth: Size
    request_ms: Annotated[float, msgspec.Meta(ge=0, le=1e8)]
    """What the way through the router and back adds to a first token."""
    decode: list[Reading]
    prefill: list[Reading]

    @property
    def held_tokens(self) -> int:
        return self.pages * self.page_size

    def save(self, path: Path) -> None:
        write_json(path, {"version": VERSION, **msgspec.to_builtins(self)})

    @classmethod
    def load(cls, path: Path) -> Self:
        content = read_json(path, VERSION, _WRITER)
        try:
            profile = msgspec.convert(_with_whole_counts(content), cls)
            if profile.max_num_seqs > profile.step_tokens:
                raise ValueError("seats is above step_tokens")
            StepTimes(profile)
        except (ValueError, RecursionError) as error:
            cause = _explain(error, content)
            raise StartupError(f"{path} is no usable profile: {cause}; see `{_WRITER}`") from error
        return profile


def shape_of(model: ModelConfig) -> str:
    """Enough to tell that a profile is another model's."""
    kind = f", {model.quantization.kind.upper()}" if model.quantization else ""
    return f"{model.family}, {model.layers} layers of {model.hidden_size}{kind}"


class StepTimes:
    """Interpolated over the tokens of a step, and linear in the attention that they do. In seconds."""

    def __init__(self, profile: Profile) -> None:
        self._decode = _Curve(profile.decode, own=0)
        self._prefill = _Curve(profile.prefill, own=0.5)

    def step(
        self, streams: int, context: int, chunks: Sequence[tuple[int, int]] = (), lengths: Sequence[int] = ()
    ) -> float:
        """`context` is that of all streams together. A chunk is its start and its end in its prompt. A step
        with chunks is padded to the next of `lengths`."""
        if not chunks:
            return self._decode(streams, context)
        # Beside a chunk, a stream costs one more token in the GEMMs, and its own attention.
        tokens = streams + sum(end - start for start, end in chunks)
        if lengths and tokens < lengths[-1]:
            tokens = lengths[bisect_left(lengths, tokens)]
        pairs = sum((end - start) * (start + end) / 2 for start, end in chunks)
        mixed = self._prefill(tokens, pairs) + self._decode.pair_ms * context / 1000
        return max(mixed, self._decode(streams, context))


class _Curve:
    def __init__(self, readings: list[Reading], own: float) -> None:
        """`own` is the share of a step's tokens that each of them attends to, beside its context."""
        pairs = {each: each.tokens * (each.context + own * each.tokens) for each in readings}
        nearest = {each.tokens: each for each in sorted(readings, key=lambda each: -each.context)}
        more = np.array([pairs[each] - pairs[nearest[each.tokens]] for each in readings])
        slower = np.array([each.ms - nearest[each.tokens].ms for each in readings])
        if len(nearest) < 2 or not more.any():
            raise ValueError("decode and prefill each need two sizes of step, and one size at two contexts")
        self.pair_ms = max(0.0, float(more @ slower / (more @ more)))
        self._sizes = sorted(nearest)
        bare = [nearest[size].ms - self.pair_ms * pairs[nearest[size]] for size in self._sizes]
        # A disturbance only ever adds time, so a step that a larger one beats was disturbed.
        self._ms: list[float] = np.minimum.accumulate(np.maximum(bare[::-1], 1e-3))[::-1].tolist()

    def __call__(self, tokens: int, pairs: float) -> float:
        right = min(max(1, bisect_left(self._sizes, tokens)), len(self._sizes) - 1)
        small, large = self._sizes[right - 1 : right + 1]
        low, high = self._ms[right - 1 : right + 1]
        return (low + (high - low) * max(0, tokens - small) / (large - small) + self.pair_ms * pairs) / 1000


def _with_whole_counts(value: Any) -> Any:
    """A profile that was scaled by hand may have fractions where there are counts. They are rounded up."""
    if isinstance(value, dict):
        return {key: item if key.endswith("ms") else _with_whole_counts(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_counts, value))
    return math.ceil(value) if isinstance(value, float) and 0 <= value < math.inf else value


def _explain(error: Exception, content: Any) -> str:
    """With the value that msgspec refused, which it names only by its path."""
    problem, path = problem_and_path(error)
    for key in re.findall(r"\w+", path):
        content = content[int(key) if key.isdigit() else key]
    return f"{path} is {content!r:.40} ({problem})" if path else problem
