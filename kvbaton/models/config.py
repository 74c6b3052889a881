"""A model's shape, whatever its family, and the ways in which it can be split over ranks."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any

from kv_messenger import KvKind, Layout
from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.kernels.shapes import (
    FP8_BLOCK,
    SILU,
    Activation,
    AttentionShape,
    DeltaNetConfig,
    MlaConfig,
    MoeConfig,
)
from kvbaton.models.digest import config_digest
from kvbaton.models.quant.scheme import PER_BLOCK, Quantization
from kvbaton.models.registry import find_family


@dataclass(frozen=True)
class WindowConfig:
    """The layers that attend only within a window, and what may differ there from the others."""

    layers: tuple[int, ...]
    size: int
    num_kv_heads: int
    head_dim: int
    rope: dict[str, Any]


@dataclass(frozen=True)
class ModelConfig:
    """A new field needs a plain default that means what models did without it, to keep their digests."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    """As stored in the pages: MLA has one KV head, which holds the latent and the rotary key."""
    norm_eps: float
    rope: dict[str, Any]
    """As transformers' `rope_parameters`, always with `rope_type` and `rope_theta`."""
    max_positions: int
    tied_embeddings: bool
    dtype: str
    quantization: Quantization | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool = False
    qk_norm: bool = False
    moe: MoeConfig | None = None
    mla: MlaConfig | None = None
    window: WindowConfig | None = None
    delta_net: DeltaNetConfig | None = None
    activation: Activation = SILU
    attention_scale: float = 0.0
    """Zero for the usual one."""
    attention_gates: bool = False
    """Whether each head's output has a gate, which is projected with its query."""
    keys_are_values: bool = False
    """In the layers without a window, before their norms."""
    num_kv_shared_layers: int = 0
    """This many last layers store nothing, and read the KV of the last layer of their kind that does."""
    doubles_shared_mlps: bool = False
    per_layer_input_size: int = 0
    norm_offset: float = 0.0
    """What is added to the stored gains of norms."""
    embedding_scale: float = 1.0
    logit_cap: float = 0.0

    def __post_init__(self) -> None:
        for num_kv_heads in (self.num_kv_heads, (self.window or self).num_kv_heads):
            if self.num_heads % num_kv_heads:
                raise StartupError(
                    f"config.json: {self.num_heads} heads cannot share {num_kv_heads} KV heads evenly"
                )
        shared = range(self.layers - self.num_kv_shared_layers, self.layers)
        if any(not self.layers_of(self._kind_of(layer)) for layer in shared):
            raise StartupError("config.json: num_kv_shared_layers leaves a kind of layer with no KV to read")
        if len(self.layers_of(KvKind.STATE)) == self.layers:
            raise StartupError("config.json has no layer of attention, and kvbaton needs one")

    @staticmethod
    def parse(raw: dict[str, Any]) -> "ModelConfig":
        names = raw.get("architectures") or [raw.get("model_type")]
        return find_family(names[0]).parse(raw)

    @property
    def digest(self) -> str:
        return config_digest(self)

    @property
    def attention(self) -> dict[KvKind, AttentionShape]:
        """Of the full group, even if that has no layers, and of any window group."""
        full = AttentionShape(
            self.num_heads, self.num_kv_heads, self.head_dim, self.softmax_scale, mla=self.mla
        )
        if not (window := self.window):
            return {KvKind.FULL: full}
        own = replace(full, num_kv_heads=window.num_kv_heads, head_dim=window.head_dim, window=window.size)
        return {KvKind.FULL: full, KvKind.WINDOW: own}

    def rope_of(self, kind: KvKind) -> tuple[dict[str, Any], int]:
        """Its parameters, and how many of a head's dimensions it covers."""
        if self.mla:
            return self.rope, self.mla.qk_rope_head_dim
        own = self.window if self.window and kind is KvKind.WINDOW else self
        share = 1 if own.rope["rope_type"] == "proportional" else own.rope.get("partial_rotary_factor", 1)
        return own.rope, int(own.head_dim * share)

    @property
    def softmax_scale(self) -> float:
        if not self.mla:
            return self.attention_scale or self.head_dim**-0.5
        # YaRN's gain on the angles reaches only the rotary part of a head, so DeepSeek puts one here.
        factor = 1 if self.rope["rope_type"] == "default" else max(self.rope["factor"], 1)
        gain = 1 + 0.1 * self.rope.get("mscale_all_dim", 0) * math.log(factor)
        return gain**2 * (self.mla.qk_nope_head_dim + self.mla.qk_rope_head_dim) ** -0.5

    def is_sparse(self, layer: int) -> bool:
        return self.moe is not None and layer in self.moe.layers

    def has_mlp(self, layer: int) -> bool:
        return not self.is_sparse(layer) or bool(self.moe and self.moe.beside_mlp)

    def mlp_size(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.doubles_shared_mlps and not self._stores(layer) else 1)

    def qkv_sizes(self, layer: int) -> dict[str, int]:
        """The outputs of the projections that a layer of GQA has."""
        kind = self._kind_of(layer)
        shape = self.attention[kind]
        names = ["k_proj"] if self.keys_are_values and kind is KvKind.FULL else ["k_proj", "v_proj"]
        kv = dict.fromkeys(names if self._stores(layer) else (), shape.num_kv_heads * shape.head_dim)
        return {"q_proj": shape.num_heads * shape.head_dim * (2 if self.attention_gates else 1), **kv}

    def layers_of(self, kind: KvKind) -> tuple[int, ...]:
        """Those that store KV of that kind."""
        return tuple(
            each for each in range(self.layers) if self._stores(each) and self._kind_of(each) is kind
        )

    def kv_place(self, layer: int) -> tuple[KvKind, int]:
        """A layer's KV group, and the index of its KV there."""
        kind = self._kind_of(layer)
        return kind, bisect_right(self.layers_of(kind), layer) - 1

    def page_layouts(self, shard: Shard, page_size: int, dtype: str) -> list[Layout]:
        """For each KV group, a pool of one page. Refuses a split that this model does not allow."""
        self.check_split(shard)
        tp = shard.tp
        common = Layout(0, 1, 1, page_size, 1, dtype, tp=tp, dp=shard.dp)
        layouts = [
            replace(
                common,
                kind=kind,
                window=shape.window,
                heads=max(1, shape.num_kv_heads // tp),
                replicas=max(1, tp // shape.num_kv_heads),
                head_dim=shape.head_dim,
                vectors=1 if self.mla else 2,
            )
            for kind, shape in self.attention.items()
        ]
        if net := self.delta_net:
            heads = net.num_key_heads // tp
            layouts.append(
                replace(common, kind=KvKind.STATE, heads=heads, head_dim=net.state_size, dtype="float32")
            )
        orders = [self.layers_of(each.kind) for each in layouts]
        return [
            replace(each, layers=len(order), order=order) for each, order in zip(layouts, orders, strict=True)
        ]

    def check_split(self, shard: Shard) -> None:
        tp = shard.tp
        for shape in self.attention.values():
            if self.num_heads % tp or (shape.num_kv_heads % tp and tp % shape.num_kv_heads):
                raise StartupError(
                    f"{self.num_heads} heads and {shape.num_kv_heads} KV heads cannot be split over "
                    f"{tp} ranks; choose another tensor-parallel size"
                )
        if net := self.delta_net:
            if net.num_key_heads % tp:
                raise StartupError(
                    f"DeltaNet's {net.num_key_heads} key heads cannot be split over {tp} ranks; "
                    "choose another tensor-parallel size"
                )
            for dim in (net.key_dim, net.group * net.value_dim):
                self._check_cut("a DeltaNet projection", net.num_key_heads * dim, tp)
        if mla := self.mla:
            nope_dim = mla.qk_nope_head_dim
            for dim in (nope_dim + mla.qk_rope_head_dim, nope_dim + mla.v_head_dim, mla.v_head_dim):
                self._check_cut("an attention projection", self.num_heads * dim, tp)
        else:
            for shape in self.attention.values():
                for num_heads in (self.num_heads, shape.num_kv_heads):
                    self._check_cut("an attention projection", num_heads * shape.head_dim, min(tp, num_heads))
        if any(map(self.has_mlp, range(self.layers))):
            self._check_cut("an MLP", self.intermediate_size, tp)
        if not self.moe:
            return
        self._check_cut("a shared expert", self.moe.shared_size, tp)
        if not shard.expert_parallel:
            self._check_cut("an expert", self.moe.expert_size, shard.world, "use --enable-expert-parallel")
        elif self.moe.num_experts % shard.world:
            raise StartupError(
                f"{self.moe.num_experts} experts cannot be dealt evenly to {shard.world} ranks; "
                "choose another number of ranks, or leave out --enable-expert-parallel"
            )

    def _kind_of(self, layer: int) -> KvKind:
        if self.window and layer in self.window.layers:
            return KvKind.WINDOW
        return KvKind.STATE if self.delta_net and layer in self.delta_net.layers else KvKind.FULL

    def _stores(self, layer: int) -> bool:
        return not self.layers - self.num_kv_shared_layers <= layer < self.layers

    def _check_cut(
        self, what: str, width: int, ranks: int, way_out: str = "choose another tensor-parallel size"
    ) -> None:
        has_blocks = self.quantization and self.quantization.block == PER_BLOCK
        if ranks > 1 and width % (ranks * (FP8_BLOCK if has_blocks else 1)):
            pieces = f"whole FP8 blocks of {FP8_BLOCK}" if has_blocks else "equal pieces"
            raise StartupError(
                f"{what} of width {width} does not split over {ranks} ranks in {pieces}; {way_out}"
            )

    def activation_bytes(self, shard: Shard) -> int:
        """A bound on what a rank holds at once in a forward pass, for each token of its batch."""
        replicated = 4 * self.hidden_size + 3 * self.layers * self.per_layer_input_size
        sharded = 3 * self.mlp_size(self.layers - 1)
        if net := self.delta_net:  # The projections, and what the kernels pass to each other.
            sharded += net.num_key_heads * (3 * net.conv_size + 8 * net.group * net.value_dim)
        if mla := self.mla:
            replicated += 2 * (mla.q_lora_rank or 0) + self.head_dim
            sharded += self.num_heads * (2 * self.head_dim + mla.qk_nope_head_dim + 2 * mla.v_head_dim)
        else:
            sharded += (4 * self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        if moe := self.moe:
            # The tokens of all DP ranks may come here, but the experts take one batch's worth at a time.
            replicated += (3 * shard.dp + 1) * self.hidden_size + 4 * moe.num_experts
            replicated += (moe.top_k + bool(moe.shared_size)) * (self.hidden_size + 2 * moe.expert_size)
        return 2 * (replicated + sharded // shard.tp)
