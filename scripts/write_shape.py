"""Writes a seeded random checkpoint of a real model's shape, so that two engines can load the same weights.

    python -m scripts.write_shape NAME FOLDER

It takes 16 GB for 8b, 9 for 8b-fp8, 6 for 8b-int4, 31 for 30b-fp8, 36 for 35b-fp8, 14 for gpt-oss-20b and 18
for r1-rank. The numbers are drawn on a GPU if there is one, and are the same on every device of a kind.
"""

import argparse
import itertools
import json
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import xxhash
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvbaton.core.shard import Shard
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.registry import language_config
from kvbaton.models.sources import INDEX
from kvbaton.models.transformer import Transformer
from kvbaton.models.weights import Weights
from tests.support.big_models import BLOCK_FP8, DEEPSEEK_R1, QWEN3_CODER_480B

EOS, EOS_ID = "<|end|>", 256
FP8 = {"quantization_config": BLOCK_FP8}
FP8_SPREAD, INT4_SPREAD, MXFP4_SPREAD = 80, 4.2, 2.3
"""Of the codes that are drawn."""
FILE_BYTES = 1 << 30
QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "tie_word_embeddings": False,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
}
QWEN3_30B_A3B = QWEN3_CODER_480B | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
}
R1_RANK = DEEPSEEK_R1 | {
    "vocab_size": 65536,
    "intermediate_size": 2304,
    "moe_intermediate_size": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_hidden_layers": 12,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
}
"""What one of eight tensor-parallel ranks holds of twelve of its layers, with half its vocabulary."""
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "torch_dtype": "bfloat16",
    "vocab_size": 201088,
    "tie_word_embeddings": False,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "attention_bias": True,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
NESTED_ROOT = "model.language_model."
QWEN3_5_35B_A3B = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 40,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
        "attn_output_gate": True,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "mamba_ssm_dtype": "float32",
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "max_position_embeddings": 262144,
        "eos_token_id": EOS_ID,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "vision_config": {"out_hidden_size": 2048, "deepstack_visual_indexes": []},
    "quantization_config": BLOCK_FP8,
}
"""Without the weights of its vision encoder, so vLLM needs --language-model-only."""
SHAPES = {
    "8b": QWEN3_8B,
    "8b-fp8": QWEN3_8B | FP8,
    "8b-int4": QWEN3_8B | {"quantization_config": GPTQ},
    "30b-fp8": QWEN3_30B_A3B | FP8,
    "35b-fp8": QWEN3_5_35B_A3B,
    "gpt-oss-20b": GPT_OSS_20B,
    "r1-rank": R1_RANK,
}


class Listing:
    """A source of tensors that only notes which ones a model asks for."""

    device = torch.device("meta")
    is_random = True

    def __init__(self):
        self.tensors = {}
        """Each one's shape, and its dtype if it is quantized."""

    def __contains__(self, name):
        return False

    def shape_of(self, name):
        return None

    def read(self, name, shape, part, dtype):
        self.tensors[name] = shape, dtype
        return torch.empty(shape, dtype=dtype, device="meta")[part]


