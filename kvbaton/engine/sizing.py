"""Turns a node's flags into the sizes of its pool and tables."""

import logging
import math
from dataclasses import replace

import torch

from kv_messenger import KvKind, Layout
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.core.sizes import Sizes, window_claim
from kvbaton.engine.loading import RankWeights
from kvbaton.kernels.shapes import EXPANSION_BYTES
from kvbaton.models.config import ModelConfig
from kvbaton.models.vision import Vision
from kvbaton.multimodal.encoder_cache import reserved_bytes

CPU_POOL_BYTES = 4 << 30
"""Pages cost memory only once they have been used."""
CUDA_OVERHEAD_BYTES = 3 << 29
"""The CUDA context, library workspaces and graphs."""
CACHE_FACTOR = 4
"""With a prefix cache, the pool may be this many times what the running sequences could fill."""
BOUNDED_CACHE_FACTOR = 2
"""The same for a window or state group, of which the cache keeps only a little for each prompt."""
TYPICAL_TOKENS = 4096
MOST_HOST_PAGES = 1 << 22
"""Each takes the scheduler some memory, however small it is."""
log = logging.getLogger(__name__)


def choose_sizes(
    config: NodeConfig, weights: RankWeights, vision: Vision | None, *, use_graphs: bool
) -> Sizes:
    """All ranks call it at the same time, and get the pool that the poorest of them can afford."""
    model, device, collectives = weights.configs[0], weights.device, weights.collectives
    max_num_batched_tokens, max_num_seqs = config.batch_limits(device.type == "cuda")
    length = config.max_model_len or model.max_positions
    dtype = str(weights.dtype).removeprefix("torch.") if config.kv_cache_dtype == "auto" else "float8_e4m3fn"
    target, *draft = (
        each.page_layouts(collectives.shard, config.block_size, dtype) for each in weights.configs
    )
    draft_groups = _as_full_groups(draft[0], after=target) if draft else []
    for_images = reserved_bytes(vision, model.hidden_size, length, max_num_batched_tokens) if vision else 0
    counts = _count_pages(config, target, draft_groups, length, device, model, for_images)
    counts = {kind: min(collectives.poll(count, device)) for kind, count in counts.items()}
    pages = counts[KvKind.FULL]
    if length > model.max_positions:
        raise StartupError(f"--max-model-len {length} is beyond the model's {model.max_positions} positions")
    if (held := pages * config.block_size) < length:
        if config.max_model_len:
            raise StartupError(
                f"--max-model-len {length} does not fit in the KV pool's {held} tokens; "
                "lower it, or raise --num-blocks or --gpu-memory-utilization"
            )
        log.warning("the KV pool holds %d tokens, so that is the limit of a request, not %d", held, length)
    speculation = config.speculation
    return Sizes(
        target_groups=[replace(each, pages=counts[each.kind] + 1) for each in target],
        draft_groups=[replace(each, pages=pages + 1) for each in draft_groups],
        host_pages=_count_host_pages(config, target + draft_groups, counts),
        max_model_len=min(length, held),
        vocab_size=model.vocab_size,
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=max_num_seqs,
        max_decode_tokens=_max_decode_tokens(config, max_num_seqs),
        use_graphs=use_graphs,
        batch_sizes=_graph_batch_sizes(max_num_seqs) if use_graphs else list(range(max_num_seqs + 1)),
        draft_lengths=speculation.lengths if speculation else [0],
        keeps_history=bool(speculation and speculation.method == "ngram"),
    )


def _as_full_groups(draft: list[Layout], after: list[Layout]) -> list[Layout]:
    """A draft that has rested catches up from any position, so it keeps the pages behind its window too."""
    first = sum(each.layers for each in after)
    return [
        replace(each, kind=KvKind.FULL, window=0, order=tuple(first + layer for layer in each.order))
        for each in draft
    ]


