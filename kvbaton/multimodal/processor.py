"""A prompt's images on a node: where their embeddings go, and their items, which other threads cut."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
import numpy as np
from prometheus_client import Histogram

from kvbaton.core.errors import RequestError
from kvbaton.core.process import count_cores
from kvbaton.core.prompt_extras import ImageFile, PromptImage
from kvbaton.kernels.cpu import resample
from kvbaton.models.scaling import LARGE_PIXELS
from kvbaton.models.vision import Vision
from kvbaton.multimodal.images import count_pixels, decode

KEPT_CUT = 32
"""Images whose tiles stay in host memory, for further questions about them."""


def locate(vision: Vision | None, images: Sequence[ImageFile], tokens: list[int]) -> list[PromptImage]:
    if not images:
        return []
    if not vision:
        raise RequestError("this model takes text only")
    left = np.flatnonzero(np.array(tokens[:-1]) == vision.token_id)
    found, rope_shift = [], 0
    for image in images:
        layout = vision.layout(image.edge, image.tiles)
        count = layout.num_items * layout.item_tokens if layout else 0
        if not layout or count > len(left) or (layout.columns and left[count - 1] - left[0] >= count):
            raise RequestError("the prompt's image tokens do not fit its images")
        if layout.columns:
            rope_shift += max(layout.columns, count // layout.columns) - count
        digest = hashlib.sha256(f"{image.edge} {image.tiles} ".encode() + image.data).digest()
        found.append(PromptImage(digest, image, left[:count], layout.item_tokens, layout.columns, rope_shift))
        left = left[count:]
    return found


@dataclass
class _Job:
    image: PromptImage
    askers: list[Callable[[], bool]]
    """Until it begins. Each says whether it still wants the tiles."""
    tiles: Future[np.ndarray] = field(default_factory=Future)


class ImageProcessor:
    def __init__(self, vision: Vision, timer: Histogram) -> None:
        self._vision = vision
        self._timer = timer
        # Decoding and scaling let go of the GIL. One core is left for the node's own thread.
        self._threads = ThreadPoolExecutor(max(1, min(16, count_cores() - 1)), "images")
        # Large images take turns, so that they neither fill the memory nor hold up the others.
        self._large_thread = ThreadPoolExecutor(1, "large-images")
        self._kept: OrderedDict[bytes, _Job] = OrderedDict()
        self._asking = threading.Lock()
        resample.library()  # Now, so that the first image need not wait.

    def process(self, image: PromptImage, is_wanted: Callable[[], bool]) -> Future[np.ndarray]:
        """Another thread calls `is_wanted` when the image's turn comes."""
        with self._asking:
            job = self._kept.pop(image.digest, None)
            if job is None or (job.tiles.done() and job.tiles.exception()):
                job = _Job(image, [is_wanted])
                self._threads.submit(self._run, job, may_be_large=False)
            elif job.askers:
                job.askers.append(is_wanted)
        self._kept[image.digest] = job
        if len(self._kept) > KEPT_CUT:
            self._kept.popitem(last=False)
        return job.tiles

    def _run(self, job: _Job, *, may_be_large: bool) -> None:
        try:
            if not may_be_large and count_pixels(job.image.file.data) > LARGE_PIXELS:
                self._large_thread.submit(self._run, job, may_be_large=True)
                return
            with self._asking:
                askers, job.askers = job.askers, []
                if not any(is_wanted() for is_wanted in askers):
                    job.tiles.set_exception(RequestError("the request has ended", grpc.StatusCode.CANCELLED))
                    return
            job.tiles.set_result(self._cut(job.image))
        except Exception as error:
            job.tiles.set_exception(error)

    def _cut(self, image: PromptImage) -> np.ndarray:
        with self._timer.time():
            items = self._vision.cut(decode(image.file.data), image.file.edge, image.file.tiles)
        if len(items) != (expected := len(image.positions) // image.item_tokens):
            raise RequestError(f"an image has {len(items)} tiles, and its prompt {expected}")
        return items
