"""The GPU's writes into the pages, and its attention over them, against the plain versions."""

import random
from dataclasses import replace

import pytest
import torch

from kvbaton.core.shard import Shard
from kvbaton.kernels import columns
from kvbaton.kernels.choice import choose_attention
from kvbaton.kernels.kv_interface import Heads, Rows, Span, first_page_column
from kvbaton.models import rope
from kvbaton.models.config import ModelConfig
from tests.kernels.gpu import DEVICE, DTYPE, FP8, worst_error
from tests.support.big_models import DEEPSEEK_R1, QWEN3_CODER_480B

pytestmark = pytest.mark.gpu
LENGTHS, CHUNKS = [3000, 1, 2, 16, 17, 64, 65, 129, 700], [(0, 5), (24, 70), (160, 400)]
LATE_CHUNKS = [(9000, 9003), (2500, 2540)]
"""Their contexts are cut into splits."""


class Step:
    """Decodes of some lengths and chunks of prompts, on scattered pages. What is not theirs is NaN."""

    def __init__(self, raw, page_size, fp8, lengths, chunks, behind=0):
        """`behind`: how many positions before a window have their KV too."""
        torch.manual_seed(0)
        self.config, self.decodes = ModelConfig.parse(raw), len(lengths)
        self.kv_dtype = FP8 if fp8 else DTYPE
        every = lengths + [end for _, end in chunks]
        layout = self.config.page_layouts(Shard(), page_size, str(self.kv_dtype).removeprefix("torch."))[-1]
        kind = layout.kind
        self.shape = self.config.attention[kind]
        layout = self.layout = replace(layout, pages=sum(length // page_size + 1 for length in every))
        free = random.Random(0).sample(range(layout.pages), layout.pages)
        pages = [[free.pop() for _ in range(layout.pages_for(length))] for length in every]

        def slots(sequence, start, end):
            return [pages[sequence][at // page_size] * page_size + at % page_size for at in range(start, end)]

        self.kv = torch.full(layout.shape[1:], torch.nan)
        for sequence, stored in enumerate(
            [length - 1 for length in lengths] + [start for start, _ in chunks]
        ):
            first = max(0, stored - layout.window + 1 - behind) if layout.window else 0
            slot = torch.tensor(slots(sequence, first, stored), dtype=torch.long)
            vectors = torch.randn(len(slot), layout.heads, layout.vectors, layout.head_dim)
            self.kv[slot // page_size, :, :, slot % page_size] = vectors.to(self.kv_dtype).float()
        table = self.table = torch.zeros(len(lengths) + 1, columns.PAGES + 2 * max(map(len, pages))).int()
        tokens = len(lengths) + sum(end - start for start, end in chunks)
        inputs = self.inputs = torch.zeros(tokens, columns.INPUT_WIDTH).int()
        for token, length in enumerate(lengths):
            row, known = len(lengths) - 1 - token, pages[token][:-1]
            offset = inputs[token, columns.OFFSET] = min(token % 5 - 1, length - 1)
            table[row, [columns.LENGTH, columns.LAST]] = torch.tensor([length - 1 - offset, length]).int()
            table[row, columns.TOKENS :][: columns.RING] = torch.arange(columns.RING) + token - 5
            table[row, first_page_column(table, kind) :][: len(known)] = torch.tensor(known)
            newest = torch.tensor([row, len(known), pages[token][-1]]).int()
            inputs[token, [columns.ROW, columns.PAGE_INDEX, columns.PAGE_OF[kind]]] = newest
        token, self.spans = len(lengths), []
        for sequence, (start, end) in enumerate(chunks, len(lengths)):
            self.spans.append(Span(start, end, pages[sequence]))
            inputs[token:][: end - start, columns.POSITION] = torch.arange(start, end)
            inputs[token:][: end - start, columns.SLOT_MAPPING_OF[kind]] = torch.tensor(
                slots(sequence, start, end)
            )
            token += end - start
        self.cos_sin = rope.cos_sin(*self.config.rope_of(kind), max(every))

    def verify(self, width):
        """Each sequence gets `width` decodes, up to its newest token. Every other one ends a token sooner."""
        rows = self.inputs[:, columns.ROW].long()
        newest = self.table[rows, columns.LENGTH] + self.inputs[:, columns.OFFSET]
        self.table[rows, columns.LENGTH] = newest - (width - 1)
        self.table[rows, columns.LAST] = newest - torch.arange(len(rows)).int() % 2
        pages, places = (
            self.inputs[:, columns.PAGE_OF[self.layout.kind]].long(),
            newest.long() % self.layout.page_size,
        )
        vectors = torch.randn_like(self.kv[pages, :, :, places])
        self.kv[pages, :, :, places] = vectors.to(self.kv_dtype).float()
        self.inputs = self.inputs.repeat_interleave(width, 0)
        self.decodes = len(self.inputs)
        self.inputs[:, columns.OFFSET] = torch.arange(self.decodes) % width

    def check(self, store, replayed=False, sinks=None):
        """`store(kernels, put, cos_sin, inputs, kv)` returns queries; `put` moves a tensor to the device."""

        def run(device, dtype, kv_dtype):
            kernels = choose_attention(self.shape, self.layout, self.decodes + 3, dtype, device)
            tokens, rows = self.inputs.to(device, copy=True), self.table.to(device, copy=True)
            pool = self.kv.to(kv_dtype).to(device, copy=True)
            attend = kernels.begin(0, tokens[: self.decodes], Rows(rows, None, None), self.spans, replayed)
            queries = store(kernels, lambda x: x.to(device, dtype), self.cos_sin.to(device), tokens, pool)
            return tokens.cpu(), rows.cpu(), pool, queries, attend

        tokens, rows, pool, queries, attend = run(DEVICE, DTYPE, self.kv_dtype)
        *expected, plain_attend = run(torch.device("cpu"), torch.float32, torch.float32)
        assert tokens.equal(expected[0])
        assert rows.equal(expected[1])
        stored, limit = pool.cpu().float(), torch.finfo(self.kv_dtype).max
        rounding = {"rtol": 0.13 if self.kv_dtype == FP8 else 0.01, "atol": 0.01}
        torch.testing.assert_close(stored, expected[2].clamp(-limit, limit), equal_nan=True, **rounding)
        assert worst_error(queries, expected[3]) < 0.005
        wanted = plain_attend(queries.cpu().float(), stored, sinks)
        sinks = None if sinks is None else sinks.to(DEVICE)
        assert worst_error(attend(queries, pool, sinks), wanted) < 0.02
        if self.decodes:
            assert worst_error(attend(queries[: self.decodes], pool, sinks), wanted[: self.decodes]) < 0.02


@pytest.mark.parametrize(
    ("heads", "kv_heads", "page_size", "normed", "fp8", "lengths", "chunks"),
    [
        (32, 8, 16, True, False, [1], []),
        (32, 8, 16, True, False, LENGTHS, CHUNKS),
        (14, 2, 8, False, False, list(range(1, 400, 7)), [(3, 4)]),
        (12, 1, 16, True, True, LENGTHS, CHUNKS),
        (32, 8, 16, True, True, list(range(1, 400, 3)), [(0, 5), (100, 900), (0, 300)]),
        (8, 2, 16, True, False, [], CHUNKS),
        (8, 2, 16, True, False, [70], [(0, 5), (100, 1403), (0, 300)]),
        (32, 8, 16, True, False, [9004], LATE_CHUNKS),
        (14, 2, 8, False, True, [], [(0, 70), *LATE_CHUNKS]),
        (16, 8, 16, True, False, [900, *range(1, 120)], []),
    ],
)
@pytest.mark.parametrize("replayed", [False, True])
def test_gqa(heads, kv_heads, page_size, normed, fp8, lengths, chunks, replayed):
    chunks = chunks or [(0, 1)] * replayed
    raw = QWEN3_CODER_480B | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    step = Step(raw, page_size, fp8, lengths, chunks)
    qkv = torch.randn(len(step.inputs), (heads + 2 * kv_heads) * 128).to(DTYPE)
    qkv[0, -2:] = torch.tensor([1000, -1000])  # Beyond FP8's range.
    weights = (torch.rand(2, 128) + 1).to(DTYPE)

    def store(kernels, put, *rest):
        return kernels.rope_store(put(qkv), Heads(*put(weights), 1e-6) if normed else Heads(), *rest)

    step.check(store, replayed)


def with_window(heads, kv_heads, dim, window):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    return QWEN3_CODER_480B | shape | {"architectures": ["mistral"], "sliding_window": window}


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "turned", "fp8", "options"),
    [
        (16, 2, 64, 128, 64, False, "sinks"),
        (16, 2, 64, None, 64, False, "sinks"),
        (8, 2, 128, 300, 64, True, "sinks kv_scales"),
        (16, 2, 256, None, 64, False, "has_gates"),
        (4, 2, 256, 20, 256, False, "norms_values"),
        (8, 1, 512, None, 512, False, "norms_values"),
    ],
)
@pytest.mark.parametrize(("replayed", "chunks"), [(False, CHUNKS), (True, CHUNKS), (True, LATE_CHUNKS[1:])])
def test_windows_sinks_and_other_heads(heads, kv_heads, dim, window, turned, fp8, options, replayed, chunks):
    step = Step(with_window(heads, kv_heads, dim, window), 16, fp8, LENGTHS[::2], chunks)
    step.shape = replace(step.shape, softmax_scale=0.6 * dim**-0.5)
    step.cos_sin = rope.cos_sin(step.config.rope, turned, max(LENGTHS))
    flags = {name: name in options for name in ("has_gates", "norms_values")}
    qkv = torch.randn(len(step.inputs), (heads * (1 + flags["has_gates"]) + 2 * kv_heads) * dim).to(DTYPE)
    weights, scales = torch.rand(2, dim) + 0.5, torch.tensor([0.5, 0.25])

    def store(kernels, put, cos_sin, inputs, kv):
        own_scales = scales.to(kv.device) if "kv_scales" in options else None
        own = Heads(*weights.to(kv.device), 1e-6, kv_scales=own_scales, **flags)
        if own_scales is None or kv.itemsize == 1:
            return kernels.rope_store(put(qkv), own, cos_sin, inputs, kv)
        narrow = kv.to(FP8)  # Only FP8 pages are scaled.
        queries = kernels.rope_store(put(qkv), own, cos_sin, inputs, narrow)
        kv.copy_(narrow)
        return queries

    step.check(store, replayed, 2 + torch.randn(heads) if "sinks" in options else None)


@pytest.mark.parametrize(
    ("heads", "fp8", "width", "max_drafts", "window"),
    [
        (32, False, 4, 3, None),
        (32, True, 3, 3, None),
        (32, False, 1, 3, None),
        (64, False, 6, 5, None),
        (8, False, 16, 15, None),
        (32, False, 3, 3, 24),
        (64, False, 6, 5, 300),
    ],
)
def test_gqa_for_sequences_that_verify_drafts(heads, fp8, width, max_drafts, window):
    """Some drafts lie in a split or a page of their own, and some beyond their sequence's end."""
    step = Step(
        with_window(heads, 8, 128, window), 16, fp8, [700, 20, 65, 129, 130, 33], [], behind=width - 1
    )
    step.verify(width)
    queries = torch.randn(step.decodes, heads, 128).to(DTYPE)
    results = []
    for device, dtype, kv_dtype in (
        (DEVICE, DTYPE, step.kv_dtype),
        (torch.device("cpu"), *[torch.float32] * 2),
    ):
        kernels = choose_attention(step.shape, step.layout, step.decodes + 3, dtype, device, max_drafts)
        rows = Rows(step.table.to(device, copy=True), None, None)
        attend = kernels.begin(0, step.inputs.to(device, copy=True), rows, [])
        results.append(attend(queries.to(device, dtype), step.kv.to(kv_dtype).to(device)))
    assert worst_error(*results) < 0.02


@pytest.mark.parametrize(
    ("heads", "interleaved", "fp8", "lengths"),
    [
        (128, True, False, LENGTHS),
        (128, True, False, [1]),
        (8, False, False, list(range(1, 900, 13))),
        (128, True, True, LENGTHS),
        (16, True, True, [20000, 64]),
    ],
)
@pytest.mark.parametrize("replayed", [False, True])
def test_mla(heads, interleaved, fp8, lengths, replayed, monkeypatch):
    # Then 128 heads take several plans.
    monkeypatch.setattr("kvbaton.kernels.cuda.chunk_attention.MLA_ITEMS", 100)
    raw = DEEPSEEK_R1 | {"num_attention_heads": heads, "rope_interleave": interleaved}
    step = Step(raw, 16, fp8, lengths, CHUNKS)
    count = len(step.inputs)
    q, down = torch.randn(count, heads, 192).to(DTYPE), torch.randn(count, 2112).to(DTYPE)
    absorbed, norm = (torch.randn(count, heads, 512) / 2).to(DTYPE), (torch.rand(512) + 0.5).to(DTYPE)

    def store(kernels, put, *rest):
        queries = kernels.mla_store(put(q)[..., 128:], put(down)[:, 1536:], put(norm), *rest)
        queries[..., :512] = put(absorbed)
        return queries

    step.check(store, replayed)


@pytest.mark.parametrize(("heads", "fp8", "group"), [(16, False, 16), (16, True, 6)])
def test_mla_over_expanded_latents(heads, fp8, group, monkeypatch):
    monkeypatch.setattr("kvbaton.kernels.cuda.mla_expanded.EXPANSION_BYTES", group * 3001 * 640)
    monkeypatch.setattr("kvbaton.kernels.cuda.mla_expanded.LAUNCH_FLOPS", 0)
    step = Step(DEEPSEEK_R1 | {"num_attention_heads": heads}, 16, fp8, [], [(0, 5), (1003, 3001), (0, 700)])
    for span in step.spans:
        for position in range(span.start, span.end):
            step.kv[span.pages[position // 16], 0, 0, position % 16] = torch.randn(576)
    kv = step.kv.to(step.kv_dtype)
    queries = torch.randn(len(step.inputs), heads, 576).to(DTYPE)
    up = (torch.randn(heads, 256, 512) * 512**-0.5).to(DTYPE)

    def run(device, dtype, pool):
        attend = choose_attention(step.shape, step.layout, 1, dtype, device).begin_expanded(step.spans)
        out = torch.full((len(queries), heads, 128), torch.nan, dtype=dtype, device=device)
        attend(
            queries.to(device, dtype)[..., 384:], pool.to(device), *up.to(device, dtype).split(128, 1), out
        )
        return out

    assert worst_error(run(DEVICE, DTYPE, kv), run(torch.device("cpu"), torch.float32, kv.float())) < 0.02
