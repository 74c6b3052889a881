"""The kinds of attention. Each takes two calls, because a pass that is run for its KV ends between them."""

import torch
from torch import Tensor

from kv_messenger import KvKind
from kvbaton.kernels.interface import Activations
from kvbaton.kernels.kv_interface import Heads
from kvbaton.kernels.shapes import MLA_NORM_EPS
from kvbaton.models.config import ModelConfig
from kvbaton.models.linear import column_parallel, row_parallel
from kvbaton.models.model import ForwardBatch
from kvbaton.models.weights import OUTPUTS, Weights


class Gqa:
    """Groups of query heads share a KV head. With more ranks than KV heads, neighbours hold the same one."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        prefix: str,
        layer: int,
        input_size: int,
        *,
        sinks: bool = False,
        norms_values: bool = False,
    ) -> None:
        shard = weights.shard
        self._kind, self._index = config.kv_place(layer)
        shape = config.attention[self._kind]
        kv_piece = shard.in_group(replicas=max(1, shard.tp // shape.num_kv_heads))
        outputs = {
            name: (size, shard.in_group() if name == "q_proj" else kv_piece)
            for name, size in config.qkv_sizes(layer).items()
        }
        self.qkv = column_parallel(weights, prefix, input_size, outputs, config.qkv_bias)
        has_kv = "k_proj" in outputs
        self._num_copied = 0
        """The projection's last outputs, if those keys are the values too."""
        if has_kv and "v_proj" not in outputs:
            self._num_copied = len(kv_piece.of(shape.num_kv_heads)) * shape.head_dim

        def norm(name: str) -> Tensor | None:
            return weights.gain(f"{prefix}.{name}.weight", shape.head_dim, config) if config.qk_norm else None

        storing = prefix if has_kv else f"model.layers.{config.layers_of(self._kind)[-1]}.self_attn"
        self.heads = Heads(
            query_norm=norm("q_norm"),
            key_norm=norm("k_norm") if has_kv else None,
            eps=config.norm_eps,
            norms_values=norms_values,
            has_gates=config.attention_gates,
            has_kv=has_kv,
            kv_scales=weights.kv_scales(storing),
        )
        self.sinks = None
        if sinks:
            self.sinks = weights.take(
                f"{prefix}.sinks", shape.num_heads, piece=shard.in_group(), dtype=torch.float32
            )
        q_size = shape.num_heads * shape.head_dim
        self.out = row_parallel(weights, f"{prefix}.o_proj", q_size, config.hidden_size, config.output_bias)

    @property
    def takes_fp8(self) -> bool:
        return self.qkv.takes_fp8

    def store(self, batch: ForwardBatch, x: Activations) -> list[Tensor]:
        """Writes the tokens' KV into its pages. Returns what `attend` needs of each token."""
        group = batch.groups[self._kind]
        qkv = self.qkv(batch, x)
        if self._num_copied:
            qkv = torch.cat([qkv, qkv[:, -self._num_copied :]], 1)
        queries = group.kernels.rope_store(
            qkv, self.heads, group.cos_sin, batch.inputs, group.kv[self._index]
        )
        if not self.heads.has_gates:
            return [queries]
        _, num_heads, dim = queries.shape
        return [queries, qkv[:, : 2 * num_heads * dim].unflatten(1, (num_heads, 2, dim))[:, :, 1]]

    def attend(self, batch: ForwardBatch, stored: list[Tensor]) -> Tensor:
        """What this rank's heads add to the output."""
        group = batch.groups[self._kind]
        kv = group.kv[self._index]
        mixed = group.attend(stored[0], kv, self.sinks)
        if self.heads.kv_scales is not None and kv.itemsize == 1:
            mixed.mul_(self.heads.kv_scales[1])
        if self.heads.has_gates:
            mixed = batch.kernels.sigmoid_gate(mixed, stored[1])
        return self.out(batch, mixed.flatten(1))


