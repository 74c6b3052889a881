"""A `config.json` of every family and variant that the first release served."""

import json

from tests.support.big_models import BLOCK_FP8, DEEPSEEK_R1, QWEN3_CODER_480B

SHAPE = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
}
"""The least that a config may say. The rest are the family's defaults."""
USUAL = SHAPE | {
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}
LLAMA, QWEN2, QWEN3 = ({"model_type": name} for name in ("llama", "qwen2", "qwen3"))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 2048,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
CONFIGS = {
    "llama, least": LLAMA | SHAPE,
    "llama": LLAMA | USUAL,
    "llama, tied with biases": LLAMA
    | USUAL
    | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 128},
    "llama, llama3 rope": LLAMA | USUAL | {"rope_scaling": LLAMA3_ROPE},
    "llama, linear rope": LLAMA | USUAL | {"rope_scaling": {"type": "linear", "factor": 2}},
    "qwen2, least": QWEN2 | SHAPE,
    "qwen2": QWEN2 | USUAL,
    "qwen2, yarn": QWEN2 | USUAL | {"rope_scaling": YARN},
    "qwen3, least": QWEN3 | SHAPE,
    "qwen3": QWEN3 | USUAL,
    "qwen3, fp8": QWEN3 | USUAL | {"quantization_config": BLOCK_FP8},
    "qwen3, yarn as transformers 5 saves it": QWEN3
    | SHAPE
    | {"dtype": "float16", "rope_parameters": YARN | {"rope_theta": 1000000}},
    "qwen3_moe": QWEN3_CODER_480B,
    "qwen3_moe, fp8": QWEN3_CODER_480B | {"quantization_config": BLOCK_FP8},
    "qwen3_moe, some dense layers": QWEN3_CODER_480B | {"decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "deepseek_v3, fp8": DEEPSEEK_R1,
    "deepseek_v3, plain": DEEPSEEK_R1
    | {"quantization_config": None, "q_lora_rank": None, "rope_scaling": None, "rope_interleave": False},
    "smolvlm": {
        "model_type": "idefics3",
        "torch_dtype": "bfloat16",
        "image_token_id": 31999,
        "scale_factor": 4,
        "text_config": LLAMA | USUAL,
        "vision_config": {
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "image_size": 512,
            "patch_size": 16,
        },
    },
}


def save_config(folder, name):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return str(folder)
