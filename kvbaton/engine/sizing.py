"""Turns a node's flags into its dtype and the sizes of its pool and tables."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, replace

import torch

from kv_messenger import Layout
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.models.config import ModelConfig

CPU_POOL_BYTES = 4 << 30
"""Pages cost memory only once they have been used."""
CUDA_OVERHEAD_BYTES = 3 << 29
"""The CUDA context, library workspaces and graphs."""
CACHE_FACTOR = 4
"""With a prefix cache, the pool may be this many times what the running sequences could fill."""
VERIFY_LINES = 256
"""Beyond this many tokens a step is bound by arithmetic, and a draft costs what it could save."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sizes:
    layout: Layout
    """Its last page takes the KV of padding, and belongs to no sequence."""
    max_model_len: int
    vocab_size: int
    step_tokens: int
    seats: int
    """Sequences that an attention group works on at once."""
    rows: int
    """Those that can decode: all on a decoder, none on a prefiller."""
    graphs: bool
    batch_sizes: list[int]
    """What a number of decodes is padded up to."""
    draft: Layout | None
    draft_lengths: list[int]
    """The numbers of drafts that a step can make."""
    keeps_history: bool

    @property
    def pages(self) -> int:
        return self.layout.pages - 1

    @property
    def most_drafts(self) -> int:
        return self.draft_lengths[-1]

    @property
    def lines(self) -> int:
        """The most that a step's decodes take, with their drafts."""
        return _lines(self.rows, self.most_drafts)

    @property
    def drafting_rows(self) -> int:
        return min(self.rows, self.lines // 2)

    def padded(self, decodes: int) -> int:
        return self.batch_sizes[bisect_left(self.batch_sizes, decodes)]


def choose_dtype(name: str, model: ModelConfig, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = "float32" if device.type == "cpu" else "float16" if model.dtype == "float16" else "bfloat16"
    dtype = getattr(torch, name)
    if device.type == "cuda" and dtype == torch.float32:
        raise StartupError("GPU attention has no float32; use --dtype bfloat16, or --device cpu")
    return dtype


def affordable_pages(config: NodeConfig, model: ModelConfig, page_bytes: int, device: torch.device) -> int:
    """Call with the weights loaded."""
    if config.num_blocks:
        return config.num_blocks
    step_tokens, seats = config.batch_limits(device.type == "cuda")
    room = CPU_POOL_BYTES if device.type == "cpu" else _gpu_room(config, model, device, step_tokens, seats)
    usable = seats * -(-(config.max_model_len or model.max_positions) // config.block_size)
    return max(1, min(room // page_bytes, usable * (CACHE_FACTOR if config.enable_prefix_caching else 1)))


def choose_sizes(
    config: NodeConfig,
    model: ModelConfig,
    one_page: list[Layout],
    pages: int,
    device: torch.device,
    *,
    decodes: bool,
    graphs: bool,
) -> Sizes:
    length = config.max_model_len or model.max_positions
    if length > model.max_positions:
        raise StartupError(f"--max-model-len {length} is beyond the model's {model.max_positions} positions")
    if (held := pages * config.block_size) < length:
        if config.max_model_len:
            raise StartupError(
                f"--max-model-len {length} does not fit in the KV pool's {held} tokens; "
                "lower it, or raise --num-blocks or --gpu-memory-utilization"
            )
        log.warning("the KV pool holds %d tokens, so that is the limit of a request, not %d", held, length)
    step_tokens, seats = config.batch_limits(device.type == "cuda")
    rows = seats if decodes else 0
    speculation = config.speculation if decodes else None
    layout, *draft = (replace(each, pages=pages + 1) for each in one_page)
    return Sizes(
        layout=layout,
        max_model_len=min(length, held),
        vocab_size=model.vocab_size,
        step_tokens=step_tokens,
        seats=seats,
        rows=rows,
        graphs=graphs,
        batch_sizes=_ladder(rows) if graphs else list(range(rows + 1)),
        draft=draft[0] if draft else None,
        draft_lengths=speculation.lengths if speculation else [0],
        keeps_history=bool(speculation and speculation.method == "ngram"),
    )


def _lines(rows: int, drafts: int) -> int:
    return max(rows, min(rows * (1 + drafts), VERIFY_LINES))


def _ladder(rows: int) -> list[int]:
    """From 32 on, padding to the next size adds at most a quarter."""
    sizes = [0]
    while (size := sizes[-1]) < rows:
        sizes.append(min(rows, max(1, size * 2) if size < 8 else size + max(8, 1 << size.bit_length() - 3)))
    return sizes


def _gpu_room(
    config: NodeConfig, model: ModelConfig, device: torch.device, step_tokens: int, rows: int
) -> int:
    """Worked out, not measured: other nodes may be allocating on this GPU at the same time."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    activations = 2 * step_tokens * model.activation_bytes(config.shard(0))  # Half is for fragmentation.
    lines = _lines(rows, config.speculation.num_speculative_tokens if config.speculation else 0)
    sampling = 12 * lines * model.vocab_size * 4  # Fixed tables, and the scratch of top-p and logprobs.
    share = int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    room = min(share, free) - activations - sampling - CUDA_OVERHEAD_BYTES
    if room <= 0:
        raise StartupError(
            f"{device} lacks {-room / 2**30:.1f} GiB before any KV page ({free / 2**30:.1f} GiB are free); "
            "raise --gpu-memory-utilization, or lower --max-num-seqs or --max-num-batched-tokens"
        )
    return room
