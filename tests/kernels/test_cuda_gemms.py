"""The GPU's projections, norms and experts against the plain versions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

from kvbaton.kernels.cpu import moe as reference
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import Experts, Matrix, Quantized
from kvbaton.kernels.shapes import Activation, MoeConfig
from tests.kernels.gpu import DEVICE, DTYPE, FP8, worst_error
from tests.support import checkpoints

pytestmark = pytest.mark.gpu
PLAIN = CpuKernels()
SOFTMAX = MoeConfig((), 20, 3, 0, renormalize=False)
GROUPED = MoeConfig((), 64, 8, 0, renormalize=True, scaling_factor=2.5, num_groups=8, top_k_groups=4)
GELU, CLAMPED = Activation("gelu_tanh"), Activation("clamped", 1.5)


def random_matrix(*shape, fp8):
    """For the GPU, and the same numbers for the CPU."""
    values = torch.randn(shape) * shape[-1] ** -0.5
    if not fp8:
        return Matrix(values.to(DEVICE, DTYPE)), Matrix(values.to(DTYPE).float())
    values, scales = checkpoints.quantize(values)
    scales *= 2 ** (torch.rand(scales.shape) * 2 - 1)  # A neighbour's scale must not do just as well.
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]
    return Matrix(values.to(DEVICE), scales.to(DEVICE)), Matrix(values.float() * spread)


def widen(x):
    if not isinstance(x, Quantized):
        return x.cpu().float()
    assert x.values.dtype == FP8
    return (x.values.cpu().float() * x.scales.cpu().repeat_interleave(128, 1))[: len(x)]


def assert_rounds_to(got, expected):
    """FP8 keeps three bits of each value, and every block of 128 reaches FP8's largest value."""
    assert isinstance(got, Quantized)
    blocks = expected.unflatten(1, (-1, 128))
    largest = blocks.abs().amax(2, keepdim=True)
    assert ((widen(got).view_as(blocks) - blocks).abs() <= blocks.abs() / 16 + largest / 100).all()
    torch.testing.assert_close(got.scales[: len(got)].cpu() * 448, largest[..., 0], rtol=0.02, atol=0)


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("tokens", [1, 5, 24, 64, 100, 700])
def test_projections_however_they_are_cut_up(tokens, fp8):
    """Among them are folded and split ones, and ones with more steps than stages."""
    from kvbaton.kernels.cuda import linear, quantize

    torch.manual_seed(0)
    x = (torch.randn(tokens, 96, 128) * 4 ** torch.rand(tokens, 96, 1) / 2).flatten(1).to(DEVICE, DTYPE)
    seen = widen(quantize.quantize(x) if fp8 else x)
    weight, plain = random_matrix(330, x.shape[1], fp8=fp8)
    bias, out = torch.randn(330).to(DTYPE), x.new_full((tokens + 1, 330), torch.nan)
    linear.linear(x, weight, bias.to(DEVICE), out[:-1])
    assert worst_error(out[:-1], PLAIN.linear(seen, plain, bias)) < 0.006
    assert out[-1].isnan().all()
    assert linear.linear(x, weight, bias.to(DEVICE)).equal(out[:-1])

    weight, plain = random_matrix(768, x.shape[1], fp8=fp8)
    assert (
        worst_error(linear.gated_linear(x, weight, None, False), PLAIN.gated_linear(seen, plain, None, False))
        < 0.01
    )


