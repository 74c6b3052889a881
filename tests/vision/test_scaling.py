from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from kvbaton.kernels.cpu import resample
from kvbaton.models import scaling

LANCZOS, BICUBIC = Image.Resampling.LANCZOS, Image.Resampling.BICUBIC


def noise(width, height, seed=0):
    """Much of it is black or white, so that sums overshoot."""
    levels = np.random.default_rng(seed).integers(-100, 356, (height, width, 3))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("resampling", [LANCZOS, BICUBIC])
def test_any_size_gives_the_bytes_that_pillow_does(monkeypatch, resampling):
    monkeypatch.setattr(resample, "STRIP_PIXELS", 1000)
    monkeypatch.setattr(resample, "MAX_STRIPS", 7)
    monkeypatch.setattr(resample, "_in_strips", passes := mock.Mock(wraps=resample._in_strips))
    sizes = [(1024, 768, 2048, 1536), (1536, 2048, 512, 512), (90, 70, 90, 200), (90, 70, 30, 70)]
    sizes += [(65535, 2, 3, 1), (1, 1, 300, 200), (3, 2000, 2, 40), (50, 40, 50, 40), (40, 4100, 32, 4096)]
    sizes += (2 ** np.random.default_rng(0).uniform(0, 9, (400, 4))).astype(int).tolist()
    for width, height, *size in sizes:
        image = noise(width, height)
        pixels = scaling.scale(image, tuple(size), resampling)
        assert np.array_equal(pixels, image.resize(size, resampling)), (width, height, size)
        assert pixels.flags.writeable  # torch warns of any other.
    assert passes.call_count > len(sizes)


@pytest.mark.parametrize("sizes", [(1280, 720, 1280, 704), (1920, 1080, 1920, 1088), (1000, 750, 992, 736)])
def test_usual_sizes_are_not_left_to_pillow(sizes):
    image = noise(*sizes[:2])
    expected = image.resize(sizes[2:], BICUBIC)
    with mock.patch.object(Image.Image, "resize", None):
        assert np.array_equal(scaling.scale(image, sizes[2:], BICUBIC), expected)


def test_images_that_are_scaled_at_once_stay_apart(monkeypatch):
    monkeypatch.setattr(resample, "MAX_STRIPS", 4)
    images = [noise(700, 500 + seed, seed) for seed in range(8)]
    with ThreadPoolExecutor(len(images)) as threads:
        results = threads.map(lambda image: scaling.scale(image, (1200, 900), LANCZOS), images)
    for image, pixels in zip(images, results, strict=True):
        assert np.array_equal(pixels, image.resize((1200, 900), LANCZOS))


def test_pillow_takes_over_for_a_huge_image_and_without_a_compiler(monkeypatch, caplog):
    image = noise(64, 48)
    expected = image.resize((100, 70), BICUBIC)
    with mock.patch.object(scaling, "LARGE_PIXELS", 3000), mock.patch.object(resample, "_call", None):
        assert np.array_equal(scaling.scale(image, (100, 70), BICUBIC), expected)
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(resample, "library", resample.library.__wrapped__)
    assert np.array_equal(scaling.scale(image, (100, 70), BICUBIC), expected)
    assert "C compiler" in caplog.text
