"""A checksum of a model's weights that ranks can work out in pieces and add up.

It is the sum, modulo 2**64, of each element's bits times three odd random keys: of its tensor's name, its row
and its column. Odd numbers have inverses, so a change to any one element changes the sum.
"""

import numpy as np
import torch
import xxhash
from torch import Tensor

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
GPU_BATCH = 1 << 24
"""Elements at a time, since each is widened to 8 bytes."""


class Fingerprint:
    def __init__(self, device: torch.device) -> None:
        self._total = torch.zeros((), dtype=torch.int64, device=device)
        self._keys = self._total.new_empty(0, 2)

    def add(self, name: str, piece: Tensor, row: int, column: int) -> None:
        """`piece` begins at that row and column of its tensor. A vector is one column."""
        if not piece.numel():
            return
        bits = piece.view(BITS[piece.element_size()]).view(len(piece), -1)
        num_rows, num_columns = bits.shape
        needed = max(row + num_rows, column + num_columns)
        if len(self._keys) < needed:
            keys = np.random.PCG64(0).random_raw((needed, 2)).view(np.int64) | 1
            self._keys = torch.from_numpy(keys).to(piece.device)
        sums = _row_sums(bits, self._keys[column : column + num_columns, 1].contiguous())
        name_key = (xxhash.xxh3_64_intdigest(name.encode()) >> 1) | 1
        self._total.add_((sums * self._keys[row : row + num_rows, 0]).sum(), alpha=name_key)

    def __int__(self) -> int:
        return int(self._total) % 2**64


def _row_sums(bits: Tensor, keys: Tensor) -> Tensor:
    if bits.is_cpu:  # In one thread and one pass: torch's threads crawl when several ranks share the cores.
        return torch.from_numpy(np.einsum("ij,j->i", bits.numpy(), keys.numpy()))
    return torch.cat([(rows * keys).sum(1) for rows in bits.split(max(1, GPU_BATCH // len(keys)))])
