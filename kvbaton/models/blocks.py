"""Loads the blocks of one layer. A family's file picks among them, and so needs no torch of its own."""

from dataclasses import replace

import torch
from torch import Tensor

from kv_messenger import KvKind
from kvbaton.models.attention import Gqa, Mla
from kvbaton.models.config import ModelConfig
from kvbaton.models.delta_net import DeltaNet
from kvbaton.models.experts import ExpertNames
from kvbaton.models.layers import ExpertsBeside, Layer, Mixer, PerLayerInput, SandwichLayer
from kvbaton.models.linear import column_parallel
from kvbaton.models.mlp import Mlp, Moe
from kvbaton.models.weights import Weights


class Blocks:
    def __init__(self, config: ModelConfig, weights: Weights, index: int, prefix: str | None = None) -> None:
        self._config = config
        self._weights = weights
        self._index = index
        self._prefix = prefix or f"model.layers.{index}"
        self.is_sparse = config.is_sparse(index)
        self.is_recurrent = config.kv_place(index)[0] is KvKind.STATE

    def gqa(self, input_size: int | None = None, **options: bool) -> Gqa:
        input_size = input_size or self._config.hidden_size
        return Gqa(
            self._config, self._weights, f"{self._prefix}.self_attn", self._index, input_size, **options
        )

    def mla(self) -> Mla:
        return Mla(self._config, self._weights, f"{self._prefix}.self_attn", self._index)

    def delta_net(self, *, by_head: bool) -> DeltaNet:
        return DeltaNet(self._config, self._weights, f"{self._prefix}.linear_attn", self._index, by_head)

    def mlp(self) -> Mlp:
        return Mlp(self._config, self._weights, f"{self._prefix}.mlp", self._config.mlp_size(self._index))

    def moe(self, **names: str | bool | tuple[str, str, str]) -> Moe:
        """See `ExpertNames`."""
        return Moe(self._config, self._weights, self._prefix, ExpertNames(**names))  # type: ignore[arg-type]

    def norm(self, name: str) -> Tensor:
        return self._weights.gain(f"{self._prefix}.{name}.weight", self._config.hidden_size, self._config)

    def pre_norm(self, attention: Mixer, mlp: Mlp | Moe) -> Layer:
        norms = self.norm("input_layernorm"), self.norm("post_attention_layernorm")
        return Layer(norms[0], attention, norms[1], mlp, self._config.norm_eps)

    def sandwich_norm(self, attention: Mixer, mlp: Mlp) -> SandwichLayer:
        return SandwichLayer(
            attention_norm=self.norm("input_layernorm"),
            attention=attention,
            attention_output_norm=self.norm("post_attention_layernorm"),
            mlp_norm=self.norm("pre_feedforward_layernorm"),
            mlp=mlp,
            mlp_output_norm=self.norm("post_feedforward_layernorm"),
            eps=self._config.norm_eps,
        )

    def with_experts_beside(self, layer: SandwichLayer) -> SandwichLayer:
        if not (moe := self._config.moe):
            return layer
        size, router = self._config.hidden_size, f"{self._prefix}.router"
        experts = ExpertsBeside(
            moe=self.moe(router="router.proj", experts="experts"),
            router_norm=self._weights.take(f"{router}.scale", size, dtype=torch.float32) * size**-0.5,
            gains=self._weights.take(f"{router}.per_expert_scale", moe.num_experts, dtype=torch.float32),
            input_norm=self.norm("pre_feedforward_layernorm_2"),
            output_norm=self.norm("post_feedforward_layernorm_2"),
            mlp_output_norm=self.norm("post_feedforward_layernorm_1"),
        )
        return replace(layer, experts=experts)

    def with_per_layer_input(self, layer: SandwichLayer) -> SandwichLayer:
        if not (size := self._config.per_layer_input_size):
            return layer
        weights, hidden, whole = self._weights, self._config.hidden_size, self._weights.shard.whole
        per_layer = PerLayerInput(
            index=self._index,
            gate=column_parallel(weights, self._prefix, hidden, {"per_layer_input_gate": (size, whole)}),
            out=column_parallel(weights, self._prefix, size, {"per_layer_projection": (hidden, whole)}),
            norm=self.norm("post_per_layer_input_norm"),
        )
        return replace(layer, per_layer=per_layer)

    def with_scale(self, layer: SandwichLayer) -> SandwichLayer:
        return replace(layer, scale=self._weights.take(f"{self._prefix}.layer_scalar", 1))
