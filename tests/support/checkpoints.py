"""Tiny random checkpoints, built and saved by transformers."""

import json
import random
import shutil

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.big_models import BLOCK_FP8

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 300
EOS = 256
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": EOS,
}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
WINDOW = {"sliding_window": 20}
ALTERNATING = WINDOW | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
}
SHARED_EXPERT = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
FAMILY = {
    "mistral": WINDOW,
    "ministral": ALTERNATING,
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": ALTERNATING | {"num_local_experts": 8, "num_experts_per_tok": 3, "swiglu_limit": 1.5},
    "gemma3_text": ALTERNATING | {"query_pre_attn_scalar": 24},
    "gemma4_text": ALTERNATING
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 4.0},
    "glm4_moe": EXPERTS | {"n_routed_experts": 8, "routed_scaling_factor": 1.5},
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_moe": EXPERTS | {"num_experts": 8},
    "deepseek_v3": EXPERTS
    | {
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "q_lora_rank": 24,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
}
GEMMA4_SMALL = {
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_EXPERTS = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
GPU_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 128}
GPU_EXPERTS = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
GPU_DELTA_NET = {
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "hidden_size": 256,
}
GPU_SHAPES = {
    "mistral": GPU_SHAPE,
    "mixtral": GPU_SHAPE,
    # Older releases of transformers know only this limit.
    "gpt_oss": GPU_SHAPE
    | {"head_dim": 64, "hidden_size": 320, "intermediate_size": 320, "swiglu_limit": 7.0},
    "gemma3_text": GPU_SHAPE | {"query_pre_attn_scalar": 168},
    "gemma4_text": GPU_SHAPE | {"head_dim": 256, "global_head_dim": 512},
    "glm4_moe": GPU_SHAPE | GPU_EXPERTS,
    "qwen3_next": GPU_DELTA_NET | GPU_EXPERTS | {"shared_expert_intermediate_size": 256},
    "qwen3_5_text": GPU_DELTA_NET | {"intermediate_size": 512},
    "qwen3_5_moe_text": GPU_DELTA_NET | GPU_EXPERTS | {"shared_expert_intermediate_size": 256},
    "qwen3_moe": GPU_SHAPE | GPU_EXPERTS,
    "deepseek_v3": GPU_EXPERTS
    | {
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
}
"""Most of these also suit FP8, on one or two ranks."""


def save_tiny(folder, family, seed=0, shard_size="1GB", fp8=False, gain=1.3, **config):
    """`gain` is how much a matrix stretches its input, and with it any rounding error."""
    torch.manual_seed(seed)
    # A copy, which transformers may change. The `tiny` fixture needs tuples where transformers wants lists.
    config = json.loads(json.dumps(TINY | FAMILY.get(family, {}) | config))
    if family == "deepseek_v3":  # transformers takes a head_dim for that of the rotary part.
        config |= {
            "head_dim": config["qk_rope_head_dim"],
            "num_key_value_heads": config["num_attention_heads"],
        }
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **config))
    with torch.no_grad():
        # The usual start (norms of one, biases of zero, tiny weights) would hide most mistakes.
        for name, parameter in model.named_parameters():
            if family == "gemma4_text" and name.endswith("q_norm.weight"):  # Its scores have no other scale.
                parameter.uniform_(0.6, 1.6).mul_(len(parameter) ** -0.5)
            elif "norm" in name or name.endswith("scale"):
                is_offset = not parameter.any()
                parameter.uniform_(0.6, 1.6).sub_(float(is_offset))
            elif name.endswith("A_log"):  # From a memory of a token or two, to one of hundreds.
                parameter.uniform_(-6, 0)
            else:
                parameter.normal_(0, 0.3 if parameter.dim() == 1 else gain * parameter.shape[-1] ** -0.5)
            parameter.copy_(parameter.bfloat16())
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    if fp8:
        store_in_fp8(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    return folder


def quantize(matrix):
    """FP8 values, and a scale for each block of 128 x 128."""
    rows, columns = matrix.shape[-2:]
    padded = torch.nn.functional.pad(matrix, (0, -columns % 128, 0, -rows % 128))
    blocks = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    values = (blocks / scales).view(padded.shape)[..., :rows, :columns]
    return values.to(torch.float8_e4m3fn).contiguous(), scales.squeeze((-3, -1))


def store_in_fp8(folder):
    """As DeepSeek and Qwen do: all projections, but not the routers, the embedding or the head."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        if name.endswith(("in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight")):
            continue
        tensors[name], scales = quantize(tensors[name])
        # Random blocks have much the same scale, which would hide the use of a wrong one.
        tensors[f"{name}_scale_inv"] = scales * torch.empty_like(scales).uniform_(0.6, 1.3)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=BLOCK_FP8))


def retrain(model, folder, seed=0):
    """A copy of a checkpoint in which every tensor has other values."""
    shutil.copytree(model, folder)
    generator = torch.Generator().manual_seed(seed)
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        factors = torch.empty(tensor.shape).uniform_(0.5, 1, generator=generator)
        tensors[name] = (
            (tensor.float() * factors * (1 if tensor.itemsize == 1 else 1.3)).bfloat16().to(tensor.dtype)
        )
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def byte_tokenizer():
    """A token for each byte, then EOS. The model's vocabulary is larger, as real ones are."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def random_prompt(length, seed=0, vocab_size=256):
    return random.Random(f"{length} {seed}").choices(range(vocab_size), k=length)