def _count_pages(
    config: NodeConfig,
    target: list[Layout],
    draft: list[Layout],
    length: int,
    device: torch.device,
    model: ModelConfig,
    for_images: int,
) -> dict[KvKind, int]:
    """Of each pool. If memory is short, a window or state group gets its share of a typical sequence."""
    max_tokens, max_num_seqs = config.batch_limits(device.type == "cuda")
    max_drafts = config.speculation.lengths[-1] if config.speculation else 0
    full, *bounded = target
    page_bytes = sum(each.bytes for each in (full, *draft))
    wanted = max_num_seqs * full.pages_for(length) * (CACHE_FACTOR if config.enable_prefix_caching else 1)
    room = (
        0
        if config.num_blocks
        else CPU_POOL_BYTES
        if device.type == "cpu"
        else _gpu_room(config, model, device, for_images)
    )
    counts = {}
    for group in bounded:
        each, least, spare = 1, 3, 1
        if group.kind is KvKind.WINDOW:
            each = min(window_claim(group, max_drafts), group.pages_for(length) + 1)
            least, spare = 2 * each, 2 * group.pages_for(max_tokens)
        count = (max_num_seqs * each + spare) * (BOUNDED_CACHE_FACTOR if config.enable_prefix_caching else 1)
        affordable = config.num_blocks
        if not affordable:
            share = each * group.bytes / (each * group.bytes + full.pages_for(TYPICAL_TOKENS) * page_bytes)
            affordable = max(int(share * room), room - wanted * page_bytes) // group.bytes
        count = counts[group.kind] = max(least, min(count, affordable))
        room -= count * group.bytes
    if page_bytes:
        pages = max(1, min(room // page_bytes, wanted))
    else:  # Every layer has a window, so these pages are only numbers.
        pages = min(wanted, full.pages_for(length) * max(1, counts[KvKind.WINDOW] // each))
    return {KvKind.FULL: config.num_blocks or pages} | counts


def _count_host_pages(
    config: NodeConfig, one_page: list[Layout], counts: dict[KvKind, int]
) -> dict[KvKind, int]:
    """The kinds share the host's memory as they do the device's."""
    if not config.kv_offloading_size:
        return {}
    if not config.enable_prefix_caching:
        log.warning("--kv-offloading-size has no effect without the prefix cache")
        return {}
    on_device = sum(counts[each.kind] * each.bytes for each in one_page)
    factor = config.kv_offloading_size * 2**30 / config.tensor_parallel_size / on_device
    if factor < 1:
        log.warning("the host tier is smaller than the KV pool, whose pages it mostly repeats")
    return {kind: max(1, min(int(factor * count), MOST_HOST_PAGES)) for kind, count in counts.items()}


def _max_decode_tokens(config: NodeConfig, max_num_seqs: int) -> int:
    return config.speculation.max_decode_tokens(max_num_seqs) if config.speculation else max_num_seqs


def _graph_batch_sizes(max_num_seqs: int) -> list[int]:
    """From 32 on, padding to the next size adds at most a quarter."""
    sizes = [0]
    while (size := sizes[-1]) < max_num_seqs:
        stride = max(1, size) if size < 8 else max(8, 1 << size.bit_length() - 3)
        sizes.append(min(max_num_seqs, size + stride))
    return sizes


def _gpu_room(config: NodeConfig, model: ModelConfig, device: torch.device, for_images: int) -> int:
    """Worked out, not measured: other nodes may be allocating on this GPU at the same time."""
    num_tokens, max_num_seqs = config.batch_limits(on_gpu=True)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    activations = 2 * num_tokens * model.activation_bytes(config.shard(0))  # Half is for fragmentation.
    is_hopper = torch.cuda.get_device_capability(device)[0] == 9
    activations += EXPANSION_BYTES if is_hopper else 0  # No other GPU's kernels copy or expand the pages.
    if model.quantization and model.quantization.kind == "int4":  # Long steps widen one matrix at a time.
        activations += 4 * model.intermediate_size * model.hidden_size
    # Twelve float32 tables: the fixed ones, and the scratch of top-p and logprobs.
    sampling = 12 * _max_decode_tokens(config, max_num_seqs) * model.vocab_size * 4
    share = int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    overhead = activations + sampling + CUDA_OVERHEAD_BYTES
    if config.decode_sms:  # The two lanes together need as much again.
        overhead *= 2
    if net := model.delta_net:
        max_drafts = config.speculation.lengths[-1] if config.speculation else 0
        ring = math.prod(net.recent_shape(config.tensor_parallel_size, max_drafts))
        overhead += 2 * len(net.layers) * (max_num_seqs + 1) * ring
    room = min(share, free) - overhead - for_images
    if room <= 0:
        raise StartupError(
            f"{device} lacks {-room / 2**30:.1f} GiB before any KV page ({free / 2**30:.1f} GiB are free); "
            "raise --gpu-memory-utilization, or lower --max-num-seqs or --max-num-batched-tokens"
        )
    return room
