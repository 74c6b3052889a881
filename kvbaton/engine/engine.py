"""One rank: its part of the model on a device, its KV pool, the runner of its steps and its fabric port."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fabric_lib
from kv_messenger import Layout, Port
from kvbaton.core.config import NodeConfig
from kvbaton.engine.checksum import PageChecksum
from kvbaton.engine.chunk_graphs import ChunkGraphs, DraftChunkGraphs, graph_lengths
from kvbaton.engine.host_pool import HostPool
from kvbaton.engine.lanes import DeviceLanes
from kvbaton.engine.loading import RankWeights
from kvbaton.engine.row import allocate_rows
from kvbaton.engine.runner import ModelRunner
from kvbaton.engine.sizing import choose_sizes
from kvbaton.engine.stages import Stages
from kvbaton.kernels.choice import choose_kernels
from kvbaton.kernels.stream import CpuStream, CudaStream, Stream
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.loaded import LoadedModel
from kvbaton.multimodal.encoder_cache import EncoderCache
from kvbaton.spec_decode.drafters import choose_drafter

log = logging.getLogger(__name__)


class Engine:
    """Use it on the thread that made it. All ranks of a node make theirs at the same time."""

    def __init__(self, config: NodeConfig, checkpoint: Checkpoint, rank: int, device: torch.device) -> None:
        shard, gpu = config.shard(rank), device.index
        self.device = device
        fabric = fabric_lib.open_fabric(config.fabric, host=config.host, device=gpu)
        stream: Stream = CpuStream() if gpu is None else CudaStream(device)
        stream.enter()
        collectives = Collectives(shard)
        self.weights = weights = RankWeights(config, checkpoint, collectives, device)
        self.dtype = dtype = weights.dtype
        if config.enable_symmetric_memory and shard.tp > 1:
            collectives.use_symmetric_memory(dtype, device)

        use_graphs = gpu is not None and not config.enforce_eager
        self.sizes = sizes = choose_sizes(config, weights, checkpoint.vision, use_graphs=use_graphs)
        memory, self.pools = _allocate(sizes.kv_groups, device)
        pools = list(zip(sizes.kv_groups, self.pools, strict=True))
        self.host_pool = HostPool(pools, sizes.host_pages) if sizes.host_pages else None

        # TP rank 0 counts a layer once all of its DP rank have stored it.
        self.counter = None if shard.tp_rank else fabric_lib.LayerCounter(gpu)
        layer_done = partial(choose_kernels(device).bump, self.counter) if self.counter else lambda: None
        num_groups = len(sizes.target_groups)
        models: list[LoadedModel[Any]] = [
            LoadedModel(model, own, sizes, dtype, layer_done)
            for model, own in zip(weights.models, (pools[:num_groups], pools[num_groups:]), strict=False)
        ]
        target = models[0]
        scratch_counter = fabric_lib.LayerCounter(gpu)
        target.kernels.bump(scratch_counter)  # Compiles the kernel.

        rows = allocate_rows(sizes, checkpoint.config.delta_net, dtype, device)
        draft = models[1] if sizes.has_draft_kv else None
        drafter = choose_drafter(config.speculation, models[-1], collectives, sizes)
        chunk_graphs, draft_graphs = None, None
        if use_graphs and (lengths := graph_lengths(target, sizes, shard.dp)):
            chunk_graphs = ChunkGraphs(
                model=target,
                rows=rows,
                sizes=sizes,
                lengths=lengths,
                counter=self.counter,
                drafter=drafter,
                has_dp=shard.dp > 1,
            )
        if use_graphs and draft and drafter and (lengths := graph_lengths(draft, sizes, shard.dp)):
            draft_graphs = DraftChunkGraphs(
                model=draft,
                rows=rows,
                sizes=sizes,
                lengths=lengths,
                counter=self.counter,
                state_size=drafter.state_size,
            )
        idle_clock = None
        if config.measure_gpu_idle and gpu is not None:
            from kvbaton.kernels.cuda.signals import IdleClock

            idle_clock = IdleClock(device)
        self.stages = Stages(
            target=target,
            draft=draft,
            drafter=drafter,
            pools=pools,
            rows=rows,
            collectives=collectives,
            sizes=sizes,
            dtype=dtype,
            chunk_graphs=chunk_graphs,
            draft_graphs=draft_graphs,
            idle_clock=idle_clock,
            host_pool=self.host_pool,
        )
        encoder_cache = None
        if checkpoint.vision and weights.encoder:
            encoder_cache = EncoderCache(
                checkpoint.vision, weights.encoder.encode, sizes, target.model.embedding
            )
            target.model.images = encoder_cache.table
            if gpu is not None:
                encoder_cache.warm_up()
        self.runner = ModelRunner(self.stages, stream, sizes, weights.loras, encoder_cache)
        self.runner.warm_up()
        if chunk_graphs:
            chunk_graphs.capture(has_decodes=True)
            chunk_graphs.capture(has_decodes=False)
        if draft_graphs:
            draft_graphs.capture()
        self.lanes = None
        if config.decode_sms:
            self.lanes = DeviceLanes(self.runner, config.decode_sms)
        self.port = Port(rank, fabric, memory, self.counter, PageChecksum(self.pools))
        layers = enumerate(target.model.layers)
        self._loads = {index: each.moe.experts.load for index, each in layers if each.moe}
        for load in self._loads.values():
            load.zero_()

    @property
    def identity(self) -> str:
        return self.weights.id.identity

    @property
    def num_graph_steps(self) -> int:
        return self.runner.num_graph_steps + (self.lanes.num_graph_steps if self.lanes else 0)

    def expert_loads(self) -> dict[int, list[int]]:
        """By layer, the tokens that each expert here has computed. For any thread; it waits for no step."""
        rows = torch.stack(list(self._loads.values())).tolist() if self._loads else []
        return dict(zip(self._loads, rows, strict=True))


def _allocate(kv_groups: list[Layout], device: torch.device) -> tuple[fabric_lib.Memory, list[Tensor]]:
    """One region that peers can write to, with the KV groups one after another."""
    sizes, first = [layout.bytes for layout in kv_groups], kv_groups[0]
    others = "".join(f", {each.pages - 1} of {each.kind.name.lower()}" for each in kv_groups if each.kind)
    text = "KV pool: %d pages of %d tokens%s, %.2f GiB"
    log.info(text, first.pages - 1, first.page_size, others, sum(sizes) / 2**30)
    memory = fabric_lib.allocate(sum(sizes), device.index)
    if device.index is None:
        pool = torch.frombuffer(memory.buffer, dtype=torch.uint8)
    else:
        pool = torch.as_tensor(memory, device=device).zero_()
    return memory, [
        part.view(getattr(torch, layout.dtype)).view(layout.shape)
        for part, layout in zip(pool.split(sizes), kv_groups, strict=True)
    ]
