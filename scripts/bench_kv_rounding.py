"""What rounding the KV costs a real model's logprobs, by the kind of scale.

    python -m scripts.bench_kv_rounding MODEL TEXT_FILE...

It runs transformers in float32 on a CPU, and rounds only the keys and values that attention reads. Each scale
is worked out from the very numbers that it scales, so no calibration would cover their range more tightly.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

ROW_TOKENS, MAX_ROWS = 512, 16
FP8_MAX, INT8_MAX = 448, 127
TEXT, HEAD, TOKEN, CHANNEL = range(4)
"""The dimensions of a layer's keys."""


def exact(x):
    return x


def bfloat16(x):
    return x.bfloat16().float()


def fp8(x):
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


def scaled(rounding, largest, shared_by, x):
    scale = x.abs().amax(shared_by, keepdim=True) / largest
    return rounding(x / scale) * scale


SCALED = {
    "FP8, a scale for each layer": partial(scaled, fp8, FP8_MAX, (TEXT, HEAD, TOKEN, CHANNEL)),
    "FP8, for each head": partial(scaled, fp8, FP8_MAX, (TEXT, TOKEN, CHANNEL)),
    "FP8, for each channel": partial(scaled, fp8, FP8_MAX, (TEXT, TOKEN)),
    "FP8, for each token of a head": partial(scaled, fp8, FP8_MAX, CHANNEL),
    "INT8, for each token of a head": partial(scaled, torch.round, INT8_MAX, CHANNEL),
}
CASES = {
    "bfloat16": (bfloat16, bfloat16),
    "FP8, no scales": (fp8, fp8),
    "FP8 keys alone": (fp8, exact),
    "FP8 values alone": (exact, fp8),
} | {name: (rounding, rounding) for name, rounding in SCALED.items()}


def logprobs(model, rows, round_keys, round_values):
    def attend(module, queries, keys, values, mask, **options):
        return sdpa_attention_forward(
            module, queries, round_keys(keys), round_values(values), None, **options
        )

    transformers.AttentionInterface.register("rounded", attend)
    model.set_attn_implementation("rounded")
    return model(rows).logits[:, :-1].log_softmax(2).gather(2, rows[:, 1:, None])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="one whose layers all attend to every position")
    parser.add_argument("texts", type=Path, nargs="+")
    arguments = parser.parse_args()
    text = "\n".join(each.read_text() for each in arguments.texts)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(arguments.model)(text)["input_ids"])
    if len(ids) < ROW_TOKENS:
        parser.error(f"the texts have {len(ids)} tokens; give at least {ROW_TOKENS}")
    rows = ids.unfold(0, ROW_TOKENS, ROW_TOKENS)[:MAX_ROWS]
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    reference = logprobs(model, rows, exact, exact)
    print(f"{len(rows)} texts of {ROW_TOKENS} tokens")
    for name, roundings in CASES.items():
        errors = (logprobs(model, rows, *roundings) - reference).abs()
        print(f"{name:32} mean {errors.mean():.3f}, worst {errors.max():.2f}", flush=True)


if __name__ == "__main__":
    main()
