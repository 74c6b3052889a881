"""Pillow's scaling, to the same bytes, on several cores.

Pillow scales each row, and then each column of the result. So both passes can be cut into strips.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from kvbaton.core.process import count_cores

STRIPS = min(4, count_cores())
"""Pillow works out its filter anew for each strip, and holds the GIL meanwhile. So more would be slower."""
SHARED_PIXELS = range(1 << 18, 1 << 24)
"""A smaller image is not worth the threads, and a larger one would keep them from the others."""
_THREADS = ThreadPoolExecutor(STRIPS, "scaling")
_IN_USE = threading.Lock()
"""An image that finds the threads taken is scaled whole, which costs less under load."""


def scale(image: Image.Image, size: tuple[int, int], resampling: Image.Resampling) -> Image.Image:
    if image.size == size:
        return image
    width, height = size
    # Newer releases of Pillow begin with the columns then, which rounds differently.
    shrinks_mostly_down = image.height - height > max(0, 2 * (image.width - width))
    pixels = max(image.width * image.height, width * height)
    suits = STRIPS > 1 and pixels in SHARED_PIXELS and not shrinks_mostly_down
    if not (suits and _IN_USE.acquire(blocking=False)):
        return image.resize(size, resampling)
    try:
        return _in_strips(_in_strips(image, (width, image.height), resampling), size, resampling)
    finally:
        _IN_USE.release()


def _in_strips(image: Image.Image, size: tuple[int, int], resampling: Image.Resampling) -> Image.Image:
    """To a size that differs on one side at most. The strips run along that side."""
    if image.size == size:
        return image
    scaled = Image.new(image.mode, size, None)
    by_rows = image.height == size[1]
    length = image.height if by_rows else image.width
    step = -(-length // STRIPS)

    def scale_strip(start: int) -> None:
        end = min(start + step, length)
        box = (0, start, image.width, end) if by_rows else (start, 0, end, image.height)
        own_size = (size[0], end - start) if by_rows else (end - start, size[1])
        scaled.paste(image.crop(box).resize(own_size, resampling), box[:2])

    list(_THREADS.map(scale_strip, range(0, length, step)))
    return scaled
