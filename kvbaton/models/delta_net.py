"""Gated DeltaNet: a layer that keeps a fixed state in place of keys and values. Ranks split its key heads."""

import torch
from torch import Tensor

from kvbaton.core.shard import Piece, Section
from kvbaton.kernels.interface import Activations
from kvbaton.kernels.kv_interface import DeltaInputs, DeltaWeights
from kvbaton.models.config import ModelConfig
from kvbaton.models.linear import fused_projections, row_parallel
from kvbaton.models.model import ForwardBatch
from kvbaton.models.weights import Weights


class DeltaNet:
    takes_fp8 = False
    """Checkpoints keep the small projection in 16 bits."""

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str, layer: int, by_head: bool) -> None:
        """`by_head`: the projections are stored fused, with each key head's parts side by side."""
        net = config.delta_net
        assert net
        _, self._index = config.kv_place(layer)
        piece = weights.shard.in_group()
        self._by_head = by_head
        self._num_heads = len(piece.of(net.num_key_heads))
        values = net.group * net.value_dim
        self._widths = [net.key_dim, net.key_dim, values, values]
        self._group = net.group
        conv_size, value_size = net.num_key_heads * net.conv_size, net.num_key_heads * values
        num_value_heads = net.num_key_heads * net.group
        qkv = Section.of_each(piece, self._widths[:3])
        large: list[tuple[str, int, Piece]] = [("in_proj_qkvz", conv_size + value_size, piece)]
        small: list[tuple[str, int, Piece]] = [("in_proj_ba", 2 * num_value_heads, piece)]
        if not by_head:
            large = [*(("in_proj_qkv", conv_size, each) for each in qkv), ("in_proj_z", value_size, piece)]
            small = [("in_proj_b", num_value_heads, piece), ("in_proj_a", num_value_heads, piece)]
        self.qkvz = fused_projections(weights, prefix, config.hidden_size, large)
        self.ba = fused_projections(weights, prefix, config.hidden_size, small)
        taps = [
            weights.take(f"{prefix}.conv1d.weight", conv_size, 1, net.conv_width, piece=each) for each in qkv
        ]
        conv = torch.cat([each.view(self._num_heads, -1, net.conv_width) for each in taps], 1)
        self.weights = DeltaWeights(
            conv=conv.mT.contiguous(),
            log_rate=weights.take(f"{prefix}.A_log", num_value_heads, piece=piece, dtype=torch.float32),
            dt_bias=weights.take(f"{prefix}.dt_bias", num_value_heads, piece=piece, dtype=torch.float32),
            norm=weights.take(f"{prefix}.norm.weight", net.value_dim),
            eps=config.norm_eps,
        )
        self.out = row_parallel(weights, f"{prefix}.out_proj", value_size, config.hidden_size)

    def store(self, batch: ForwardBatch, x: Activations) -> list[Tensor]:
        """Advances the state, which gives the heads' outputs too."""
        group = batch.state
        assert group
        parts = self._split(self.qkvz(batch, x), self._widths) + self._split(
            self.ba(batch, x), [self._group] * 2
        )
        return [
            group.recur(
                DeltaInputs(*parts), self.weights, group.pages[self._index], group.recent[self._index]
            )
        ]

    def attend(self, batch: ForwardBatch, stored: list[Tensor]) -> Tensor:
        return self.out(batch, stored[0])

    def _split(self, projected: Tensor, widths: list[int]) -> list[Tensor]:
        """Each as [token, key head, width]."""
        if self._by_head:
            return list(projected.unflatten(1, (self._num_heads, -1)).split(widths, 2))
        parts = projected.split([self._num_heads * width for width in widths], 1)
        return [part.unflatten(1, (self._num_heads, -1)) for part in parts]
