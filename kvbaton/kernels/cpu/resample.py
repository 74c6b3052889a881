"""Changes the width or the height of RGB pixels by a filter in fixed point, in strips on several cores."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kvbaton.core.process import count_cores
from kvbaton.kernels.cpu.compiler import compile_library

FRACTION_BITS, LANES = 22, 64
"""As in resample.c."""
MAX_STRIPS = min(4, count_cores())
STRIP_PIXELS = 1 << 18
"""Fewer are not worth a thread."""
_THREADS = ThreadPoolExecutor(count_cores(), "resample")


class Filter(NamedTuple):
    """Each output is a weighted sum of the same number of adjacent inputs."""

    starts: np.ndarray
    """int32 [outputs]: the first of them."""
    weights: np.ndarray
    """int32 [outputs, taps], with `FRACTION_BITS`."""


@functools.cache
def library() -> ctypes.CDLL | None:
    """The first call compiles it."""
    return compile_library("resample.c", warning="images are scaled more slowly, for want of a C compiler")


def change_width(pixels: np.ndarray, sums: Filter) -> np.ndarray:
    """`pixels` are contiguous uint8 [height, width, 3]."""
    height, width, _ = pixels.shape
    new_width, taps = sums.weights.shape
    out = np.empty((height, new_width, 3), np.uint8)

    def strip(rows: slice) -> None:
        columns = np.zeros((width + new_width, LANES), np.uint8)
        arrays = (out[rows], pixels[rows], sums.starts, sums.weights, columns)
        _call("change_width", arrays, (taps, len(out[rows]), width, new_width))

    _in_strips(strip, height, num_pixels=height * max(width, new_width))
    return out


def change_height(pixels: np.ndarray, sums: Filter) -> np.ndarray:
    height, width, _ = pixels.shape
    new_height, taps = sums.weights.shape
    out = np.empty((new_height, width, 3), np.uint8)

    def strip(rows: slice) -> None:
        arrays = (out[rows], pixels, sums.starts[rows], sums.weights[rows])
        _call("change_height", arrays, (taps, len(out[rows]), width))

    _in_strips(strip, new_height, num_pixels=width * max(height, new_height))
    return out


def _in_strips(strip: Callable[[slice], None], height: int, num_pixels: int) -> None:
    num_strips = min(MAX_STRIPS, max(1, num_pixels // STRIP_PIXELS))
    step = -(-height // num_strips)
    others = _THREADS.map(strip, [slice(top, top + step) for top in range(step, height, step)])
    strip(slice(step))
    list(others)


def _call(name: str, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
    assert all(each.flags.c_contiguous for each in arrays)
    getattr(library(), name)(*(each.ctypes for each in arrays), *map(ctypes.c_int64, sizes))
