from unittest import mock

import pytest
import torch

from kvbaton.kernels.cpu import gemm


@pytest.mark.parametrize(
    ("count", "height", "width"), [(1, 401, 333), (2, 6, 22001), (16, 577, 333), (37, 1000, 576)]
)
def test_the_c_kernel_writes_its_outputs_and_nothing_else(count, height, width):
    torch.manual_seed(0)
    x, weight = torch.randn(count, width), torch.randn(height, width) / width**0.5
    x[1:2, 0] = torch.nan  # It must stay in its own token.
    around = torch.full((count + 2, height), 7.0)
    with mock.patch.object(torch, "mm", side_effect=AssertionError("BLAS was used")):
        gemm.gemm(x, weight, around[1:-1])
    expected = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(around[1:-1], expected, atol=1e-4, rtol=0, equal_nan=True)
    assert (around[[0, -1]] == 7).all()


def test_other_operands_and_a_missing_compiler_fall_back(monkeypatch, caplog):
    x, weight = torch.randn(4, 1024), torch.randn(256, 512)
    for left, right in ((x[:, ::2], weight), (x[:, :512].bfloat16(), weight.bfloat16())):
        assert gemm.gemm(left, right, None).equal(left @ right.T)
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(gemm, "_kernel", gemm._kernel.__wrapped__)
    x = torch.randn(4, 512)
    assert gemm.gemm(x, weight, None).equal(x @ weight.T)
    assert "C compiler" in caplog.text
