"""Quantized checkpoints against plain ones of the same numbers, on the CPU."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.engine.staging import TensorLayout, _tensors, overwrite
from kvbaton.kernels.interface import Packed
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.loader import load_model, read_model
from kvbaton.models.overrides import Overrides
from kvbaton.models.sources import Dummies, LiveFiles
from tests.models.ranks import CPU, ThreadCollectives, fingerprint, run_ranks
from tests.support import adapters, checkpoints, quantized
from tests.support.checkpoints import edit_json, random_prompt
from tests.support.nodes import Nodes
from tests.support.quantized import SHAPE, WRITERS

PROMPTS = [random_prompt(9)] * 2
EXPERTS = SHAPE | {"num_experts": 4, "moe_intermediate_size": 192, "mlp_only_layers": (0,)}
GPT_OSS = SHAPE | {"intermediate_size": 320, "num_local_experts": 4, "layer_types": None}
SPLITS = [Shard(2), Shard(4), Shard(2, 1, 0, True)]
GPU = torch.device("cuda", 0)


def load(folder, flag=None, shard=Shard(), device=CPU, dtype=torch.float32):  # noqa: B008
    """A GPU's weights are made in host memory, as they are for an update."""
    checkpoint = Checkpoint(str(folder), overrides=Overrides(quantization=flag))
    assert not checkpoint.unread_keys
    return read_model(checkpoint, LiveFiles(checkpoint), ThreadCollectives(shard), dtype, device)


def assert_same_weights(pair, rtol=0.0):
    ours, theirs = (dict(_tensors(load(folder)[0])) for folder in pair)
    for name, expected in theirs.items():
        got = ours[name][tuple(map(slice, expected.shape))]  # FP8 experts are padded.
        if got.shape == ours[name].shape or "gate_up" not in name:
            torch.testing.assert_close(got, expected, rtol=rtol, atol=0)


def assert_any_split_is_the_same(pair, shards=SPLITS):
    [expected], alone = run_ranks(pair.widened, Shard(), PROMPTS), run_ranks(pair.quantized, Shard(), PROMPTS)
    for shard in shards:
        results = run_ranks(pair.quantized, shard, PROMPTS)
        assert fingerprint(results) == fingerprint(alone)
        torch.testing.assert_close(results[-1].logprobs, expected.logprobs, atol=2e-4, rtol=0)


def plain_for(tiny, name):
    return tiny("gpt_oss", **GPT_OSS) if name == "mxfp4" else tiny("qwen3_moe", **EXPERTS)


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_its_numbers_and_one_identity_under_any_split(tiny, tmp_path, name):
    plain = plain_for(tiny, name)
    pair = WRITERS[name](plain, tmp_path, **({"group": 64} if name in ("awq", "gptq") else {}))
    assert_same_weights(pair)
    assert_any_split_is_the_same(pair)
    dummies = [run_ranks(pair.quantized, shard, PROMPTS, dummy=True) for shard in (Shard(), Shard(2))]
    assert fingerprint(dummies[0]) == fingerprint(dummies[1])
    torch.testing.assert_close(dummies[0][0].logprobs, dummies[1][0].logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["awq", "fp8-channel"])
def test_delta_nets_sections_and_a_shared_expert_that_rides_along(tiny, tmp_path, name):
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_experts": 4}
    plain = tiny("qwen3_5_moe_text", hidden_size=128, head_dim=32, linear_value_head_dim=16, **sizes)
    pair = WRITERS[name](plain, tmp_path)
    moe = load(pair.quantized)[0].layers[0].mlp
    assert moe.experts.has_shared and not moe.shared
    assert_any_split_is_the_same(pair, [*SPLITS, Shard(1, 2)])


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM"])
def test_what_compressed_tensors_writes_equals_what_it_reads(tiny, tmp_path, scheme):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    plain = tiny("qwen3_moe", **EXPERTS | {"moe_intermediate_size": 128})
    model, names = torch.nn.Module(), []
    for name, weight in load_file(plain / "model.safetensors").items():
        if quantized.PROJECTION.search(name):
            linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
            linear.weight.data = weight
            model.add_module(str(len(names)), linear)
            names.append(name.removesuffix("weight"))
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]})
    quantization.apply_quantization_config(model, config)
    for linear in model.children():
        (rows, columns), own = (
            linear.weight_scale.data.view(len(linear.weight_scale), -1).shape,
            linear.weight.data,
        )
        blocks = own.view(rows, len(own) // rows, columns, -1)
        found = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), linear.quantization_scheme.weights
        )
        for key, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if (target := getattr(linear, key, None)) is not None:
                target.data.copy_(value.view_as(target))

    def tensors():
        keys = {key: key.split(".") for key in model.state_dict()}
        return {
            names[int(index)] + last: model.state_dict()[key].clone() for key, (index, last) in keys.items()
        }

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = tensors()
    compressor.update_config(str(tmp_path))
    compressor.decompress_model(model)
    widened = {name: each for name, each in tensors().items() if name.endswith(".weight")}
    written = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    pair = quantized.write_pair(plain, tmp_path, written, stored, widened)
    assert_same_weights(pair)
    assert_any_split_is_the_same(pair, [] if scheme == "FP8_BLOCK" else SPLITS[1:2])


