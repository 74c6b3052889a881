"""Logprobs of chosen tokens, and in modes other than the default. Plain torch, and no part of any graph."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.core.speculation import MAX_DRAFTS
from kvbaton.engine.stages import Stages, write_logprobs
from kvbaton.engine.step import Step
from kvbaton.kernels import columns
from kvbaton.kernels.kv_interface import Rows

SLICE = 16
"""Decodes at a time, since each takes several copies of the vocabulary."""


class CustomLogprobs:
    """For the decodes of one step that have one mode. `score` runs before the draw and `report` after it."""

    def __init__(self, stages: Stages, buffer: int, step: Step, mode: str) -> None:
        self._stages = stages
        self._tables = stages.buffers[buffer]
        self._is_processed = mode.startswith("processed")
        self._is_filtered = self._is_processed and step.filtered
        self._normalizes = mode.endswith("logprobs")
        self.wanted: np.ndarray = step.custom_logprobs[mode]
        self.on_device = stages.rows.table.new_empty(self.wanted.shape)
        """The caller copies `wanted` here."""
        self._scores: list[Tensor] = []

    def score(self) -> None:
        """Penalties depend on counts, which the draw changes."""
        for wanted in self.on_device.split(SLICE):
            places = wanted[:, 0].long()
            scores = self._stages.logits[places].float()
            if self._is_processed:
                decodes = self._tables.inputs.device[places]
                scores = _process(scores, decodes, self._stages.rows, self._tables.masks.device)
            self._scores.append(scores)

    def report(self) -> None:
        for wanted, scores in zip(self.on_device.split(SLICE), self._scores, strict=True):
            places, chosen = wanted[:, 0].long(), wanted[:, 1:]
            results = self._tables.results.device[places]
            drawn = results[:, columns.SAMPLED].clamp(min=0)
            if self._is_filtered:
                states = _states(self._tables.inputs.device[places], self._stages.rows)
                # The draw's own sums may round the other way at the edge of top-p.
                floor = torch.minimum(_floor(scores, states), scores.gather(1, drawn[:, None].long()))
                scores = scores.masked_fill(scores < floor, -torch.inf)
            if self._normalizes:
                scores = scores.log_softmax(1)
            write_logprobs(scores, drawn, results)
            top = results.view(torch.float32)[:, columns.TOP_LOGPROBS :][:, : chosen.shape[1]]
            top.copy_(torch.where(chosen >= 0, scores.gather(1, chosen.clamp(min=0).long()), top))
            self._tables.results.device[places] = results


def _states(decodes: Tensor, rows: Rows) -> Tensor:
    return rows.table[decodes[:, columns.ROW].long(), : columns.PAGES]


def _process(scores: Tensor, decodes: Tensor, rows: Rows, masks: Tensor) -> Tensor:
    """Bias, penalties, mask and temperature, as `score` in kernels/cpu/sampling.py defines them."""
    row = decodes[:, columns.ROW].long()
    states = _states(decodes, rows)
    floats = states.view(torch.float32)
    scores = scores + torch.where(states[:, columns.BIASED, None] != 0, rows.bias[row], 0)

    ahead = torch.arange(MAX_DRAFTS, device=scores.device)
    drafts = states.gather(1, columns.TOKENS + (states[:, columns.LENGTH, None] + 1 + ahead) % columns.RING)
    precedes = (ahead < decodes[:, columns.OFFSET, None]) & (drafts >= 0)
    seen = rows.counts[row].scatter_add(1, drafts.clamp(min=0).long(), 2 * precedes.int())
    seen = torch.where(states[:, columns.PENALIZED, None] != 0, seen, 0)
    repetition = floats[:, columns.REPETITION, None]
    scores = torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    scores -= floats[:, columns.FREQUENCY, None] * (seen >> 1)
    scores -= floats[:, columns.PRESENCE, None] * (seen > 1)

    mask = decodes[:, columns.MASK]
    words = torch.where(mask[:, None] >= 0, masks[mask.clamp(min=0).long()], -1)
    bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=scores.device) & 1
    scores.masked_fill_(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)

    temperature = floats[:, columns.TEMPERATURE, None]
    return scores / torch.where(temperature > 0, temperature, 1)


def _floor(scores: Tensor, states: Tensor) -> Tensor:
    """The least score that top-k, top-p and min-p keep, as `likeliest` there defines it."""
    floats = states.view(torch.float32)
    top_p = floats[:, columns.TOP_P, None]
    ranked = scores.sort(descending=True).values
    best = ranked[:, :1]
    last = states[:, columns.TOP_K, None].long() - 1
    mass = (ranked - best).exp().cumsum(1, dtype=torch.float64)
    edge = torch.searchsorted(mass, top_p * mass.gather(1, last))
    last = torch.where(top_p < 1, torch.minimum(edge, last), last)
    return torch.maximum(ranked.gather(1, last), best + floats[:, columns.MIN_P, None].log())
