"""For `compile_for`: launches the kernels of each kind of KV group, as a node would."""

from unittest import mock

import torch

from kv_messenger import KvKind, Layout
from kvbaton.kernels import columns, cuda
from kvbaton.kernels.kv_interface import DeltaInputs, DeltaWeights, Heads, Rows, Span
from kvbaton.kernels.shapes import AttentionShape, DeltaNetConfig
from kvbaton.models.config import ModelConfig
from tests.support.big_models import DEEPSEEK_R1

CPU = torch.device("cpu")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def launch_delta_net():
    config = DeltaNetConfig((0,), 16, 2, 128, 128, 4)
    kernels = cuda.delta_net.CudaDeltaNet(config, 4, CPU)
    rates = empty(32, dtype=torch.float32)
    weights = DeltaWeights(empty(16, 4, config.conv_size), rates, rates, empty(128), 1e-6)
    inputs = DeltaInputs(*empty(100, 16, 768).split([128, 128, 256, 256], 2), *empty(100, 16, 4).split(2, 2))
    pages = empty(2, 16, config.state_size, dtype=torch.float32)
    for spans in ([], [Span(0, 96, [], state=0)]):
        recur = kernels.begin(0, integers(4, columns.INPUT_WIDTH), Rows(integers(5, 64), None, None), spans)
        recur(inputs, weights, pages, empty(5, *config.recent_shape(1, 0)))


def launch_attention(fp8):
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    table, inputs = integers(5, 64), integers(256, columns.INPUT_WIDTH)
    for dim, num_heads, window in ((64, 64, 128), (128, 32, 0), (128, 96, 0), (256, 32, 1024), (512, 64, 0)):
        kv, queries = empty(4, 8, 2, 16, dim, dtype=dtype), empty(256, num_heads, dim)
        sinks = empty(num_heads, dtype=torch.float32) if dim == 64 else None
        scales = empty(2, dtype=torch.float32)
        heads = Heads(empty(dim), empty(dim), 1e-6, norms_values=dim > 128, kv_scales=scales)
        cos_sin = empty(9, min(dim, 128), dtype=torch.float32)
        cuda.rope.rope_store(empty(256, (num_heads + 16) * dim), heads, cos_sin, inputs, kv)
        shape = AttentionShape(num_heads, 8, dim, 0.1, window)
        layout = Layout(1, 4, 8, 16, dim, "bfloat16", kind=KvKind(bool(window)), window=window)
        for max_drafts in (0, 15):
            decode = cuda.decode_attention.GqaDecode(shape, layout, 256, CPU, max_drafts)
            decode.begin(inputs, table)
            for count in (3, 256):
                decode.run(queries[:count], kv, table, queries, sinks)
            decode.run(queries, kv, table, queries, sinks, padded=True, beside_chunks=True)
        for chunk in (queries, empty(512, num_heads, dim)):
            cuda.tiled_attention.TiledChunks(shape, layout, CPU).run(chunk, kv, chunk, sinks)
    cuda.gates.sigmoid_gate(queries, queries)
    launch_delta_net()
    cuda.page_copy.load_pages(integers(2, 16384), integers(2, 16384), empty(1, 2, dtype=torch.int64))
    cuda.gathered_attention.gather_pages(kv, empty(3, 3, dtype=torch.int64), 40, torch.bfloat16)
    kv, shape = empty(4, 1, 1, 16, 576, dtype=dtype), ModelConfig.parse(DEEPSEEK_R1).attention[KvKind.FULL]
    queries = cuda.mla_rope.store(
        shape.mla, empty(3, 128, 64), empty(3, 576), empty(512), cos_sin, inputs, kv
    )
    layout = Layout(1, 4, 1, 16, 576, "bfloat16", 1)
    decode = cuda.mla_decode.MlaDecode(shape, layout, mock.Mock(), 256, torch.bfloat16, "cpu")
    decode.begin(inputs[:3], table)
    decode.run(queries, kv, table, empty(3, 128, 512))
