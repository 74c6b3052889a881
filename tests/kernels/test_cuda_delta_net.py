"""The GPU's Gated DeltaNet against the plain version, over several steps."""

import pytest
import torch

from kvbaton.kernels import columns
from kvbaton.kernels.choice import choose_recurrence
from kvbaton.kernels.kv_interface import DeltaInputs, DeltaWeights, Rows, Span, num_tokens
from kvbaton.kernels.shapes import DeltaNetConfig
from tests.kernels.gpu import DEVICE, DTYPE, worst_error

pytestmark = pytest.mark.gpu
HEADS, NUM_PAGES, NUM_ROWS, MAX_DRAFTS = 2, 8, 4, 2


class Layer:
    """On one device. What nothing has written is NaN."""

    def __init__(self, config, by_head, device, dtype):
        torch.manual_seed(0)
        self.config, self.by_head, self.device, self.dtype = config, by_head, device, dtype
        self.kernels = choose_recurrence(config, 16, device)
        self.pages = torch.full((NUM_PAGES, HEADS, config.state_size), torch.nan, device=device)
        self.recent = torch.full((NUM_ROWS, *config.recent_shape(1, MAX_DRAFTS)), torch.nan).to(device, dtype)
        self.weights = DeltaWeights(
            conv=(torch.randn(HEADS, config.conv_width, config.conv_size) / 2).to(DTYPE).to(device, dtype),
            log_rate=torch.linspace(-6, 1, HEADS * config.group).to(device),
            dt_bias=torch.randn(HEADS * config.group).to(device),
            norm=(torch.rand(config.value_dim) + 0.5).to(DTYPE).to(device, dtype),
            eps=1e-6,
        )

    def step(self, seed, rows, width, spans, replayed):
        """`rows` has (page, length, pending, start) for each sequence that decodes."""
        torch.manual_seed(seed)
        config, count = self.config, len(rows) * width + num_tokens(spans)
        table = torch.zeros(NUM_ROWS, columns.PAGES, dtype=torch.int32)
        decodes = torch.zeros(len(rows), width, columns.INPUT_WIDTH, dtype=torch.int32)
        for row, own in enumerate(rows):
            table[row, [columns.STATE, columns.LENGTH, columns.PENDING, columns.START]] = torch.tensor(
                own
            ).int()
            decodes[row, :, columns.ROW], decodes[row, :, columns.OFFSET] = row, torch.arange(width)
        parts = []
        for widths in ([config.key_dim] * 2 + [config.group * config.value_dim] * 2, [config.group] * 2):
            # The shared part makes keys alike, so that corrections depend on each other.
            x = torch.randn(count, HEADS * sum(widths)) + torch.randn(HEADS * sum(widths))
            x = x.to(DTYPE).to(self.device, self.dtype)
            if self.by_head:
                parts += x.unflatten(1, (HEADS, -1)).split(widths, 2)
            else:
                parts += [each.unflatten(1, (HEADS, -1)) for each in x.split([HEADS * n for n in widths], 1)]
        own_rows = Rows(table.to(self.device), None, None)
        recur = self.kernels.begin(0, decodes.flatten(0, 1).to(self.device), own_rows, spans, replayed)
        return recur(DeltaInputs(*parts), self.weights, self.pages, self.recent)


STEPS = [
    ([], 1, [Span(0, 200, [], state=1, snapshots=((64, 4), (176, 5))), Span(0, 1, [], state=2)]),
    # Row 0's prompt ends in this step, and row 1 has a prompt of one token.
    (
        [(1, 270, 0, 270), (3, 0, 0, 0)],
        1,
        [Span(200, 270, [], state=1), Span(1, 3, [], state=2, snapshots=((2, 6), (3, 7)))],
    ),
    ([(1, 271, 1, 270), (3, 1, 1, 0), (2, 3, 0, 3)], 3, []),
    ([(1, 274, 3, 270), (3, 1, 0, 0), (2, 5, 2, 3)], 3, []),
    ([(1, 275, 1, 270), (3, 4, 3, 0), (2, 8, 3, 3)], 1, [Span(176, 181, [], state=5)]),
    ([(1, 276, 1, 270), (3, 5, 1, 0), (2, 9, 1, 3)], 1, []),
]


@pytest.mark.parametrize(
    ("group", "by_head", "replayed"), [(2, False, False), (2, True, True), (3, False, True)]
)
def test_chunks_snapshots_and_decodes_with_rejected_drafts(group, by_head, replayed):
    config = DeltaNetConfig((0,), HEADS, group, 128, 128, 4)
    ours, plain = (
        Layer(config, by_head, DEVICE, DTYPE),
        Layer(config, by_head, torch.device("cpu"), torch.float32),
    )
    for seed, (rows, width, spans) in enumerate(STEPS):
        outputs = [each.step(seed, rows, width, spans, replayed and bool(spans)) for each in (ours, plain)]
        assert worst_error(*outputs) < 0.03
        written = ~plain.pages.isnan()
        assert ours.pages.isnan().cpu().equal(~written)
        assert worst_error(ours.pages.cpu().nan_to_num(), plain.pages.nan_to_num()) < 0.02
