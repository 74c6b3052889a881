"""A state group on a GPU: plans a step's Gated DeltaNet, and launches its kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.core.errors import StartupError
from kvbaton.core.speculation import MAX_DRAFTS
from kvbaton.kernels.cuda import delta_chunks, delta_decode, pdl
from kvbaton.kernels.cuda.sms import hopper_sms
from kvbaton.kernels.kv_interface import DeltaInputs, DeltaWeights, Recur, Rows, Span, num_tokens
from kvbaton.kernels.shapes import DeltaNetConfig

BLOCK, WIDTH = delta_chunks.BLOCK.value, delta_chunks.WIDTH.value
MAX_SPANS, MAX_SEGMENTS, MAX_TOKENS = 16, 24, 8192
"""Of a step that a graph replays."""
REPLAYED_DECODES = 16
"""Such a step may have any number of decodes. This many programs for each head share them out."""
DECODE_WARPS = 4
CONV_ROWS, CONV_WARPS = 16, 2
SCAN_TILE, SCAN_WARPS, SCAN_STAGES = 32, 4, 3


class _Tables(NamedTuple):
    spans: Tensor
    segments: Tensor
    blocks: Tensor


class CudaDeltaNet:
    def __init__(self, config: DeltaNetConfig, max_decodes: int, device: torch.device) -> None:
        if (config.key_dim, config.value_dim) not in ((64, 64), (128, 128)):
            raise StartupError(
                "a GPU needs DeltaNet's keys and values to be both of size 64, or both 128; use --device cpu"
            )
        self._config = config
        self._plan = torch.zeros(max_decodes, delta_decode.PLAN_WIDTH.value, dtype=torch.int32, device=device)
        self._replayed = self._plan.new_zeros(MAX_SPANS + 2 * MAX_SEGMENTS + MAX_TOKENS // BLOCK, WIDTH)

    def can_replay(self, spans: list[Span]) -> bool:
        num_segments = sum(1 + len(span.snapshots) for span in spans)
        return (
            len(spans) <= MAX_SPANS and num_segments <= MAX_SEGMENTS and num_tokens(spans) <= MAX_TOKENS // 2
        )

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Recur:
        num_programs = len(decodes)
        if num_programs:
            shape = (rows.table.shape[1], MAX_DRAFTS + 1)
            delta_decode.plan_decodes[(num_programs,)](
                decodes, rows.table, self._plan, num_programs, *shape, num_warps=1
            )
        elif replayed:
            self._plan[0].zero_()
        if replayed:  # The graph of a step with no decodes has only the row that pads.
            num_programs = REPLAYED_DECODES if len(rows.table) > 1 else 0
        tables = self._plan_spans(len(decodes), spans, replayed) if spans else None

        def recur(inputs: DeltaInputs, weights: DeltaWeights, pages: Tensor, recent: Tensor) -> Tensor:
            out = inputs.v.new_empty(len(inputs.v), inputs.v[0].numel())
            if tables:  # First, since a prompt's last token may be a decode of the same step.
                self._run_spans(tables, inputs, weights, pages, out)
            if num_programs:
                tensors = (
                    *inputs,
                    weights.conv,
                    weights.log_rate,
                    weights.dt_bias,
                    weights.norm,
                    pages,
                    recent,
                )
                shape = (*_strides(inputs), *self._shape(pages), recent.shape[1], weights.eps, bool(tables))
                delta_decode.decode[len(weights.log_rate), num_programs](
                    *tensors,
                    self._plan,
                    out,
                    *shape,
                    num_warps=DECODE_WARPS,
                    num_stages=1,
                    launch_pdl=pdl.supported(),
                )
            return out

        return recur

    def _plan_spans(self, token: int, spans: list[Span], replayed: bool) -> _Tables:
        """The spans' tokens begin at `token`. See `delta_chunks.WIDTH` for the entries."""
        listed, segments, blocks = entries = [list[tuple[int, int, int, int]]() for _ in _Tables._fields]
        for span in spans:
            source, first_segment, done = span.state if span.start else -1, len(segments), 0
            for position, page in [*span.snapshots, (span.end, span.state)]:
                end, first_block = position - span.start, len(blocks)
                blocks += [(token + at, min(BLOCK, end - at), at, source) for at in range(done, end, BLOCK)]
                segments.append((first_block, len(blocks), token + end, page))
                done = end
            listed.append((first_segment, len(segments), token, source))
            token += done
        sizes = (
            [MAX_SPANS, MAX_SEGMENTS, token // BLOCK + MAX_SEGMENTS] if replayed else list(map(len, entries))
        )
        padded = [
            each
            for own, size in zip(entries, sizes, strict=True)
            for each in own + [(0, 0, 0, 0)] * (size - len(own))
        ]
        staged = torch.tensor(padded, dtype=torch.int32, pin_memory=self._plan.is_cuda)
        table = self._replayed[: len(staged)] if replayed else self._plan.new_empty(staged.shape)
        return _Tables(*table.copy_(staged, non_blocking=True).split(sizes))

    def _run_spans(
        self, tables: _Tables, inputs: DeltaInputs, weights: DeltaWeights, pages: Tensor, out: Tensor
    ) -> None:
        num_blocks, num_spans, dim = len(tables.blocks), len(tables.spans), self._config.key_dim
        num_key_heads, num_heads, group = pages.shape[1], len(weights.log_rate), self._config.group
        strides, shape, early = _strides(inputs), self._shape(pages), {"launch_pdl": pdl.supported()}
        queries, keys = out.new_empty(2, num_blocks, num_key_heads, BLOCK, dim)
        values = out.new_empty(num_blocks, num_heads, BLOCK, dim)
        prepared = (
            *out.new_empty(2, num_blocks, num_heads, BLOCK, BLOCK),
            pages.new_empty(num_blocks, num_heads, BLOCK),
        )
        qkv, convolved = inputs[:3], (queries, keys, values)
        places = (pages, tables.spans, tables.segments)

        grid = (num_key_heads * (2 + group), BLOCK // CONV_ROWS, num_blocks)
        tensors: tuple[Tensor, ...] = (*qkv, weights.conv, pages, tables.blocks, *convolved)
        delta_chunks.convolve[grid](*tensors, *strides[:3], *shape, CONV_ROWS, num_warps=CONV_WARPS, **early)
        delta_chunks.keep_inputs[num_key_heads, num_spans](*qkv, *places, *strides[:3], *shape, **early)
        tensors = (queries, keys, inputs.beta, inputs.dt, weights.log_rate, weights.dt_bias, tables.blocks)
        delta_chunks.prepare[num_heads, num_blocks](*tensors, *prepared, *strides[3:], *shape[:3], **early)
        sizes = (*shape[:3], self._config.state_size, SCAN_TILE)
        options = {"num_warps": SCAN_WARPS, "num_stages": SCAN_STAGES if hopper_sms(pages.device) else 1}
        delta_chunks.scan[dim // SCAN_TILE, num_heads, num_spans](
            *convolved, *prepared, *places, *sizes, **options, **early
        )
        tensors = (values, inputs.gate, weights.norm, tables.blocks, out)
        sizes = (*inputs.gate.stride()[:2], num_heads, group, dim)
        delta_chunks.finish[num_heads, num_blocks](*tensors, *sizes, weights.eps, num_warps=8, **early)

    def _shape(self, pages: Tensor) -> tuple[int, ...]:
        config = self._config
        return pages.shape[1], config.group, config.key_dim, config.conv_width


def _strides(inputs: DeltaInputs) -> tuple[int, ...]:
    """The first four inputs are parts of one projection, and the last two of another."""
    return inputs.q.stride(0), inputs.q.stride(1), inputs.v.stride(1), *inputs.beta.stride()[:2]
