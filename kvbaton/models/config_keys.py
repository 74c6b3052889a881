"""Finds the keys of `config.json` that kvbaton does not act on and that might change what a model computes.

A key passes if it is read, if it is known to say nothing of the arithmetic, or if it has the value that
kvbaton assumes. Every other one is named in a warning, so that no model is changed in silence.
"""

from collections.abc import Collection, Mapping
from typing import Any

from kvbaton.models.quant.registry import FORMATS, method_of
from kvbaton.models.registry import TextFamily

Json = dict[str, Any]


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


READ = words("""
    architectures model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim rms_norm_eps max_position_embeddings tie_word_embeddings dtype torch_dtype
    attention_bias hidden_act eos_token_id quantization_config rope_theta rope_scaling rope_parameters
    partial_rotary_factor use_sliding_window
""")
"""By every family."""
HARMLESS = (
    # Where the file came from, and settings of other programs.
    words("""
        transformers_version transformers.js_config auto_map name_or_path tokenizer_class is_llama_config
        unsloth_version unsloth_fixed pretraining_tp ep_size use_cache torchscript use_bfloat16 return_dict
        chunk_size_feed_forward output_attentions output_hidden_states output_router_logits
        language_model_only
    """)
    # Training.
    | words("""
        initializer_range attention_dropout router_aux_loss_coef aux_loss_alpha seq_aux neftune_noise_alpha
        gradient_checkpointing finetuning_task problem_type id2label label2id tf_legacy_loss
    """)
    # What transformers 4 wrote for generating, and for models of other kinds.
    | words("""
        bos_token_id pad_token_id sep_token_id do_sample temperature top_k top_p typical_p repetition_penalty
        max_length min_length num_beams num_beam_groups num_return_sequences diversity_penalty length_penalty
        early_stopping no_repeat_ngram_size encoder_no_repeat_ngram_size output_scores remove_invalid_values
        return_dict_in_generate is_decoder
    """)
)
ASSUMED = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
    "mlp_bias": False,
    "use_mrope": False,
    "use_resampler": False,
    "qk_layer_norms": False,
    "rope_interleaved": False,
}
ROPE_READ = {
    "default": words(""),
    "linear": words("factor"),
    "proportional": words("factor"),
    "llama3": words("factor low_freq_factor high_freq_factor"),
    "yarn": words("factor beta_fast beta_slow truncate mscale mscale_all_dim attention_factor attn_factor"),
}
ROPE_SHARED = words("""
    rope_type type rope_theta partial_rotary_factor original_max_position_embeddings mrope_section
    mrope_interleaved
""")
"""The last two count only for images."""
QUANTIZATION_SHARED = words("quant_method modules_to_not_convert")
"""Which projections are left out shows in the tensors themselves."""
GENERATION_HARMLESS = words("""
    eos_token_id bos_token_id pad_token_id decoder_start_token_id transformers_version use_cache
    cache_implementation chat_format output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate trust_remote_code max_length
""")
GENERATION_ASSUMED = {
    **dict.fromkeys(words("do_sample num_beams num_beam_groups num_return_sequences typical_p"), 1),
    **dict.fromkeys(words("length_penalty encoder_repetition_penalty"), 1),
}
"""Of `generation_config.json`. Any other key says nothing when it is zero, false or empty."""
EFFECTS = {
    "dual_chunk_attention_config": "attention is the plain kind, so long contexts come out worse",
    "quantization_config.scale_fmt": "the scales of activations are not rounded to powers of two",
}


def unread_keys(
    raw: Json, read: Collection[str], assumed: Mapping[str, object] = {}, prefix: str = ""
) -> list[str]:
    """Of one object of the file. A key that begins with an underscore is some program's private note."""
    assumed = {**ASSUMED, **assumed}
    return [
        prefix + key
        for key, value in raw.items()
        if not (
            value is None
            or key in read
            or key in HARMLESS
            or key.startswith("_")
            or value == assumed.get(key)
        )
    ]


def unread_transformer_keys(raw: Json, family: TextFamily, read: Collection[str] = ()) -> list[str]:
    """Of a language model that `family` has parsed."""
    full_attention = {"layer_types": ["full_attention"] * raw.get("num_hidden_layers", 0)}
    found = unread_keys(raw, {*READ, *family.KEYS, *read}, full_attention | family.ASSUMED)
    name = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    ropes = {name: raw.get(name) or {}}
    if "full_attention" in ropes[name]:
        ropes = {f"{name}.{layers}": rope or {} for layers, rope in ropes[name].items()}
    for name, rope in ropes.items():
        kind = rope.get("rope_type") or rope.get("type") or "default"
        found += unread_keys(
            rope, ROPE_SHARED | ROPE_READ[kind], {"factor": 1, "extrapolation_factor": 1}, f"{name}."
        )
    if quantization := raw.get("quantization_config"):
        known = QUANTIZATION_SHARED | FORMATS[method_of(quantization)].KEYS
        usual = {"scale_fmt": "float", "weight_per_tensor": False, "act_per_tensor": False}
        found += unread_keys(quantization, known, usual, "quantization_config.")
    return found


def unread_generation_keys(raw: Json, read: Collection[str]) -> list[str]:
    return [
        key
        for key, value in raw.items()
        if not (value is None or key in read or key in GENERATION_HARMLESS or key.startswith("_"))
        and (value != GENERATION_ASSUMED[key] if key in GENERATION_ASSUMED else value)
    ]


def describe(key: str) -> str:
    effect = EFFECTS.get(key, "if it changes what the model computes, answers will be wrong")
    return f"config.json has {key!r:.100}, which kvbaton does not act on: {effect}"
