"""What the kernels need to know of a model's shape. It imports no torch, because configs are made of it."""

from dataclasses import dataclass

from kvbaton.core.errors import StartupError

FP8_BLOCK = 128
"""FP8 weights have a scale for each square of this size, and FP8 activations for this many of a token's."""
MXFP4_GROUP = 32
"""The inputs that share an exponent."""
PACKED_BLOCK = 64
"""On a GPU, a matrix in four bits has a multiple of this many inputs."""
MLA_NORM_EPS = 1e-6
"""DeepSeek's norms inside attention do not follow `rms_norm_eps`."""
EXPANSION_BYTES = 1 << 29
"""The most that a long chunk's keys and values take when they are made from latents or copied from pages."""


@dataclass(frozen=True)
class MoeConfig:
    """The layers whose MLP is a mixture of experts, and how a token chooses among them."""

    layers: tuple[int, ...]
    num_experts: int
    top_k: int
    expert_size: int
    renormalize: bool
    """Whether the chosen experts' weights are made to add up to one, before the scaling factor."""
    scaling_factor: float = 1.0
    num_groups: int = 1
    top_k_groups: int = 1
    shared_size: int = 0
    beside_mlp: bool = False
    """Whether those layers have their dense MLP too."""

    def __post_init__(self) -> None:
        group_size, rest = divmod(self.num_experts, self.num_groups)
        num_candidates = group_size * self.top_k_groups
        if rest or group_size < 2 or not self.top_k <= num_candidates <= self.num_experts:
            raise StartupError(
                f"config.json: a token cannot choose {self.top_k} of {self.num_experts} experts "
                f"from {self.top_k_groups} of {self.num_groups} groups"
            )


@dataclass(frozen=True)
class MlaConfig:
    """The sizes of multi-head latent attention. RoPE turns only the last part of a head's query and key."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_interleave: bool
    """Whether RoPE pairs neighbours, instead of the two halves."""

    def flops(self, start: int, end: int) -> tuple[int, int]:
        """Of one head's attention for a chunk: over the latents, and over keys and values made from them."""
        pairs = (end - start) * (start + end) // 2
        made = self.qk_nope_head_dim + self.v_head_dim
        absorbed = pairs * (2 * self.kv_lora_rank + self.qk_rope_head_dim)
        expanded = pairs * (made + self.qk_rope_head_dim) + start * self.kv_lora_rank * made
        return 2 * absorbed, 2 * expanded


@dataclass(frozen=True)
class AttentionShape:
    """Of the layers of one full or window group, over all ranks."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    softmax_scale: float
    window: int = 0
    """Unless zero, the positions that a token attends to, counting its own."""
    mla: MlaConfig | None = None


@dataclass(frozen=True)
class DeltaNetConfig:
    """The layers that are Gated DeltaNet, and its sizes. A group of value heads shares each key head."""

    layers: tuple[int, ...]
    num_key_heads: int
    group: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def conv_size(self) -> int:
        """A key head's query, key and values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def matrix_size(self) -> int:
        return self.group * self.key_dim * self.value_dim

    @property
    def state_size(self) -> int:
        """The numbers that a sequence keeps for each key head."""
        return self.matrix_size + (self.conv_width - 1) * self.conv_size

    def recent_shape(self, tp: int, max_drafts: int) -> tuple[int, int, int]:
        """Of a row's ring in one layer: room for the convolution's history, and two steps' tokens."""
        return self.conv_width + 1 + 2 * max_drafts, self.num_key_heads // tp, self.conv_size + 2 * self.group


@dataclass(frozen=True)
class Activation:
    """What an MLP makes of its two projections."""

    kind: str = "silu"
    """silu: silu(gate) up. gelu_tanh: gelu(gate) up.
    clamped: gate sigmoid(1.702 gate) (up + 1), with the gate at most `limit`, and `up` within it."""
    limit: float = 0.0


SILU = Activation()
