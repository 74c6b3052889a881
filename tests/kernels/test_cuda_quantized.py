"""The GPU's kernels for 4-bit weights, and for FP8 with a scale for each output, against widened weights."""

from dataclasses import replace

import pytest
import torch

from kvbaton.core.shard import Shard
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import Experts, Packed
from kvbaton.kernels.shapes import SILU, Activation, MoeConfig
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.loader import read_model
from kvbaton.models.quant.coded import Coded
from kvbaton.models.quant.joining import join
from kvbaton.models.sources import Files
from tests.kernels.gpu import DEVICE, DTYPE, FP8, worst_error
from tests.models.ranks import ThreadCollectives
from tests.support.checkpoints import save_tiny
from tests.support.quantized import SHAPE, WRITERS

pytestmark = pytest.mark.gpu
PLAIN = CpuKernels()
CLAMPED = Activation("clamped", 1.5)
FORMATS = {
    "int4": ("int4", 128, False, torch.bfloat16),
    "zeros": ("int4", 64, True, torch.bfloat16),
    "half": ("int4", 32, False, torch.float16),
    "half-zeros": ("int4", 128, True, torch.float16),
    "mxfp4": ("mxfp4", 32, False, torch.bfloat16),
    "channels": ("fp8", 0, False, torch.bfloat16),
}


def random_weights(name, n, k, num_stacked=0):
    """For the GPU, and the same numbers for the CPU."""
    kind, group, has_zeros, dtype = FORMATS[name]

    def part():
        table = (n, -(-k // group) if group else 1)
        codes, scales = torch.randint(16, (n, k), dtype=torch.uint8), 4 ** torch.rand(table) / 10 * k**-0.5
        zeros = torch.randint(16, table, dtype=torch.uint8) if has_zeros else None
        if kind == "mxfp4":
            scales = (scales.log2().round() + 128).to(torch.uint8)
        elif kind == "fp8":
            codes = (torch.randn(n, k) * 5).to(FP8)
        else:
            scales = scales.to(dtype)
        return Coded(codes, kind, scales, zeros, (1, group))

    parts = [part() for _ in range(num_stacked or 1)]
    moved = [
        replace(each, **{key: own.to(DEVICE) for key, own in vars(each).items() if torch.is_tensor(own)})
        for each in parts
    ]
    weight = join(moved, dtype, False, num_stacked)
    assert isinstance(weight, Packed) or weight.row_scales is not None
    return weight, join(parts, torch.float32, True, num_stacked)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "channels"])
def test_widening_is_exact(name):
    from kvbaton.kernels.cuda.unpack import widen

    torch.manual_seed(0)
    weight, plain = random_weights(name, 80, 448)
    dtype = FORMATS[name][3]
    assert widen(weight, dtype).cpu().equal(plain.values.to(dtype))