def list_tensors(config):
    parsed, listing = ModelConfig.parse(language_config(config)), Listing()
    root = NESTED_ROOT if "text_config" in config else "model."
    weights = Weights(listing, Shard(), parsed.quantization, torch.bfloat16, listing.device, root)
    Transformer(parsed, weights, Collectives(Shard()))
    tensors = listing.tensors
    for name in [name for name in tensors if name.endswith(".qweight")]:  # These are only for other engines.
        module, ((words, outputs), _) = name.removesuffix(".qweight"), tensors[name]
        tensors[f"{module}.qzeros"] = (
            (len(range(0, 8 * words, GPTQ["group_size"])), outputs // 8),
            torch.int32,
        )
        tensors[f"{module}.g_idx"] = (8 * words,), torch.int32
    return tensors, parsed


def spread_of(name, num_inputs):
    """Layers add little to the embedding, since only distinct tokens choose different experts."""
    if "embed_tokens" in name:
        return 1
    return (0.3 if re.search(r"\.(o|out|down)_proj", name) else 1) * num_inputs**-0.5


def draw_integers(name, shape, dtype, generator):
    def words(*shape):
        return torch.randint(
            -(2**31), 2**31, shape, generator=generator, dtype=torch.int32, device=generator.device
        )

    if name.endswith(".qzeros"):
        return torch.full(shape, 0x77777777, dtype=dtype)
    if name.endswith(".g_idx"):
        return torch.arange(shape[0], dtype=dtype) // GPTQ["group_size"]
    if name.endswith("_blocks"):
        return words(*shape[:-1], shape[-1] // 4).view(dtype)
    if name.endswith("_scales"):
        exponent = 127 + round(math.log2(spread_of(name, shape[-1] * 32) / MXFP4_SPREAD))
        return (exponent - (words(*shape) & 1)).to(dtype)
    codes = words(*shape)  # A code of 0 becomes 8, or the weights' mean would draw all tokens together.
    return codes | (~(codes | codes >> 1 | codes >> 2 | codes >> 3) & 0x11111111) << 3


def draw(name, tensors, config, generator):
    generator.manual_seed(xxhash.xxh3_64_intdigest(name.encode()))
    shape, dtype = tensors[name]
    if dtype and not dtype.is_floating_point:
        return draw_integers(name, shape, dtype, generator)
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if dtype:
        return noise.mul_(FP8_SPREAD).clamp_(-448, 448).to(dtype)
    if name.endswith("e_score_correction_bias"):
        return noise / 200
    if name.endswith("A_log"):
        return noise - 3
    if name.endswith("norm.weight"):
        return (1 - config.norm_offset * ("linear_attn" not in name) + noise / 10).bfloat16()
    if name.endswith(("bias", "sinks")):
        return (noise / 50).bfloat16()
    if name.endswith("_scale_inv"):
        (_, num_inputs), _ = tensors[name.removesuffix("_scale_inv")]
        return (1 + noise.tanh() / 4) * spread_of(name, num_inputs) / FP8_SPREAD
    if name.endswith(".scales"):
        spread = spread_of(name, shape[0] * GPTQ["group_size"]) / INT4_SPREAD
        return ((1 + noise.tanh() / 4) * spread).bfloat16().half()
    return noise.mul_(spread_of(name, shape[-1])).bfloat16()


def unquantized_modules(tensors):
    """vLLM takes any matrix that the config does not name for FP8, and runs it without its scales."""
    return [
        name.removesuffix(".weight")
        for name, (shape, dtype) in tensors.items()
        if name.endswith(".weight") and len(shape) > 1 and not dtype and "embed_tokens" not in name
    ]


def write_weights(tensors, parsed, folder):
    files, size = [[]], 0
    for name, (shape, dtype) in tensors.items():
        if size >= FILE_BYTES:
            files, size = [*files, []], 0
        files[-1].append(name)
        size += math.prod(shape) * (dtype.itemsize if dtype else 2)

    def write_file(number, names):
        generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu")
        file = "model.safetensors" if len(files) == 1 else f"model-{number:05}.safetensors"
        save_file(
            {name: draw(name, tensors, parsed, generator).cpu() for name in names},
            folder / file,
            {"format": "pt"},
        )
        return [(name, file) for name in names]

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as threads:
        places = dict(itertools.chain(*threads.map(write_file, itertools.count(1), files)))
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write_tokenizer(vocab_size, folder):
    """A token for each byte, then the end, then made-up words. So a server has text to send for every id."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), EOS]
    tokens += [f"Ġw{number}" for number in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write(config, folder):
    config = config | {"bos_token_id": EOS_ID, "eos_token_id": EOS_ID}
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(language_config(config)["vocab_size"], folder)
    tensors, parsed = list_tensors(config)
    write_weights(tensors, parsed, folder)
    if config.get("quantization_config") == BLOCK_FP8:
        config["quantization_config"] = BLOCK_FP8 | {"modules_to_not_convert": unquantized_modules(tensors)}
    (folder / "config.json").write_text(json.dumps(config, indent=2))  # Last, so that it marks a whole one.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.folder.is_file() or any(arguments.folder.glob("*")):
        parser.error(f"{arguments.folder} must be a new or an empty folder")
    torch.set_num_threads(1)  # Each file has a thread.
    write(SHAPES[arguments.name], arguments.folder)


if __name__ == "__main__":
    main()
