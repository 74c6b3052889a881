"""Llama, Qwen2 (biases on queries, keys and values) and Qwen3 (a norm on each query and key head)."""

from torch import Tensor

from kvbaton.kernels.interface import HeadNorms
from kvbaton.models.config import ModelConfig
from kvbaton.models.linear import Linear
from kvbaton.models.mlp import DenseMlp
from kvbaton.models.model import ForwardBatch
from kvbaton.models.transformer import Attention, Mlp
from kvbaton.models.weights import Weights


class GroupedAttention:
    """Groups of query heads share a KV head. With more ranks than KV heads, neighbours hold the same one."""

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str, inputs: int = 0) -> None:
        shard, hidden, dim = weights.shard, config.hidden_size, config.head_dim
        q = (config.heads * dim, shard.in_group())
        kv = (config.kv_heads * dim, shard.in_group(replicas=max(1, shard.tp // config.kv_heads)))
        self.qkv = Linear.by_outputs(
            weights, prefix, inputs or hidden, config.qkv_bias, q_proj=q, k_proj=kv, v_proj=kv
        )
        self.head_norms = None
        if config.qk_norm:
            query, key = (weights.take(f"{prefix}.{name}_norm.weight", dim) for name in "qk")
            self.head_norms = HeadNorms(query, key, config.norm_eps)
        self.output = Linear.by_inputs(
            weights, f"{prefix}.o_proj", config.heads * dim, hidden, config.output_bias
        )

    def store(self, step: ForwardBatch, x: Tensor, kv: Tensor) -> Tensor:
        qkv = self.qkv(step, x)
        return step.kernels.rope_store(qkv, self.head_norms, step.cos_sin, step.inputs, kv)

    def attend(self, step: ForwardBatch, queries: Tensor, kv: Tensor) -> Tensor:
        return self.output(step, step.attend(queries, kv).flatten(1))


def layer(config: ModelConfig, weights: Weights, prefix: str, index: int) -> tuple[Attention, Mlp]:
    return GroupedAttention(config, weights, f"{prefix}.self_attn"), DenseMlp(
        config, weights, f"{prefix}.mlp"
    )
