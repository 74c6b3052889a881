"""MLA for long chunks on Hopper: keys and values are made from the latents, and FlashAttention 3 takes them.

Attending to the latents themselves costs 3.4 times as much for each query and key, but needs no such step.
"""

import flashinfer
import torch
import triton
from flashinfer import jit
from torch import Tensor

from kvbaton.kernels.kv_interface import AttendExpanded, Span
from kvbaton.kernels.shapes import EXPANSION_BYTES, MlaConfig

QK_DIM, V_DIM = 192, 128
"""The only unequal sizes that FlashAttention 3 has."""
TILE = 128
"""Queries in one of its thread blocks."""
LAUNCH_FLOPS = 5e10
"""What the GPU could compute while the host launches the kernels of one group of heads."""


def suits(mla: MlaConfig) -> bool:
    return (mla.qk_nope_head_dim + mla.qk_rope_head_dim, mla.v_head_dim) == (QK_DIM, V_DIM)


class MlaExpanded:
    def __init__(
        self, mla: MlaConfig, num_heads: int, softmax_scale: float, dtype: torch.dtype, num_sms: int
    ) -> None:
        self._mla = mla
        self._num_heads = num_heads
        self._scale = softmax_scale
        self._num_sms = num_sms
        self.module = jit.gen_single_prefill_module(
            "fa3", dtype, dtype, dtype, QK_DIM, V_DIM, 0, False, False, False
        )

    def pays(self, spans: list[Span]) -> bool:
        saved = 0.0
        for span in spans:
            absorbed, expanded = self._mla.flops(span.start, span.end)
            group = self._group(span)
            busy = min(1, group * triton.cdiv(span.end - span.start, TILE) / self._num_sms)
            saved += self._num_heads * (absorbed - expanded / busy - LAUNCH_FLOPS / group)
        return saved > 0

    def plan(self, spans: list[Span], device: torch.device) -> AttendExpanded:
        listed = torch.tensor([page for span in spans for page in span.pages], pin_memory=True)
        pages = listed.to(device, non_blocking=True).split([len(span.pages) for span in spans])
        lengths = [span.end - span.start for span in spans]

        def attend(queries: Tensor, kv: Tensor, k_up: Tensor, v_up: Tensor, out: Tensor) -> None:
            for span, own, q, mixed in zip(
                spans, pages, queries.split(lengths), out.split(lengths), strict=True
            ):
                latents = kv.index_select(0, own).flatten(0, -2)[: span.end].to(q.dtype)
                group = self._group(span)
                for first in range(0, self._num_heads, group):
                    heads = slice(first, first + group)
                    mixed[:, heads] = self._attend(q[:, heads], latents, k_up[heads], v_up[heads])

        return attend

    def _attend(self, q: Tensor, latents: Tensor, k_up: Tensor, v_up: Tensor) -> Tensor:
        nope_dim, rank = k_up.shape[1:]
        k, v = (q.new_empty(len(k_up), len(latents), dim) for dim in (QK_DIM, V_DIM))
        shared = latents[:, :rank].expand(len(k_up), -1, -1)
        torch.bmm(shared, k_up.mT, out=k[..., :nope_dim])
        torch.bmm(shared, v_up.mT, out=v)
        k[..., nope_dim:] = latents[:, rank:]
        k, v = k.transpose(0, 1), v.transpose(0, 1)  # On Hopper it misreads the sizes of HND.
        return flashinfer.single_prefill_with_kv_cache(
            q, k, v, causal=True, sm_scale=self._scale, backend="fa3"
        )

    def _group(self, span: Span) -> int:
        """How many heads are expanded at once."""
        most = max(1, EXPANSION_BYTES // (span.end * (QK_DIM + V_DIM) * 2))
        return triton.cdiv(self._num_heads, triton.cdiv(self._num_heads, most))
