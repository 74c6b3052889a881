"""Photos as people have them, and their tiles against transformers' processor."""

import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image
from prometheus_client import Histogram

from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import ImageFile, PromptImage
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.vision import SizeLimits
from kvbaton.multimodal import images
from kvbaton.multimodal.images import decode, measure
from kvbaton.multimodal.processor import ImageProcessor
from tests.support.vision import file_of, photo, save_tiny_vision

CLEAN = photo(96, 64)


def turned(orientation, stored, format="JPEG"):
    exif = Image.Exif()
    exif[274] = orientation
    return file_of(CLEAN.transpose(stored), format, exif=exif, quality=98)


def with_hole():
    image = CLEAN.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 30, 30))
    return image


WHITE_HOLE = CLEAN.copy()
WHITE_HOLE.paste("white", (0, 0, 30, 30))
GREY = CLEAN.convert("L")
VARIANTS = {
    "JPEG, progressive": (file_of(CLEAN, "JPEG", quality=98, progressive=True), CLEAN),
    "JPEG, held upright": (turned(6, Image.Transpose.ROTATE_90), CLEAN),
    "JPEG, upside down": (turned(3, Image.Transpose.ROTATE_180), CLEAN),
    "JPEG, mirrored": (turned(7, Image.Transpose.TRANSVERSE), CLEAN),
    "JPEG, broken EXIF": (file_of(CLEAN, "JPEG", quality=98, exif=b"Exif\0\0II*\0junk"), CLEAN),
    "JPEG, CMYK": (file_of(CLEAN.convert("CMYK"), "JPEG", quality=98), CLEAN),
    "PNG, turned": (turned(8, Image.Transpose.ROTATE_270, "PNG"), CLEAN),
    "PNG, alpha": (file_of(with_hole()), WHITE_HOLE),
    "PNG, palette with alpha": (file_of(with_hole().quantize()), WHITE_HOLE),
    "PNG, grey": (file_of(GREY), GREY),
    "PNG, 16-bit grey": (file_of(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "WebP, turned": (turned(6, Image.Transpose.ROTATE_90, "WEBP"), CLEAN),
    "WebP, alpha": (file_of(with_hole(), "WEBP", lossless=True), WHITE_HOLE),
    "GIF, animated": (file_of(CLEAN, "GIF", save_all=True, append_images=[GREY]), CLEAN),
}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_image(name):
    data, expected = VARIANTS[name]
    assert measure(data) == expected.size
    assert np.abs(np.asarray(decode(data), int) - np.asarray(expected.convert("RGB"))).mean() < 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_file_that_is_cut_short_is_refused_before_any_node_sees_it(format):
    data = file_of(CLEAN, format)
    with pytest.raises(RequestError, match="cut short or damaged"):
        measure(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("size", [(8001, 8001), (60_000, 60_000), (60_000_000, 1), (1, 65_536)])
def test_too_many_pixels_are_refused_by_the_header_alone(size):
    data = file_of(CLEAN)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(RequestError, match="64,000,000 pixels, or 65,535 on a side"):
        measure(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_tiles_and_their_text_are_the_processors_for_any_size(tmp_path):
    vision, rng = Checkpoint(str(save_tiny_vision(tmp_path))).vision, random.Random(0)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path, backend="pil")
    sizes = [
        (4, 900),
        (900, 4),
        (64, 64),
        (191, 192),
        *((rng.randint(4, 500), rng.randint(4, 500)) for _ in range(60)),
    ]
    for size in sizes:
        image, edge = photo(*size), rng.choice([40, 64, 100, 192, 255])
        expected = processor(text="<image>", images=[[image]], size={"longest_edge": edge})
        _, count, text = vision.plan(*size, SizeLimits(longest_edge=edge), low_detail=False)
        assert processor.tokenizer.encode(text) == expected.input_ids[0]
        tiles = vision.cut(image, edge, count)
        assert len(tiles) == count
        np.testing.assert_allclose(
            tiles.transpose(0, 3, 1, 2) / 127.5 - 1, expected.pixel_values[0], atol=1e-6
        )
    router = "import sys, kvbaton.cli.router as r; r.Checkpoint(sys.argv[1]); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", router, tmp_path], check=True)


def test_a_webp_has_a_lower_limit():
    with pytest.raises(RequestError, match="40,000,000 pixels"):
        measure(file_of(Image.new("RGB", (8000, 5001)), "WEBP", lossless=True, method=0))


def test_a_progressive_jpeg_that_takes_too_much_memory_is_read_at_half_its_size_or_refused(monkeypatch):
    upright = photo(301, 201)
    data = file_of(upright, "JPEG", progressive=True, subsampling=0, quality=95)
    whole = np.asarray(decode(data), int)
    monkeypatch.setattr(images, "MAX_JPEG_BYTES", 9 * 301 * 201)
    assert measure(data) == decode(data).size == (301, 201)
    assert 0 < np.abs(np.asarray(decode(data), int) - whole).mean() < 4
    monkeypatch.setattr(images, "MAX_JPEG_BYTES", 6 * 301 * 201)
    with pytest.raises(RequestError, match="progressive JPEG takes over"):
        measure(data)
    assert decode(file_of(upright, "JPEG")).size == (301, 201)


def test_an_image_that_nobody_wants_any_more_is_not_cut(tmp_path):
    vision = Checkpoint(str(save_tiny_vision(tmp_path))).vision
    processor = ImageProcessor(vision, Histogram("cut", "", registry=None))
    image = PromptImage(b"a", ImageFile(file_of(CLEAN), 64, 1), np.arange(16), item_tokens=16)
    with pytest.raises(RequestError, match="has ended"):
        processor.process(image, lambda: False).result()
    assert len(processor.process(image, lambda: True).result()) == 1
