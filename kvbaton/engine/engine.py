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
from kvbaton.engine.chunk_graphs import ChunkGraphs
from kvbaton.engine.loading import RankWeights
from kvbaton.engine.runner import Runner
from kvbaton.engine.sizing import affordable_pages, choose_dtype, choose_sizes
from kvbaton.engine.stages import Stages
from kvbaton.kernels.choice import choose_kernels
from kvbaton.kernels.stream import CpuStream, CudaStream, Stream
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.loaded import LoadedModel
from kvbaton.multimodal.encoder_cache import EncoderCache
from kvbaton.spec_decode.drafters import Drafter, HeadDrafter, ModelDrafter, NgramDrafter

log = logging.getLogger(__name__)


class Engine:
    """Use it on the thread that made it. All ranks of a node make theirs at the same time."""

    def __init__(
        self, config: NodeConfig, checkpoint: Checkpoint, rank: int, device: torch.device, *, decodes: bool
    ) -> None:
        shape, shard, gpu = checkpoint.config, config.shard(rank), device.index
        dtype = choose_dtype(config.dtype, shape, device)
        self.dtype, self.device = dtype, device
        fabric = fabric_lib.open_fabric(config.fabric, host=config.host, device=gpu)
        stream: Stream = CpuStream() if gpu is None else CudaStream(device)
        collectives = Collectives(shard)
        kv_dtype = str(dtype).removeprefix("torch.") if config.kv_cache_dtype == "auto" else "float8_e4m3fn"
        loaded = RankWeights(config, checkpoint, collectives, dtype, device)
        self.fingerprint = loaded.fingerprint

        one_page = [each.page_layout(shard, config.block_size, kv_dtype) for each in loaded.shapes]
        page_bytes = sum(each.bytes for each in one_page)
        pages = min(collectives.poll(affordable_pages(config, shape, page_bytes, device), device))
        graphs = gpu is not None and not config.enforce_eager and collectives.can_be_captured
        sizes = self.sizes = choose_sizes(
            config, shape, one_page, pages, device, decodes=decodes, graphs=graphs
        )
        layouts = [sizes.layout, *filter(None, [sizes.draft])]
        memory, self.pools = _allocate(layouts, device)
        self.kv = self.pools[0]

        residents: list[LoadedModel[Any]] = [
            LoadedModel(
                model,
                choose_kernels(each, layout, max(1, sizes.lines), dtype, device),
                kv,
                sizes.max_model_len,
                lambda: None,
            )
            for model, each, layout, kv in zip(loaded.models, loaded.shapes, layouts, self.pools, strict=True)
        ]
        drafter: Drafter | None = None
        if (speculation := config.speculation) and sizes.draft:
            drafter = (HeadDrafter if speculation.has_head else ModelDrafter)(
                residents[1], collectives, sizes
            )
        elif speculation and decodes:
            drafter = NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
        self.stages = Stages(residents[0], drafter, self.pools, collectives, sizes, dtype)
        if config.measure_gpu_idle and gpu is not None:
            from kvbaton.kernels.cuda.signals import IdleClock

            self.stages.idle_clock = IdleClock(device)
        checksum = PageChecksum(self.kv)
        gallery = None
        if checkpoint.vision and loaded.encoder:
            gallery = EncoderCache(checkpoint.vision, loaded.encoder, sizes, loaded.models[0].embedding)
            loaded.models[0].images = gallery.table
            if gpu is not None:
                gallery.warm_up()
        self.runner = Runner(self.stages, stream, sizes, loaded.adapters, gallery)
        # cuBLAS loads a kernel at its first use, and picks it by the number of tokens.
        lengths = [2**power for power in range(sizes.step_tokens.bit_length())]
        self.runner.warm_up(lengths[:2] if gpu is None else lengths[::-1])
        # Attention groups would have to agree on a length, and drafts read more of a pass than a graph keeps.
        if graphs and shard.dp == 1 and not drafter and residents[0].kernels.can_replay([]):
            self.stages.chunk_graphs = ChunkGraphs(residents[0], self.stages.rows, sizes)
            self.stages.chunk_graphs.warm_up()

        self.counter = None if decodes or shard.tp_rank else fabric_lib.LayerCounter(gpu)
        if self.counter:
            bump = residents[0].kernels.bump
            bump(fabric_lib.LayerCounter(gpu))  # Compiles it, and leaves the real counter at zero.
            for resident in residents:
                resident.layer_done = partial(bump, self.counter)
        if self.stages.chunk_graphs:
            self.stages.chunk_graphs.capture()
        self.port = Port(rank, fabric, memory, self.counter, checksum)


def _allocate(layouts: list[Layout], device: torch.device) -> tuple[fabric_lib.Memory, list[Tensor]]:
    """One region that peers can write to, with the layouts one after another."""
    sizes, first = [layout.bytes for layout in layouts], layouts[0]
    log.info("KV pool: %d pages of %d tokens, %.2f GiB", first.pages - 1, first.page_size, sum(sizes) / 2**30)
    memory = fabric_lib.allocate(sum(sizes), device.index)
    if device.index is None:
        pool = torch.frombuffer(memory.buffer, dtype=torch.uint8)
    else:
        pool = torch.as_tensor(memory, device=device).zero_()
    return memory, [
        part.view(getattr(torch, layout.dtype)).view(layout.shape)
        for part, layout in zip(pool.split(sizes), layouts, strict=True)
    ]
