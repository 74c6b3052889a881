"""Page lists as arrays of byte offsets, checked against the memory that they point into."""

import numpy as np
from numpy.typing import NDArray

from fabric_lib.interface import Pages

Offsets = NDArray[np.int64]


def locate(pages: Pages, length: int, size: int) -> Offsets | None:
    """Where each page starts, or None if one of them is not wholly inside `size` bytes."""
    try:
        indices = np.asarray(pages.indices, dtype=np.int64)
    except OverflowError:
        return None
    if not len(indices):
        return indices
    # Python's integers cannot overflow, so the ends are checked with them before any array arithmetic.
    ends = [pages.offset + int(index) * pages.stride for index in (indices.min(), indices.max())]
    if min(ends) < 0 or max(ends) + length > size or max(abs(pages.stride), abs(pages.offset)) >> 62:
        return None
    starts = indices * pages.stride
    starts += pages.offset
    return starts


def inside(offsets: Offsets, length: int, size: int) -> bool:
    return not len(offsets) or (offsets.min() >= 0 and int(offsets.max()) + length <= size)
