"""Checkpoints written by the formats' own libraries, which `scripts/check-quantizers` installs."""

import importlib.util
import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.test_quantization import EXPERTS, GPT_OSS, assert_same_weights, load
from tests.support import quantized
from tests.support.checkpoints import edit_json
from tests.support.quantized import SHAPE

HALF_ROUNDING = 2**-10
"""Two of them widen to float16."""


def bare(*packages):
    """Makes their modules importable without running their own `__init__`, which wants whole toolchains."""
    for name in packages:
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


@pytest.mark.parametrize("group", [32, 64])
def test_autoawq(tiny, tmp_path, group):
    bare("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def one_matrix(weight):
        _, scales, zeros, rounded = quantized.round_to_int4(weight, group, symmetric=False)
        packed = WQLinear_GEMM.from_linear(as_linear(rounded), 4, group, False, scales.T, zeros.T)
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    assert_same_weights(
        quantized.convert(tiny("qwen3_moe", **EXPERTS), tmp_path, config, one_matrix), HALF_ROUNDING
    )


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("group", "sym"), [(64, True), (32, False), (-1, False)])
def test_gptqmodel(tiny, tmp_path, group, sym, version):
    bare("gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(bits=4, group_size=group, sym=sym, desc_act=False, format=version)

    def one_matrix(weight):
        _, scales, zeros, rounded = quantized.round_to_int4(weight, group, sym)
        n, k = weight.shape
        packed = TorchLinear(4, group, sym, False, k, n)
        groups = torch.arange(k, dtype=torch.int32) // (group if group > 0 else k)
        packed.pack_original(as_linear(rounded), scales.float(), zeros.float(), groups)
        widened = packed.dequantize_weight().T.clone()
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales", "g_idx")}, widened

    written = json.loads(json.dumps(config.to_dict()))
    assert_same_weights(
        quantized.convert(tiny("qwen3_moe", **EXPERTS), tmp_path, written, one_matrix), HALF_ROUNDING
    )


@pytest.mark.parametrize(
    "recipe", ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY"]
)
def test_modelopt(tiny, tmp_path, recipe):
    """Against the weights that its own model multiplies by, after calibration."""
    from modelopt.torch import export, quantization

    plain = tiny(**SHAPE | {"head_dim": 64})
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    torch.manual_seed(1)
    for name, weight in model.named_parameters():  # Its model and its export round exact ties differently.
        if quantized.PROJECTION.search(name):
            weight.data *= 1 + torch.rand(weight.shape) / 100
    config = getattr(quantization, f"{recipe}_CFG")
    config = config | {"quant_cfg": [*config["quant_cfg"], *quantization.FP8_KV_CFG["quant_cfg"]]}
    quantization.quantize(model, config, lambda model: model(torch.arange(100)[None]))
    linears = {f"{name}.weight": each for name, each in model.named_modules() if name.endswith("_proj")}
    widened = {name: each.weight_quantizer(each.weight).detach() for name, each in linears.items()}
    attention = model.model.layers[0].self_attn
    largest = [float(each.amax) for each in (attention.k_bmm_quantizer, attention.v_bmm_quantizer)]
    export.export_hf_checkpoint(model, export_dir=tmp_path / "exported")
    pair = quantized.write_pair(plain, tmp_path, {}, {}, widened)._replace(quantized=tmp_path / "exported")
    assert_same_weights(pair, 1e-6)
    scales = load(pair.quantized)[0].layers[0].attention.heads.kv_scales
    assert any(
        scales.tolist() == pytest.approx([max(each / 448, least) for each in largest]) for least in (0, 1)
    )

    older = shutil.copytree(pair.quantized, tmp_path / "older")  # These have only hf_quant_config.json.
    edit_json(older / "config.json", lambda raw: raw.pop("quantization_config"))
    assert_same_weights((older, pair.widened), 1e-6)


def test_mxfp4_from_torchao_as_transformers_reads_it(tiny, tmp_path):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    plain, stored, widened = tiny("gpt_oss", **GPT_OSS), {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            scales, codes = (
                each.view(torch.uint8) for each in to_mx(weight.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
            )
            stored |= {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
            widened[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], scales, dtype=torch.float32)
            assert (widened[name] - weight).norm() < 0.15 * weight.norm()
    assert_same_weights(quantized.write_pair(plain, tmp_path, {"quant_method": "mxfp4"}, stored, widened))