@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [128, 256], ids=["square gate_up", "square down"])
def test_stacked_experts_may_be_transposed(tiny, tmp_path, size, transposed, fp8):
    shape = {"hidden_size": 256, "moe_intermediate_size": size, "num_experts": 3, "num_hidden_layers": 1}
    apart = tiny("qwen3_moe", fp8=fp8, **shape)
    folder = shutil.copytree(apart, tmp_path / "stacked")
    tensors, prefix = load_file(apart / "model.safetensors"), "model.layers.0.mlp.experts"
    for suffix in ("", "_scale_inv")[: 1 + fp8]:
        for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            each = [
                [tensors.pop(f"{prefix}.{e}.{part}_proj.weight{suffix}") for part in parts] for e in range(3)
            ]
            stack = torch.stack([torch.cat(own) for own in each])
            tensors[f"{prefix}.{name}_proj{suffix}"] = stack.mT.contiguous() if transposed else stack
    save_file(tensors, folder / "model.safetensors")
    assert_same_weights((folder, apart))


def test_fp8_at_load_equals_a_checkpoint_of_blocks_and_has_its_own_identity(tiny, tmp_path):
    plain = tiny(**SHAPE | {"head_dim": 128})

    def one_matrix(weight):
        values, scales = checkpoints.quantize(weight)
        return {"weight": values, "weight_scale_inv": scales}, weight

    blocks = quantized.convert(plain, tmp_path, checkpoints.BLOCK_FP8, one_matrix).quantized
    (model, share), expected = load(plain, "fp8"), dict(_tensors(load(blocks)[0]))
    assert all(each.equal(expected[name]) for name, each in _tensors(model))
    assert len({each.config.digest for each in (model, load(plain)[0], load(blocks, "fp8")[0])}) == 3
    assert sum(load(plain, "fp8", Shard(2, 1, rank))[1] for rank in (0, 1)) % 2**64 == share


@pytest.mark.parametrize("name", WRITERS)
def test_a_gpus_weights_stay_packed_and_can_be_replaced(tiny, tmp_path, name, caplog):
    plain = plain_for(tiny, name)
    options = {"group": 64} if name in ("awq", "gptq") else {}
    old = WRITERS[name](plain, tmp_path, **options).quantized
    new = WRITERS[name](checkpoints.retrain(plain, tmp_path / "plain"), tmp_path / "new", **options).quantized
    (live, _), (model, share) = (load(each, device=GPU, dtype=torch.bfloat16) for each in (old, new))
    experts = live.layers[1].mlp.experts
    for matrix in (experts.gate_up, experts.down):
        assert matrix.is_fp8 if "fp8" in name else isinstance(matrix, Packed)
    assert "held in 16 bits" not in caplog.text
    overwrite({"model": live}, TensorLayout({"model": live}).stage({"model": model}))
    expected = dict(_tensors(model))
    assert all(each.view(torch.uint8).equal(expected[key].view(torch.uint8)) for key, each in _tensors(live))
    assert share == load(new)[1]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_gpt_osss_experts_split_in_whole_blocks(tiny, tmp_path, ranks):
    folder = quantized.mxfp4(tiny("gpt_oss", **GPT_OSS), tmp_path).quantized
    shape = {"intermediate_size": 2880, "num_attention_heads": 8, "num_local_experts": 3}
    edit_json(folder / "config.json", lambda raw: raw.update(shape))
    checkpoint, sizes = Checkpoint(str(folder)), []
    checkpoint.config = replace(checkpoint.config, layers=1)
    for rank in range(ranks):
        collectives = ThreadCollectives(Shard(ranks, 1, rank))
        model, _ = read_model(checkpoint, Dummies(torch.bfloat16, CPU), collectives, torch.bfloat16, GPU)
        down = model.layers[0].mlp.experts.down
        assert isinstance(down, Packed)
        sizes.append(down.shape[2])
    assert sum(sizes) == 2880 and max(sizes) - min(sizes) == 64


