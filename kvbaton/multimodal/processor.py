"""A prompt's images on a node: where their embeddings go, and their tiles, which other threads cut."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from prometheus_client import Histogram

from kvbaton.core.errors import RequestError
from kvbaton.core.process import count_cores
from kvbaton.core.prompt_extras import ImageFile, PromptImage
from kvbaton.models.vision import MAX_EDGE, Vision
from kvbaton.multimodal.images import decode

KEPT_CUT = 32
"""Images whose tiles stay in host memory, for further questions about them."""


def locate(vision: Vision | None, images: Sequence[ImageFile], tokens: list[int]) -> list[PromptImage]:
    if not images:
        return []
    if not vision:
        raise RequestError("this model takes text only")
    left, found = np.flatnonzero(np.array(tokens[:-1]) == vision.token_id), []
    for image in images:
        count = image.tiles * vision.tile_tokens
        if not (0 < count <= len(left) and 0 < image.edge <= MAX_EDGE):
            raise RequestError("the prompt's image tokens do not fit its images")
        digest = hashlib.sha256(f"{image.edge} {image.tiles} ".encode() + image.data).digest()
        found.append(PromptImage(digest, image, left[:count]))
        left = left[count:]
    return found


class ImageProcessor:
    def __init__(self, vision: Vision, timer: Histogram) -> None:
        self._vision = vision
        self._timer = timer
        # Pillow lets go of the GIL. One core is left for the node's own thread.
        self._threads = ThreadPoolExecutor(max(1, min(16, count_cores() - 1)), "images")
        self._kept: OrderedDict[bytes, Future[np.ndarray]] = OrderedDict()

    def process(self, image: PromptImage) -> Future[np.ndarray]:
        future = self._kept.pop(image.digest, None)
        if future is None or (future.done() and future.exception()):
            future = self._threads.submit(self._cut, image)
        self._kept[image.digest] = future
        if len(self._kept) > KEPT_CUT:
            self._kept.popitem(last=False)
        return future

    def _cut(self, image: PromptImage) -> np.ndarray:
        with self._timer.time():
            tiles = self._vision.cut(decode(image.file.data), image.file.edge)
        if len(tiles) != image.file.tiles:
            raise RequestError(f"an image has {len(tiles)} tiles, and its prompt {image.file.tiles}")
        return tiles
