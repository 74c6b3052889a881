"""What all families share: an embedding, layers of attention and an MLP, and a head."""

from torch import Tensor
from torch.nn import functional

from kvbaton.kernels import columns
from kvbaton.kernels.interface import Activations, Kernels, Matrix
from kvbaton.models.blocks import Blocks
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.linear import column_parallel
from kvbaton.models.model import ForwardBatch
from kvbaton.models.registry import find_family
from kvbaton.models.weights import Weights, piece_slice

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class PerLayerEmbedding:
    """Gemma 4's: each layer's input mixes the token's own entry with a projection of its embedding."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self._config = config
        size = config.layers * config.per_layer_input_size
        self.table = weights.take("model.embed_tokens_per_layer.weight", config.vocab_size, size)
        outputs = {"per_layer_model_projection": (size, weights.shard.whole)}
        self.projection = column_parallel(weights, "model", config.hidden_size, outputs)
        self.norm = weights.take("model.per_layer_projection_norm.weight", config.per_layer_input_size)

    def __call__(self, batch: ForwardBatch, embedded: Tensor) -> list[Tensor]:
        size = self._config.per_layer_input_size
        projected = self.projection(batch, embedded).mul_(self._config.hidden_size**-0.5).view(-1, size)
        projected = batch.kernels.rms_norm(projected, self.norm, self._config.norm_eps)
        own = functional.embedding(batch.inputs[:, columns.TOKEN], self.table).view(-1, size)
        return list(
            projected.add_(own, alpha=size**0.5).mul_(0.5**0.5).view(len(embedded), -1, size).unbind(1)
        )


class Transformer:
    images: Tensor | None = None
    """[level, row, hidden]: an embedding that a token takes in place of its own, and then DeepStack's."""

    def __init__(self, config: ModelConfig, weights: Weights, collectives: Collectives) -> None:
        self.config = config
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
        self.norm = weights.gain("model.norm.weight", config.hidden_size, config)
        self.per_layer = PerLayerEmbedding(config, weights) if config.per_layer_input_size else None

    def embed(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """What the first layer's attention takes, and the residual stream."""
        residual = functional.embedding(batch.inputs[:, columns.TOKEN], self.embedding)
        if self.config.embedding_scale != 1:
            residual *= self.config.embedding_scale
        if self.per_layer:
            batch.per_layer_inputs[:] = self.per_layer(batch, residual)
        if (own := self._image_level(batch, 0)) is not None:
            residual = own.where(batch.inputs[:, columns.IMAGE, None] > 0, residual)
        return self._norm(batch, residual, self.layers[0].attention_norm), residual

    def forward(self, batch: ForwardBatch) -> Tensor | None:
        x: Activations
        batch = batch.with_grid_angles()
        x, residual = self.embed(batch)
        batch.tap(0, residual)
        num_storing = len(self.layers) - self.config.num_kv_shared_layers
        for num_done, layer in enumerate(self.layers, 1):
            stored = layer.attention.store(batch, x)
            if num_done == num_storing and not batch.wants_hidden:
                self._collectives.all_reduce(
                    stored[0][0].flatten()[:1]
                )  # To know that all ranks have stored KV.
                batch.layer_done()
                return None
            if num_done == num_storing and batch.num_hidden_tokens:
                stored = [each[: batch.num_hidden_tokens] for each in stored]
                residual = residual[: batch.num_hidden_tokens]
            y = self._collectives.all_reduce(layer.attention.attend(batch, stored))
            if num_done <= num_storing:
                batch.layer_done()
            y = layer.feed_forward(batch, self._collectives, y, residual)
            if (own := self._image_level(batch, num_done)) is not None:
                residual += own[: len(residual)]
            if num_done == len(self.layers):
                hidden = batch.kernels.rms_norm(y, self.norm, self.config.norm_eps, residual)
            else:
                x = self.layers[num_done].attention_input(batch.kernels, y, residual)
            batch.tap(num_done, residual)
        return hidden

    def logits(self, kernels: Kernels, hidden: Tensor, out: Tensor) -> None:
        tp = self._collectives.shard.tp
        if tp == 1:
            kernels.linear(hidden, Matrix(self.head), out=out)
        elif len(hidden):
            pieces = self._collectives.all_gather(kernels.linear(hidden, Matrix(self.head)))
            out.copy_(pieces.unflatten(0, (tp, -1)).transpose(0, 1).flatten(1)[:, : out.shape[1]])
        if cap := self.config.logit_cap:
            out.div_(cap).tanh_().mul_(cap)

    def _image_level(self, batch: ForwardBatch, level: int) -> Tensor | None:
        """Zero for the tokens of text."""
        if self.images is None or level >= len(self.images) or not batch.has_spans:
            return None
        return functional.embedding(batch.inputs[:, columns.IMAGE], self.images[level])

    def _norm(self, batch: ForwardBatch, x: Tensor, gain: Tensor) -> Tensor:
        return batch.kernels.rms_norm(x, gain, self.config.norm_eps)

    def _pad_head(self, head: Tensor) -> Tensor:
        """All ranks' pieces must be of one length, to be gathered."""
        missing = -(-self.config.vocab_size // self._collectives.shard.tp) - len(head)
        return functional.pad(head, (0, 0, 0, missing)) if missing else head
