"""DeepSeek-V3 and R1: MLA, a shared expert, and experts that biased sigmoids choose from the best groups."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.kernels.shapes import MlaConfig, MoeConfig
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_json import Json, read_count, read_transformer, require
from kvbaton.models.config_keys import words

if TYPE_CHECKING:
    from kvbaton.models.blocks import Blocks
    from kvbaton.models.layers import Layer

EXPERT_KEYS = words("""
    scoring_func topk_method moe_layer_freq first_k_dense_replace n_routed_experts num_local_experts
    num_experts_per_tok moe_intermediate_size norm_topk_prob routed_scaling_factor n_group topk_group
    n_shared_experts num_nextn_predict_layers num_mtp_layers
""")
KEYS = EXPERT_KEYS | words("""
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim rope_interleave
""")
ASSUMED: Json = {}


def parse(raw: Json) -> ModelConfig:
    require(raw, attention_bias=False)
    mla = MlaConfig(
        q_lora_rank=None if raw.get("q_lora_rank") is None else read_count(raw, "q_lora_rank"),
        kv_lora_rank=read_count(raw, "kv_lora_rank"),
        qk_nope_head_dim=read_count(raw, "qk_nope_head_dim"),
        qk_rope_head_dim=read_count(raw, "qk_rope_head_dim"),
        v_head_dim=read_count(raw, "v_head_dim"),
        rope_interleave=bool(raw.get("rope_interleave", True)),
    )
    stored_head = {"num_key_value_heads": 1, "head_dim": mla.kv_lora_rank + mla.qk_rope_head_dim}
    config = read_transformer(raw | stored_head, "deepseek_v3")
    return replace(config, mla=mla, moe=read_experts(raw, config.layers))


def read_experts(raw: Json, num_layers: int) -> MoeConfig:
    require(raw, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    expert_size = read_count(raw, "moe_intermediate_size")
    return MoeConfig(
        layers=tuple(range(read_count(raw, "first_k_dense_replace", least=0), num_layers)),
        num_experts=read_count(raw, "n_routed_experts", raw.get("num_local_experts")),
        top_k=read_count(raw, "num_experts_per_tok"),
        expert_size=expert_size,
        renormalize=bool(raw.get("norm_topk_prob", True)),
        scaling_factor=float(raw.get("routed_scaling_factor", 2.5)),
        num_groups=read_count(raw, "n_group"),
        top_k_groups=read_count(raw, "topk_group"),
        shared_size=expert_size * read_count(raw, "n_shared_experts", least=0),
    )


def load_layer(blocks: "Blocks") -> "Layer":
    return blocks.pre_norm(blocks.mla(), blocks.moe(score_bias=True) if blocks.is_sparse else blocks.mlp())