@pytest.mark.parametrize(
    ("name", "tokens"),
    [(name, tokens) for name in FORMATS for tokens in (1, 24)]
    + [(name, tokens) for name in ("int4", "channels") for tokens in (9, 50, 130, 300, 800)],
)
def test_projections(name, tokens):
    """The shape fills neither its last tile nor, in four bits, its last step."""
    from kvbaton.kernels.cuda import linear

    torch.manual_seed(0)
    dtype, k = FORMATS[name][3], 2048 if name == "channels" else 2880
    weight, plain = random_weights(name, 512 if name == "channels" else 352, k)
    x, bias = torch.randn(tokens, k).to(dtype), torch.randn(plain.shape[0]).to(dtype)
    ours, limit = (x.to(DEVICE), weight), 0.06 if name == "channels" else 0.01
    got = linear.linear(*ours, bias.to(DEVICE))
    assert worst_error(got, PLAIN.linear(x.float(), plain, bias.float())) < limit
    assert linear.linear(*ours, bias.to(DEVICE)).equal(got)
    got = linear.gated_linear(*ours, None, False)
    assert worst_error(got, PLAIN.gated_linear(x.float(), plain, None, False)) < 1.5 * limit


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("mxfp4", tokens) for tokens in (1, 16, 40, 100, 500, 1000)]
    + [("zeros", 3), ("channels", 3), ("channels", 200)],
)
def test_experts(name, tokens):
    from kvbaton.kernels.cuda.moe import moe

    torch.manual_seed(0)
    hidden, size = (256, 128) if name == "channels" else (576, 320)
    gate_up, down = random_weights(name, 2 * size, hidden, 6), random_weights(name, hidden, size, 6)
    config, router = MoeConfig((), 8, 4, size, renormalize=True), torch.randint(-64, 65, (8, hidden)) / 1024
    plain = Experts(config, router, None, 2, gate_up[1], down[1], torch.zeros(6, dtype=torch.int64), SILU)
    experts = replace(
        plain,
        router=router.to(DEVICE, DTYPE),
        gate_up=gate_up[0],
        down=down[0],
        load=plain.load.to(DEVICE, copy=True),
    )
    if name == "mxfp4":
        biases = {
            "gate_up_bias": torch.randn(6, 2 * size).to(DTYPE),
            "down_bias": torch.randn(6, hidden).to(DTYPE),
        }
        plain = replace(plain, activation=CLAMPED, **{key: each.float() for key, each in biases.items()})
        experts = replace(
            experts, activation=CLAMPED, **{key: each.to(DEVICE) for key, each in biases.items()}
        )
    x = torch.randint(-128, 129, (tokens, hidden)) / 64
    got = moe(x.to(DEVICE, DTYPE), experts)
    assert worst_error(got, PLAIN.moe(x, plain)) < (0.09 if name == "channels" else 0.015)
    assert experts.load.cpu().equal(plain.load)


@pytest.mark.parametrize("name", ["awq", "gptq-zeros", "mxfp4"])
def test_a_ranks_pieces_of_a_checkpoint_are_packed_as_the_cpu_widens_them(tmp_path, name):
    """The second of two ranks, whose pieces begin within a group."""
    from kvbaton.kernels.cuda.unpack import widen

    family, shape = (
        ("gpt_oss", {"num_local_experts": 3}) if name == "mxfp4" else ("qwen3_moe", {"num_experts": 3})
    )
    shape |= SHAPE | {"intermediate_size": 320, "moe_intermediate_size": 384, "layer_types": None}
    checkpoint = Checkpoint(
        str(WRITERS[name](save_tiny(tmp_path / "plain", family, **shape), tmp_path).quantized)
    )

    def matrices(device, runs_on):
        collectives = ThreadCollectives(Shard(2, 1, 1))
        model, _ = read_model(
            checkpoint, Files(checkpoint, device), collectives, DTYPE, torch.device(runs_on)
        )
        attention, experts = model.layers[0].attention, model.layers[0].mlp.experts
        return [
            experts.gate_up,
            experts.down,
            *[attention.qkv.weight, attention.out.weight] * (name != "mxfp4"),
        ]

    for packed, plain in zip(matrices(DEVICE, "cuda"), matrices(torch.device("cpu"), "cpu"), strict=True):
        rows = {key: each.flatten(0, -2) for key, each in vars(packed).items() if torch.is_tensor(each)}
        assert widen(replace(packed, **rows), DTYPE).cpu().equal(plain.values.flatten(0, -2))


@pytest.mark.parametrize("tokens", [1, 32, 64, 128, 300])
def test_a_projection_that_fills_the_gpu_is_right_every_time(tokens):
    """Programs that share an SM delay each other's matrix instructions."""
    from kvbaton.kernels.cuda import linear, unpack

    torch.manual_seed(0)
    weight, _ = random_weights("int4", 24576, 4096)
    x = torch.randn(tokens, 4096).to(DEVICE, DTYPE)
    first, *others = (linear.linear(x, weight) for _ in range(20))
    assert worst_error(first, (x.float() @ unpack.widen(weight, DTYPE).float().T).cpu()) < 0.01
    assert all(map(first.equal, others))
