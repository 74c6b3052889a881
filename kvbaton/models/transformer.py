"""What all families share: an embedding, layers that norm before attention and before the MLP, and a head."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from kvbaton.kernels import columns
from kvbaton.kernels.interface import Activations, Kernels, Matrix
from kvbaton.models import rope
from kvbaton.models.attention import Gqa, Mla
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.mlp import Mlp, Moe
from kvbaton.models.model import ForwardBatch
from kvbaton.models.registry import find_family
from kvbaton.models.weights import Weights, piece_slice

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Gqa | Mla
    mlp_norm: Tensor
    mlp: Mlp | Moe

    def attention_input(self, kernels: Kernels, x: Tensor, residual: Tensor, eps: float) -> Activations:
        norm = kernels.rms_norm_fp8 if self.attention.qkv.takes_fp8 else kernels.rms_norm
        return norm(x, self.attention_norm, eps, residual)

    def mlp_input(self, kernels: Kernels, x: Tensor, residual: Tensor, eps: float) -> Activations:
        fp8 = isinstance(self.mlp, Mlp) and self.mlp.gate_up.takes_fp8
        return (kernels.rms_norm_fp8 if fp8 else kernels.rms_norm)(x, self.mlp_norm, eps, residual)


class Blocks:
    """Loads the blocks of one layer. A family's file picks among them, and so needs no torch of its own."""

    def __init__(self, config: ModelConfig, weights: Weights, index: int, prefix: str | None = None) -> None:
        self._config = config
        self._weights = weights
        self._prefix = prefix or f"model.layers.{index}"
        self.is_sparse = config.is_sparse(index)

    def gqa(self, input_size: int | None = None) -> Gqa:
        input_size = input_size or self._config.hidden_size
        return Gqa(self._config, self._weights, f"{self._prefix}.self_attn", input_size)

    def mla(self) -> Mla:
        return Mla(self._config, self._weights, f"{self._prefix}.self_attn")

    def mlp(self) -> Mlp:
        return Mlp(self._config, self._weights, f"{self._prefix}.mlp", self._config.intermediate_size)

    def moe(self, score_bias: bool = False) -> Moe:
        return Moe(self._config, self._weights, f"{self._prefix}.mlp", score_bias)

    def norm(self, name: str) -> Tensor:
        return self._weights.take(f"{self._prefix}.{name}.weight", self._config.hidden_size)

    def pre_norm(self, attention: Gqa | Mla, mlp: Mlp | Moe) -> Layer:
        return Layer(self.norm("input_layernorm"), attention, self.norm("post_attention_layernorm"), mlp)


class Transformer:
    images: Tensor | None = None
    """Embeddings that a token can take in place of its own."""

    def __init__(self, config: ModelConfig, weights: Weights, collectives: Collectives) -> None:
        self._config = config
        self._collectives = collectives
        shape = (config.vocab_size, config.hidden_size)
        piece = weights.shard.in_group()
        # Tying fills in whichever of the two is not stored; where both are, both count.
        names = [EMBEDDING, HEAD]
        if config.tied_embeddings:
            names = [name for name in names if name in weights] or [EMBEDDING]
        # Whole on every rank, which saves each step a collective.
        self.embedding = weights.take(names[0], *shape)
        if len(names) == 2:
            self.head = self._pad_head(weights.take(HEAD, *shape, piece=piece))
        else:
            self.head = self._pad_head(self.embedding[piece_slice(piece, config.vocab_size)])
        family = find_family(config.family)
        self.layers = [family.load_layer(Blocks(config, weights, index)) for index in range(config.layers)]
        self.norm = weights.take("model.norm.weight", config.hidden_size)

    def embed(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """What the first layer's attention takes, and the residual stream."""
        residual = functional.embedding(batch.inputs[:, columns.TOKEN], self.embedding)
        if self.images is not None:
            shown = batch.inputs[:, columns.IMAGE]
            residual = functional.embedding(shown, self.images).where(shown[:, None] > 0, residual)
        return self._norm(batch, residual, self.layers[0].attention_norm), residual

    def forward(self, batch: ForwardBatch) -> Tensor | None:
        eps = self._config.norm_eps
        x: Activations
        x, residual = self.embed(batch)
        batch.tap(0, residual)
        for num_done, (layer, kv) in enumerate(zip(self.layers, batch.kv, strict=True), 1):
            is_last = num_done == len(self.layers)
            queries = layer.attention.store(batch, x, kv)
            if is_last and not batch.wants_hidden:
                self._collectives.all_reduce(queries[0, 0, :1])  # Only to know that all ranks have stored KV.
                batch.layer_done()
                return None
            if is_last and batch.num_hidden_tokens:
                queries, residual = queries[: batch.num_hidden_tokens], residual[: batch.num_hidden_tokens]
            y = self._collectives.all_reduce(layer.attention.attend(batch, queries, kv))
            batch.layer_done()
            y = layer.mlp(batch, self._collectives, layer.mlp_input(batch.kernels, y, residual, eps))
            if is_last:
                hidden = batch.kernels.rms_norm(y, self.norm, eps, residual)
            else:
                x = self.layers[num_done].attention_input(batch.kernels, y, residual, eps)
            batch.tap(num_done, residual)
        return hidden

    def logits(self, kernels: Kernels, hidden: Tensor, out: Tensor) -> None:
        tp = self._collectives.shard.tp
        if tp == 1:
            kernels.linear(hidden, Matrix(self.head), out=out)
        elif len(hidden):
            pieces = self._collectives.all_gather(kernels.linear(hidden, Matrix(self.head)))
            out.copy_(pieces.unflatten(0, (tp, -1)).transpose(0, 1).flatten(1)[:, : out.shape[1]])

    def cos_sin(self, num_positions: int) -> Tensor:
        return rope.cos_sin(self._config.rope, self._config.rotary_dim, num_positions)

    def _norm(self, batch: ForwardBatch, x: Tensor, gain: Tensor) -> Tensor:
        return batch.kernels.rms_norm(x, gain, self._config.norm_eps)

    def _pad_head(self, head: Tensor) -> Tensor:
        """All ranks' pieces must be of one length, to be gathered."""
        missing = -(-self._config.vocab_size // self._collectives.shard.tp) - len(head)
        return functional.pad(head, (0, 0, 0, missing)) if missing else head
