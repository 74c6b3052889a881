"""The two big models, built on the meta device on eight ranks, read all of their checkpoints and no more."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.models.config import ModelConfig
from kvbaton.models.transformer import Transformer
from kvbaton.models.weights import Weights
from tests.models.ranks import ThreadCollectives
from tests.support.big_models import DEEPSEEK_R1, QWEN3_CODER_480B, QWEN3_CODER_480B_FP8

META = torch.device("meta")


def mlp(prefix, hidden, size):
    shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def deepseek_layer(index):
    tensors = {
        "self_attn.q_a_proj.weight": (1536, 7168),
        "self_attn.q_a_layernorm.weight": (1536,),
        "self_attn.q_b_proj.weight": (24576, 1536),
        "self_attn.kv_a_proj_with_mqa.weight": (576, 7168),
        "self_attn.kv_a_layernorm.weight": (512,),
        "self_attn.kv_b_proj.weight": (32768, 512),
        "self_attn.o_proj.weight": (7168, 16384),
    }
    if index < 3:
        return tensors | mlp("mlp", 7168, 18432)
    for expert in ["shared_experts", *(f"experts.{number}" for number in range(256))]:
        tensors |= mlp(f"mlp.{expert}", 7168, 2048)
    return tensors | {"mlp.gate.weight": (256, 7168), "mlp.gate.e_score_correction_bias": (256,)}


def coder_layer(_):
    tensors = {
        "self_attn.q_proj.weight": (12288, 6144),
        "self_attn.k_proj.weight": (1024, 6144),
        "self_attn.v_proj.weight": (1024, 6144),
        "self_attn.o_proj.weight": (6144, 12288),
        "self_attn.q_norm.weight": (128,),
        "self_attn.k_norm.weight": (128,),
        "mlp.gate.weight": (160, 6144),
    }
    for expert in range(160):
        tensors |= mlp(f"mlp.experts.{expert}", 6144, 2560)
    return tensors


class Published:
    """A checkpoint's names and shapes, and how many elements of each have been read.

    DeepSeek's layer 61 is left out: it predicts a further token, and serves only as a draft.
    """

    def __init__(self, layer, layers, vocabulary, hidden, fp8):
        shapes = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (vocabulary, hidden))
        shapes["model.norm.weight"] = (hidden,)
        norms = dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (hidden,))
        for index in range(layers):
            shapes |= {
                f"model.layers.{index}.{name}": shape for name, shape in (layer(index) | norms).items()
            }
        self.parameters = sum(map(math.prod, shapes.values()))
        for name in [name for name in shapes if fp8 and "_proj" in name]:
            shapes[f"{name}_scale_inv"] = tuple(math.ceil(size / 128) for size in shapes[name])
        self.shapes, self.pieces = shapes, set()
        self.device, self.is_random = META, False

    def __contains__(self, name):
        return name in self.shapes

    def shape_of(self, name):
        return self.shapes.get(name)

    def read(self, name, shape, part, dtype):
        fp8 = dtype == torch.float8_e4m3fn
        assert (shape, fp8) == (self.shapes[name], f"{name}_scale_inv" in self.shapes)
        ranges = tuple(range(size)[cut] for size, cut in zip(shape, (*part, slice(None)), strict=False))
        self.pieces.add((name, ranges))
        dtype = torch.float8_e4m3fn if fp8 else torch.float32 if "scale" in name else torch.bfloat16
        return torch.empty([len(each) for each in ranges], dtype=dtype, device=META)


@pytest.mark.parametrize(
    ("raw", "layout", "billions", "shard"),
    [
        (DEEPSEEK_R1, (deepseek_layer, 61, 129280, 7168, True), 671, Shard(8, 1, 0, True)),
        (QWEN3_CODER_480B, (coder_layer, 62, 151936, 6144, False), 480, Shard(8)),
        (QWEN3_CODER_480B_FP8, (coder_layer, 62, 151936, 6144, True), 480, Shard(2, 4, 0, True)),
    ],
    ids=["DeepSeek-R1", "Qwen3-Coder", "Qwen3-Coder-FP8"],
)
def test_eight_ranks_account_for_every_element_of_every_tensor(raw, layout, billions, shard):
    config, published = ModelConfig.parse(raw), Published(*layout)
    assert round(published.parameters / 1e9) == billions
    config.check_split(shard)
    for rank in (replace(shard, rank=rank) for rank in range(8)):
        weights = Weights(published, rank, config.quantization, torch.bfloat16, META, "model.")
        Transformer(config, weights, ThreadCollectives(rank))
    read = Counter()
    for name, ranges in published.pieces:
        read[name] += math.prod(map(len, ranges))
    assert read == {name: math.prod(shape) for name, shape in published.shapes.items()}


def test_which_splits_over_eight_ranks_keep_fp8_blocks_whole():
    for shard in (Shard(8), Shard(1, 8, 0, True)):
        ModelConfig.parse(DEEPSEEK_R1).check_split(shard)
    with pytest.raises(StartupError, match=r"width 2560 .* whole FP8 blocks .* use --enable-expert-parallel"):
        ModelConfig.parse(QWEN3_CODER_480B_FP8).check_split(Shard(8))
