"""What all families share: an embedding, layers that norm before attention and before the MLP, and a head."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from torch.nn import functional

from kvbaton.core.shard import Piece
from kvbaton.kernels import columns
from kvbaton.kernels.interface import Kernels, Matrix
from kvbaton.models import rope
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.model import ForwardBatch
from kvbaton.models.weights import Weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Attention(Protocol):
    def store(self, step: ForwardBatch, x: Tensor, kv: Tensor) -> Tensor:
        """Writes the tokens' KV into its pages, and returns their queries."""

    def attend(self, step: ForwardBatch, queries: Tensor, kv: Tensor) -> Tensor:
        """What this rank's heads add to the output."""


Mlp = Callable[[ForwardBatch, Collectives, Tensor], Tensor]
Family = Callable[[ModelConfig, Weights, str, int], tuple[Attention, Mlp]]
"""Loads a layer, given the prefix of its tensors' names and its index."""


class Layer:
    def __init__(
        self, family: Family, config: ModelConfig, weights: Weights, index: int, prefix: str
    ) -> None:
        self.attention_norm = weights.take(f"{prefix}.input_layernorm.weight", config.hidden_size)
        self.mlp_norm = weights.take(f"{prefix}.post_attention_layernorm.weight", config.hidden_size)
        self.attention, self.mlp = family(config, weights, prefix, index)


def pad_head(head: Tensor, vocab_size: int, piece: Piece) -> Tensor:
    """All ranks' pieces must be of one length, to be gathered."""
    missing = -(-vocab_size // piece.count) - len(head)
    return functional.pad(head, (0, 0, 0, missing)) if missing else head


class Transformer:
    images: Tensor | None = None
    """Embeddings that a line can take in place of its token's."""

    def __init__(
        self, family: Family, config: ModelConfig, weights: Weights, collectives: Collectives
    ) -> None:
        self._config, self._collectives = config, collectives
        shape, piece = (config.vocab_size, config.hidden_size), weights.shard.in_group()
        # Tying fills in whichever of the two is not stored; where both are, both count.
        names = [EMBEDDING, HEAD]
        if config.tied_embeddings:
            names = [name for name in names if name in weights] or [EMBEDDING]
        # Whole on every rank, which saves each step a collective.
        self.embedding = weights.take(names[0], *shape)
        held = piece.of(config.vocab_size)
        head = (
            weights.take(HEAD, *shape, piece=piece) if names[1:] else self.embedding[held.start : held.stop]
        )
        self.head = pad_head(head, config.vocab_size, piece)
        self.layers = [
            Layer(family, config, weights, index, f"model.layers.{index}") for index in range(config.layers)
        ]
        self.norm = weights.take("model.norm.weight", config.hidden_size)

    def enter(self, step: ForwardBatch) -> tuple[Tensor, Tensor]:
        """What the first layer's attention takes, and the residual stream."""
        residual = functional.embedding(step.inputs[:, columns.TOKEN], self.embedding)
        if self.images is not None:
            shown = step.inputs[:, columns.IMAGE]
            residual = functional.embedding(shown, self.images).where(shown[:, None] > 0, residual)
        return step.kernels.rms_norm(residual, self.layers[0].attention_norm, self._config.norm_eps), residual

    def forward(self, step: ForwardBatch) -> Tensor | None:
        kernels, collectives, eps = step.kernels, self._collectives, self._config.norm_eps
        x, residual = self.enter(step)
        step.tap(0, residual)
        for index, (layer, kv) in enumerate(zip(self.layers, step.kv, strict=True), 1):
            following = self.layers[index] if index < len(self.layers) else None
            queries = layer.attention.store(step, x, kv)
            if following is None and not step.wants_hidden:
                collectives.sum(x[0, :1])  # Only to know that the other ranks have stored theirs.
                step.layer_done()
                return None
            if following is None and step.num_hidden_tokens:
                queries, residual = queries[: step.num_hidden_tokens], residual[: step.num_hidden_tokens]
            x = collectives.sum(layer.attention.attend(step, queries, kv))
            step.layer_done()
            x = layer.mlp(step, collectives, kernels.add_rms_norm(x, residual, layer.mlp_norm, eps))
            x = kernels.add_rms_norm(x, residual, following.attention_norm if following else self.norm, eps)
            step.tap(index, residual)
        return x

    def logits(self, kernels: Kernels, hidden: Tensor, out: Tensor) -> None:
        ranks = self._collectives.shard.tp
        if ranks == 1:
            kernels.linear(hidden, Matrix(self.head), out=out)
        elif len(hidden):
            pieces = self._collectives.gather(kernels.linear(hidden, Matrix(self.head))).unflatten(
                0, (ranks, -1)
            )
            out.copy_(pieces.transpose(0, 1).flatten(1)[:, : out.shape[1]])

    def cos_sin(self, positions: int) -> Tensor:
        return rope.cos_sin(self._config.rope, self._config.rotary_dim, positions)
