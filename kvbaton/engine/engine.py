"""One rank: its part of the model on a device, its KV pool, the runner of its steps and its fabric port."""

import logging
from functools import partial

import torch

import fabric_lib
from kv_messenger import Port
from kvbaton.config import NodeConfig
from kvbaton.engine.checksum import PageChecksum
from kvbaton.engine.runner import Runner
from kvbaton.engine.sizing import affordable_pages, choose_dtype, choose_sizes
from kvbaton.engine.stages import Stages
from kvbaton.engine.stream import CpuStream, CudaStream, Stream
from kvbaton.errors import StartupError
from kvbaton.kernels.choice import choose_kernels
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.families import load_model

log = logging.getLogger(__name__)


class Engine:
    """Use it on the thread that made it. All ranks of a node make theirs at the same time."""

    def __init__(
        self, config: NodeConfig, checkpoint: Checkpoint, rank: int, device: torch.device, *, decodes: bool
    ) -> None:
        shape, shard, gpu = checkpoint.config, config.shard(rank), device.index
        dtype = choose_dtype(config.dtype, shape, device)
        fabric = fabric_lib.open_fabric(config.fabric, host=config.host, device=gpu)
        stream: Stream = CpuStream() if gpu is None else CudaStream(device)
        collectives = Collectives(shard)
        kv_dtype = str(dtype).removeprefix("torch.") if config.kv_cache_dtype == "auto" else "float8_e4m3fn"
        one_page = shape.page_layout(shard, config.block_size, kv_dtype)

        log.info("loading %s on %s as %s", config.model, device, dtype)
        try:
            model, share = load_model(checkpoint, collectives, dtype, device, config.load_format == "dummy")
        except torch.OutOfMemoryError as error:
            raise StartupError(f"the weights do not fit in the free memory of {device}") from error
        signed = share - (share >> 63 << 64)
        self.fingerprint = f"{shape.digest}-{sum(collectives.poll(signed, device)) % 2**64:016x}"

        pages = min(collectives.poll(affordable_pages(config, shape, one_page, device), device))
        graphs = gpu is not None and not config.enforce_eager and collectives.can_be_captured
        sizes = self.sizes = choose_sizes(
            config, shape, one_page, pages, device, decodes=decodes, graphs=graphs
        )
        layout = sizes.layout
        log.info("KV pool: %d pages of %d tokens, %.2f GiB", pages, layout.page_size, layout.bytes / 2**30)
        memory = fabric_lib.allocate(layout.bytes, gpu)
        if gpu is None:
            pool = torch.frombuffer(memory.buffer, dtype=torch.uint8)
        else:
            pool = torch.as_tensor(memory, device=device).zero_()
        self.kv = pool.view(getattr(torch, layout.dtype)).view(layout.shape)

        kernels = choose_kernels(shape, layout, max(1, sizes.rows), dtype, device)
        self.stages = Stages(model, kernels, collectives, self.kv, sizes, dtype)
        if config.measure_gpu_idle and gpu is not None:
            from kvbaton.kernels.signals import IdleClock

            self.stages.idle_clock = IdleClock(device)
        checksum = PageChecksum(self.kv)
        self.runner = Runner(self.stages, stream, sizes)
        # cuBLAS loads a kernel at its first use, and picks it by the number of tokens.
        lengths = [1] if gpu is None else [2**power for power in range(sizes.step_tokens.bit_length())]
        self.runner.warm_up(lengths[::-1])

        self.counter = None if decodes or shard.tp_rank else fabric_lib.LayerCounter(gpu)
        if self.counter:
            kernels.bump(fabric_lib.LayerCounter(gpu))  # Compiles it, and leaves the real counter at zero.
            self.stages.layer_done = partial(kernels.bump, self.counter)
        self.port = Port(rank, fabric, memory, self.counter, checksum)
