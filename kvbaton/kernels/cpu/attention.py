"""A full or window group in plain torch: what is stored in its pages, and which attention reads them."""

import torch
from torch import Tensor
from torch.nn import functional

from kv_messenger import Layout
from kvbaton.kernels import columns
from kvbaton.kernels.cpu.paged_attention import PagedAttention
from kvbaton.kernels.cpu.pointwise import rms_norm
from kvbaton.kernels.kv_interface import Attend, AttendExpanded, Heads, Rows, Span, first_page_column
from kvbaton.kernels.shapes import MLA_NORM_EPS, AttentionShape


class CpuAttention:
    def __init__(self, shape: AttentionShape, layout: Layout) -> None:
        self._layout = layout
        self._scale = shape.softmax_scale
        self._mla = shape.mla
        self._attention = PagedAttention(shape, layout)

    def rope_store(self, qkv: Tensor, heads: Heads, cos_sin: Tensor, inputs: Tensor, kv: Tensor) -> Tensor:
        def turn(x: Tensor, norm: Tensor | None) -> Tensor:
            x = x if norm is None else rms_norm(x, norm, heads.eps)
            turned, rest = x.tensor_split([cos_sin.shape[1]], 2)
            return torch.cat([_rotate(turned, cos_sin, inputs[: len(x)], interleaved=False), rest], 2)

        by_head = qkv.unflatten(1, (-1, self._layout.head_dim))
        num_kv_heads = self._layout.heads if heads.has_kv else 0
        q, k, v = by_head.split([by_head.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], 1)
        q = turn(q[:, ::2] if heads.has_gates else q, heads.query_norm)
        scales = heads.kv_scales if kv.itemsize == 1 else None
        if heads.has_kv:
            v = rms_norm(v, v.new_ones(1), heads.eps) if heads.norms_values else v
            vectors = torch.stack([turn(k, heads.key_norm), v], 2)
            self._store(vectors if scales is None else vectors / scales[:, None], inputs, kv)
        return q if scales is None else q * scales[0]

    def mla_store(
        self, q_rope: Tensor, latent: Tensor, norm: Tensor, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        assert self._mla
        rank = self._mla.kv_lora_rank
        qk = torch.cat([q_rope, latent[:, None, rank:]], 1)
        qk = _rotate(qk, cos_sin, inputs, self._mla.rope_interleave)
        stored = torch.cat([rms_norm(latent[:, :rank], norm, MLA_NORM_EPS), qk[:, -1]], 1)
        self._store(stored[:, None, None], inputs, kv)
        return functional.pad(qk[:, :-1], (rank, 0))

    def _store(self, vectors: Tensor, inputs: Tensor, kv: Tensor) -> None:
        if kv.dtype != vectors.dtype:  # FP8 has no infinity: what is too large would become NaN.
            limit = torch.finfo(kv.dtype).max
            vectors = vectors.clamp(-limit, limit).to(kv.dtype)
        slots = inputs[:, columns.SLOT_MAPPING_OF[self._layout.kind]]
        kv[slots // self._layout.page_size, :, :, slots % self._layout.page_size] = vectors

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Attend:
        size, kind, table = self._layout.page_size, self._layout.kind, rows.table
        pages = table[:, first_page_column(table, kind) :]
        row = decodes[:, columns.ROW]
        pages[row, decodes[:, columns.PAGE_INDEX]] = decodes[:, columns.PAGE_OF[kind]]
        position = (table[row, columns.LENGTH] + decodes[:, columns.OFFSET]).clamp(min=0)
        position = position.minimum(table[row, columns.LAST])
        decodes[:, columns.POSITION] = position + table[row, columns.ROPE_SHIFT]
        for column, at in ((columns.TOKEN, position), (columns.NEXT_TOKEN, position + 1)):
            decodes[:, column] = table[row, columns.TOKENS + at % columns.RING].clamp(min=0)
        decodes[:, columns.SLOT_MAPPING_OF[kind]] = pages[row, position // size] * size + position % size
        return self._attention.plan(position, pages, row, spans)

    def begin_expanded(self, spans: list[Span]) -> AttendExpanded | None:
        mla = self._mla
        if not mla or mla.kv_lora_rank < mla.qk_nope_head_dim:  # A query would not fit in a latent's place.
            return None
        costs = [mla.flops(span.start, span.end) for span in spans]
        if sum(absorbed - expanded for absorbed, expanded in costs) <= 0:
            return None
        lengths = [span.end - span.start for span in spans]

        def attend(queries: Tensor, kv: Tensor, k_up: Tensor, v_up: Tensor, out: Tensor) -> None:
            for span, q, mixed in zip(spans, queries.split(lengths), out.split(lengths), strict=True):
                stored = kv.index_select(0, torch.tensor(span.pages)).flatten(0, -2)[: span.end].to(q.dtype)
                latents, rotary = stored.tensor_split([k_up.shape[2]], 1)
                visible = torch.arange(span.end) <= torch.arange(span.start, span.end)[:, None]
                for head in range(len(k_up)):
                    k, v = torch.cat([latents @ k_up[head].T, rotary], 1), latents @ v_up[head].T
                    mixed[:, head] = functional.scaled_dot_product_attention(
                        q[:, head], k, v, visible, scale=self._scale
                    )

        return attend

    def can_replay(self, spans: list[Span]) -> bool:
        return False


def _rotate(x: Tensor, cos_sin: Tensor, inputs: Tensor, interleaved: bool) -> Tensor:
    """Interleaved pairs come out as two halves too: queries and keys only have to agree."""
    cos, sin = cos_sin[inputs[:, columns.POSITION], None].chunk(2, -1)
    left, right = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(x.dtype)
