"""Every operation in plain torch: the CPU's kernels, and the reference for the GPU's."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fabric_lib import LayerCounter
from kv_messenger import Layout
from kvbaton.kernels import columns, plain_sampling
from kvbaton.kernels.interface import Attend, HeadNorms, Rows, Span


@dataclass(frozen=True)
class _Group:
    """Sequences whose attention is one call."""

    tokens: Tensor
    """[sequence, query]: lines of the step."""
    keys: Tensor
    """[sequence, KV head, position]: vectors of a layer's pages."""
    visible: Tensor | None
    """None: causal, from the first position."""


class PlainKernels:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def rope_store(
        self, qkv: Tensor, norms: HeadNorms | None, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        heads, size = self._layout.heads, self._layout.page_size
        qkv = qkv.view(len(qkv), -1, self._layout.head_dim)
        qk, v = qkv[:, :-heads], qkv[:, -heads:]
        if norms:
            q = self.rms_norm(qk[:, :-heads], norms.query, norms.eps)
            qk = torch.cat([q, self.rms_norm(qk[:, -heads:], norms.key, norms.eps)], 1)
        cos, sin = cos_sin[inputs[:, columns.POSITION], None].chunk(2, -1)
        left, right = qk.chunk(2, -1)
        qk = torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(qkv.dtype)
        place = inputs[:, columns.PLACE]
        kv[place // size, :, :, place % size] = torch.stack([qk[:, -heads:], v], 2)
        return qk[:, :-heads]

    def begin(self, slot: int, decodes: Tensor, rows: Rows, spans: list[Span]) -> Attend:
        size, table = self._layout.page_size, rows.table
        row = decodes[:, columns.ROW]
        table[row, columns.PAGES + decodes[:, columns.PAGE_INDEX]] = decodes[:, columns.PAGE]
        position = decodes[:, columns.POSITION] = table[row, columns.LENGTH]
        decodes[:, columns.TOKEN] = table[row, columns.LAST_TOKEN]
        decodes[:, columns.PLACE] = table[row, columns.PAGES + position // size] * size + position % size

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
        line = len(decodes)
        for span in spans:
            positions = torch.arange(span.start, span.end)[None]
            groups.append(self._group(positions - span.start + line, positions, torch.tensor([span.pages])))
            line += span.end - span.start
        return lambda q, kv: self._attend(q, kv, groups)

    def _group(self, tokens: Tensor, positions: Tensor, pages: Tensor) -> _Group:
        size, heads = self._layout.page_size, self._layout.heads
        every = torch.arange(int(positions.max()) + 1)
        # Padding repeats a sequence's last key: what lies beyond it may be NaN, which no mask can cancel.
        kept = torch.minimum(every, positions[:, -1:])
        page = pages.gather(1, kept // size).long()
        keys = (page[:, None] * heads + torch.arange(heads)[:, None]) * 2 * size + (kept % size)[:, None]
        return _Group(
            tokens, keys, None if tokens.shape[1] == len(every) else every <= positions[:, None, :, None]
        )

    def _attend(self, q: Tensor, kv: Tensor, groups: list[_Group]) -> Tensor:
        vectors = kv.view(-1, kv.shape[-1])
        out = q.new_empty(q.shape)
        for group in groups:
            k = functional.embedding(group.keys, vectors)
            v = functional.embedding(group.keys, vectors[self._layout.page_size :])
            queries = q[group.tokens].transpose(1, 2)
            out[group.tokens] = functional.scaled_dot_product_attention(
                queries, k, v, group.visible, is_causal=group.visible is None, enable_gqa=True
            ).transpose(1, 2)
        return out

    def sample(
        self, logits: Tensor, decodes: Tensor, rows: Rows, masks: Tensor, filtered: bool, out: Tensor
    ) -> None:
        plain_sampling.sample(logits, decodes, rows, masks, out)

    def bump(self, counter: LayerCounter) -> None:
        counter.bump()
