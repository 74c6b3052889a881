"""What transformers says, in float32 on the same weights."""

import json
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BF16_TOLERANCE = 0.15
FP8_TOLERANCE = 0.6
"""With three bits of mantissa in activations and KV, the tiny models' logprobs move by about 0.1."""


class Oracle:
    def __init__(self, model):
        with tempfile.TemporaryDirectory() as scratch:
            plain = _widened(Path(model), Path(scratch)) or model
            self.model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).eval()

    @torch.no_grad()
    def logits(self, tokens):
        """Line i is the distribution of the token after `tokens[i]`."""
        return self.model(torch.tensor([tokens])).logits[0]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def check(self, prompt, tokens, logprobs, *, greedy=True, bf16=False, tolerance=None):
        """In bfloat16, or given a tolerance, a greedy token may be any that is that close to the best.
        Returns how far each logprob is off."""
        assert tokens
        tolerance = BF16_TOLERANCE if bf16 else tolerance
        expected = self.logits(prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(1)
        chosen = expected[range(len(tokens)), tokens]
        assert logprobs == pytest.approx(chosen.tolist(), abs=tolerance or 2e-4)
        if greedy and tolerance:
            assert (expected.amax(1) - chosen).max() < tolerance
        elif greedy:
            assert tokens == expected.argmax(1).tolist()
        return (chosen - torch.tensor(logprobs)).abs().tolist()


def _widened(folder, copy):
    """transformers runs quantized weights only on a GPU, so it gets the numbers that they stand for."""
    config = json.loads((folder / "config.json").read_text()) if folder.is_dir() else {}
    if not config.pop("quantization_config", None):
        return None
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if f"{name}_scale_inv" in tensors]:
        rows, columns = (torch.arange(size) // 128 for size in tensors[name].shape)
        tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale_inv")[rows[:, None], columns]
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        packed = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*packed, dtype=torch.float32)
    for name in [
        name.removesuffix("qweight") for name in tensors if name.endswith("qweight")
    ]:  # Symmetric GPTQ.
        words, scales, groups, _ = (
            tensors.pop(name + last) for last in ("qweight", "scales", "g_idx", "qzeros")
        )
        codes = (words[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
        tensors[f"{name}weight"] = ((codes - 8) * scales.float()[groups]).T.contiguous()
    safetensors.torch.save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    (copy / "config.json").write_text(json.dumps(config))
    return copy
