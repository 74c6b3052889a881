"""What transformers says, in float32 on the same weights."""

import pytest
import torch
import transformers

BF16_TOLERANCE = 0.15


class Oracle:
    def __init__(self, model):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    @torch.no_grad()
    def logits(self, tokens):
        """Line i is the distribution of the token after `tokens[i]`."""
        return self.model(torch.tensor([tokens])).logits[0]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def check(self, prompt, tokens, logprobs, *, greedy=True, bf16=False):
        """In bfloat16 a greedy token may be any that is within the tolerance of the best."""
        assert tokens
        expected = self.logits(prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(1)
        chosen = expected[range(len(tokens)), tokens]
        assert logprobs == pytest.approx(chosen.tolist(), abs=BF16_TOLERANCE if bf16 else 2e-4)
        if greedy and bf16:
            assert (expected.amax(1) - chosen).max() < BF16_TOLERANCE
        elif greedy:
            assert tokens == expected.argmax(1).tolist()
