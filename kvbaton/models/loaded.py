"""A model on its device, with its kernels and its KV groups."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from kv_messenger import KvKind, Layout
from kvbaton.core.sizes import Sizes
from kvbaton.kernels.choice import choose_attention, choose_kernels, choose_recurrence
from kvbaton.kernels.kv_interface import Rows, Span, num_tokens
from kvbaton.models import rope
from kvbaton.models.model import ForwardBatch, Model, PagedGroup, StateGroup

M = TypeVar("M", bound=Model)


class LoadedModel(Generic[M]):
    def __init__(
        self,
        model: M,
        pools: list[tuple[Layout, Tensor]],
        sizes: Sizes,
        dtype: torch.dtype,
        layer_done: Callable[[], None],
    ) -> None:
        """`pools` are the model's KV groups, in the order of `ModelConfig.page_layouts`."""
        config = model.config
        self.model = model
        self.pools = pools
        self.device = device = pools[0][1].device
        self.kernels = choose_kernels(device)
        self.layer_done = layer_done
        self.num_kv_layers = sum(layout.layers for layout, _ in pools)
        kinds = [*config.attention, *[KvKind.STATE] * bool(config.delta_net)]
        self._layers = {kind: list(pool) for kind, (_, pool) in zip(kinds, pools, strict=True)}
        self._attention = {
            kind: choose_attention(shape, layout, sizes.max_decode_tokens, dtype, device, sizes.max_drafts)
            for (kind, shape), (layout, _) in zip(config.attention.items(), pools, strict=False)
            if layout.layers
        }
        self._cos_sin = {
            kind: rope.cos_sin(*config.rope_of(kind), sizes.max_model_len).to(device)
            for kind in self._attention
        }
        self._grid_columns = None
        if (section := config.rope.get("mrope_section")) and not config.window:
            self._grid_columns = rope.grid_columns(section, config.rope_of(KvKind.FULL)[1]).to(device)
        self._recurrence = None
        if config.delta_net:
            self._recurrence = choose_recurrence(config.delta_net, sizes.max_decode_tokens, device)

    def can_replay(self, spans: list[Span]) -> bool:
        return all(each.can_replay(spans) for each in (*self._attention.values(), self._recurrence) if each)

    def begin(
        self,
        buffer: int,
        inputs: Tensor,
        rows: Rows,
        spans: list[Span],
        *,
        wants_hidden: bool,
        num_hidden_tokens: int = 0,
        dp_max_tokens: int = 0,
        dp_has_chunks: bool = False,
        taps: tuple[int, ...] = (),
        states: Tensor | None = None,
        replayed: bool = False,
        counts_layers: bool = False,
    ) -> ForwardBatch:
        """The tokens of `inputs` before those of the spans are decodes. `counts_layers`: a peer waits for
        this KV, so `layer_done` is called after each layer."""
        decodes = inputs[: len(inputs) - num_tokens(spans)]
        groups = {}
        for kind, kernels in self._attention.items():
            expanded = None if replayed else kernels.begin_expanded(spans)
            attend = kernels.begin(buffer, decodes, rows, [] if expanded else spans, replayed)
            groups[kind] = PagedGroup(kernels, self._layers[kind], self._cos_sin[kind], attend, expanded)
        state = None
        if self._recurrence:
            assert rows.recent is not None
            recur = self._recurrence.begin(buffer, decodes, rows, spans, replayed)
            state = StateGroup(recur, self._layers[KvKind.STATE], list(rows.recent))
        return ForwardBatch(
            kernels=self.kernels,
            inputs=inputs,
            groups=groups,
            state=state,
            num_decodes=len(decodes),
            layer_done=self.layer_done if counts_layers else lambda: None,
            wants_hidden=wants_hidden,
            dp_max_tokens=dp_max_tokens or len(inputs),
            dp_has_chunks=dp_has_chunks,
            taps=taps,
            states=states,
            num_hidden_tokens=num_hidden_tokens,
            grid_columns=self._grid_columns,
        )
