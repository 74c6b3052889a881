"""A checksum of pages, computed where they lie, for `--verify-kv`."""

import torch
import xxhash
from torch import Tensor


class PageChecksum:
    """Called on the messenger's thread, so on a GPU it has a stream of its own."""

    def __init__(self, pools: list[Tensor]) -> None:
        kv = pools[0]
        self._words = [pool.flatten(3).view(torch.int32) for pool in pools]
        count = max(each.shape[2:].numel() for each in self._words)
        # Odd weights: no change to a single word can cancel out, and a word in the wrong place shows.
        self._weights = (
            torch.arange(count, device=kv.device) * 0x9E3779B97F4A7C1 ^ 0x5851F42D4C957F2D
        ).square() | 1
        self._stream = torch.cuda.Stream(kv.device) if kv.is_cuda else None

    def __call__(self, pages: list[int], head: int, heads: int, group: int = 0) -> int:
        with torch.cuda.stream(self._stream):
            chosen = torch.tensor(pages, device=self._weights.device)
            sums = []
            for layer in self._words[group]:
                words = layer[chosen, head : head + heads].flatten(1)
                sums.append((words * self._weights[: words.shape[1]]).sum(1))
            return xxhash.xxh3_64_intdigest(torch.stack(sums).cpu().numpy().data) >> 1