class Mla:
    """A head's key is K c and its value V c, where c is a token's latent, and only c is stored.

    Neither need be formed: q . (K c) = (K' q) . c, and a weighted sum of V c is V times that sum of c. RoPE
    would not commute with K, so positions come from a small rotary key beside c, which all heads share.
    Only long chunks expand c into keys and values, since each then serves many queries.
    """

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str, layer: int) -> None:
        assert config.mla
        _, self._index = config.kv_place(layer)
        mla = self.mla = config.mla
        num_heads = config.num_heads
        whole, own_heads = weights.shard.whole, weights.shard.in_group()
        q = (num_heads * (mla.qk_nope_head_dim + mla.qk_rope_head_dim), own_heads)
        outputs = {"q_a_proj": (mla.q_lora_rank, whole)} if mla.q_lora_rank else {"q_proj": q}
        outputs["kv_a_proj_with_mqa"] = (config.head_dim, whole)
        self.qkv = column_parallel(weights, prefix, config.hidden_size, outputs)
        if mla.q_lora_rank:
            self.q_norm = weights.take(f"{prefix}.q_a_layernorm.weight", mla.q_lora_rank)
            self.q_up = column_parallel(weights, prefix, mla.q_lora_rank, {"q_b_proj": q})
        self.kv_norm = weights.take(f"{prefix}.kv_a_layernorm.weight", mla.kv_lora_rank)
        dims = [mla.qk_nope_head_dim, mla.v_head_dim]
        up_size = num_heads * sum(dims)
        stored = weights.find(f"{prefix}.kv_b_proj.weight", up_size, mla.kv_lora_rank, own_heads, OUTPUTS)
        up = weights.read(stored).widened(weights.dtype).contiguous()
        self.k_up, self.v_up = up.unflatten(0, (-1, sum(dims))).split(dims, 1)
        self.out = row_parallel(weights, f"{prefix}.o_proj", num_heads * mla.v_head_dim, config.hidden_size)

    @property
    def takes_fp8(self) -> bool:
        return self.qkv.takes_fp8

    def store(self, batch: ForwardBatch, x: Activations) -> list[Tensor]:
        mla, group = self.mla, batch.groups[KvKind.FULL]
        kv = group.kv[self._index]
        q, latent = self.qkv(batch, x).tensor_split([-mla.kv_lora_rank - mla.qk_rope_head_dim], 1)
        if mla.q_lora_rank:
            norm = batch.kernels.rms_norm_fp8 if self.q_up.takes_fp8 else batch.kernels.rms_norm
            q = self.q_up(batch, norm(q, self.q_norm, MLA_NORM_EPS, None))
        q_nope, q_rope = q.unflatten(1, (len(self.k_up), -1)).tensor_split([mla.qk_nope_head_dim], 2)
        queries = group.kernels.mla_store(q_rope, latent, self.kv_norm, group.cos_sin, batch.inputs, kv)
        rank, first = mla.kv_lora_rank, self._num_absorbed(batch, queries)
        if first:
            _by_head(q_nope[:first], self.k_up, out=queries[:first, :, :rank])
        if first < len(queries):  # These keep their own query, just before its rotary part.
            queries[first:, :, rank - mla.qk_nope_head_dim : rank] = q_nope[first:]
        return [queries]

    def attend(self, batch: ForwardBatch, stored: list[Tensor]) -> Tensor:
        [queries], group = stored, batch.groups[KvKind.FULL]
        kv = group.kv[self._index]
        mla, first = self.mla, self._num_absorbed(batch, queries)
        values = queries.new_empty(*queries.shape[:2], mla.v_head_dim)
        if first:
            _by_head(group.attend(queries[:first], kv), self.v_up.mT, out=values[:first])
        if group.attend_expanded and first < len(queries):
            own = queries[first:, :, mla.kv_lora_rank - mla.qk_nope_head_dim :]
            group.attend_expanded(own, kv, self.k_up, self.v_up, values[first:])
        return self.out(batch, values.flatten(1))

    def _num_absorbed(self, batch: ForwardBatch, queries: Tensor) -> int:
        return batch.num_decodes if batch.groups[KvKind.FULL].attend_expanded else len(queries)


def _by_head(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    """[token, head, a] times [head, a, b] is [token, head, b]."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
