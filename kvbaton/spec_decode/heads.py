"""Draft heads: one layer that takes the target's hidden state at a position and the token at the next, and
predicts the token after that. For later drafts it takes its own hidden state instead."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.core.errors import StartupError
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Matrix
from kvbaton.models import deepseek_v3
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import read_count
from kvbaton.models.llama import GroupedAttention
from kvbaton.models.mlp import DenseMlp
from kvbaton.models.model import ForwardBatch
from kvbaton.models.transformer import Attention, Layer, Mlp, Transformer, pad_head
from kvbaton.models.weights import OUTPUTS, Weights


class NextTokenHead(Transformer):
    """DeepSeek's multi-token prediction: the layer after the last, with the target's embedding and head."""

    reads: tuple[int, ...] = ()
    """The layers of the target whose input it needs. With none, it needs the target's final state."""
    vocabulary: Tensor | None = None

    def __init__(
        self, config: ModelConfig, weights: Weights, collectives: Collectives, target: Transformer
    ) -> None:
        index, hidden = len(target.layers), config.hidden_size
        prefix = f"model.layers.{index}"
        self._config, self._collectives = config, collectives
        self.embedding, self.head = target.embedding, target.head
        self.token_norm = weights.take(f"{prefix}.enorm.weight", hidden)
        self.state_norm = weights.take(f"{prefix}.hnorm.weight", hidden)
        self.mix = weights.matrix(
            f"{prefix}.eh_proj.weight", hidden, 2 * hidden, weights.shard.whole, OUTPUTS
        )
        self.layers = [Layer(deepseek_v3.layer, config, weights, index, prefix)]
        self.norm = weights.take(f"{prefix}.shared_head.norm.weight", hidden)

    @staticmethod
    def shape(raw: dict[str, Any], target: ModelConfig) -> ModelConfig:
        if not (target.family == "deepseek_v3" and target.mixture and raw.get("num_nextn_predict_layers")):
            raise StartupError(
                "mtp needs a DeepSeek-V3 checkpoint with num_nextn_predict_layers of 1 or more"
            )
        return replace(target, layers=1, mixture=replace(target.mixture, layers=(target.layers,)))

    def first_states(self, target: ForwardBatch, hidden: Tensor | None) -> Tensor:
        assert hidden is not None
        return hidden

    def next_states(self, step: ForwardBatch, hidden: Tensor) -> Tensor:
        return hidden

    def enter(self, step: ForwardBatch) -> tuple[Tensor, Tensor]:
        assert step.states is not None
        norm, eps = step.kernels.rms_norm, self._config.norm_eps
        tokens = functional.embedding(step.inputs[:, columns.NEXT_TOKEN], self.embedding)
        both = torch.cat([norm(tokens, self.token_norm, eps), norm(step.states, self.state_norm, eps)], 1)
        residual = step.kernels.linear(both, self.mix)
        return norm(residual, self.layers[0].attention_norm, eps), residual


