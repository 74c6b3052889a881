"""Tiny random checkpoints, built and saved by transformers."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
GPU_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 128}


def save_tiny(folder, family, seed=0, shard_size="1GB", **config):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **TINY | config)
    )
    with torch.no_grad():
        # The usual start (norms of one, biases of zero, tiny weights) would hide most mistakes.
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.6, 1.6)
            else:
                parameter.normal_(0, 0.3 if parameter.dim() == 1 else 1.3 * parameter.shape[1] ** -0.5)
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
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
