"""Draft heads: one layer that takes the target's hidden state at a position and the token at the next, and
predicts the token after that. For later drafts it takes its own hidden state instead."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.core.errors import StartupError
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Matrix
from kvbaton.models.blocks import Blocks
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_count
from kvbaton.models.config_keys import words
from kvbaton.models.model import ForwardBatch
from kvbaton.models.registry import find_family
from kvbaton.models.transformer import HEAD, Transformer
from kvbaton.models.weights import OUTPUTS, Weights


class _MtpNames(NamedTuple):
    key: str
    default: int
    """These two count such layers in `config.json`."""
    root: str
    layer: str
    mix: str
    norms: tuple[str, str, str]
    """Of the token, of the target's state, and of the output."""


_DEEPSEEK = _MtpNames(
    "num_nextn_predict_layers", 0, "model.layers.{}", "", "eh_proj", ("enorm", "hnorm", "shared_head.norm")
)
_QWEN = _MtpNames(
    "mtp_num_hidden_layers",
    1,
    "mtp",
    ".layers.0",
    "fc",
    ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"),
)
MTP_NAMES = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe"), _DEEPSEEK),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN),
}


class NextTokenHead(Transformer):
    """Multi-token prediction: one more layer in the target's checkpoint, with its embedding and head."""

    reads: tuple[int, ...] = ()
    """The layers of the target whose input it needs. With none, it needs the target's final state."""
    vocabulary: Tensor | None = None

    def __init__(
        self, config: ModelConfig, weights: Weights, collectives: Collectives, target: Transformer
    ) -> None:
        self.config = config
        self._collectives = collectives
        self.embedding, self.head = target.embedding, target.head
        index, hidden = len(target.layers), config.hidden_size
        names = MTP_NAMES[config.family]
        root = names.root.format(index)
        self.token_norm, self.state_norm, self.norm = (
            weights.gain(f"{root}.{name}.weight", hidden, config) for name in names.norms
        )
        self.mix = weights.matrix(
            f"{root}.{names.mix}.weight", hidden, 2 * hidden, weights.shard.whole, OUTPUTS
        )
        self.layers = [
            find_family(config.family).load_layer(Blocks(config, weights, index, root + names.layer))
        ]

    @staticmethod
    def parse(raw: Json, target: ModelConfig) -> ModelConfig:
        if not (names := MTP_NAMES.get(target.family)):
            raise StartupError(
                f"mtp needs a checkpoint of one of {', '.join(MTP_NAMES)}, not of {target.family}"
            )
        if not raw.get(names.key, names.default):
            raise StartupError(f"mtp needs a checkpoint with {names.key} of 1 or more")
        moe = target.moe and replace(target.moe, layers=(target.layers,))
        return replace(target, layers=1, moe=moe, delta_net=None)

    def first_states(self, target: ForwardBatch, hidden: Tensor | None) -> Tensor:
        assert hidden is not None
        return hidden

    def next_states(self, batch: ForwardBatch, hidden: Tensor) -> Tensor:
        return hidden

    def embed(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        assert batch.states is not None
        tokens = functional.embedding(batch.inputs[:, columns.NEXT_TOKEN], self.embedding)
        tokens = self._norm(batch, tokens, self.token_norm)
        states = self._norm(batch, batch.states, self.state_norm)
        residual = batch.kernels.linear(torch.cat([tokens, states], 1), self.mix)
        return self._norm(batch, residual, self.layers[0].attention_norm), residual


class EagleHead(Transformer):
    """EAGLE-3: attention over token and state side by side, and often a vocabulary of common tokens only."""

    KEYS = words("""
        draft_vocab_size target_hidden_size eagle_config eagle_aux_hidden_state_layer_ids fc_norm
        norm_before_fc norm_before_residual norm_output transformer_layer_config speculators_config
        speculators_model_type speculators_version has_no_defaults_at_init max_window_layers sliding_window
    """)

    def __init__(
        self, raw: Json, config: ModelConfig, weights: Weights, collectives: Collectives, target: Transformer
    ) -> None:
        self.config = config
        self._collectives = collectives
        self.reads = _layers_read(raw, len(target.layers))
        raw = raw | (raw.get("eagle_config") or {})
        hidden = config.hidden_size
        vocab_size, width = target.embedding.shape
        own = "embed_tokens.weight" in weights
        self.embedding = weights.take("embed_tokens.weight", vocab_size, hidden) if own else target.embedding
        if self.embedding.shape[1] != hidden:
            raise StartupError(f"the draft has a hidden size of {hidden}, and the target {width}")
        state_size = len(self.reads) * width
        self.mix = Matrix(weights.take("fc.weight", hidden, state_size))
        num_part_norms = len(self.reads) if raw.get("fc_norm") else 0
        self.part_norms = [weights.take(f"fc_norm.{index}.weight", width) for index in range(num_part_norms)]
        self.whole_norm = weights.take("input_norm.weight", state_size) if raw.get("norm_before_fc") else None
        prefix = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"
        blocks = Blocks(config, weights, 0, prefix)
        self.layers = [blocks.pre_norm(blocks.gqa(input_size=2 * hidden), blocks.mlp())]
        self.state_norm = blocks.norm("hidden_norm")
        self.norm = weights.take("norm.weight", hidden)
        self._normed_residual = bool(raw.get("norm_before_residual"))
        self._normed_output = bool(raw.get("norm_output"))
        self.vocabulary: Tensor | None = None
        """The target's id for each of its own."""
        if HEAD not in weights and not weights.is_random:
            if hidden != width:
                raise StartupError(f"the draft has no {HEAD}, and a hidden size of {hidden}, not {width}")
            self.head = target.head
            return
        self.head = self._pad_head(
            weights.take(HEAD, config.vocab_size, hidden, piece=weights.shard.in_group())
        )
        if config.vocab_size != vocab_size:
            shifts = weights.take("d2t", config.vocab_size, dtype=torch.int64)
            ids = self.vocabulary = shifts + torch.arange(config.vocab_size, device=shifts.device)
            if not 0 <= int(ids.min()) <= int(ids.max()) < vocab_size:
                raise StartupError("the draft's d2t names tokens that the target does not have")

    @staticmethod
    def parse(raw: Json, target: ModelConfig) -> ModelConfig:
        layer = raw.get("transformer_layer_config") or raw
        vocab_size = read_count(raw, "draft_vocab_size", target.vocab_size)
        # Only in the layout of `speculators` is the type the layer's. Elsewhere it may be the target's.
        family = "qwen3" if layer is not raw and layer.get("model_type") == "qwen3" else "llama"
        config = ModelConfig.parse(layer | {"architectures": [family], "vocab_size": vocab_size})
        if config.layers != 1:
            raise StartupError(f"an eagle3 draft has one layer, not {config.layers}")
        return config

    def first_states(self, target: ForwardBatch, hidden: Tensor | None) -> Tensor:
        parts = [target.tapped[each] for each in self.reads]
        for index, weight in enumerate(self.part_norms):
            parts[index] = self._norm(target, parts[index], weight)
        x = torch.cat(parts, 1)
        if self.whole_norm is not None:
            x = self._norm(target, x, self.whole_norm)
        return target.kernels.linear(x, self.mix)

    def next_states(self, batch: ForwardBatch, hidden: Tensor) -> Tensor:
        return hidden if self._normed_output else batch.tapped[1]

    def embed(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        assert batch.states is not None
        tokens = functional.embedding(batch.inputs[:, columns.NEXT_TOKEN], self.embedding)
        states = self._norm(batch, batch.states, self.state_norm)
        x = torch.cat([self._norm(batch, tokens, self.layers[0].attention_norm), states], 1)
        return x, states if self._normed_residual else batch.states.clone()


def _layers_read(raw: Json, num_layers: int) -> tuple[int, ...]:
    """The layers whose input an EAGLE-3 head takes."""
    key = "eagle_aux_hidden_state_layer_ids"
    nested = sorted((raw.get("eagle_config") or {}).get(key) or ())
    # Some trainers name the layers whose output they take. As in SGLang, a first id of 1 gives them away.
    if nested and nested[0] == 1:
        nested = [each + 1 for each in nested]
    layers = tuple(sorted(nested or raw.get(key) or (2, num_layers // 2, num_layers - 3)))
    if not 0 <= layers[0] <= layers[-1] < num_layers:
        raise StartupError(f"the draft reads the input of layers {layers}, but the target has {num_layers}")
    return layers
