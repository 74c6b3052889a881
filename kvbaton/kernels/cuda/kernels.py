"""The GPU's kernels: Triton's, cuBLAS for large GEMMs, and FlashInfer for long chunks and latents."""

import torch
from torch import Tensor

from fabric_lib import LayerCounter
from kv_messenger import Layout
from kvbaton.core.config import NUM_BUFFERS
from kvbaton.core.errors import StartupError
from kvbaton.kernels.cuda import (
    compile,
    experts,
    low_rank,
    mla_rope,
    pointwise,
    rope,
    sampling,
    signals,
)
from kvbaton.kernels.cuda.chunk_attention import MLA_TILE, GroupedChunks, LatentChunks
from kvbaton.kernels.cuda.decode_attention import DecodeAttention
from kvbaton.kernels.cuda.linear import gated_linear, linear
from kvbaton.kernels.cuda.mla_decode import LatentDecodeAttention
from kvbaton.kernels.cuda.tiled_attention import TiledChunks
from kvbaton.kernels.interface import Attend, Rows, Span
from kvbaton.models.config import ModelConfig

HEAD_DIMS = (64, 128, 256)


class CudaKernels:
    rms_norm = staticmethod(pointwise.rms_norm)
    add_rms_norm = staticmethod(pointwise.add_rms_norm)
    silu_mul = staticmethod(pointwise.silu_mul)
    gated_linear = staticmethod(gated_linear)
    linear = staticmethod(linear)
    add_low_rank = staticmethod(low_rank.add_low_rank)
    mix_experts = staticmethod(experts.mix_experts)
    rope_store = staticmethod(rope.rope_store)
    draw = staticmethod(sampling.draw)
    accept = staticmethod(sampling.accept)

    def __init__(
        self, model: ModelConfig, layout: Layout, rows: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        _refuse_unsupported(model, layout, dtype, device)
        heads, self._latent = model.heads // layout.tp, model.latent
        self._value_dim = model.latent.rank if model.latent else layout.head_dim
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=device)
        self._chunks: list[GroupedChunks | LatentChunks]
        self._decode: DecodeAttention | LatentDecodeAttention
        if model.latent:
            shape = (layout, model.latent, model.softmax_scale, heads, dtype)
            self._chunks = [LatentChunks(*shape, workspace) for _ in range(NUM_BUFFERS)]
            compile.build(module := self._chunks[0].module)
            self._decode = LatentDecodeAttention(*shape, module.build_and_load(), rows, device)
        else:
            self._chunks = [GroupedChunks(layout, heads, dtype, workspace) for _ in range(NUM_BUFFERS)]
            compile.build(self._chunks[0].module)
            self._decode = DecodeAttention(layout, heads, rows, device)
        self._tiles, self._most_decodes = TiledChunks(heads, device), rows

    def latent_store(
        self, rotary: Tensor, latent: Tensor, norm: Tensor, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        assert self._latent
        return mla_rope.store(self._latent, rotary, latent, norm, cos_sin, inputs, kv)

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Attend:
        count, chunks = len(decodes), self._chunks[buffer]
        lines = count + sum(span.end - span.start for span in spans)
        if replayed:
            return self._begin_replay(lines, decodes, rows.table, spans)
        if count:
            self._decode.begin(decodes, rows.table)
        if spans:
            chunks.plan(spans)

        def attend(queries: Tensor, kv: Tensor) -> Tensor:
            out = queries.new_empty(*queries.shape[:2], self._value_dim)
            if count:
                self._decode.run(queries[:count], kv, rows.table, out)
            if spans and len(queries) == lines:
                chunks.run(queries[count:], kv, out[count:])
            return out

        return attend

    def can_replay(self, spans: list[Span]) -> bool:
        return not self._latent and self._tiles.takes(spans)

    def _begin_replay(self, lines: int, decodes: Tensor, table: Tensor, spans: list[Span]) -> Attend:
        decode = self._decode
        assert isinstance(decode, DecodeAttention)
        decode.begin(decodes, table)
        self._tiles.plan(len(decodes), spans)

        def attend(queries: Tensor, kv: Tensor) -> Tensor:
            out = torch.empty_like(queries)
            if len(table) > 1:  # A prefiller has only the row that pads.
                decode.run(queries[: self._most_decodes], kv, table, out, padded=True)
            if len(queries) == lines:
                self._tiles.run(queries, kv, out)
            return out

        return attend

    def bump(self, counter: LayerCounter) -> None:
        signals.bump(counter.address)


def _refuse_unsupported(model: ModelConfig, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
    latent, fp8_pages = model.latent, layout.dtype == "float8_e4m3fn"
    capability = torch.cuda.get_device_capability(device)
    for need, lacking in {
        f"a head size in {HEAD_DIMS}, not {layout.head_dim}": not latent and layout.head_dim not in HEAD_DIMS,
        "kv_lora_rank 512 and qk_rope_head_dim 64": latent and (latent.rank, latent.rotary_dim) != (512, 64),
        f"a number of latent heads on a rank that divides {MLA_TILE}": latent
        and MLA_TILE % (model.heads // layout.tp),
        "compute capability 8.9 or later for FP8": (model.fp8 or fp8_pages) and capability < (8, 9),
        "Hopper and --dtype bfloat16 for latents in FP8": latent
        and fp8_pages
        and (capability[0], dtype) != (9, torch.bfloat16),
    }.items():
        if lacking:
            raise StartupError(f"a GPU needs {need}; use --device cpu")
