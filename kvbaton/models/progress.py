"""Says in the log how far the loading of weights has come."""

import logging
import re
import time

import torch
from torch import Tensor

from kvbaton.models.sources import Source

log = logging.getLogger(__name__)

REPORT_SECONDS = 2.0
_LAYER = re.compile(r"\blayers\.(\d+)\.")


class Reported:
    """A source that counts layers, since a rank cannot know how many bytes it will read."""

    def __init__(self, source: Source, layers: int) -> None:
        self.device = source.device
        self.is_random = source.is_random
        self._source = source
        self._num_layers = layers
        self._layer = self._bytes = 0
        self._started_at = self._reported_at = time.monotonic()

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._source.shape_of(name)

    def read(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], dtype: torch.dtype | None
    ) -> Tensor:
        tensor = self._source.read(name, shape, part, dtype)
        self._bytes += tensor.nbytes
        before = self._layer
        if layer := _LAYER.search(name):
            self._layer = min(int(layer[1]) + 1, self._num_layers)
        now = time.monotonic()
        if now - self._reported_at >= REPORT_SECONDS or before < self._layer == self._num_layers:
            self._reported_at = now
            text = "loading weights: layer %d of %d, %.1f GiB in %.0f s"
            log.info(text, self._layer, self._num_layers, self._bytes / 2**30, now - self._started_at)
        return tensor
