"""The device's work in a step. A stage reads and writes fixed buffers only, so a graph can replay it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kv_messenger import KvKind, Layout
from kvbaton.core.config import NUM_BUFFERS
from kvbaton.core.sampling import MAX_LOGPROBS, count_mask_words
from kvbaton.core.sizes import Sizes
from kvbaton.engine.chunk_graphs import ChunkGraphs, DraftChunkGraphs
from kvbaton.engine.host_pool import HostPool
from kvbaton.engine.step import Prefill
from kvbaton.kernels import columns
from kvbaton.kernels.kv_interface import Rows, Span, num_tokens
from kvbaton.kernels.stream import Mirror
from kvbaton.models.collectives import Collectives
from kvbaton.models.loaded import LoadedModel
from kvbaton.models.model import ForwardBatch, Model
from kvbaton.scheduler.batch import PageCopy, RowSnapshot
from kvbaton.spec_decode.drafters import Drafter, DraftRound

if TYPE_CHECKING:
    from kvbaton.kernels.cuda.signals import IdleClock


class StepBuffer:
    """The tables that the host and the device exchange for one step."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        max_tokens = sizes.max_num_batched_tokens + sizes.max_decode_tokens
        self.inputs = Mirror(max_tokens, columns.INPUT_WIDTH, device)
        self.masks = Mirror(sizes.max_decode_tokens, count_mask_words(sizes.vocab_size), device)
        self.results = Mirror(max_tokens, columns.RESULT_WIDTH, device)