class EagleHead(Transformer):
    """EAGLE-3: attention over token and state side by side, and often a vocabulary of common tokens only."""

    def __init__(
        self,
        raw: dict[str, Any],
        config: ModelConfig,
        weights: Weights,
        collectives: Collectives,
        target: Transformer,
    ) -> None:
        hidden, depth, piece = config.hidden_size, len(target.layers), weights.shard.in_group()
        self._config, self._collectives = config, collectives
        self.reads, raw = _layers_read(raw, depth), raw | (raw.get("eagle_config") or {})
        vocab_size, width = target.embedding.shape
        own = "embed_tokens.weight" in weights
        self.embedding = weights.take("embed_tokens.weight", vocab_size, hidden) if own else target.embedding
        if self.embedding.shape[1] != hidden:
            raise StartupError(f"the draft has a hidden size of {hidden}, and the target {width}")
        self.mix = Matrix(weights.take("fc.weight", hidden, len(self.reads) * width))
        self.part_norms = [
            weights.take(f"fc_norm.{index}.weight", width)
            for index in range(len(self.reads))
            if raw.get("fc_norm")
        ]
        self.whole_norm = (
            weights.take("input_norm.weight", len(self.reads) * width) if raw.get("norm_before_fc") else None
        )
        prefix = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"
        self.layers = [Layer(_eagle_layer, config, weights, 0, prefix)]
        self.state_norm = weights.take(f"{prefix}.hidden_norm.weight", hidden)
        self.norm = weights.take("norm.weight", hidden)
        self._normed_residual = bool(raw.get("norm_before_residual"))
        self._normed_output = bool(raw.get("norm_output"))
        count = config.vocab_size
        self.head = pad_head(weights.take("lm_head.weight", count, hidden, piece=piece), count, piece)
        self.vocabulary: Tensor | None = None
        """The target's id for each of its own."""
        if count != vocab_size:
            shifts = weights.take("d2t", count, dtype=torch.int64)
            ids = self.vocabulary = shifts + torch.arange(count, device=shifts.device)
            if not 0 <= int(ids.min()) <= int(ids.max()) < vocab_size:
                raise StartupError("the draft's d2t names tokens that the target does not have")

    @staticmethod
    def shape(raw: dict[str, Any], target: ModelConfig) -> ModelConfig:
        layer = raw.get("transformer_layer_config") or raw
        vocab_size = read_count(raw, "draft_vocab_size", target.vocab_size)
        # Only in the layout of `speculators` is the type the layer's. Elsewhere it may be the target's.
        family = "qwen3" if layer is not raw and layer.get("model_type") == "qwen3" else "llama"
        own = {"architectures": [family], "vocab_size": vocab_size}
        config = ModelConfig.parse(layer | own)
        if config.layers != 1:
            raise StartupError(f"an eagle3 draft has one layer, not {config.layers}")
        return config

    def first_states(self, target: ForwardBatch, hidden: Tensor | None) -> Tensor:
        norm, eps = target.kernels.rms_norm, self._config.norm_eps
        parts = [target.tapped[each] for each in self.reads]
        if self.part_norms:
            parts = [norm(part, gain, eps) for part, gain in zip(parts, self.part_norms, strict=True)]
        x = torch.cat(parts, 1)
        return target.kernels.linear(
            x if self.whole_norm is None else norm(x, self.whole_norm, eps), self.mix
        )

    def next_states(self, step: ForwardBatch, hidden: Tensor) -> Tensor:
        return hidden if self._normed_output else step.tapped[1]

    def enter(self, step: ForwardBatch) -> tuple[Tensor, Tensor]:
        assert step.states is not None
        norm, eps = step.kernels.rms_norm, self._config.norm_eps
        tokens = functional.embedding(step.inputs[:, columns.NEXT_TOKEN], self.embedding)
        states = norm(step.states, self.state_norm, eps)
        x = torch.cat([norm(tokens, self.layers[0].attention_norm, eps), states], 1)
        return x, states if self._normed_residual else step.states.clone()


def _layers_read(raw: dict[str, Any], depth: int) -> tuple[int, ...]:
    """The layers whose input an EAGLE-3 head takes."""
    key = "eagle_aux_hidden_state_layer_ids"
    nested = sorted((raw.get("eagle_config") or {}).get(key) or ())
    # Some trainers name the layers whose output they take. As in SGLang, a first id of 1 gives them away.
    named = [each + (nested[0] == 1) for each in nested] or raw.get(key)
    layers = tuple(sorted(named or (2, depth // 2, depth - 3)))
    if not 0 <= layers[0] <= layers[-1] < depth:
        raise StartupError(f"the draft reads the input of layers {layers}, but the target has {depth}")
    return layers


def _eagle_layer(config: ModelConfig, weights: Weights, prefix: str, index: int) -> tuple[Attention, Mlp]:
    attention = GroupedAttention(config, weights, f"{prefix}.self_attn", inputs=2 * config.hidden_size)
    return attention, DenseMlp(config, weights, f"{prefix}.mlp")
