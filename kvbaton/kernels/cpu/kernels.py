"""Every operation in plain torch: the CPU's kernels, and the reference for the GPU's."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fabric_lib import LayerCounter
from kv_messenger import Layout
from kvbaton.kernels import columns
from kvbaton.kernels.cpu import experts, gemm, sampling
from kvbaton.kernels.interface import LATENT_NORM_EPS, Attend, HeadNorms, LowRank, Matrix, Rows, Span
from kvbaton.models.config import Latent


@dataclass(frozen=True)
class _Group:
    """Sequences whose attention is one call."""

    tokens: Tensor
    """[sequence, query]: lines of the step."""
    keys: Tensor
    """[sequence, KV head, position]: vectors of a layer's pages."""
    visible: Tensor | None
    """None: causal, from the first position."""


class CpuKernels:
    mix_experts = staticmethod(experts.mix_experts)
    accept = staticmethod(sampling.accept)

    def __init__(self, layout: Layout, softmax_scale: float, latent: Latent | None = None) -> None:
        self._layout, self._scale, self._latent = layout, softmax_scale, latent
        self._gathered = [torch.empty(0), torch.empty(0)]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        y = gemm.project(x, weight.values, out)
        return y if bias is None else y.add_(bias)

    def gated_linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return self.silu_mul(self.linear(x, weight, bias))

    def add_low_rank(self, y: Tensor, shrunk: Tensor, terms: LowRank, inputs: Tensor, gated: bool) -> Tensor:
        width = terms.b.shape[1]
        own = torch.arange(width) // terms.rank + 1 == inputs[: len(y), columns.ADAPTER, None]
        pairs = zip(shrunk.split(width, 1), terms.b.split(terms.sizes), strict=True)
        y = y[:, : len(terms.b)] + torch.cat([torch.where(own, each, 0) @ b.T for each, b in pairs], 1)
        return self.silu_mul(y) if gated else y

    def rope_store(
        self, qkv: Tensor, norms: HeadNorms | None, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        heads = self._layout.heads
        qkv = qkv.view(len(qkv), -1, self._layout.head_dim)
        qk, v = qkv[:, :-heads], qkv[:, -heads:]
        if norms:
            q = self.rms_norm(qk[:, :-heads], norms.query, norms.eps)
            qk = torch.cat([q, self.rms_norm(qk[:, -heads:], norms.key, norms.eps)], 1)
        qk = _rotate(qk, cos_sin, inputs, interleaved=False)
        self._store(torch.stack([qk[:, -heads:], v], 2), inputs, kv)
        return qk[:, :-heads]

    def latent_store(
        self, rotary: Tensor, latent: Tensor, norm: Tensor, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        assert self._latent
        rank = self._latent.rank
        qk = _rotate(
            torch.cat([rotary, latent[:, None, rank:]], 1), cos_sin, inputs, self._latent.interleaved
        )
        stored = torch.cat([self.rms_norm(latent[:, :rank], norm, LATENT_NORM_EPS), qk[:, -1]], 1)
        self._store(stored[:, None, None], inputs, kv)
        return functional.pad(qk[:, :-1], (rank, 0))

    def _store(self, vectors: Tensor, inputs: Tensor, kv: Tensor) -> None:
        if kv.dtype != vectors.dtype:  # FP8 has no infinity: what is too large would become NaN.
            limit = torch.finfo(kv.dtype).max
            vectors = vectors.clamp(-limit, limit).to(kv.dtype)
        place, size = inputs[:, columns.SLOT_MAPPING], self._layout.page_size
        kv[place // size, :, :, place % size] = vectors

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Attend:
        size, table = self._layout.page_size, rows.table
        row = decodes[:, columns.ROW]
        table[row, columns.PAGES + decodes[:, columns.PAGE_INDEX]] = decodes[:, columns.PAGE]
        position = (table[row, columns.LENGTH] + decodes[:, columns.OFFSET]).clamp(min=0)
        position = decodes[:, columns.POSITION] = position.minimum(table[row, columns.LAST])
        for column, at in ((columns.TOKEN, position), (columns.NEXT_TOKEN, position + 1)):
            decodes[:, column] = table[row, columns.TOKENS + at % columns.RING].clamp(min=0)
        decodes[:, columns.SLOT_MAPPING] = (
            table[row, columns.PAGES + position // size] * size + position % size
        )

        # Decodes within a factor of two in length share a call, which bounds the padding.
        scales = [(length // 64).bit_length() for length in position.tolist()]
        groups = []
        for _, members in itertools.groupby(
            sorted(range(len(scales)), key=scales.__getitem__), scales.__getitem__
        ):
            lines = torch.tensor(list(members))
            groups.append(
                self._group(lines[:, None], position[lines, None], table[row[lines], columns.PAGES :])
            )
        line, of_decodes = len(decodes), groups[:]
        for span in spans:
            positions = torch.arange(span.start, span.end)[None]
            groups.append(self._group(positions - span.start + line, positions, torch.tensor([span.pages])))
            line += span.end - span.start
        return lambda q, kv: self._attend(q, kv, groups if len(q) == line else of_decodes)

    def can_replay(self, spans: list[Span]) -> bool:
        return False

    def _group(self, tokens: Tensor, positions: Tensor, pages: Tensor) -> _Group:
        size, heads, vectors = self._layout.page_size, self._layout.heads, self._layout.vectors
        every = torch.arange(int(positions.max()) + 1)
        # Padding repeats a sequence's last key: what lies beyond it may be NaN, which no mask can cancel.
        kept = torch.minimum(every, positions[:, -1:])
        page = pages.gather(1, kept // size).long()
        keys = (page[:, None] * heads + torch.arange(heads)[:, None]) * vectors * size + (kept % size)[
            :, None
        ]
        return _Group(
            tokens, keys, None if tokens.shape[1] == len(every) else every <= positions[:, None, :, None]
        )

    def _attend(self, q: Tensor, kv: Tensor, groups: list[_Group]) -> Tensor:
        vectors = kv.view(-1, kv.shape[-1])
        out = q.new_empty(q.shape)
        for group in groups:
            k = v = self._gather(vectors, group.keys, 0).to(q.dtype)
            if not self._latent:
                v = self._gather(vectors[self._layout.page_size :], group.keys, 1).to(q.dtype)
            queries = q[group.tokens].transpose(1, 2)
            # A decode's heads that share keys go as one head's queries, so that the keys are read once.
            shared = queries.reshape(*k.shape[:2], -1, q.shape[2]) if queries.shape[2] == 1 else queries
            mixed = functional.scaled_dot_product_attention(
                shared,
                k,
                v,
                group.visible,
                is_causal=group.visible is None,
                scale=self._scale,
                enable_gqa=True,
            )
            out[group.tokens] = mixed.reshape(queries.shape).transpose(1, 2)
        return out[..., : self._latent.rank] if self._latent else out

    def _gather(self, vectors: Tensor, keys: Tensor, which: int) -> Tensor:
        """Into a buffer that is kept, because faulting in fresh memory costs more than the copy."""
        if len(self._gathered[which]) < keys.numel():
            self._gathered[which] = vectors.new_empty(2 * keys.numel(), vectors.shape[1])
        out = self._gathered[which][: keys.numel()]
        return torch.index_select(vectors, 0, keys.flatten(), out=out).unflatten(0, keys.shape)

    def draw(
        self, logits: Tensor, decodes: Tensor, rows: Rows, masks: Tensor, filtered: bool, out: Tensor
    ) -> None:
        sampling.draw(logits, decodes, rows, masks, out)

    def bump(self, counter: LayerCounter) -> None:
        counter.bump()


def _rotate(x: Tensor, cos_sin: Tensor, inputs: Tensor, interleaved: bool) -> Tensor:
    """Interleaved pairs come out as two halves too: queries and keys only have to agree."""
    cos, sin = cos_sin[inputs[:, columns.POSITION], None].chunk(2, -1)
    left, right = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(x.dtype)
