"""Turns a node's flags into its device, its dtype and the sizes of its pool and tables."""

import logging
from dataclasses import dataclass, replace

import torch

from kv_messenger import Layout
from kvbaton.config import NodeConfig
from kvbaton.errors import StartupError
from kvbaton.models.config import ModelConfig

CPU_POOL_BYTES = 4 << 30
"""Pages cost memory only once they have been used."""
CUDA_OVERHEAD_BYTES = 3 << 29
"""The CUDA context, library workspaces and graphs."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sizes:
    layout: Layout
    """Its last page takes the KV of padding, and belongs to no sequence."""
    max_model_len: int
    rows: int
    step_tokens: int

    @property
    def pages(self) -> int:
        return self.layout.pages - 1


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    index = {"auto": 0, "cuda": 0, **{f"cuda:{index}": index for index in range(count)}}.get(name, count)
    if index >= count:
        raise StartupError(
            f"there is no --device {name}: torch sees {count} GPUs; use auto, cpu, cuda or cuda:N"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(name: str, model: ModelConfig, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = "float32" if device.type == "cpu" else "float16" if model.dtype == "float16" else "bfloat16"
    dtype = getattr(torch, name)
    if device.type == "cuda" and dtype == torch.float32:
        raise StartupError("GPU attention has no float32; use --dtype bfloat16, or --device cpu")
    return dtype


def choose_sizes(config: NodeConfig, model: ModelConfig, device: torch.device, dtype: torch.dtype) -> Sizes:
    """Call with the weights loaded."""
    step_tokens = config.max_num_batched_tokens or (8192 if device.type == "cuda" else 512)
    rows = min(config.max_num_seqs, step_tokens)
    length = config.max_model_len or model.max_positions
    if length > model.max_positions:
        raise StartupError(f"--max-model-len {length} is beyond the model's {model.max_positions} positions")
    kv_dtype = "float8_e4m3fn" if config.kv_cache_dtype != "auto" else str(dtype).removeprefix("torch.")
    one_page = model.page_layout(config.shard(0), config.block_size, kv_dtype)
    pages = config.num_blocks
    if pages is None:
        room = CPU_POOL_BYTES if device.type == "cpu" else _gpu_room(config, model, device, step_tokens, rows)
        pages = max(1, min(room // one_page.bytes, rows * one_page.pages_for(length)))
    if (held := pages * config.block_size) < length:
        if config.max_model_len:
            raise StartupError(
                f"--max-model-len {length} does not fit in the KV pool's {held} tokens; "
                "lower it, or raise --num-blocks or --gpu-memory-utilization"
            )
        log.warning("the KV pool holds %d tokens, so that is the limit of a request, not %d", held, length)
    return Sizes(replace(one_page, pages=pages + 1), min(length, held), rows, step_tokens)


def _gpu_room(
    config: NodeConfig, model: ModelConfig, device: torch.device, step_tokens: int, rows: int
) -> int:
    """Worked out, not measured: other nodes may be allocating on this GPU at the same time."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    activations = 2 * step_tokens * model.activation_bytes(config.shard(0))  # Half is for fragmentation.
    sampling = 12 * rows * model.vocab_size * 4  # Fixed tables, and the scratch of top-p and logprobs.
    share = int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    room = min(share, free) - activations - sampling - CUDA_OVERHEAD_BYTES
    if room <= 0:
        raise StartupError(
            f"{device} lacks {-room / 2**30:.1f} GiB before any KV page ({free / 2**30:.1f} GiB are free); "
            "raise --gpu-memory-utilization, or lower --max-num-seqs or --max-num-batched-tokens"
        )
    return room
