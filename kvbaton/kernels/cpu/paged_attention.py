"""Attention over paged KV on a CPU: keys are gathered from their pages, for similar sequences at once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kv_messenger import Layout
from kvbaton.kernels.kv_interface import Attend, Span
from kvbaton.kernels.shapes import AttentionShape

MAX_KEYS = 1 << 17
"""The positions that are gathered at once, unless one sequence has more."""
MIN_SAVED_KEYS = 8192
"""Decodes that begin with the same pages read those once, if that saves this many positions."""
BLOCK_SCORES = 1 << 18
"""Of shared keys, so that they stay in the processor's cache."""


@dataclass(frozen=True)
class _Bucket:
    """Sequences whose attention is one call."""

    tokens: Tensor
    """[sequence, query]: indices into the step's tokens."""
    keys: Tensor
    """[sequence, KV head, position]: vectors of a layer's pages."""
    visible: Tensor | None
    """None: causal, from the first position."""
    shared: Tensor | None
    """[1, KV head, position]: the vectors that come before `keys` in all of them."""


class PagedAttention:
    def __init__(self, shape: AttentionShape, layout: Layout) -> None:
        self._layout = layout
        self._scale = shape.softmax_scale
        self._window = shape.window
        self._mla = shape.mla
        self._gathered = [torch.empty(0), torch.empty(0)]

    def plan(self, positions: Tensor, page_table: Tensor, rows: Tensor, spans: list[Span]) -> Attend:
        """For decodes at those positions and in those rows, and then the spans."""
        of_decodes = list(self._decode_buckets(positions, page_table, rows))
        of_spans = []
        end = len(positions)
        for span in spans:
            own = torch.arange(span.start, span.end)[None]
            of_spans.append(
                self._bucket(own - span.start + end, own, torch.tensor([span.pages_of(self._layout.kind)]))
            )
            end += span.end - span.start

        def attend(queries: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            return self._attend(
                queries, kv, sinks, of_decodes + of_spans if len(queries) == end else of_decodes
            )

        return attend

    def _decode_buckets(self, positions: Tensor, page_table: Tensor, rows: Tensor) -> Iterator[_Bucket]:
        """Decodes within a factor of two in length share a call, which bounds the padding."""
        size = self._layout.page_size
        table = page_table.numpy()
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, (position, row) in enumerate(zip(positions.tolist(), rows.tolist(), strict=True)):
            octave = (position // 64).bit_length()
            landmark = table[row, (16 << octave) // size] if octave else -1  # Halfway to the shortest's end.
            groups[octave, landmark].append(index)

        others: dict[int, list[int]] = defaultdict(list)
        for (octave, _), indices in groups.items():
            if (len(indices) - 1) * (64 << octave) >= MIN_SAVED_KEYS and not self._window:
                own = torch.tensor(indices)[:, None]
                pages = page_table[rows[indices]]
                full = pages[:, : int(positions[own].min()) // size]
                num_shared = size * int((full == full[0]).all(0).cumprod(0).sum())
                if (len(indices) - 1) * num_shared >= MIN_SAVED_KEYS:
                    yield self._bucket(own, positions[own], pages, num_shared)
                    continue
            others[octave] += indices
        for octave, indices in others.items():
            for own in torch.tensor(indices)[:, None].split(max(1, MAX_KEYS // (64 << octave))):
                yield self._bucket(own, positions[own], page_table[rows[own[:, 0]]])

    def _bucket(self, tokens: Tensor, positions: Tensor, pages: Tensor, num_shared: int = 0) -> _Bucket:
        first = torch.full_like(positions[:, :1], num_shared)
        if self._window:
            first = (positions[:, :1] - self._window + 1).clamp(min=0)
        every = first + torch.arange(int((positions - first).max()) + 1)
        # Padding repeats a sequence's last key: what lies beyond it may be NaN, which no mask can cancel.
        keys = self._locate(torch.minimum(every, positions[:, -1:]), pages)
        visible = None
        if self._window or tokens.shape[1] == 1 or tokens.shape[1] < every.shape[1]:
            ahead = every[:, None, None] - positions[:, None, :, None]
            visible = (ahead <= 0) & (ahead > -self._window) if self._window else ahead <= 0
        shared = self._locate(torch.arange(num_shared)[None], pages[:1]) if num_shared else None
        return _Bucket(tokens, keys, visible, shared)

    def _locate(self, positions: Tensor, pages: Tensor) -> Tensor:
        size, heads, vectors = self._layout.page_size, self._layout.heads, self._layout.vectors
        page = pages.gather(1, positions // size).long()
        blocks = (page[:, None] * heads + torch.arange(heads)[:, None]) * vectors
        return blocks * size + positions[:, None] % size

    def _attend(self, q: Tensor, kv: Tensor, sinks: Tensor | None, buckets: list[_Bucket]) -> Tensor:
        out = q.new_empty(q.shape)
        for bucket in buckets:
            queries = q[bucket.tokens].transpose(1, 2)
            # A decode's heads that share keys go as one head's queries, so that the keys are read once.
            is_decode = queries.shape[2] == 1
            grouped = queries.reshape(*bucket.keys.shape[:2], -1, q.shape[2]) if is_decode else queries
            own_sinks = None if sinks is None else sinks.view(1, grouped.shape[1], -1, 1)
            if bucket.shared is None:
                k, v = self._gather(kv, bucket.keys, q.dtype)
                mixed = self._attend_at_once(grouped, k, v, own_sinks, bucket.visible)
            else:
                mixed = self._attend_in_parts(grouped.float(), kv, own_sinks, bucket).to(q.dtype)
            out[bucket.tokens] = mixed.reshape(queries.shape).transpose(1, 2)
        return out[..., : self._mla.kv_lora_rank] if self._mla else out

    def _attend_at_once(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, visible: Tensor | None
    ) -> Tensor:
        dim = q.shape[3]
        if sinks is not None:  # One more key, which meets the sink in one more dimension of the query.
            if visible is None:
                visible = torch.ones(k.shape[2], k.shape[2], dtype=torch.bool).tril()
            visible = functional.pad(visible, (0, 1), value=True)
            q = torch.cat([q, (sinks / self._scale).to(q.dtype).expand(*q.shape[:3], 1)], 3)
            k, v = (functional.pad(each, (0, 1, 0, 1)) for each in (k, v))
            k[:, :, -1, -1] = 1
        mixed = functional.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, scale=self._scale, enable_gqa=True
        )
        return mixed[..., :dim]

    def _attend_in_parts(self, q: Tensor, kv: Tensor, sinks: Tensor | None, bucket: _Bucket) -> Tensor:
        """Each sequence's own keys, and then the shared ones a block at a time, with a running softmax."""
        assert bucket.shared is not None
        q = q * self._scale
        k, v = self._gather(kv, bucket.keys, q.dtype)
        scores = q @ k.mT
        if bucket.visible is not None:
            scores.masked_fill_(~bucket.visible, -torch.inf)
        # From here on it is [KV head, query], so that a block of keys meets all queries in one product.
        top = scores.amax(-1, keepdim=True)
        weights = scores.sub_(top).exp_()
        together, top, total, mixed = (
            each.transpose(0, 1).flatten(1, 2)
            for each in (q, top, weights.sum(-1, keepdim=True), weights @ v)
        )
        for keys in bucket.shared.split(max(256, BLOCK_SCORES // top.numel()), 2):
            k, v = self._gather(kv, keys, q.dtype)
            scores = together @ k[0].mT
            new_top = top.maximum(scores.amax(-1, keepdim=True))
            weights, kept = scores.sub_(new_top).exp_(), (top - new_top).exp()
            total = kept * total + weights.sum(-1, keepdim=True)
            mixed = kept * mixed + weights @ v[0]
            top = new_top
        if sinks is not None:
            total += (sinks[0].repeat(1, len(q), 1) - top).exp()
        return (mixed / total).unflatten(1, (len(q), -1)).transpose(0, 1)

    def _gather(self, kv: Tensor, keys: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Keys and values, into buffers that are kept: faulting in fresh memory costs more than the copy."""
        vectors = kv.view(-1, kv.shape[-1])
        found = []
        for which, source in enumerate(
            [vectors] if self._mla else [vectors, vectors[self._layout.page_size :]]
        ):
            if len(self._gathered[which]) < keys.numel():
                self._gathered[which] = vectors.new_empty(2 * keys.numel(), vectors.shape[1])
            out = self._gathered[which][: keys.numel()]
            found.append(
                torch.index_select(source, 0, keys.flatten(), out=out).unflatten(0, keys.shape).to(dtype)
            )
        return found[0], found[-1]
