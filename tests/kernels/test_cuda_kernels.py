"""Each GPU kernel against its plain version."""

import random

import pytest
import torch

from kv_messenger import Layout
from kvbaton.kernels import columns
from kvbaton.kernels.interface import HeadNorms, Rows, Span
from kvbaton.kernels.plain import PlainKernels
from kvbaton.models import rope

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0)


def cuda_kernels(layout, heads, rows):
    from kvbaton.kernels.cuda import CudaKernels

    return CudaKernels(layout, heads, rows, DEVICE)


def relative_error(got, expected):
    return float((got.cpu().float() - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "page_size", "normed", "lengths", "chunks"),
    [
        (32, 8, 16, True, [1], []),
        (32, 8, 16, True, [3000, 1, 2, 16, 17, 64, 65, 129, 700], [(0, 5), (24, 70), (160, 400)]),
        (14, 2, 8, False, list(range(1, 400, 7)), [(3, 4)]),
    ],
)
def test_rope_and_attention_on_scattered_pages(heads, kv_heads, page_size, normed, lengths, chunks):
    torch.manual_seed(0)
    every = lengths + [end for _, end in chunks]
    layout = Layout(1, sum(length // page_size + 1 for length in every), kv_heads, page_size, 128, "bfloat16")
    free = random.Random(0).sample(range(layout.pages), layout.pages)
    pages = [[free.pop() for _ in range(layout.pages_for(length))] for length in every]

    def places(sequence, start, end):
        return [pages[sequence][at // page_size] * page_size + at % page_size for at in range(start, end)]

    kv = torch.full(layout.shape[1:], torch.nan)
    for sequence, stored in enumerate([length - 1 for length in lengths] + [start for start, _ in chunks]):
        place = torch.tensor(places(sequence, 0, stored), dtype=torch.long)
        kv[place // page_size, :, :, place % page_size] = (
            torch.randn(stored, kv_heads, 2, 128).bfloat16().float()
        )
    table = torch.zeros(len(lengths), columns.PAGES + max(map(len, pages)), dtype=torch.int32)
    inputs = torch.zeros(len(lengths) + sum(end - start for start, end in chunks), columns.INPUT_WIDTH).int()
    for line, length in enumerate(lengths):
        row, known = len(lengths) - 1 - line, pages[line][:-1]
        table[row, [columns.LENGTH, columns.LAST_TOKEN]] = torch.tensor([length - 1, 7 + line]).int()
        table[row, columns.PAGES :][: len(known)] = torch.tensor(known)
        newest = torch.tensor([row, len(known), pages[line][-1]]).int()
        inputs[line, [columns.ROW, columns.PAGE_INDEX, columns.PAGE]] = newest
    line, spans = len(lengths), []
    for sequence, (start, end) in enumerate(chunks, len(lengths)):
        spans.append(Span(start, end, pages[sequence]))
        inputs[line:][: end - start, columns.POSITION] = torch.arange(start, end)
        inputs[line:][: end - start, columns.PLACE] = torch.tensor(places(sequence, start, end))
        line += end - start
    qkv = torch.randn(len(inputs), (heads + 2 * kv_heads) * 128).bfloat16()
    weights = (torch.rand(2, 128) + 1).bfloat16()
    cos_sin = rope.cos_sin({"rope_type": "default", "rope_theta": 1e4}, 128, max(every))

    def run(kernels, device, dtype):
        lines, rows, pool = (
            inputs.to(device, copy=True),
            table.to(device, copy=True),
            kv.to(device, dtype, copy=True),
        )
        attend = kernels.begin(0, lines[: len(lengths)], Rows(rows, None, None), spans)
        norms = HeadNorms(*weights.to(device, dtype), 1e-6) if normed else None
        queries = kernels.rope_store(qkv.to(device, dtype), norms, cos_sin.to(device), lines, pool)
        return lines.cpu(), rows.cpu(), pool.cpu(), queries, attend(queries, pool)

    expected = run(PlainKernels(layout, 128**-0.5), "cpu", torch.float32)
    got = run(cuda_kernels(layout, heads, len(lengths)), DEVICE, torch.bfloat16)
    assert got[0].equal(expected[0])
    assert got[1].equal(expected[1])
    torch.testing.assert_close(got[2].float(), expected[2], rtol=0.01, atol=0.01, equal_nan=True)
    assert relative_error(got[3], expected[3]) < 0.005
    assert (
        max(relative_error(ours, theirs) for ours, theirs in zip(got[4].cpu(), expected[4], strict=True))
        < 0.03
    )


@pytest.mark.parametrize("vocab_size", [300, 151_936])
@pytest.mark.parametrize("filtered", [False, True])
def test_sampling_draws_the_tokens_that_the_plain_sampler_draws(vocab_size, filtered):
    from kvbaton.kernels import cuda_sampling

    torch.manual_seed(0)
    rng, count = random.Random(0), 96
    logits = (torch.randn(count, vocab_size) * 3).bfloat16()
    logits[0, 17] = logits[1] = torch.nan
    table = torch.randint(-(2**31), 2**31, (count, columns.PAGES), dtype=torch.int32)
    masks = torch.randint(-(2**31), 2**31, (count, -(-vocab_size // 32)), dtype=torch.int32)
    masks[2] = 0
    decodes = torch.zeros(count, columns.INPUT_WIDTH, dtype=torch.int32)
    decodes[:, columns.ROW] = torch.randperm(count)
    decodes[:, columns.MASK] = torch.tensor(
        [-1, -1, 2] + [rng.choice([-1, line]) for line in range(3, count)]
    )
    choices = {
        columns.LENGTH: range(5000),
        columns.STRIDE: [1],
        columns.PENALIZED: [0, 1],
        columns.BIASED: [0, 1],
        columns.TOP_K: [vocab_size, *([1, 5, 200] if filtered else [])],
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
    state = (table, torch.randint(0, 6, logits.shape, dtype=torch.int32), torch.randn(logits.shape))

    def run(sample, device):
        rows = Rows(*(tensor.to(device, copy=True) for tensor in state))
        out = torch.zeros(count, columns.RESULT_WIDTH, dtype=torch.int32, device=device)
        sample(logits.to(device), decodes.to(device), rows, masks.to(device), filtered, out)
        drawn = decodes[3:, columns.ROW]
        return out[:, columns.SAMPLED].tolist(), rows.table.cpu()[drawn], rows.counts.cpu()[drawn]

    got, expected = run(cuda_sampling.sample, DEVICE), run(PlainKernels(None, 1).sample, "cpu")
    assert got[0][:3] == [-1, -1, -1]
    assert got[0] == expected[0]
    assert got[1].equal(expected[1])
    assert got[2].equal(expected[2])
