"""The GPU's sampler against the plain one."""

import random

import pytest
import torch

from kvbaton.kernels import columns
from kvbaton.kernels.cpu.kernels import CpuKernels
from kvbaton.kernels.kv_interface import Rows
from tests.kernels.gpu import DEVICE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("vocab_size", [300, 151_936])
@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("width", [1, 4])
def test_sampling_draws_and_accepts_what_the_plain_sampler_does(vocab_size, filtered, width):
    from kvbaton.kernels.cuda import sampling

    torch.manual_seed(0)
    rng, count = random.Random(0), 96
    logits = (torch.randn(count, vocab_size) * 3).bfloat16()
    logits[0, 17] = logits[1] = torch.nan
    table = torch.randint(-(2**31), 2**31, (count, columns.PAGES), dtype=torch.int32)
    masks = torch.randint(-(2**31), 2**31, (count, -(-vocab_size // 32)), dtype=torch.int32)
    masks[2] = masks[9::7] = masks[5::7, 1:] = 0  # Some allow no token, and some fewer than top-k.
    decodes = torch.zeros(count, columns.INPUT_WIDTH, dtype=torch.int32)
    decodes[:, columns.ROW] = torch.randperm(count)[::width].repeat_interleave(width)
    decodes[:, columns.OFFSET] = torch.arange(count) % width
    decodes[:, columns.MASK] = torch.tensor(
        [-1, -1, 2] + [rng.choice([-1, decode]) for decode in range(3, count)]
    )
    choices = {
        columns.LENGTH: range(5000),
        columns.PENALIZED: [0, 1],
        columns.BIASED: [0, 1],
        columns.TOP_K: [vocab_size, *([1, 5, 200, vocab_size // 3] if filtered else [])],
        columns.TEMPERATURE: [0.0, 0.5, 1.0, 3.0],
        columns.TOP_P: [1.0, *([1e-6, 0.3, 0.9] if filtered else [])],
        columns.MIN_P: [0.0, *([0.0, 0.1, 1.0] if filtered else [])],
        columns.PRESENCE: [0.0, 1.5],
        columns.FREQUENCY: [0.0, -0.7],
        columns.REPETITION: [1.0, 1.4],
    }
    for column, values in choices.items():
        view = table.view(torch.float32) if column >= columns.TEMPERATURE else table
        view[:, column] = torch.tensor(rng.choices(values, k=count))
    table[:, columns.LAST] = table[:, columns.LENGTH] + torch.tensor(rng.choices([0, 2, 99, 99], k=count))
    table[:, columns.TOKENS :] = -1
    for decode in range(4, count):  # Most drafts are what will be drawn.
        row, offset = decodes[decode, [columns.ROW, columns.OFFSET]].tolist()
        draft = rng.randrange(5)
        table[row, columns.TOKENS + (table[row, columns.LENGTH] + offset + 1) % columns.RING] = draft
        logits[decode, draft] = rng.choice([0, 12, 60, 60])
    state = (table, torch.randint(0, 6, logits.shape, dtype=torch.int32), torch.randn(logits.shape))

    def run(kernels, device):
        rows = Rows(*(tensor.to(device, copy=True) for tensor in state))
        out = torch.zeros(count, columns.RESULT_WIDTH, dtype=torch.int32, device=device)
        kernels.draw(logits.to(device), decodes.to(device), rows, masks.to(device), filtered, out)
        kernels.accept(decodes.to(device), width, rows, out)
        return out.cpu(), rows.table.cpu(), rows.counts.cpu()

    got, expected = run(sampling, DEVICE), run(CpuKernels(), "cpu")
    assert got[0][:3, columns.SAMPLED].tolist() == [-1, -1, -1]
    assert not got[0][0, columns.KEPT]
    assert len(expected[0][::width, columns.KEPT].unique()) > min(width, 2)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.equal(theirs)
