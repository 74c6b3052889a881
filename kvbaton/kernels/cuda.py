"""The GPU's kernels: FlashInfer's, and Triton ones where the host must not be asked or fusing pays."""

import itertools

import flashinfer
import torch
from torch import Tensor

from fabric_lib import LayerCounter
from kv_messenger import Layout
from kvbaton.errors import StartupError
from kvbaton.kernels import compile, cuda_sampling, rope, signals
from kvbaton.kernels.decode_attention import DecodeAttention
from kvbaton.kernels.interface import Attend, Matrix, Rows, Span
from kvbaton.scheduler.pipeline import SLOTS

HEAD_DIMS = (64, 128, 256)


class CudaKernels:
    rms_norm = staticmethod(flashinfer.rmsnorm)
    silu_mul = staticmethod(flashinfer.silu_and_mul)
    rope_store = staticmethod(rope.rope_store)
    sample = staticmethod(cuda_sampling.sample)

    def __init__(self, layout: Layout, heads: int, rows: int, device: torch.device) -> None:
        if layout.head_dim not in HEAD_DIMS:
            raise StartupError(
                f"a GPU needs a head size in {HEAD_DIMS}, not {layout.head_dim}; use --device cpu"
            )
        self._layout, self._heads, self._dtype = layout, heads, getattr(torch, layout.dtype)
        backend = "fa3" if torch.cuda.get_device_capability(device)[0] == 9 else "fa2"
        compile.build(backend, self._dtype, layout.head_dim)
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=device)
        # `plan` stages through a pinned buffer of the wrapper's own, so each slot needs its own wrapper.
        self._prefills = [
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
            for _ in range(SLOTS)
        ]
        self._decode = DecodeAttention(layout, heads, rows, device)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        flashinfer.fused_add_rmsnorm(x, residual, weight, eps)
        return x

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, weight.values, bias)

    def begin(self, slot: int, decodes: Tensor, rows: Rows, spans: list[Span]) -> Attend:
        count, prefill = len(decodes), self._prefills[slot]
        if count:
            self._decode.begin(decodes, rows.table)
        if spans:
            self._plan(prefill, spans)

        def attend(queries: Tensor, kv: Tensor) -> Tensor:
            out = torch.empty_like(queries)
            if count:
                self._decode.run(queries[:count], kv, rows.table, out)
            if spans:
                prefill.run(queries[count:], (kv[:, :, 0], kv[:, :, 1]), out=out[count:])
            return out

        return attend

    def _plan(self, prefill: flashinfer.BatchPrefillWithPagedKVCacheWrapper, spans: list[Span]) -> None:
        layout = self._layout
        lists = (
            [0, *itertools.accumulate(span.end - span.start for span in spans)],
            [0, *itertools.accumulate(len(span.pages) for span in spans)],
            [page for span in spans for page in span.pages],
            [(span.end - 1) % layout.page_size + 1 for span in spans],
        )
        pinned = [torch.tensor(values, dtype=torch.int32, pin_memory=True) for values in lists]
        shape = (self._heads, layout.heads, layout.head_dim, layout.page_size)
        prefill.plan(*pinned, *shape, causal=True, q_data_type=self._dtype)

    def bump(self, counter: LayerCounter) -> None:
        signals.bump(counter.address)