def test_adapters_go_on_top(tiny, tmp_path):
    pair = quantized.awq(tiny(**SHAPE), tmp_path)
    oracle = adapters.save_adapter(tmp_path / "all", pair.widened, **adapters.KINDS["all"])
    with Nodes(
        pair.quantized,
        prefiller=None,
        enable_lora=True,
        max_lora_rank=16,
        lora_modules=(f"all={tmp_path / 'all'}",),
    ) as nodes:
        reply = nodes.generate(random_prompt(20), adapter=adapters.reference(tmp_path, "all", pair.quantized))
    reply.check(oracle)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"k_scale": [0.5], "v_scale": [2.0]}, [0.5, 2.0]),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, [0.5, 2.0]),
        ({"kv_scale": 0.25}, [0.25, 0.25]),
        ({"k_scale": [[[0.5]], [[0.75]]], "v_scale": [[[2.0]], [[1.0]]]}, [0.75, 2.0]),
    ],
)
def test_kv_scales_are_read_and_count_in_the_identity(tiny, tmp_path, stored, expected):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    scales = {
        f"model.layers.1.self_attn.{name}": torch.tensor(each).bfloat16() for name, each in stored.items()
    }
    save_file(load_file(tiny() / "model.safetensors") | scales, folder / "model.safetensors")
    model, share = load_model(Checkpoint(str(folder)), Collectives(Shard()), torch.float32, CPU, False)
    found = [layer.attention.heads.kv_scales for layer in model.layers]
    assert found[0] is None and found[1].dtype == torch.float32 and found[1].tolist() == expected
    assert load(tiny())[1] != share == load(folder)[1]


def tensors_config(weights, inputs=None, layout="pack-quantized", **further):
    group = {"weights": {"num_bits": 4, "type": "int"} | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": group}} | further


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 8}, "bits = 8"),
        ({"quant_method": "gptq", "desc_act": True}, "act-order"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "awq", "group_size": 16}, "group_size = 16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (tensors_config({"actorder": "group"}), "actorder"),
        (tensors_config({"type": "float"}, layout="nvfp4-pack-quantized"), "float4 weights"),
        (tensors_config({"num_bits": 8}, {"num_bits": 8}, "int-quantized"), "int8 activations"),
        (tensors_config({}, transform_config={"config_groups": {}}), "transform_config"),
        (tensors_config({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ],
)
def test_what_is_unsupported_is_refused_by_name_from_the_config(tiny, tmp_path, config, name):
    raw = json.loads((tiny() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | {"quantization_config": config}))
    with pytest.raises(StartupError, match=name):
        Checkpoint(str(tmp_path))


def test_a_quantizers_own_file_and_the_flag(tiny, tmp_path):
    shutil.copy(tiny() / "config.json", tmp_path)
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64, "version": "GEMM"}')

    def found(flag):
        return Checkpoint(str(tmp_path), overrides=Overrides(quantization=flag)).config.quantization

    assert found(None) == found("awq_marlin") and (found(None).method, found(None).block) == ("awq", (1, 64))
    for flag in ("gptq", "fp8"):
        with pytest.raises(StartupError, match="is quantized with awq"):
            found(flag)


@pytest.mark.parametrize(
    ("plain", "rides_along"), [("nothing", True), ("shared", False), ("shared|experts.*down", False)]
)
def test_a_shared_expert_in_16_bits_does_not_widen_the_others(
    tiny, tmp_path, monkeypatch, plain, rides_along
):
    monkeypatch.setattr(quantized, "PROJECTION", re.compile(rf"^(?!.*({plain})).*_proj\.weight$"))
    pair = WRITERS["awq"](tiny("glm4_moe", **SHAPE, moe_intermediate_size=128), tmp_path, group=64)
    experts = load(pair.quantized, device=GPU, dtype=torch.bfloat16)[0].layers[-1].mlp.experts
    assert isinstance(experts.gate_up, Packed)
    assert experts.has_shared == rides_along
