"""GPTQ in four bits, as AutoGPTQ and GPTQModel write it."""

from typing import TYPE_CHECKING

from kvbaton.models.quant.scheme import PER_CHANNEL, Json, Quantization, choice, read_group, unsupported

if TYPE_CHECKING:
    from kvbaton.models.quant.coded import Coded
    from kvbaton.models.quant.stored import StoredMatrix

_KEYS = """
    bits group_size sym desc_act static_groups checkpoint_format format is_marlin_format pack_dtype dynamic
    lm_head meta method damp_percent damp_auto_increment true_sequential act_group_aware dataset batch_size
    backend use_exllama use_cuda_fp16 exllama_config cache_block_outputs model_name_or_path model_seqlen
    model_file_base_name block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
"""
KEYS = frozenset(_KEYS.split())
SCALES: tuple[str, ...] = (".scales",)


def parse(raw: Json) -> Quantization:
    choice(raw, "bits", 4)
    choice(raw, "pack_dtype", "int32")
    choice(raw, "is_marlin_format", False)
    for key in ("rotation", "activation"):
        choice(raw, key, None)
    version = choice(
        raw, "checkpoint_format" if raw.get("checkpoint_format") else "format", "gptq", "gptq_v2"
    )
    block = read_group(raw)
    # With static groups, or only one, the inputs of a group are still neighbours.
    if raw.get("desc_act") and block != PER_CHANNEL and not raw.get("static_groups"):
        raise unsupported("act-order (desc_act)")
    for modules, changes in (raw.get("dynamic") or {}).items():
        if not modules.startswith("-:") and any(raw.get(key) != value for key, value in changes.items()):
            raise unsupported(f"other settings for some modules (dynamic: {modules!r})")
    has_zeros = not raw.get("sym", True)
    return Quantization("gptq", "int4", block, has_zeros, lowers_zeros=has_zeros and version == "gptq")


def read(matrix: "StoredMatrix", scheme: Quantization, scales: str) -> "Coded":
    codes, zeros = matrix.nibbles(".qweight", along="inputs", transposed=True), None
    if scheme.has_zeros:  # They were lowered a word at a time, so a zero of 0 borrowed from its neighbour.
        ones = 0x11111111 if scheme.lowers_zeros else 0
        zeros = matrix.nibbles(".qzeros", scheme.block, along="outputs", transposed=True, plus=ones)
    return matrix.coded(scheme, codes, matrix.table(scales, scheme.block, transposed=True), zeros)
