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
from kvbaton.kernels.interface import Kernels
from kvbaton.kernels.plain import PlainKernels
from kvbaton.models import rope
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.llama import Llama
from kvbaton.models.weights import DummyWeights, StoredWeights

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
        dummy = config.load_format == "dummy"
        weights = DummyWeights(dtype, device) if dummy else StoredWeights(checkpoint, dtype, device)
        try:
            model = Llama(shape, weights)
        except torch.OutOfMemoryError as error:
            raise StartupError(f"the weights do not fit in the free memory of {device}") from error
        self.fingerprint = f"{shape.digest}-{weights.digest}"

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
        self.kv = pool.view(dtype).view(layout.shape)

        kernels = self._kernels(shape.heads, device)
        cos_sin = rope.cos_sin(shape.rope, shape.head_dim, sizes.max_model_len).to(device)
        self.stages = Stages(model, kernels, self.kv, cos_sin, sizes, sizes.rows if decodes else 0)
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

    def _kernels(self, heads: int, device: torch.device) -> Kernels:
        if self.gpu is None:
            return PlainKernels(self.sizes.layout)
        try:
            from kvbaton.kernels.cuda import CudaKernels
        except ImportError as error:
            raise StartupError(
                f"a GPU needs kvbaton's `cuda` extra ({error}), or use --device cpu"
            ) from error
        return CudaKernels(self.sizes.layout, heads, self.sizes.rows, device)
