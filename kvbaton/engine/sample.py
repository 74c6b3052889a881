"""A sequence as the engine sees it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvbaton.core.sampling import Sampling
from kvbaton.kernels import columns
from kvbaton.multimodal.processor import PromptImage
from kvbaton.scheduler.batch import Sequence


class Logprobs(NamedTuple):
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]

    @classmethod
    def read(cls, result: np.ndarray, alternatives: int) -> "Logprobs":
        real = result.view(np.float32)
        top = result[columns.TOP_IDS :][:alternatives], real[columns.TOP_LOGPROBS :][:alternatives]
        return cls(float(real[columns.LOGPROB]), top[0].tolist(), top[1].tolist())


@dataclass(eq=False, kw_only=True)
class Sample(Sequence):
    sampling: Sampling
    group: int = 0
    index: int = 0
    """Among the `n` samples of its request."""
    prompt_length: int
    drafts: list[int] = field(default_factory=list)
    """What its row holds for the step after the last one committed."""
    pictures: list[PromptImage] = field(default_factory=list)
    tiles: dict[bytes, np.ndarray] = field(default_factory=dict)
    """By digest, while it prefills."""
    queued_at: float | None = None
    """Until the node starts on it."""

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def needs_mask(self) -> bool:
        sampling = self.sampling
        return (
            bool(sampling.constraint or sampling.allowed_token_ids)
            or self.output_length < sampling.min_tokens
        )
