"""The GPU's kernel for adapters against the plain one."""

import pytest
import torch

from kvbaton.kernels import columns
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.interface import LoraB
from kvbaton.kernels.shapes import SILU, Activation
from tests.kernels.gpu import DEVICE, DTYPE, worst_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("count", "sizes", "slots", "rank", "gated"),
    [
        (1, [256], 1, 8, None),
        (37, [200, 72, 72], 8, 16, None),
        (300, [328, 328], 6, 24, SILU),
        (9, [64, 64], 2, 8, Activation("gelu_tanh")),
    ],
)
def test_each_token_gets_its_own_adapters_term(count, sizes, slots, rank, gated):
    from kvbaton.kernels.cuda.lora import lora_expand

    torch.manual_seed(0)
    width, outputs = slots * rank + -slots * rank % 16, sum(sizes)
    y, b = (
        torch.randn(count, outputs + len(sizes) * width).to(DTYPE),
        torch.randn(outputs, width).to(DTYPE) / 4,
    )
    inputs = torch.randint(slots + 1, (count + 5, columns.INPUT_WIDTH), dtype=torch.int32)

    def run(kernel, device, dtype):
        own = y.to(device, dtype)
        return kernel(
            own, own[:, outputs:], LoraB(b.to(device, dtype), sizes, rank), inputs.to(device), gated
        )

    expected = run(CpuKernels().lora_expand, "cpu", torch.float32)
    assert worst_error(run(lora_expand, DEVICE, DTYPE), expected) < 0.01
