"""Quantized copies of tiny checkpoints, each beside a plain one of the numbers that it stands for.

The writers here need no quantizer. `scripts/check-quantizers` shows that the real ones write the same.
"""

import re
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import edit_json

PROJECTION = re.compile(r"_proj(_qkv|_z)?\.weight$")
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 2}


class Pair(NamedTuple):
    quantized: Path
    widened: Path


def write_pair(plain, folder, config, stored, widened):
    """`stored` has the tensors that replace those in `widened`."""
    tensors = load_file(plain / "model.safetensors")
    pair = Pair(shutil.copytree(plain, folder / "quantized"), shutil.copytree(plain, folder / "widened"))
    kept = {name: each for name, each in tensors.items() if name not in widened}
    for path, own in zip(pair, (stored, widened), strict=True):
        own = {name: each.clone(memory_format=torch.contiguous_format) for name, each in own.items()}
        save_file(kept | own, path / "model.safetensors", {"format": "pt"})
    edit_json(pair.quantized / "config.json", lambda raw: raw.update(quantization_config=config))
    return pair


def convert(plain, folder, config, one_matrix):
    """`one_matrix(weight)` gives its tensors by their last names, and what they stand for."""
    torch.manual_seed(0)
    stored, widened = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if PROJECTION.search(name):
            tensors, widened[name] = one_matrix(weight)
            stored |= {name.removesuffix("weight") + last: each for last, each in tensors.items()}
    return write_pair(plain, folder, config, stored, widened)


def round_to_int4(weight, group, symmetric):
    """Codes, scales in float16 and zeros as [output, input or group], and the weights that they give."""
    groups = weight.float().unflatten(1, (-1, group if group > 0 else weight.shape[1]))
    scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16().half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(6, 11, scales.shape)
    if not symmetric:
        zeros[::37] = 0
    codes = ((groups / scales).round() + zeros).clamp(0, 15).int()
    return (
        codes.flatten(1),
        scales[..., 0],
        zeros[..., 0].int(),
        ((codes - zeros) * scales.float()).flatten(1),
    )


def words(nibbles, order=range(8)):
    """Eight of the last axis in each int32."""
    return sum(nibbles[:, at::8].long() << 4 * place for place, at in enumerate(order)).int()


def awq(plain, folder, group=128):
    def one_matrix(weight):
        codes, scales, zeros, widened = round_to_int4(weight, group, symmetric=False)
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {
            "qweight": words(codes.T, order),
            "qzeros": words(zeros.T, order),
            "scales": scales.T,
        }, widened

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return convert(plain, folder, config, one_matrix)


def gptq(plain, folder, group=128, sym=True, version="gptq"):
    def one_matrix(weight):
        codes, scales, zeros, widened = round_to_int4(weight, group, sym)
        stored_zeros = words(zeros.T) - 0x11111111 * (version == "gptq")
        return {"qweight": words(codes).T, "qzeros": stored_zeros, "scales": scales.T}, widened

    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": sym, "desc_act": False}
    return convert(plain, folder, config | {"checkpoint_format": version}, one_matrix)


def modelopt(plain, folder, per_channel=False):
    def one_matrix(weight):
        scale = (weight.abs().amax(1) if per_channel else weight.abs().max()) / 448
        scale *= 1 + torch.rand(scale.shape)
        codes = (weight / scale[..., None]).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale[..., None]

    algorithm = "FP8_PER_CHANNEL_PER_TOKEN" if per_channel else "FP8"
    return convert(plain, folder, {"quant_method": "modelopt", "quant_algo": algorithm}, one_matrix)


def mxfp4(plain, folder):
    """Any bytes are valid, and transformers says what they stand for."""
    torch.manual_seed(0)
    stored, widened = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            num_experts, k, n = weight.shape
            blocks = torch.randint(256, (num_experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return write_pair(plain, folder, {"quant_method": "mxfp4"}, stored, widened)


WRITERS = {
    "awq": awq,
    "gptq": gptq,
    "gptq-zeros": partial(gptq, group=32, sym=False),
    "gptq-v2": partial(gptq, group=-1, sym=False, version="gptq_v2"),
    "fp8-tensor": modelopt,
    "fp8-channel": partial(modelopt, per_channel=True),
    "mxfp4": mxfp4,
}