@pytest.mark.parametrize(
    ("tokens", "n", "k"), [(17, 2010, 256), (128, 2112, 7168), (65, 4096, 768), (250, 4090, 2304)]
)
def test_narrow_fp8_tiles_of_each_width(tokens, n, k):
    """With one step, with an odd number, and with more than there are stages."""
    from kvbaton.kernels.cuda import fp8_narrow, linear, quantize, sms

    if not fp8_narrow.tile_width(tokens, n, k, sms.hopper_sms(DEVICE)):
        pytest.skip("it needs a whole Hopper GPU")
    torch.manual_seed(0)
    x = (torch.randn(tokens, k // 128, 128) * 4 ** torch.rand(tokens, k // 128, 1)).flatten(1)
    x = quantize.quantize(x.to(DEVICE, DTYPE))
    weight, plain = random_matrix(n, k, fp8=True)
    row_scales = torch.rand(n) + 0.5
    got = linear.linear(x, replace(weight, row_scales=row_scales.to(DEVICE)))
    assert worst_error(got, PLAIN.linear(widen(x), plain) * row_scales) < 0.006


def test_two_engines_in_one_process_split_projections_at_once():
    from kvbaton.kernels.cuda import linear

    torch.manual_seed(0)
    weight, _ = random_matrix(256, 4096, fp8=False)
    inputs = torch.randn(2, 100, 64, 4096).to(DEVICE, DTYPE)
    expected = torch.stack([linear.linear(x, weight, None) for x in inputs.flatten(0, 1)])
    torch.cuda.synchronize()
    together = threading.Barrier(2, timeout=60)

    def engine(batches):
        with torch.cuda.stream(torch.cuda.Stream()):
            linear.linear(batches[0], weight, None)
            together.wait()
            torch.cuda._sleep(10**9)  # Both queues fill meanwhile, so that their kernels overlap.
            return torch.stack([linear.linear(x, weight, None) for x in batches]).cpu()

    with ThreadPoolExecutor(2) as threads:
        assert torch.cat(list(threads.map(engine, inputs))).equal(expected.cpu())


@pytest.mark.parametrize(("size", "width"), [(2112, 1024), (256, 640), (128, 512), (2304, 256)])
@pytest.mark.parametrize("tokens", [3, 65, 130, 2301])
@pytest.mark.parametrize("hopper", [True, False], ids=["this GPU", "as on an older one"])
def test_an_fp8_mlp_from_its_norm_on_and_in_a_graph(tokens, size, width, hopper, monkeypatch):
    """Each kernel against the reference on that kernel's own input. cuBLAS takes only some of the shapes, and
    the most tokens give every SM several tiles."""
    from kvbaton.kernels.cuda import linear, pointwise

    if not hopper:
        monkeypatch.setattr(linear, "hopper_sms", lambda device: 0)
    torch.manual_seed(0)
    x, residual = (torch.randn(2, tokens, width) * 4 ** torch.rand(tokens, 1)).to(DEVICE, DTYPE)
    gain = (4 ** torch.rand(width // 128, 1) * (torch.rand(128) + 0.5) / 2).flatten().to(DEVICE, DTYPE)
    gate_up, plain_gate_up = random_matrix(2 * 2048, width, fp8=True)
    down, plain_down = random_matrix(size, 2048, fp8=True)
    side, plain_side = random_matrix(size, width, fp8=True)

    def run():
        summed = residual.clone()
        normed = pointwise.rms_norm_fp8(x, gain, 0.1, summed)
        inner = linear.gated_linear(normed, gate_up, None, True)
        return summed, normed, inner, linear.linear(inner, down), linear.linear(normed, side)

    eager = run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        summed, normed, inner, y, z = run()
    graph.replay()
    assert y.equal(eager[3])
    expected = widen(residual)
    assert_rounds_to(normed, PLAIN.rms_norm(widen(x), widen(gain), 0.1, expected))
    assert worst_error(summed, expected) < 0.005
    expected = PLAIN.gated_linear(widen(normed), plain_gate_up, None, False)
    if isinstance(inner, Quantized):
        assert_rounds_to(inner, expected)
        assert worst_error(y, widen(inner) @ plain_down.values.T) < 0.006
    assert worst_error(y, expected @ plain_down.values.T) < 0.05
    assert worst_error(z, widen(normed) @ plain_side.values.T) < 0.006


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
    from kvbaton.kernels.cuda import linear, quantize

    torch.manual_seed(0)
    weight, plain = random_matrix(330, 384, fp8=True)
    runs = torch.randn(tokens, 3, 128) * 10 ** (torch.rand(tokens, 3, 1) * 2)
    x, bias = runs.flatten(1).to(DTYPE), torch.randn(330).to(DTYPE)
    got = linear.linear(x.to(DEVICE), weight, bias.to(DEVICE))
    assert worst_error(got, x.float() @ plain.values.T + bias) < 0.04

    rounded = widen(quantize.quantize(x.to(DEVICE)))
    assert worst_error(got, rounded @ plain.values.T + bias) < 0.006


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cublas", [True, False], ids=["in cuBLAS", "as before CUDA 12.9"])
def test_a_large_fp8_projection_with_a_bias_and_into_a_buffer(dtype, cublas, monkeypatch):
    from kvbaton.kernels.cuda import linear, quantize

    if cublas and not (linear.CUBLAS_SCALES_BLOCKS and linear.hopper_sms(DEVICE)):
        pytest.skip("needs Hopper and CUDA 12.9")
    monkeypatch.setattr(linear, "CUBLAS_SCALES_BLOCKS", cublas)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm := mock.Mock(wraps=torch._scaled_mm))
    torch.manual_seed(0)
    weight, plain = random_matrix(1040, 512, fp8=True)
    x, bias = torch.randn(1101, 512).to(DEVICE, dtype), torch.randn(1040).to(DEVICE, dtype)
    out = x.new_full((len(x) + 1, 1040), torch.nan)
    linear.linear(x, weight, bias, out[:-1])
    assert worst_error(out[:-1], widen(quantize.quantize(x)) @ plain.values.T + widen(bias)) < 0.006
    assert out[-1].isnan().all()
    assert linear.linear(x, weight, bias).equal(out[:-1])
    assert scaled_mm.call_count == 2 * cublas


@pytest.mark.parametrize(
    ("config", "held", "hidden", "size", "fp8"),
    [
        (SOFTMAX, range(20), 320, 96, False),
        (GROUPED, range(16, 48), 384, 256, True),
        (GROUPED, range(16, 48), 512, 384, True),
        (SOFTMAX, range(20), 1024, 128, True),
    ],
)
def test_experts_at_every_tile_size_beside_a_token_of_nan(config, held, hidden, size, fp8):
    from kvbaton.kernels.cuda.moe import moe, quantize_tokens
    from kvbaton.kernels.cuda.routing import choose_experts

    torch.manual_seed(0)
    # Small multiples of a power of two: the logits are exact, so both sides rank the same numbers.
    router = torch.randint(-64, 65, (config.num_experts, hidden)) / 1024
    bias = torch.randn(config.num_experts) / 10 if config.num_groups > 1 else None
    gate_up = random_matrix(len(held), 2 * size, hidden, fp8=fp8)
    down = random_matrix(len(held), hidden, size, fp8=fp8)
    plain = Experts(
        config, router, bias, held.start, gate_up[1], down[1], torch.zeros(len(held), dtype=torch.int64)
    )
    experts = replace(
        plain, router=router.to(DEVICE, DTYPE), gate_up=gate_up[0], down=down[0], load=plain.load.to(DEVICE)
    )
    experts = experts if bias is None else replace(experts, bias=bias.to(DEVICE))
    for tokens in (2, 60, 120, 300, 900, 2500):
        x = torch.randint(-128, 129, (tokens, hidden)) / 64
        x[tokens // 2 :] = x[-1].clone()  # A crowd at a few experts, which then need several tiles.
        x[0] = torch.nan
        ours = x.to(DEVICE, DTYPE)
        got = moe(ours, experts)
        plain.load.zero_()
        assert worst_error(got[1:], reference.moe(x[1:], plain)) < (0.09 if fp8 else 0.01)

        assert worst_error(moe(ours, experts, base=ours)[1:], widen(got[1:]) + x[1:]) < 0.01

        # As after an exchange: the choices were made elsewhere, and the first token is padding.
        experts.load.fill_(7)
        choices = choose_experts(ours, experts)
        choices.weights[0] = 0
        again = moe(quantize_tokens(ours) if fp8 else ours, experts, choices)
        assert again[1:].equal(got[1:]) and not again[0].any()
        assert experts.load.cpu().equal(plain.load + 7)


@pytest.mark.parametrize("activation", [GELU, CLAMPED], ids=["gelu", "clamped"])
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("tokens", [3, 700])
def test_other_activations(tokens, fp8, activation):
    from kvbaton.kernels.cuda import linear, quantize

    torch.manual_seed(0)
    x = torch.randn(tokens, 512).to(DEVICE, DTYPE)
    seen = widen(quantize.quantize(x) if fp8 else x)
    for size in (256, 384 if fp8 else 176):
        weight, plain = random_matrix(2 * size, 512, fp8=fp8)
        got = widen(linear.gated_linear(x, weight, None, fp8, activation))
        expected = PLAIN.gated_linear(seen, plain, None, False, activation)
        assert worst_error(got, expected) < (0.05 if fp8 else 0.01)


@pytest.mark.parametrize(
    ("num_experts", "top_k", "hidden", "size", "kind"),
    [
        (32, 4, 320, 192, "biases"),
        (8, 2, 256, 176, "gelu"),
        (160, 8, 128, 64, "sigmoid"),
        (512, 10, 128, 64, "shared gate"),
        (32, 4, 128, 64, "shared"),
    ],
)
def test_the_experts_of_other_families(num_experts, top_k, hidden, size, kind):
    from kvbaton.kernels.cuda.moe import moe

    torch.manual_seed(0)
    num_held = num_experts + ("shared" in kind)
    gate_up, down = (
        random_matrix(num_held, *shape, fp8=False) for shape in ((2 * size, hidden), (hidden, size))
    )
    plain = Experts(
        config=MoeConfig((), num_experts, top_k, size, renormalize=True),
        router=torch.randint(-64, 65, (num_experts + 8 * (kind == "shared gate"), hidden)) / 1024,
        bias=torch.randn(num_experts) / 10 if kind == "sigmoid" else None,
        first=0,
        gate_up=gate_up[1],
        down=down[1],
        load=torch.zeros(num_experts, dtype=torch.int64),
        activation={"biases": CLAMPED, "gelu": GELU}.get(kind, Activation()),
        has_shared="shared" in kind,
    )
    if kind == "biases":
        rows = {"gate_up_bias": 2 * size, "down_bias": hidden}
        biases = {name: torch.randn(num_held, width).to(DTYPE).float() for name, width in rows.items()}
        plain = replace(plain, logit_bias=torch.randn(num_experts), **biases)
    moved = {
        name: each.to(DEVICE, each.dtype if each.dim() == 1 else DTYPE, copy=True)
        for name, each in vars(plain).items()
        if isinstance(each, torch.Tensor)
    }
    experts = replace(plain, gate_up=gate_up[0], down=down[0], **moved)
    for tokens in (2, 33, 600):
        x = torch.randint(-128, 129, (tokens, hidden)) / 64
        x[0] = 0
        assert worst_error(moe(x.to(DEVICE, DTYPE), experts), reference.moe(x, plain)) < 0.01
        assert experts.load.cpu().equal(plain.load)


@pytest.mark.parametrize("num_programs", [1, 7, 1000])
def test_fused_experts_need_no_number_of_programs_to_run_together(num_programs, monkeypatch):
    """A thousand cannot all be on the GPU at once. Each run leaves the tickets as the next one needs them."""
    from kvbaton.kernels.cuda import moe

    if not moe.hopper_sms(DEVICE):
        pytest.skip("needs Hopper")
    torch.manual_seed(0)
    count = SOFTMAX.num_experts
    gate_up, down = random_matrix(count + 1, 512, 768, fp8=True), random_matrix(count + 1, 768, 256, fp8=True)
    router, load = torch.randint(-64, 65, (count, 768)) / 1024, torch.zeros(count, dtype=torch.int64)
    plain = Experts(SOFTMAX, router, None, 0, gate_up[1], down[1], load, activation=GELU, has_shared=True)
    experts = replace(
        plain, router=router.to(DEVICE, DTYPE), gate_up=gate_up[0], down=down[0], load=load.to(DEVICE)
    )
    x = torch.randint(-128, 129, (150, 768)) / 64
    usual = moe.moe(x.to(DEVICE, DTYPE), experts)
    assert worst_error(usual, reference.moe(x, plain)) < 0.09
    monkeypatch.setattr(moe, "hopper_sms", lambda device: num_programs)
    for _ in range(3):
        assert not moe.moe(torch.zeros_like(usual), experts).any()
        assert moe.moe(x.to(DEVICE, DTYPE), experts).equal(usual)


def test_tokens_of_zeros_reach_no_expert():
    from kvbaton.kernels.cuda.routing import choose_experts, route

    x = torch.zeros(3, 1280, dtype=DTYPE, device=DEVICE)
    x[1, -1] = 1  # Its logits are zero too.
    matrix = Matrix(x.new_empty(SOFTMAX.num_experts, 0, 0))
    router = x.new_zeros(SOFTMAX.num_experts, 1280)
    experts = Experts(SOFTMAX, router, None, 0, matrix, matrix, router[:, 0].long())
    for choices in (None, choose_experts(x, experts)):
        routes = route(x, experts, torch.zeros_like(experts.load, dtype=torch.int32), choices)
        assert routes.counts.sum() == SOFTMAX.top_k
        assert routes.weights.count_nonzero(1).tolist() == [0, SOFTMAX.top_k, 0]