@dataclass(eq=False, kw_only=True)
class Stages:
    target: LoadedModel[Model]
    draft: LoadedModel[Model] | None
    drafter: Drafter | None
    pools: list[tuple[Layout, Tensor]]
    rows: Rows
    collectives: Collectives
    sizes: Sizes
    dtype: torch.dtype
    chunk_graphs: ChunkGraphs | None
    draft_graphs: DraftChunkGraphs | None
    idle_clock: "IdleClock | None"
    host_pool: HostPool | None = None

    def __post_init__(self) -> None:
        sizes, device = self.sizes, self.target.device
        self.buffers = [StepBuffer(sizes, device) for _ in range(NUM_BUFFERS)]
        # One serves both buffers, since a step is sampled before the next one's forward pass runs.
        self.logits = torch.empty(sizes.max_decode_tokens, sizes.vocab_size, dtype=self.dtype, device=device)
        self._span_states: Tensor | None = None
        """For a head: the target's states at the spans of the latest forward pass."""

    def await_load(self, load: int, layer: int = -1) -> None:
        if self.host_pool:
            self.host_pool.wait(load, layer)

    def copy_pages(self, copies: list[PageCopy]) -> None:
        for layout, pool in self.pools:
            for kind, source, target in copies:
                if kind == layout.kind:
                    pool[:, target] = pool[:, source]

    def snapshot_row(self, snapshot: RowSnapshot) -> None:
        """The row's page has the convolution's inputs from before its first decode, and its ring the rest."""
        net, recent = self.target.model.config.delta_net, self.rows.recent
        assert net and recent is not None
        [pool] = [pool for layout, pool in self.pools if layout.kind is KvKind.STATE]
        source, target = pool[:, snapshot.source], pool[:, snapshot.target]
        target.copy_(source)
        ring = recent[:, snapshot.row, :, :, : net.conv_size]
        old = source[:, :, net.matrix_size :].split(net.conv_size, 2)
        new = target[:, :, net.matrix_size :].split(net.conv_size, 2)
        for position, inputs in enumerate(new, snapshot.position - len(new)):
            is_old = position < snapshot.start
            inputs.copy_(old[position - snapshot.start] if is_old else ring[:, position % ring.shape[1]])

    def forward(self, buffer: int, num_decode_tokens: int, prefill: Prefill | None = None) -> None:
        """Stores the step's KV, scores its prompt logprobs, and leaves the decodes' logits for `sample`."""
        tables = self.buffers[buffer]
        prefill = prefill or Prefill(spans=[], scored=[], dp_max_tokens=num_decode_tokens, wants_hidden=True)
        inputs = tables.inputs.device[: num_decode_tokens + num_tokens(prefill.spans)]
        with self._busy():
            hidden = self._run_model(buffer, inputs, num_decode_tokens, prefill)
            if hidden is None:
                return
            for first, end in prefill.scored:
                for start in range(first, end, len(self.logits)):
                    part = slice(start, min(start + len(self.logits), end))
                    next_tokens = inputs[part, columns.NEXT_TOKEN]
                    logits, results = self._compute_logits(hidden[part]), tables.results.device[part]
                    if first in prefill.scored_as_logits:
                        write_logprobs(logits.float(), next_tokens, results)
                    else:
                        _score(logits, next_tokens, results)
            if num_decode_tokens:
                self._compute_logits(hidden[:num_decode_tokens])

    def fill(self, buffer: int, num_decode_tokens: int, spans: list[Span], counts_layers: bool) -> None:
        """Stores the draft's KV for the spans, whose inputs follow those of the decodes."""
        assert self.draft
        inputs = self.buffers[buffer].inputs.device[num_decode_tokens:][: num_tokens(spans)]
        states = self._span_states
        self._span_states = None
        with self._busy():
            if self.draft_graphs and self.draft_graphs.takes(spans):
                self.draft_graphs.fill(inputs, spans, states, counts_layers)
                return
            batch = self.draft.begin(
                buffer,
                inputs,
                self.rows,
                spans,
                wants_hidden=False,
                counts_layers=counts_layers,
                states=states,
            )
            self.draft.model.forward(batch)

    def sample(self, buffer: int, num_decode_tokens: int, query_len: int, filtered: bool) -> None:
        """TP rank 0 draws the tokens, and hands them to the other ranks on the device."""
        tables, shard, kernels = self.buffers[buffer], self.collectives.shard, self.target.kernels
        inputs = tables.inputs.device[:num_decode_tokens]
        results = tables.results.device
        with self._busy():
            if not shard.tp_rank:
                logits = self.logits[:num_decode_tokens]
                kernels.draw(logits, inputs, self.rows, tables.masks.device, filtered, results)
            if shard.tp > 1:
                drawn = results[:num_decode_tokens, columns.SAMPLED]
                drawn.copy_(self.collectives.broadcast(drawn.clone(memory_format=torch.contiguous_format)))
            kernels.accept(inputs, query_len, self.rows, results)

    def propose(
        self, buffer: int, num_decode_tokens: int, query_len: int, num_drafts: int, filtered: bool
    ) -> None:
        assert self.drafter
        tables = self.buffers[buffer]
        inputs = tables.inputs.device[:num_decode_tokens].unflatten(0, (-1, query_len))
        results = tables.results.device[:num_decode_tokens].unflatten(0, (-1, query_len))
        with self._busy():
            self.drafter.propose(DraftRound(buffer, inputs, results, self.rows, num_drafts, filtered))

    def logprobs(self, buffer: int, num_decode_tokens: int) -> None:
        results = self.buffers[buffer].results.device[:num_decode_tokens]
        with self._busy():
            _score(self.logits[:num_decode_tokens], results[:, columns.SAMPLED].clamp(min=0), results)

    def _run_model(
        self, buffer: int, inputs: Tensor, num_decode_tokens: int, prefill: Prefill
    ) -> Tensor | None:
        drafter = self.drafter or Drafter()
        hidden: Tensor | None
        if self.chunk_graphs and prefill.graph_length:
            self.await_load(prefill.awaited_load)
            hidden, states = self.chunk_graphs.forward(inputs, num_decode_tokens, prefill)
            if drafter.state_size:
                self._keep_states(drafter, states, num_decode_tokens)
            return hidden
        wants_every_token = prefill.scored or drafter.state_size
        batch = self.target.begin(
            buffer,
            inputs,
            self.rows,
            prefill.spans,
            wants_hidden=prefill.wants_hidden or drafter.needs_hidden,
            num_hidden_tokens=0 if wants_every_token else num_decode_tokens,
            dp_max_tokens=prefill.dp_max_tokens,
            dp_has_chunks=prefill.dp_has_chunks,
            taps=drafter.reads,
            counts_layers=prefill.counts_layers,
        )
        if prefill.awaited_load:
            batch = self._as_layers_arrive(batch, prefill.awaited_load)
        hidden = self.target.model.forward(batch)
        self.await_load(prefill.awaited_load)  # The draft's layers come last.
        if drafter.state_size:
            self._keep_states(drafter, drafter.states(batch, hidden), num_decode_tokens)
        return hidden

    def _keep_states(self, drafter: Drafter, states: Tensor, num_decode_tokens: int) -> None:
        drafter.keep(states[:num_decode_tokens])
        self._span_states = states[num_decode_tokens:] if len(states) > num_decode_tokens else None

    def _as_layers_arrive(self, batch: ForwardBatch, load: int) -> ForwardBatch:
        layers = itertools.count()

        def next_layer() -> None:
            batch.layer_done()
            self.await_load(load, next(layers))

        self.await_load(load, next(layers))
        return replace(batch, layer_done=next_layer)

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.logits[: len(hidden)]
        self.target.model.logits(self.target.kernels, hidden, logits)
        return logits

    @contextmanager
    def _busy(self) -> Iterator[None]:
        if self.idle_clock:
            self.idle_clock.resume()
        yield
        if self.idle_clock:
            self.idle_clock.pause()


def _score(logits: Tensor, tokens: Tensor, results: Tensor) -> None:
    write_logprobs(logits.log_softmax(1, dtype=torch.float32), tokens, results)


def write_logprobs(logprobs: Tensor, tokens: Tensor, results: Tensor) -> None:
    count = min(MAX_LOGPROBS, logprobs.shape[1])
    top = logprobs.topk(count)
    floats = results.view(torch.float32)
    floats[:, columns.LOGPROB] = logprobs.gather(1, tokens[:, None].long())[:, 0]
    results[:, columns.TOP_IDS :][:, :count] = top.indices
    floats[:, columns.TOP_LOGPROBS :][:, :count] = top.values
