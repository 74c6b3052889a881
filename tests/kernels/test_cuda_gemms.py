"""The GPU's projections, norms and experts against the plain versions."""

from dataclasses import replace

import pytest
import torch

from kvbaton.kernels.cpu import moe as reference
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import Experts, Matrix
from kvbaton.kernels.shapes import MoeConfig
from kvbaton.models.weights import dequantize
from tests.kernels.gpu import DEVICE, DTYPE, FP8, worst_error
from tests.support.checkpoints import quantize

pytestmark = pytest.mark.gpu
PLAIN = CpuKernels(None, 1.0)
SOFTMAX = MoeConfig((), 20, 3, 0, renormalize=False)
GROUPED = MoeConfig((), 64, 8, 0, renormalize=True, scaling_factor=2.5, num_groups=8, top_k_groups=4)


def random_matrix(*shape, fp8):
    """For the GPU, and the same numbers for the CPU."""
    values = torch.randn(shape) * shape[-1] ** -0.5
    if not fp8:
        return Matrix(values.to(DEVICE, DTYPE)), Matrix(values.to(DTYPE).float())
    values, scales = quantize(values)
    scales *= 2 ** (torch.rand(scales.shape) * 2 - 1)  # A neighbour's scale must not do just as well.
    return Matrix(values.to(DEVICE), scales.to(DEVICE)), Matrix(
        dequantize(Matrix(values, scales), torch.float32)
    )


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("tokens", [1, 5, 24, 64, 100, 700])
def test_projections_however_they_are_cut_up(tokens, fp8):
    """Among them are folded and split ones, and ones with more steps than stages."""
    from kvbaton.kernels.cuda import gemm, linear

    torch.manual_seed(0)
    x = (torch.randn(tokens, 96, 128) * 4 ** torch.rand(tokens, 96, 1) / 2).flatten(1).to(DEVICE, DTYPE)
    seen = x.cpu().float()
    if fp8:
        values, scales = (each.cpu() for each in gemm.quantize(x))
        seen = values.float() * scales.repeat_interleave(128, 1)
    weight, plain = random_matrix(330, x.shape[1], fp8=fp8)
    bias, out = torch.randn(330).to(DTYPE), x.new_full((tokens + 1, 330), torch.nan)
    linear.linear(x, weight, bias.to(DEVICE), out[:-1])
    assert worst_error(out[:-1], PLAIN.linear(seen, plain, bias)) < 0.006
    assert out[-1].isnan().all()
    assert linear.linear(x, weight, bias.to(DEVICE)).equal(out[:-1])

    weight, plain = random_matrix(768, x.shape[1], fp8=fp8)
    assert worst_error(linear.gated_linear(x, weight), PLAIN.gated_linear(seen, plain)) < 0.01


@pytest.mark.parametrize("width", [576, 4096])
def test_norms(width):
    from kvbaton.kernels.cuda import pointwise

    torch.manual_seed(0)
    x, residual, weight = torch.randn(7, 2 * width), torch.randn(7, width), torch.rand(width) + 0.5
    ours = [each.to(DEVICE, DTYPE) for each in (x, residual, weight)]
    x, residual, weight = (each.cpu().float() for each in ours)
    got = pointwise.rms_norm(ours[0][:, width:], ours[2], 0.1)
    assert worst_error(got, PLAIN.rms_norm(x[:, width:], weight, 0.1)) < 0.005
    got = pointwise.rms_norm(ours[0][:, :width], ours[2], 0.1, ours[1])
    assert worst_error(got, PLAIN.rms_norm(x[:, :width], weight, 0.1, residual)) < 0.005
    assert worst_error(ours[1], residual) < 0.005


@pytest.mark.parametrize("tokens", [1, 70, 1100])
def test_an_fp8_projection(tokens):
    from kvbaton.kernels.cuda import gemm, linear

    torch.manual_seed(0)
    weight, plain = random_matrix(330, 384, fp8=True)
    runs = torch.randn(tokens, 3, 128) * 10 ** (torch.rand(tokens, 3, 1) * 2)
    x, bias = runs.flatten(1).to(DTYPE), torch.randn(330).to(DTYPE)
    got = linear.linear(x.to(DEVICE), weight, bias.to(DEVICE))
    assert worst_error(got, x.float() @ plain.values.T + bias) < 0.04

    values, scales = (each.cpu() for each in gemm.quantize(x.to(DEVICE)))
    assert values.dtype == FP8
    rounded = values.float() * scales.repeat_interleave(128, 1)
    assert worst_error(got, rounded @ plain.values.T + bias) < 0.006


@pytest.mark.parametrize(
    ("config", "held", "hidden", "size", "fp8"),
    [(SOFTMAX, range(20), 320, 96, False), (GROUPED, range(16, 48), 384, 256, True)],
)
def test_experts_at_every_tile_size_beside_a_token_of_nan(config, held, hidden, size, fp8):
    from kvbaton.kernels.cuda.moe import moe

    torch.manual_seed(0)
    # Small multiples of a power of two: the logits are exact, so both sides rank the same numbers.
    router = torch.randint(-64, 65, (config.num_experts, hidden)) / 1024
    bias = torch.randn(config.num_experts) / 10 if config.num_groups > 1 else None
    gate_up = random_matrix(len(held), 2 * size, hidden, fp8=fp8)
    down = random_matrix(len(held), hidden, size, fp8=fp8)
    plain = Experts(config, router, bias, held.start, gate_up[1], down[1])
    experts = replace(plain, router=router.to(DEVICE, DTYPE), gate_up=gate_up[0], down=down[0])
    experts = experts if bias is None else replace(experts, bias=bias.to(DEVICE))
    for tokens in (2, 60, 300, 900):
        x = torch.randint(-128, 129, (tokens, hidden)) / 64
        x[tokens // 2 :] = x[-1].clone()  # A crowd at a few experts, which then need several tiles.
        x[0] = torch.nan
        got = moe(x.to(DEVICE, DTYPE), experts)
        assert worst_error(got[1:], reference.moe(x[1:], plain)) < (0.09 if fp8 else 0.01)


def test_tokens_of_zeros_reach_no_expert():
    from kvbaton.kernels.cuda.routing import route

    x = torch.zeros(3, 1280, dtype=DTYPE, device=DEVICE)
    x[1, -1] = 1  # Its logits are zero too.
    matrix = Matrix(x.new_empty(SOFTMAX.num_experts, 0, 0))
    routes = route(x, Experts(SOFTMAX, x.new_zeros(SOFTMAX.num_experts, 1280), None, 0, matrix, matrix))
    assert routes.counts.sum() == SOFTMAX.top_k
    assert routes.weights.count_nonzero(1).tolist() == [0, SOFTMAX.top_k, 0]
