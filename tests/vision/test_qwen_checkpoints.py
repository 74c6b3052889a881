"""What kvbaton makes of Qwen's files, and the sizes and pixels of its processor."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import transformers

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import RequestError, StartupError
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.overrides import Overrides
from kvbaton.models.vision import SizeLimits
from kvbaton.vision.spatial import read_answer, to_pixels
from tests.support.checkpoints import edit_json
from tests.support.nodes import Nodes
from tests.support.vision import QwenOracle, photo, save_tiny_qwen

PUBLISHED_PROCESSOR = {
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_qwen(tmp_path_factory.mktemp("qwen"), "qwen3_5")


@pytest.fixture
def published(tmp_path):
    """The shape of Qwen3-VL-30B-A3B, spelled as transformers 4 did."""
    text = {"model_type": "qwen3_vl_moe_text", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128}
    text |= {"intermediate_size": 6144, "num_hidden_layers": 48, "num_attention_heads": 32}
    text |= {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "mlp_only_layers": [],
    }
    text |= {"decoder_sparse_step": 1, "norm_topk_prob": True, "rope_theta": 5_000_000}
    text["rope_scaling"] = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    vision = transformers.Qwen3VLVisionConfig(out_hidden_size=2048).to_diff_dict()
    config = {"architectures": ["Qwen3VLMoeForConditionalGeneration"], "model_type": "qwen3_vl_moe"}
    config |= {"text_config": text, "vision_config": vision, "video_token_id": 151656}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PUBLISHED_PROCESSOR))
    return tmp_path


def test_published_files_are_read_whole_and_without_torch(published):
    checkpoint = Checkpoint(str(published))
    assert (checkpoint.unread_keys, checkpoint.vision.num_levels) == ([], 4)
    router = "import sys, kvbaton.cli.router as r; r.Checkpoint(sys.argv[1]); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", router, published], check=True)


def test_sizes_are_the_processors_and_nodes_take_them_all(published):
    vision, rng = Checkpoint(str(published)).vision, random.Random(0)
    resize = transformers.models.qwen2_vl.image_processing_pil_qwen2_vl.smart_resize
    for _ in range(3000):
        width, height = (int(2 ** rng.uniform(0, 14)) for _ in range(2))
        limits = vision.limits(
            rng.choice([SizeLimits(), SizeLimits(None, 50_000), SizeLimits(1 << 23, None)])
        )
        if max(width, height) > 200 * min(width, height):
            with pytest.raises(RequestError, match="over 200 times as long"):
                vision.plan(width, height, limits, low_detail=False)
            continue
        edge, tiles, _ = vision.plan(width, height, limits, low_detail=False)
        assert (tiles * 1024 / edge, edge) == resize(height, width, 32, *limits)
        assert vision.layout(edge, tiles)
    assert vision.plan(4000, 4000, vision.limits(SizeLimits()), low_detail=True).tiles == 256


def test_pixels_are_the_processors(published):
    vision = Checkpoint(str(published)).vision
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(published)
    for size in [(5, 9), (333, 271), (1000, 700)]:
        image = photo(*size)
        edge, tiles, _ = vision.plan(*size, vision.limits(SizeLimits()), low_detail=False)
        [pixels] = vision.cut(image, edge, tiles)
        expected, *_ = processor.patchify(pixels.transpose(2, 0, 1) / 127.5 - 1, 16, 2, 2)
        np.testing.assert_allclose(np.asarray(processor(image).pixel_values), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"vision_config": {"hidden_act": "silu"}}, "hidden_act = 'silu'"),
        ({"vision_config": {"patch_size": 14}}, "patch_size = 16"),
        ({"vision_config": {"out_hidden_size": 7}}, "out_hidden_size = 7"),
        ({"text_config": {"rope_scaling": {"mrope_interleaved": False}}}, "mrope_interleaved"),
        ({"text_config": {"rope_scaling": {"mrope_section": [32, 32]}}}, "three integers"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused(published, change, cause):
    with pytest.raises(StartupError, match=cause):
        Checkpoint(str(published), overrides=Overrides(config=change))


@pytest.mark.parametrize(
    "limits", [SizeLimits(None, 1000), SizeLimits(None, 1 << 25), SizeLimits(9000, 8000)]
)
def test_limits_that_no_image_could_meet_are_refused(published, limits):
    with pytest.raises(StartupError, match="pixels"):
        Checkpoint(str(published)).vision.limits(limits)


def test_a_checkpoint_without_its_encoder_or_its_processor_serves_text(model, tmp_path, caplog):
    folder, oracle = shutil.copytree(model, tmp_path / "text"), QwenOracle(model)
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    text = {name: each for name, each in tensors.items() if "visual" not in name}
    safetensors.torch.save_file(text, folder / "model.safetensors")
    with pytest.raises(StartupError, match="--language-model-only"):
        Nodes(folder, prefiller=None)
    assert not Checkpoint.of(NodeConfig(model=str(folder), language_model_only=True)).vision

    (folder / "preprocessor_config.json").unlink()
    with Nodes(folder, prefiller=None) as nodes:
        nodes.generate(oracle.show("Hello")).check(oracle)
    assert "takes no images" in caplog.text
    edit_json(folder / "config.json", lambda config: config.pop("vision_config"))
    assert not Checkpoint(str(folder)).vision


def test_qwens_own_answers_are_read_and_placed():
    text = 'Here:\n```json\n[{"bbox_2d": [100, 0, 500, 1000], "label": "cat"}, {"point_2d": [250, 500]}]\n```'
    box, point = (to_pixels(each, 200, 50) for each in read_answer(text))
    assert (box, point) == ([(20, 0), (100, 0), (100, 50), (20, 50)], [(50, 25)])
