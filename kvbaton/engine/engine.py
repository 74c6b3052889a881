"""One rank: its part of the model on a device, its KV pool, the runner of its steps and its fabric port."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fabric_lib
from kv_messenger import Layout, Port
from kvbaton.config import NodeConfig
from kvbaton.engine.adapters import Slots
from kvbaton.engine.checksum import PageChecksum
from kvbaton.engine.chunk_graphs import ChunkGraphs
from kvbaton.engine.drafters import Drafter, HeadDrafter, ModelDrafter, NgramDrafter
from kvbaton.engine.gallery import Gallery
from kvbaton.engine.resident import M, Resident
from kvbaton.engine.runner import Runner
from kvbaton.engine.sizing import affordable_pages, choose_dtype, choose_sizes
from kvbaton.engine.stages import Stages
from kvbaton.engine.stream import CpuStream, CudaStream, Stream
from kvbaton.errors import StartupError
from kvbaton.kernels.choice import choose_kernels
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.draft import Draft
from kvbaton.models.families import load_model, open_weights
from kvbaton.models.linear import linears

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
        one_page = shape.page_layout(shard, config.block_size, kv_dtype)

        speculation, dummy = config.speculation, config.load_format == "dummy"
        draft = None
        if speculation and speculation.method != "ngram":
            draft = Draft(speculation, checkpoint, shard, dummy)
        draft_page = draft.config.page_layout(shard, config.block_size, kv_dtype) if draft else None

        def fingerprint(shape: ModelConfig, share: int) -> str:
            signed = share - (share >> 63 << 64)
            return f"{shape.digest}-{sum(collectives.poll(signed, device)) % 2**64:016x}"

        log.info("loading %s on %s as %s", config.model, device, dtype)
        try:
            model, share = load_model(checkpoint, collectives, dtype, device, dummy)
            self.fingerprint = fingerprint(shape, share)
            if draft:
                draft_model, share = draft.load(model, collectives, dtype, device)
                self.fingerprint += f"-{fingerprint(draft.config, share)}"
            if vision := checkpoint.vision:
                weights = open_weights(checkpoint, shape, shard, dtype, device, dummy)
                encoder = vision.encoder(weights)
                self.fingerprint += f"-{fingerprint(shape, int(weights.fingerprint))}"
            adapters = Slots(linears(model.layers), config, shape, model.norm) if config.uses_lora else None
        except torch.OutOfMemoryError as error:
            raise StartupError(f"the weights do not fit in the free memory of {device}") from error

        page_bytes = one_page.bytes + (draft_page.bytes if draft_page else 0)
        pages = min(collectives.poll(affordable_pages(config, shape, page_bytes, device), device))
        graphs = gpu is not None and not config.enforce_eager and collectives.can_be_captured
        sizes = self.sizes = choose_sizes(
            config, shape, one_page, draft_page, pages, device, decodes=decodes, graphs=graphs
        )
        memory, self.pools = _allocate([sizes.layout, *filter(None, [sizes.draft])], device)
        self.kv = self.pools[0]

        def settle(model: M, shape: ModelConfig, layout: Layout, kv: Tensor) -> Resident[M]:
            kernels = choose_kernels(shape, layout, max(1, sizes.lines), dtype, device)
            return Resident(model, kernels, kv, sizes.max_model_len)

        residents: list[Resident[Any]] = [settle(model, shape, sizes.layout, self.kv)]
        drafter: Drafter | None = None
        if speculation and draft and sizes.draft:
            residents.append(settle(draft_model, draft.config, sizes.draft, self.pools[1]))
            drafter = (HeadDrafter if speculation.has_head else ModelDrafter)(
                residents[1], collectives, sizes
            )
        elif speculation and decodes:
            drafter = NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
        self.stages = Stages(residents[0], drafter, self.pools, collectives, sizes, dtype)
        if config.measure_gpu_idle and gpu is not None:
            from kvbaton.kernels.signals import IdleClock

            self.stages.idle_clock = IdleClock(device)
        checksum = PageChecksum(self.kv)
        gallery = Gallery(vision, encoder, sizes, model.embedding) if vision else None
        if gallery:
            model.images = gallery.table
            if gpu is not None:
                gallery.warm_up()
        self.runner = Runner(self.stages, stream, sizes, adapters, gallery)
        # cuBLAS loads a kernel at its first use, and picks it by the number of tokens.
        lengths = [1] if gpu is None else [2**power for power in range(sizes.step_tokens.bit_length())]
        self.runner.warm_up(lengths[::-1])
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
