"""Loads a layer's router, and a rank's part of its experts, in whichever way the checkpoint stores them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.core.shard import Grains, Piece, Shard
from kvbaton.kernels.interface import Experts, Matrix
from kvbaton.kernels.shapes import FP8_BLOCK, PACKED_BLOCK
from kvbaton.models.config import ModelConfig
from kvbaton.models.quant.stored import StoredMatrix
from kvbaton.models.weights import INPUTS, OUTPUTS, Weights


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """What a family's tensors are called within a layer, and which of them it has."""

    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """Of one expert, unless they are stacked in `gate_up_proj` and `down_proj`."""
    shared: str = "mlp.shared_experts"
    shared_gate: str = ""
    score_bias: bool = False
    """Whether scores are sigmoids, with a bias that counts only for the choice."""
    biases: bool = False
    """As in gpt-oss: the router and the experts have biases, and an expert's gate and up alternate."""


class Expert(NamedTuple):
    gate_up: list[StoredMatrix]
    """Only one, if their rows alternate."""
    down: StoredMatrix


def load_experts(config: ModelConfig, weights: Weights, prefix: str, names: ExpertNames) -> Experts:
    moe, hidden = config.moe, config.hidden_size
    assert moe
    held, piece = _own_part(config, weights.shard)
    experts, router = f"{prefix}.{names.experts}", f"{prefix}.{names.router}"

    def separate(root: str) -> Expert:
        gate, up, down = (f"{root}.{name}.weight" for name in names.projections)
        both = [weights.find(name, moe.expert_size, hidden, piece, OUTPUTS) for name in (gate, up)]
        return Expert(both, weights.find(down, hidden, moe.expert_size, piece, INPUTS))

    def in_float32(name: str) -> Tensor:
        """In 16 bits a bias would be coarser than the differences that it decides."""
        return weights.take(f"{router}.{name}", moe.num_experts, dtype=torch.float32)

    if names.biases or f"{experts}.gate_up_proj" in weights:
        stored = _find_stacked(config, weights, experts, alternating=names.biases)
    else:
        stored = [separate(f"{experts}.{expert}") for expert in held]
    rows = weights.take(f"{router}.weight", moe.num_experts, hidden)
    shared = separate(f"{prefix}.{names.shared}")
    matrices = (*shared.gate_up, shared.down, *stored[0].gate_up, stored[0].down)
    is_like = moe.shared_size == moe.expert_size and len(set(map(weights.is_quantized, matrices))) == 1
    has_shared = is_like and len(held) == moe.num_experts and weights.shard.dp == 1
    if has_shared:  # As one more expert, it needs no kernels of its own.
        stored.append(shared)
    if has_shared and names.shared_gate:
        gate = weights.take(f"{prefix}.{names.shared_gate}.weight", 1, hidden)
        rows = functional.pad(torch.cat([rows, gate]), (0, 0, 0, 7))  # cuBLAS is slow at odd sizes.
    gate_up, down = _read(weights, stored, has_biases=names.biases)
    gate_up_bias, down_bias = _read_biases(config, weights, experts) if names.biases else (None, None)
    return Experts(
        config=moe,
        router=rows,
        bias=in_float32("e_score_correction_bias") if names.score_bias else None,
        first=held.start,
        gate_up=gate_up,
        down=down,
        load=rows.new_zeros(len(held), dtype=torch.int64),
        activation=config.activation,
        logit_bias=in_float32("bias") if names.biases else None,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        has_shared=has_shared,
    )


def _own_part(config: ModelConfig, shard: Shard) -> tuple[range, Piece]:
    """This rank's experts, and its piece of each. Quantized pieces may be uneven, to suit the kernels."""
    assert config.moe
    if shard.expert_parallel:
        return shard.in_node.of(config.moe.num_experts), Piece(0, 1, first_copy=True)
    piece = shard.in_node
    grain = FP8_BLOCK if config.quantization and config.quantization.kind == "fp8" else PACKED_BLOCK
    if config.quantization and config.moe.expert_size >= grain * piece.count:
        piece = Grains(piece.index, piece.count, piece.first_copy, grain)
    return range(config.moe.num_experts), piece


def _find_stacked(config: ModelConfig, weights: Weights, prefix: str, alternating: bool) -> list[Expert]:
    assert config.moe
    num_experts, size, hidden = config.moe.num_experts, config.moe.expert_size, config.hidden_size
    held, piece = _own_part(config, weights.shard)
    gate_up = weights.find(f"{prefix}.gate_up_proj", 2 * size, hidden, piece, OUTPUTS)
    down = weights.find(f"{prefix}.down_proj", hidden, size, piece, INPUTS)
    telling = gate_up if hidden == size else down  # The two cannot both be square.
    transposed = alternating or weights.shape_of(telling.name) == (num_experts, *telling.shape[::-1])
    own = piece.of(size)
    halves = (
        [range(2 * own.start, 2 * own.stop)]
        if alternating
        else [own, range(size + own.start, size + own.stop)]
    )

    def of(matrix: StoredMatrix, expert: int) -> StoredMatrix:
        return replace(matrix, expert=expert, num_stacked=num_experts, transposed=transposed)

    parts = [replace(gate_up, part=(half, range(hidden))) for half in halves]
    return [Expert([of(each, expert) for each in parts], of(down, expert)) for expert in held]


def _read(weights: Weights, stored: list[Expert], has_biases: bool) -> tuple[Matrix, Matrix]:
    # FP8 kernels take whole blocks. Further inner units of zeros change nothing.
    pads = not has_biases and all(map(weights.is_quantized, (*stored[0].gate_up, stored[0].down)))

    def stack(matrices: list[StoredMatrix], inner_axis: int) -> Matrix:
        parts = [weights.read(each) for each in matrices]
        if has_biases and inner_axis == OUTPUTS:
            parts = [each.every_other_row(first) for each in parts for first in (0, 1)]
        if pads and all(each.kind == "fp8" for each in parts):
            parts = [each.padded(inner_axis) for each in parts]
        return weights.join(parts, len(stored))

    gate_up = stack([each for expert in stored for each in expert.gate_up], OUTPUTS)
    return gate_up, stack([expert.down for expert in stored], INPUTS)


def _read_biases(config: ModelConfig, weights: Weights, prefix: str) -> tuple[Tensor, Tensor | None]:
    assert config.moe
    held, piece = _own_part(config, weights.shard)
    num_experts, size, hidden = config.moe.num_experts, config.moe.expert_size, config.hidden_size

    def read(name: str, width: int, columns: range) -> Tensor:
        stored = weights.find(f"{prefix}.{name}_bias", num_experts, width, piece, INPUTS)
        return replace(stored, part=(held, columns)).plain().widened(weights.dtype)

    both = read("gate_up_proj", 2 * size, range(2 * piece.of(size).start, 2 * piece.of(size).stop))
    down = None if piece.index else read("down_proj", hidden, range(hidden))
    return torch.cat([both[:, ::2], both[:, 1::2]], 1), down
