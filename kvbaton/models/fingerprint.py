"""A checksum of a model's weights that ranks can work out in pieces and add up.

It is the sum, modulo 2**64, of each element's bits times three odd random keys: of its tensor's name, its row
and its column. Odd numbers have inverses, so a change to any one element changes the sum.
"""

import numpy as np
import torch
import xxhash
from torch import Tensor

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint:
    def __init__(self, device: torch.device) -> None:
        self._total = torch.zeros((), dtype=torch.int64, device=device)
        self._keys = self._total.new_empty(0, 2)
        # Elements are widened to 8 bytes, so a CPU takes what fits in its cache.
        self._batch = 1 << (17 if device.type == "cpu" else 24)

    def add(self, name: str, piece: Tensor, row: int, column: int) -> None:
        """`piece` begins at that row and column of its tensor. A vector is one column."""
        if not piece.numel():
            return
        bits = piece.view(BITS[piece.element_size()]).view(len(piece), -1)
        rows, columns = bits.shape
        if len(self._keys) < (needed := max(row + rows, column + columns)):
            keys = np.random.PCG64(0).random_raw((needed, 2)).view(np.int64) | 1
            self._keys = torch.from_numpy(keys).to(piece.device)
        row_keys, column_keys = self._keys[row:, 0], self._keys[column : column + columns, 1].contiguous()
        name_key = (xxhash.xxh3_64_intdigest(name.encode()) >> 1) | 1
        step = max(1, self._batch // columns)
        for start in range(0, rows, step):
            sums = (bits[start : start + step] * column_keys).sum(1)
            self._total.add_((sums * row_keys[start : start + len(sums)]).sum(), alpha=name_key)

    def __int__(self) -> int:
        return int(self._total) % 2**64
