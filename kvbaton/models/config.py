"""A model's shape, from its Hugging Face `config.json`, and the ways in which it can be split."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import xxhash

from kv_messenger import Layout
from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.models.config_json import FP8_BLOCK, read_count, read_family, read_rope, refuse_unsupported


@dataclass(frozen=True)
class Mixture:
    """The layers whose MLP is a mixture of experts, and how a token chooses among them."""

    layers: tuple[int, ...]
    experts: int
    chosen: int
    expert_size: int
    normalized: bool
    """Whether the chosen experts' weights are made to add up to one, before the gain."""
    gain: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    shared_size: int = 0


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention. A head's query and key are a plain and a rotary part."""

    query_rank: int | None
    rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved: bool
    """Whether RoPE pairs neighbours, instead of the two halves."""


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    """As stored in the pages: latent attention has one KV head, of its latent and its rotary key."""
    norm_eps: float
    rope: dict[str, Any]
    """As transformers' `rope_parameters`, always with `rope_type` and `rope_theta`."""
    max_positions: int
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    dtype: str
    fp8: bool
    mixture: Mixture | None
    latent: Latent | None

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "ModelConfig":
        family = read_family(raw)
        refuse_unsupported(raw, family)
        heads, hidden_size = read_count(raw, "num_attention_heads"), read_count(raw, "hidden_size")
        layers = read_count(raw, "num_hidden_layers")
        if latent := _latent(raw) if family == "deepseek_v3" else None:
            kv_heads, head_dim = 1, latent.rank + latent.rotary_dim
        else:
            kv_heads = read_count(raw, "num_key_value_heads", heads)
            head_dim = read_count(raw, "head_dim", 128 if family == "qwen3" else hidden_size // heads)
        if heads % kv_heads:
            raise StartupError(
                f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly"
            )
        positions = read_count(raw, "max_position_embeddings", 2048 if family == "llama" else 32768)
        rope = read_rope(raw, positions)
        if rope["rope_type"] == "yarn":
            positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
        attention_bias = family != "qwen2" and bool(raw.get("attention_bias"))
        return cls(
            family=family,
            vocab_size=read_count(raw, "vocab_size"),
            hidden_size=hidden_size,
            mlp_size=read_count(raw, "intermediate_size"),
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            rope=rope,
            max_positions=positions,
            tied_embeddings=bool(raw.get("tie_word_embeddings")),
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=attention_bias,
            mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
            qk_norm=family in ("qwen3", "qwen3_moe"),
            dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
            fp8=bool(raw.get("quantization_config")),
            mixture=_mixture(raw, family, layers),
            latent=latent,
        )

    @property
    def rotary_dim(self) -> int:
        return self.latent.rotary_dim if self.latent else self.head_dim

    @property
    def softmax_scale(self) -> float:
        if not self.latent:
            return self.head_dim**-0.5
        # YaRN's gain on the angles reaches only the rotary part of a head, so DeepSeek puts one here.
        factor = 1 if self.rope["rope_type"] == "default" else max(self.rope["factor"], 1)
        gain = 1 + 0.1 * self.rope.get("mscale_all_dim", 0) * math.log(factor)
        return gain**2 * (self.latent.plain_dim + self.latent.rotary_dim) ** -0.5

    def page_layout(self, shard: Shard, page_size: int, dtype: str) -> Layout:
        """A pool of one page. Refuses a way of splitting that this model does not allow."""
        self.check_split(shard)
        tp, vectors = shard.tp, 1 if self.latent else 2
        heads, replicas = max(1, self.kv_heads // tp), max(1, tp // self.kv_heads)
        return Layout(self.layers, 1, heads, page_size, self.head_dim, dtype, vectors, tp, shard.dp, replicas)

    def check_split(self, shard: Shard) -> None:
        tp, mixture, latent = shard.tp, self.mixture, self.latent
        if self.heads % tp or (self.kv_heads % tp and tp % self.kv_heads):
            raise StartupError(
                f"{self.heads} heads and {self.kv_heads} KV heads cannot be split over {tp} ranks; "
                "choose another tensor-parallel size"
            )
        if latent:
            for dim in (latent.plain_dim + latent.rotary_dim, latent.plain_dim + latent.value_dim):
                self._check_cut("an attention projection", self.heads * dim, tp)
            self._check_cut("an attention projection", self.heads * latent.value_dim, tp)
        else:
            for heads in (self.heads, self.kv_heads):
                self._check_cut("an attention projection", heads * self.head_dim, min(tp, heads))
        if not mixture or len(mixture.layers) < self.layers:
            self._check_cut("an MLP", self.mlp_size, tp)
        if not mixture:
            return
        self._check_cut("a shared expert", mixture.shared_size, tp)
        if not shard.expert_parallel:
            self._check_cut("an expert", mixture.expert_size, shard.world, "use --enable-expert-parallel")
        elif mixture.experts % shard.world:
            raise StartupError(
                f"{mixture.experts} experts cannot be dealt evenly to {shard.world} ranks; "
                "choose another number of ranks, or leave out --enable-expert-parallel"
            )

    def _check_cut(
        self, what: str, width: int, ranks: int, way_out: str = "choose another tensor-parallel size"
    ) -> None:
        if ranks > 1 and width % (ranks * (FP8_BLOCK if self.fp8 else 1)):
            pieces = f"whole FP8 blocks of {FP8_BLOCK}" if self.fp8 else "equal pieces"
            raise StartupError(
                f"{what} of width {width} does not split over {ranks} ranks in {pieces}; {way_out}"
            )

    def activation_bytes(self, shard: Shard) -> int:
        """A bound on what a rank holds at once in a forward pass, for each token of its group's step."""
        whole, split = 4 * self.hidden_size, 3 * self.mlp_size
        if latent := self.latent:
            whole += 2 * (latent.query_rank or 0) + self.head_dim
            split += self.heads * (2 * self.head_dim + latent.plain_dim + 2 * latent.value_dim)
        else:
            split += (4 * self.heads + 2 * self.kv_heads) * self.head_dim
        if mixture := self.mixture:
            # All groups' tokens are gathered, but the experts take one group's worth at a time.
            whole += 3 * shard.dp * self.hidden_size + 4 * mixture.experts
            whole += mixture.chosen * (self.hidden_size + 2 * mixture.expert_size)
        return 2 * (whole + split // shard.tp)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(asdict(self), sort_keys=True).encode())


def _latent(raw: dict[str, Any]) -> Latent:
    return Latent(
        query_rank=None if raw.get("q_lora_rank") is None else read_count(raw, "q_lora_rank"),
        rank=read_count(raw, "kv_lora_rank"),
        plain_dim=read_count(raw, "qk_nope_head_dim"),
        rotary_dim=read_count(raw, "qk_rope_head_dim"),
        value_dim=read_count(raw, "v_head_dim"),
        interleaved=bool(raw.get("rope_interleave", True)),
    )


def _mixture(raw: dict[str, Any], family: str, layers: int) -> Mixture | None:
    if family not in ("qwen3_moe", "deepseek_v3"):
        return None
    key = "num_experts" if family == "qwen3_moe" else "n_routed_experts"
    experts = read_count(raw, key, raw.get("num_local_experts"))
    chosen, size = read_count(raw, "num_experts_per_tok"), read_count(raw, "moe_intermediate_size")
    if family == "qwen3_moe":
        step, dense = read_count(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
        sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
        mixture = Mixture(sparse, experts, chosen, size, bool(raw.get("norm_topk_prob")))
    else:
        mixture = Mixture(
            tuple(range(read_count(raw, "first_k_dense_replace", least=0), layers)),
            experts,
            chosen,
            size,
            normalized=bool(raw.get("norm_topk_prob", True)),
            gain=float(raw.get("routed_scaling_factor", 2.5)),
            groups=read_count(raw, "n_group"),
            chosen_groups=read_count(raw, "topk_group"),
            shared_size=size * read_count(raw, "n_shared_experts", least=0),
        )
    groups, best = mixture.groups, mixture.chosen_groups
    if experts % groups or experts < 2 * groups or best > groups or chosen > experts // groups * best:
        raise StartupError(
            f"config.json: a token cannot choose {chosen} of {experts} experts from {best} of {groups} groups"
        )
    return mixture
