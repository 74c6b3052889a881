"""Llama, Qwen2 (biases on queries, keys and values) and Qwen3 (a norm on each query and key head)."""

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels import columns
from kvbaton.kernels.interface import HeadNorms
from kvbaton.models import rope
from kvbaton.models.config import ModelConfig
from kvbaton.models.model import Pass
from kvbaton.models.weights import Weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Linear:
    """Several projections of one input, as one matrix product."""

    def __init__(self, weights: Weights, prefix: str, inputs: int, bias: bool, **outputs: int) -> None:
        sizes = outputs.items()
        self.weight = torch.cat(
            [weights.take(f"{prefix}.{name}.weight", size, inputs) for name, size in sizes]
        )
        self.bias = (
            torch.cat([weights.take(f"{prefix}.{name}.bias", size) for name, size in sizes]) if bias else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        hidden, inner, dim = config.hidden_size, config.mlp_size, config.head_dim
        q, kv = config.heads * dim, config.kv_heads * dim
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        self.attention_norm = weights.take(f"{prefix}.input_layernorm.weight", hidden)
        self.qkv = Linear(weights, attention, hidden, config.qkv_bias, q_proj=q, k_proj=kv, v_proj=kv)
        self.head_norms = None
        if config.qk_norm:
            query, key = (weights.take(f"{attention}.{name}_norm.weight", dim) for name in "qk")
            self.head_norms = HeadNorms(query, key, config.norm_eps)
        self.output = Linear(weights, attention, q, config.output_bias, o_proj=hidden)
        self.mlp_norm = weights.take(f"{prefix}.post_attention_layernorm.weight", hidden)
        self.gate_up = Linear(weights, mlp, hidden, config.mlp_bias, gate_proj=inner, up_proj=inner)
        self.down = Linear(weights, mlp, inner, config.mlp_bias, down_proj=hidden)


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self._config = config
        shape = (config.vocab_size, config.hidden_size)
        # Tying fills in whichever of the two is not stored; where both are, both count.
        names = [EMBEDDING, HEAD]
        if config.tied_embeddings:
            names = [name for name in names if name in weights] or [EMBEDDING]
        tables = [weights.take(name, *shape) for name in names]
        self.embedding, self.head = tables[0], tables[-1]
        self.layers = [Layer(config, weights, f"model.layers.{index}") for index in range(config.layers)]
        self.norm = weights.take("model.norm.weight", config.hidden_size)

    def forward(self, step: Pass) -> Tensor | None:
        kernels, eps = step.kernels, self._config.norm_eps
        residual = functional.embedding(step.inputs[:, columns.TOKEN], self.embedding)
        x = kernels.rms_norm(residual, self.layers[0].attention_norm, eps)
        for layer, kv, following in zip(self.layers, step.kv, [*self.layers[1:], None], strict=True):
            queries = kernels.rope_store(layer.qkv(x), layer.head_norms, step.cos_sin, step.inputs, kv)
            if following is None and not step.wants_hidden:
                step.layer_done()
                return None
            x = layer.output(step.attend(queries, kv).flatten(1))
            step.layer_done()
            x = kernels.add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = layer.down(kernels.silu_mul(layer.gate_up(x)))
            x = kernels.add_rms_norm(x, residual, following.attention_norm if following else self.norm, eps)
        return x

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        torch.mm(hidden, self.head.T, out=out)

    def cos_sin(self, positions: int) -> Tensor:
        return rope.cos_sin(self._config.rope, self._config.head_dim, positions)
