from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from kvbaton.models import scaling


@pytest.mark.parametrize("resampling", [Image.Resampling.LANCZOS, Image.Resampling.BICUBIC])
def test_strips_give_the_bytes_that_pillow_does(monkeypatch, resampling):
    monkeypatch.setattr(scaling, "SHARED_PIXELS", range(1 << 24))
    monkeypatch.setattr(scaling, "STRIPS", 7)
    monkeypatch.setattr(scaling, "_in_strips", passes := Mock(wraps=scaling._in_strips))
    random = np.random.default_rng(0)
    sizes = [(1024, 768, 2048, 1536), (1536, 2048, 512, 512), (90, 70, 90, 200), (90, 70, 30, 70)]
    sizes += (2 ** random.uniform(0, 9, (400, 4))).astype(int).tolist()
    for width, height, *size in sizes:
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), dtype=np.uint8))
        expected = image.resize(size, resampling)
        assert scaling.scale(image, tuple(size), resampling) == expected, (width, height, size)
    assert passes.call_count > len(sizes)


def test_an_image_is_scaled_whole_while_another_has_the_threads(monkeypatch):
    monkeypatch.setattr(scaling, "STRIPS", 2)
    monkeypatch.setattr(scaling, "_in_strips", passes := Mock(wraps=scaling._in_strips))
    image = Image.effect_noise((640, 480), 50)
    with scaling._IN_USE:
        whole = scaling.scale(image, (800, 600), Image.Resampling.LANCZOS)
    assert not passes.called
    assert scaling.scale(image, (800, 600), Image.Resampling.LANCZOS) == whole
    assert passes.called
