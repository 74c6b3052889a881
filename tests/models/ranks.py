"""A node's ranks as threads, each with its own piece of the model, running one prompt for each DP rank."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from kvbaton.core.sizes import Sizes
from kvbaton.engine.row import allocate_rows
from kvbaton.kernels import columns
from kvbaton.kernels.kv_interface import Span
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.loaded import LoadedModel
from kvbaton.models.loader import load_model

CPU = torch.device("cpu")
PAGE_SIZE = 8


class ThreadCollectives(Collectives):
    """`barriers` has a barrier and a table for each set of ranks that talk."""

    def __init__(self, shard, barriers=None):
        self.shard, self._barriers = shard, barriers
        self.sent_bytes = 0
        """To the other ranks of its DP group."""
        self._tp_group = range(shard.dp_rank * shard.tp, (shard.dp_rank + 1) * shard.tp)
        self._dp_group = range(shard.tp_rank, shard.world, shard.tp)

    def all_reduce(self, x):
        return x.copy_(sum(self._exchange(x.clone(), self._tp_group)))

    def dp_all_gather(self, x):
        self.sent_bytes += (self.shard.dp - 1) * x.nbytes
        out = self._gather(x, self.shard.dp, self._dp_group)
        return lambda: out

    def dp_reduce_scatter(self, x):
        self.sent_bytes += (self.shard.dp - 1) * x.nbytes // self.shard.dp
        return sum(
            each.chunk(self.shard.dp)[self.shard.dp_rank] for each in self._exchange(x, self._dp_group)
        )

    def dp_all_to_all(self, x, sent, received, spare=0):
        own = self.shard.dp_rank
        self.sent_bytes += x.nbytes - x.split(sent)[own].nbytes
        parts = [each[own] for each in self._exchange(x.split(sent), self._dp_group)]
        assert list(map(len, parts)) == received
        out = torch.cat([*parts, x.new_full((spare, *x.shape[1:]), 99)])
        return lambda: out

    def _gather(self, x, count, group):
        return torch.cat(self._exchange(x.clone(), group))

    def _exchange(self, x, ranks):
        barrier, table = self._barriers.setdefault(ranks, (threading.Barrier(len(ranks), timeout=120), {}))
        table[self.shard.rank] = x
        barrier.wait()
        everyones = [table[rank] for rank in ranks]
        barrier.wait()
        return everyones


@dataclass
class Result:
    share: int
    kv: torch.Tensor
    logprobs: torch.Tensor | None = None


def plain_sizes(layouts, vocab_size, max_model_len, max_num_seqs):
    """For a model that is run without an engine."""
    return Sizes(
        target_groups=layouts,
        max_model_len=max_model_len,
        vocab_size=vocab_size,
        max_num_batched_tokens=max_model_len,
        max_num_seqs=max_num_seqs,
        max_decode_tokens=max_num_seqs,
        use_graphs=False,
        batch_sizes=[],
        draft_lengths=[0],
        keeps_history=False,
    )


def run_ranks(
    folder, shard, prompts, *, dummy=False, kv_dtype="float32", wants_hidden=True, watch=None, chunks=True
):
    """A result for each rank. A prompt of None is an idle DP rank's one token of NaN. `watch(rank, pools)`
    is called for each layer that is done. Without `chunks`, tokens are exchanged as in a decode step."""
    checkpoint, barriers = Checkpoint(str(folder)), {}
    config, longest = checkpoint.config, max(len(prompt or [0]) for prompt in prompts)
    count = -(-longest // PAGE_SIZE)
    layouts = [replace(each, pages=count) for each in config.page_layouts(shard, PAGE_SIZE, kv_dtype)]
    sizes = plain_sizes(layouts, config.vocab_size, longest, max_num_seqs=0)
    groups = [
        [torch.full(each.shape, torch.nan).to(getattr(torch, each.dtype)) for each in layouts]
        for _ in range(shard.world)
    ]
    pools = [own[0] for own in groups]

    def run(rank):
        collectives = ThreadCollectives(replace(shard, rank=rank), barriers)
        model, share = load_model(checkpoint, collectives, torch.float32, CPU, dummy)
        prompt = prompts[collectives.shard.dp_rank]
        if prompt is None:
            prompt, model.embedding = [0], torch.full_like(model.embedding, torch.nan)
        inputs = torch.zeros(len(prompt), columns.INPUT_WIDTH, dtype=torch.int32)
        inputs[:, columns.TOKEN] = torch.tensor(prompt)
        for column in (columns.POSITION, *columns.SLOT_MAPPING_OF):
            inputs[:, column] = torch.arange(len(prompt))
        done = (lambda: watch(rank, pools)) if watch else lambda: None
        loaded = LoadedModel(model, list(zip(layouts, groups[rank], strict=True)), sizes, torch.float32, done)
        batch = loaded.begin(
            0,
            inputs,
            allocate_rows(sizes, config.delta_net, torch.float32, CPU),
            [Span(0, len(prompt), list(range(count)), list(range(count)), state=0)],
            wants_hidden=wants_hidden,
            dp_max_tokens=longest,
            dp_has_chunks=chunks,
            counts_layers=True,
        )
        if (hidden := model.forward(batch)) is None:
            return Result(share, pools[rank])
        model.logits(loaded.kernels, hidden, logits := torch.empty(len(prompt), config.vocab_size))
        return Result(share, pools[rank], logits.log_softmax(1))

    with ThreadPoolExecutor(shard.world) as pool:
        return list(pool.map(run, range(shard.world)))


def fingerprint(results):
    return sum(result.share for result in results) % 2**64
