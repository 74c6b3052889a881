"""Reads photos as people have them, into upright RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.WebPImagePlugin import WebPImageFile

from kvbaton.core.errors import RequestError
from kvbaton.models.scaling import strips

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 64_000_000
MAX_WEBP_PIXELS = 40_000_000
"""Decoding one takes three copies, of four bytes a pixel."""
MAX_JPEG_BYTES = 490 << 20
"""For a progressive file's coefficients, which are all held while its pixels are written, and the pixels."""
MAX_SIDE = 65_535
"""As in JPEG. Scaling takes about 50 bytes for each pixel of a side, so a thin line could take gigabytes."""
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. From 5 on they swap width and height."""


class _WebP(WebPImageFile):
    def load_prepare(self) -> None:
        """The frame is decoded by now. The decoder's two copies of it go before the image's own is made."""
        vars(self).pop("_decoder", None)
        super().load_prepare()


def measure(data: bytes) -> tuple[int, int]:
    """The upright width and height of a file that decodes to its end."""
    with _opened(data) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        image.load()
        return (height, width) if _orientation(image) >= 5 else (width, height)


def decode(data: bytes) -> Image.Image:
    """Of an animation, the first frame. What is transparent becomes white."""
    with _opened(data) as image:
        size = image.size
        if _coefficient_bytes(image) + 4 * image.width * image.height > MAX_JPEG_BYTES:
            image.draft(None, (image.width // 2, image.height // 2))  # No model sees detail that fine.
        image.load()
        turn = _orientation(image)
        flat = image if image.mode == "RGB" and not image.has_transparency_data else _flattened(image)
    del image  # Two copies at a time are enough.
    if flat.size != size:
        flat = flat.resize(size, Image.Resampling.NEAREST)
    return flat.transpose(_TURNS[turn]) if turn else flat


def count_pixels(data: bytes) -> int:
    """By the header alone."""
    with _opened(data) as image:
        return image.width * image.height


def _flattened(image: Image.Image) -> Image.Image:
    """In strips, because each conversion makes a copy."""
    flat = Image.new("RGB", image.size)
    for top, strip in strips(image):
        if strip.mode.startswith("I"):  # 16-bit grey, which a conversion would clip and not scale.
            strip = Image.fromarray((np.asarray(strip) >> 8).astype(np.uint8))
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        flat.paste(strip.convert("RGB"), (0, top))
    return flat


def _coefficient_bytes(image: Image.Image) -> int:
    if not (isinstance(image, JpegImageFile) and image.info.get("progressive")):
        return 0
    samples = [across * down for _, across, down, _ in image.layer]
    return 2 * image.width * image.height * sum(samples) // max(samples)


def _orientation(image: Image.Image) -> int:
    try:
        given = image.getexif().get(ExifTags.Base.Orientation)
        return int(given) if given is not None and given in _TURNS else 0
    except Exception:  # Broken metadata is no reason to refuse the pixels.
        return 0


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    too_large = RequestError(
        f"an image is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side; scale it down"
    )
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.format == "WEBP":
            image = _WebP(io.BytesIO(data))
        pixels = image.width * image.height
        if pixels > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise too_large
        if image.format == "WEBP" and pixels > MAX_WEBP_PIXELS:
            raise RequestError(f"a WebP image is over the limit of {MAX_WEBP_PIXELS:,} pixels; scale it down")
        if _coefficient_bytes(image) + pixels > MAX_JPEG_BYTES:  # Even at half its size.
            raise RequestError(
                f"a progressive JPEG takes over the limit of {MAX_JPEG_BYTES >> 20} MiB to decode; "
                "scale it down, or save it as a baseline JPEG"
            )
        yield image
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise RequestError(f"an image is in none of these formats: {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's readers raise many unrelated kinds.
        raise RequestError(f"an image is cut short or damaged: {error!s:.200}") from None
