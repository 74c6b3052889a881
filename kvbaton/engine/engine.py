"""Loads a model onto a device, with its KV pool and the runner of its steps."""

import logging
from functools import partial

import torch

from fabric_lib import LayerCounter, allocate
from kvbaton.config import NodeConfig
from kvbaton.engine.runner import Runner
from kvbaton.engine.sizing import choose_device, choose_dtype, choose_sizes
from kvbaton.engine.stages import Stages
from kvbaton.engine.stream import CpuStream, CudaStream, Stream
from kvbaton.errors import StartupError
from kvbaton.kernels.choice import choose_kernels
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.families import load_model

log = logging.getLogger(__name__)


class Engine:
    """Use it on the thread that made it. One that does not decode counts its layers instead."""

    def __init__(self, config: NodeConfig, checkpoint: Checkpoint, *, decodes: bool) -> None:
        shape = checkpoint.config
        device = choose_device(config.device)
        dtype = choose_dtype(config.dtype, shape, device)
        self.gpu: int | None = device.index
        stream: Stream = CpuStream() if self.gpu is None else CudaStream(device)

        log.info("loading %s on %s as %s", config.model, device, dtype)
        try:
            model, share = load_model(
                checkpoint, Collectives(config.shard(0)), dtype, device, config.load_format == "dummy"
            )
        except torch.OutOfMemoryError as error:
            raise StartupError(f"the weights do not fit in the free memory of {device}") from error
        self.fingerprint = f"{shape.digest}-{share:016x}"

        sizes = self.sizes = choose_sizes(config, shape, device, dtype)
        layout = sizes.layout
        log.info(
            "KV pool: %d pages of %d tokens, %.2f GiB", sizes.pages, layout.page_size, layout.bytes / 2**30
        )
        self.memory = allocate(layout.bytes, self.gpu)
        if self.gpu is None:
            pool = torch.frombuffer(self.memory.buffer, dtype=torch.uint8)
        else:
            pool = torch.as_tensor(self.memory, device=device)
            pool.zero_()
        self.kv = pool.view(getattr(torch, layout.dtype)).view(layout.shape)

        kernels = choose_kernels(shape, layout, sizes.rows, dtype, device)
        self.stages = Stages(
            model, kernels, self.kv, sizes, dtype, shape.vocab_size, sizes.rows if decodes else 0
        )
        if config.measure_gpu_idle and self.gpu is not None:
            from kvbaton.kernels.signals import IdleClock

            self.stages.idle_clock = IdleClock(device)
        self.runner = Runner(
            self.stages, stream, sizes, graphs=self.gpu is not None and not config.enforce_eager
        )
        # cuBLAS loads a kernel at its first use, and picks it by the number of tokens.
        lengths = [1] if self.gpu is None else [2**power for power in range(sizes.step_tokens.bit_length())]
        self.runner.warm_up(lengths[::-1])

        self.counter = None if decodes else LayerCounter(self.gpu)
        if self.counter:
            kernels.bump(LayerCounter(self.gpu))  # Compiles it, and leaves the real counter at zero.
            self.stages.layer_done = partial(kernels.bump, self.counter)
