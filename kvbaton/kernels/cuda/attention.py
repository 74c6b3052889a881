"""A full or window group on a GPU: Triton's kernels, and FlashInfer's for long chunks and latents."""

import torch
from torch import Tensor

from kv_messenger import Layout
from kvbaton.core.config import NUM_BUFFERS
from kvbaton.core.errors import StartupError
from kvbaton.kernels import columns
from kvbaton.kernels.cuda import compile, mla_expanded, mla_rope, rope
from kvbaton.kernels.cuda.chunk_attention import MLA_TILE, GqaChunks, MlaChunks, ReplayedMlaChunks
from kvbaton.kernels.cuda.decode_attention import GqaDecode
from kvbaton.kernels.cuda.gathered_attention import GatheredChunks
from kvbaton.kernels.cuda.mla_decode import MlaDecode
from kvbaton.kernels.cuda.sms import hopper_sms
from kvbaton.kernels.cuda.tiled_attention import TiledChunks, UnboundedTiledChunks
from kvbaton.kernels.kv_interface import Attend, AttendExpanded, Heads, Rows, Span, num_tokens
from kvbaton.kernels.shapes import AttentionShape

HEAD_DIMS = (64, 128, 256, 512)


class CudaAttention:
    def __init__(
        self,
        shape: AttentionShape,
        layout: Layout,
        max_decodes: int,
        dtype: torch.dtype,
        device: torch.device,
        max_drafts: int,
    ) -> None:
        _refuse_unsupported(shape, layout, dtype, device)
        self._mla = mla = shape.mla
        self._slot_column = columns.SLOT_MAPPING_OF[layout.kind]
        self._max_decodes = max_decodes
        self._value_dim = mla.kv_lora_rank if mla else layout.head_dim
        self._device = device
        self._expanded = None
        self._chunks: list[UnboundedTiledChunks] | list[GqaChunks | MlaChunks | GatheredChunks]
        self._decode: GqaDecode | MlaDecode
        self._replayed: TiledChunks | ReplayedMlaChunks
        if not mla:
            self._replayed = TiledChunks(shape, layout, device)
            self._decode = GqaDecode(shape, layout, max_decodes, device, max_drafts)
            # A window is too short for FlashAttention 3 to gain, and it has no heads beyond 256.
            if shape.window or layout.head_dim > 256:
                self._chunks = [UnboundedTiledChunks(shape, layout, device)] * NUM_BUFFERS
                return
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=device)
        num_sms = hopper_sms(device)
        kind = MlaChunks if mla else GatheredChunks if num_sms else GqaChunks
        chunks = self._chunks = [kind(shape, layout, dtype, workspace) for _ in range(NUM_BUFFERS)]
        module = chunks[0].module
        modules = {"attention": module}
        if mla and mla_expanded.suits(mla) and num_sms:
            num_heads = shape.num_heads // layout.tp
            self._expanded = mla_expanded.MlaExpanded(mla, num_heads, shape.softmax_scale, dtype, num_sms)
            modules["long attention"] = self._expanded.module
        elif isinstance(chunks[0], GatheredChunks) and chunks[0].wide_module.name != module.name:
            modules["long attention"] = chunks[0].wide_module
        compile.build(modules)
        if mla:
            self._decode = MlaDecode(shape, layout, module.build_and_load(), max_decodes, dtype, device)
            self._replayed = ReplayedMlaChunks(shape, layout, dtype, workspace)

    def rope_store(self, qkv: Tensor, heads: Heads, cos_sin: Tensor, inputs: Tensor, kv: Tensor) -> Tensor:
        return rope.rope_store(qkv, heads, cos_sin, inputs, kv, self._slot_column)

    def mla_store(
        self, q_rope: Tensor, latent: Tensor, norm: Tensor, cos_sin: Tensor, inputs: Tensor, kv: Tensor
    ) -> Tensor:
        assert self._mla
        return mla_rope.store(self._mla, q_rope, latent, norm, cos_sin, inputs, kv)

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Attend:
        num_decodes = len(decodes)
        total = num_decodes + num_tokens(spans)
        if replayed:
            return self._begin_replay(total, decodes, rows.table, spans)
        if num_decodes:
            self._decode.begin(decodes, rows.table)
        if spans:
            self._chunks[buffer].plan(spans)

        def attend(queries: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            out = queries.new_empty(*queries.shape[:2], self._value_dim)
            if num_decodes:
                self._decode.run(queries[:num_decodes], kv, rows.table, out, sinks)
            if spans and len(queries) == total:
                self._chunks[buffer].run(queries[num_decodes:], kv, out[num_decodes:], sinks)
            return out

        return attend

    def begin_expanded(self, spans: list[Span]) -> AttendExpanded | None:
        return (
            self._expanded.plan(spans, self._device)
            if self._expanded and self._expanded.pays(spans)
            else None
        )

    def can_replay(self, spans: list[Span]) -> bool:
        return self._replayed.takes(spans)

    def _begin_replay(self, total: int, decodes: Tensor, table: Tensor, spans: list[Span]) -> Attend:
        self._decode.begin(decodes, table, padded=True)
        self._replayed.plan(len(decodes), spans)

        def attend(queries: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            out = queries.new_empty(*queries.shape[:2], self._value_dim)
            if has_chunks := len(queries) == total:
                self._replayed.run(queries, kv, out, sinks)
            if len(table) > 1:  # The graph of a step with no decodes has only the row that pads.
                most = self._max_decodes
                self._decode.run(
                    queries[:most], kv, table, out[:most], sinks, padded=True, beside_chunks=has_chunks
                )
            return out

        return attend


def _refuse_unsupported(
    shape: AttentionShape, layout: Layout, dtype: torch.dtype, device: torch.device
) -> None:
    mla = shape.mla
    fp8_pages = layout.dtype == "float8_e4m3fn"
    capability = torch.cuda.get_device_capability(device)
    if not mla and layout.head_dim not in HEAD_DIMS:
        need = f"a head size in {HEAD_DIMS}, not {layout.head_dim}"
    elif mla and (mla.kv_lora_rank, mla.qk_rope_head_dim) != (512, 64):
        need = "kv_lora_rank 512 and qk_rope_head_dim 64"
    elif mla and MLA_TILE % (shape.num_heads // layout.tp):
        need = f"a number of MLA heads on a rank that divides {MLA_TILE}"
    elif fp8_pages and capability < (8, 9):
        need = "compute capability 8.9 or later for FP8"
    elif mla and fp8_pages and (capability[0] != 9 or dtype != torch.bfloat16):
        need = "Hopper and --dtype bfloat16 for MLA with FP8 pages"
    else:
        return
    raise StartupError(f"a GPU needs {need}; use --device cpu")
