"""Scales an RGB image to the bytes that Pillow gives, but sooner. The fast libraries all round otherwise."""

import functools

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from kvbaton.kernels.cpu import resample
from kvbaton.kernels.cpu.resample import Filter

MAX_COPIED_PIXELS = 1 << 24
"""Pillow scales a larger image itself, since a copy of it would take too much memory."""
Size = tuple[int, int]


def scale(image: Image.Image, size: Size, resampling: Resampling) -> np.ndarray:
    """To uint8 [height, width, 3], with `LANCZOS` or `BICUBIC`."""
    assert image.mode == "RGB"
    if image.width * image.height > MAX_COPIED_PIXELS:
        return np.array(image.resize(size, resampling))
    return np.require(rescale(np.asarray(image), size, resampling), requirements="W")


def rescale(pixels: np.ndarray, size: Size, resampling: Resampling) -> np.ndarray:
    """The same, for a result of `scale`."""
    height, width, _ = pixels.shape
    new_width, new_height = size
    # Newer releases of Pillow change the height first then, which rounds differently.
    shrinks_mostly_down = height - new_height > max(0, 2 * (width - new_width))
    if shrinks_mostly_down or not resample.is_available():
        return np.array(Image.fromarray(pixels).resize(size, resampling))
    if new_width != width:
        pixels = resample.change_width(pixels, _filter(width, new_width, resampling))
    if new_height != height:
        pixels = resample.change_height(pixels, _filter(height, new_height, resampling))
    return pixels


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / 3)


def _bicubic(distance: np.ndarray) -> np.ndarray:
    """Keys' cubic, with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, far)


_CURVES = {Resampling.LANCZOS: (_lanczos, 3), Resampling.BICUBIC: (_bicubic, 2)}
"""Each with the distance from which it is zero."""


@functools.lru_cache(16)
def _filter(length: int, new_length: int, resampling: Resampling) -> Filter:
    curve, radius = _CURVES[resampling]
    step = length / new_length
    stretch = max(step, 1)  # Shrinking widens the curve, so that every input counts.
    centres = (np.arange(new_length)[:, None] + 0.5) * step
    firsts = np.maximum((centres - radius * stretch + 0.5).astype(int), 0)
    ends = np.minimum((centres + radius * stretch + 0.5).astype(int), length)
    taps = (ends - firsts).max()
    inputs = np.minimum(firsts, length - taps) + np.arange(taps)
    distances = np.abs((inputs - centres + 0.5) * (1 / stretch))
    weights = np.where((firsts <= inputs) & (inputs < ends) & (distances < radius), curve(distances), 0)
    weights /= weights.cumsum(axis=1)[:, -1:]  # `sum` adds in another order than Pillow.
    rounded = np.trunc(weights * 2**resample.FRACTION_BITS + np.copysign(0.5, weights))
    return Filter(starts=inputs[:, 0].astype(np.int32), weights=rounded.astype(np.int32))
