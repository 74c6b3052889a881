"""Images in a decoder and a prefiller, beside everything else that a request can bring."""

import gc
import time
import weakref

import pytest

from kvbaton.core.prompt_extras import Holder, ImageFile
from kvbaton.lora.cache import LoraCache
from kvbaton.models.smolvlm import Family
from kvbaton.multimodal import processor
from kvbaton.multimodal.processor import locate
from tests.support.nodes import Nodes
from tests.support.vision import VisionOracle, file_of, photo, save_tiny_vision


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_vision(tmp_path_factory.mktemp("vision"))


def run_out_of_memory(*_):
    raise MemoryError


def test_a_fault_on_another_thread_fails_its_request_alone_and_is_not_remembered(model, monkeypatch):
    oracle, image = VisionOracle(model), photo(64, 64)
    prompt = oracle.show("What?", image, size={"longest_edge": 64})
    images = [ImageFile(file_of(image), 64, 1)]
    with Nodes(model) as nodes:
        with monkeypatch.context() as patch:
            patch.setattr(Family, "cut", run_out_of_memory)
            patch.setattr(LoraCache, "_read", run_out_of_memory)
            assert "MemoryError" in str(nodes.generate(prompt, images=images).error)
            assert "MemoryError" in str(nodes.generate([1, 2], adapter=("any", "digest")).error)
        nodes.generate(prompt, images=images).check(oracle)
        assert nodes.metric(nodes.prefiller, "image_tiles_total") == 1


@pytest.mark.parametrize("remote", [False, True])
def test_tiles_are_freed_without_the_garbage_collector(model, monkeypatch, request, remote):
    """A node collects so rarely that gigabytes of them would pile up."""
    oracle, cut, made = VisionOracle(model), Family.cut, []

    def slow_cut(*arguments):
        time.sleep(0.05)  # So that the node has to wait for it.
        made.append(weakref.ref(tiles := cut(*arguments)))
        return tiles

    monkeypatch.setattr(Family, "cut", slow_cut)
    monkeypatch.setattr(processor, "KEPT_CUT", 1)
    gc.disable()
    request.addfinalizer(gc.enable)
    with Nodes(model) as nodes:
        for image in (photo(64, 64, seed) for seed in range(4)):
            prompt = oracle.show("What?", image, size={"longest_edge": 64})
            nodes.generate(prompt, images=[ImageFile(file_of(image), 64, 1)], remote=remote)
        assert [each() is None for each in made] == [True, True, True, False]


@pytest.mark.parametrize("cuts_image", [False, True])
def test_a_pull_may_end_before_the_last_image(model, cuts_image):
    oracle, photos = VisionOracle(model), [photo(64, 64), photo(64, 64).rotate(90)]
    shown = oracle.show("What?", *photos, size={"longest_edge": 64})
    images = [ImageFile(file_of(each), 64, 1) for each in photos]
    with Nodes(model) as nodes:
        first, second = locate(nodes.decoder._inputs.vision, images, shown)
        # Text between the images puts the second one just after a page boundary, or across it.
        split = first.positions[-1] + 1
        start = 159 if cuts_image else 161
        prompt = shown[:split] + [7] * (start - second.positions[0]) + shown[split:]
        nodes.generate(prompt, images=images, to=nodes.prefiller, remote=False)
        holder = Holder(nodes.prefiller.engine.port.fabric.address, 160, dp_rank=0)
        nodes.generate(prompt, images=images, remote=False, holder=holder).check(oracle)
        assert nodes.metric(nodes.decoder, "kv_pulled_tokens_total") == (144 if cuts_image else 160)
        assert nodes.metric(nodes.decoder, "image_tiles_total") == 1
