"""Scales an RGB image to the bytes that Pillow gives, but sooner. The fast libraries all round otherwise."""

import functools
from collections.abc import Iterator

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from kvbaton.kernels.cpu import resample
from kvbaton.kernels.cpu.resample import Filter

LARGE_PIXELS = 16_000_000
"""Pillow scales a larger image itself, since a copy of it would take too much memory."""
STRIP_PIXELS = 1 << 18
Size = tuple[int, int]


def scale(image: Image.Image, size: Size, resampling: Resampling) -> np.ndarray:
    """To uint8 [height, width, 3], with `LANCZOS` or `BICUBIC`."""
    if image.width * image.height > LARGE_PIXELS or not _suits_kernel(image.size, size):
        image = image.resize(size, resampling)
    return rescale(_to_pixels(image), size, resampling)


def rescale(pixels: np.ndarray, size: Size, resampling: Resampling) -> np.ndarray:
    """As `scale`, for an image that is such an array already."""
    height, width, _ = pixels.shape
    new_width, new_height = size
    if (width, height) == size:
        return pixels
    if not _suits_kernel((width, height), size):
        return _to_pixels(Image.fromarray(pixels).resize(size, resampling))
    if new_width != width:
        pixels = resample.change_width(pixels, _filter(width, new_width, resampling))
    if new_height != height:
        pixels = resample.change_height(pixels, _filter(height, new_height, resampling))
    return pixels


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each with its first row. For work that makes copies, which would be large for a whole image."""
    rows = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _suits_kernel(size: Size, new_size: Size) -> bool:
    """Not where some release of Pillow changes the height before the width, which rounds differently."""
    (width, height), (new_width, new_height) = size, new_size
    is_thin = height > 100 * width  # The rule of Pillow 12.2.
    shrinks_mostly_down = height - new_height > 2 * (width - new_width)  # That of Pillow 13.
    order_varies = new_height < height and new_width != width and (is_thin or shrinks_mostly_down)
    return not order_varies and resample.library() is not None


def _to_pixels(image: Image.Image) -> np.ndarray:
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top, strip in strips(image):  # Pillow holds two copies of what it hands over.
        pixels[top : top + strip.height] = np.asarray(strip)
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
