"""Ways to guess a sequence's next tokens, all on the device and with no sync.

A draft is drawn with the noise that the target will use at that position, and is accepted if the target draws
the same token. So a drafter decides how fast the output comes, and never what it is.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from kvbaton.core.sizes import Sizes
from kvbaton.core.speculation import MAX_DRAFTS, Speculation
from kvbaton.kernels import columns
from kvbaton.kernels.kv_interface import Rows
from kvbaton.models.collectives import Collectives
from kvbaton.models.loaded import LoadedModel
from kvbaton.models.model import ForwardBatch
from kvbaton.models.transformer import Transformer
from kvbaton.spec_decode.heads import EagleHead, NextTokenHead

M = TypeVar("M", bound=Transformer)
Head = NextTokenHead | EagleHead


@dataclass(frozen=True)
class DraftRound:
    """A step's decodes, once their rows have taken the tokens that it kept."""

    buffer: int
    inputs: Tensor
    results: Tensor
    """Both are [sequence, token, column]."""
    rows: Rows
    num_drafts: int
    filtered: bool

    def inputs_at(self, *offsets: int) -> Tensor:
        """For each sequence, a decode at each of these offsets."""
        inputs = self.inputs[:, :1].repeat(1, len(offsets), 1)
        inputs[:, :, columns.MASK] = -1
        for index, offset in enumerate(offsets):
            inputs[:, index, columns.OFFSET] = offset
        return inputs.flatten(0, 1)

    def offer(self, first: int, tokens: Tensor) -> None:
        """`tokens` is [sequence, draft], from the draft with the index `first` on."""
        table, row, count = self.rows.table, self.inputs[:, :1, columns.ROW].long(), tokens.shape[1]
        ahead = torch.arange(first + 1, first + 1 + count, device=table.device)
        table[row, columns.TOKENS + (table[row, columns.LENGTH] + ahead) % columns.RING] = tokens
        self.results[:, 0, columns.DRAFTS + first :][:, :count] = tokens


class Drafter:
    reads: tuple[int, ...] = ()
    """The layers of the target whose input it needs."""
    needs_hidden = False
    state_size = 0
    """For a head: the width of the target's state that it takes with each token."""
    rests = False
    """Whether it has nothing to do in a step that makes no drafts."""

    def states(self, target: ForwardBatch, hidden: Tensor | None) -> Tensor:
        """For a head: those of all tokens, once the target's forward pass has run."""
        raise NotImplementedError

    def keep(self, states: Tensor) -> None:
        """For a head: the decodes' states, to propose from."""
        raise NotImplementedError

    def propose(self, step: DraftRound) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class NgramDrafter(Drafter):
    """Finds the longest earlier match of the latest tokens, and repeats what followed it."""

    shortest: int
    longest: int

    def propose(self, step: DraftRound) -> None:
        table, history = step.rows.table, step.rows.history
        assert history is not None
        row = step.inputs[:, :1, columns.ROW].long()
        every = torch.arange(history.shape[1], device=table.device)
        length = table[row, columns.LENGTH].long()
        latest = (length - torch.arange(MAX_DRAFTS + 1, device=table.device)).clamp(min=0)
        history[row, latest] = ending = table[row, columns.TOKENS + latest % columns.RING]
        if not step.num_drafts:
            return
        tokens, matching = history[row[:, 0]], every < length
        matched = torch.zeros_like(matching, dtype=torch.int8)
        for back in range(min(self.longest, len(every))):
            matching[:, :back] = False
            matching[:, back:] &= tokens[:, : len(every) - back] == ending[:, back, None]
            matched += matching
        most, from_end = matched.flip(1).max(1, keepdim=True)  # The latest among equals.
        end = len(every) - 1 - from_end
        # A match that is nearer than the drafts are many is a cycle, which goes on.
        following = end + 1 + torch.arange(step.num_drafts, device=table.device) % (length - end).clamp(min=1)
        drafts = tokens.gather(1, following.clamp(max=len(every) - 1))
        step.offer(0, torch.where(most >= self.shortest, drafts, -1))


class _LearnedDrafter(Drafter, Generic[M]):
    def __init__(self, draft: LoadedModel[M], collectives: Collectives, sizes: Sizes) -> None:
        self._draft = draft
        self._collectives = collectives
        max_num_seqs = min(sizes.max_num_seqs, sizes.max_decode_tokens // 2)  # More could verify no draft.
        self._logits = draft.model.head.new_full((max_num_seqs, sizes.vocab_size), -torch.inf)
        self._drawn = self._logits.new_zeros(len(self._logits), columns.RESULT_WIDTH, dtype=torch.int32)

    def _draw(self, step: DraftRound, index: int, hidden: Tensor, vocabulary: Tensor | None = None) -> None:
        logits, drawn = self._logits[: len(hidden)], self._drawn[: len(hidden)]
        if vocabulary is None:
            self._draft.model.logits(self._draft.kernels, hidden, logits)
        else:
            own = hidden.new_empty(len(hidden), len(vocabulary))
            self._draft.model.logits(self._draft.kernels, hidden, own)
            logits.index_copy_(1, vocabulary, own)
        if not self._collectives.shard.tp_rank:
            self._draft.kernels.draw(logits, step.inputs_at(index), step.rows, drawn, step.filtered, drawn)
        step.offer(index, self._collectives.broadcast(drawn[:, columns.SAMPLED].contiguous())[:, None])


class ModelDrafter(_LearnedDrafter[Transformer]):
    """A smaller model of the same vocabulary. It rests in a step with no drafts, and catches up later."""

    rests = True

    def propose(self, step: DraftRound) -> None:
        for index in range(step.num_drafts):
            # It has seen every draft but the last, so at most two tokens are new to it.
            inputs = step.inputs_at(index) if index else step.inputs_at(-1, 0)
            batch = self._draft.begin(step.buffer, inputs, step.rows, [], wants_hidden=True)
            hidden = self._draft.model.forward(batch)
            assert hidden is not None
            self._draw(step, index, hidden if index else hidden[1::2].contiguous())


class HeadDrafter(_LearnedDrafter[Head]):
    """A head's KV at a position comes from the target's state there and the next token."""

    def __init__(self, draft: LoadedModel[Head], collectives: Collectives, sizes: Sizes) -> None:
        super().__init__(draft, collectives, sizes)
        self.reads = draft.model.reads
        self.needs_hidden = not self.reads
        self.state_size = len(draft.model.norm)
        self._of_decodes = draft.model.head.new_zeros(sizes.max_decode_tokens, self.state_size)

    def states(self, target: ForwardBatch, hidden: Tensor | None) -> Tensor:
        return self._draft.model.first_states(target, hidden)

    def keep(self, states: Tensor) -> None:
        self._of_decodes[: len(states)] = states

    def propose(self, step: DraftRound) -> None:
        model, kept = self._draft.model, step.results[:, :1, columns.KEPT]
        inputs = step.inputs.clone()
        inputs[:, :, columns.OFFSET] -= kept
        inputs = inputs.flatten(0, 1)
        states = self._of_decodes[: len(inputs)]
        # Even with no drafts to make, it stores its KV, which takes a small part of one layer.
        for index in range(max(1, step.num_drafts)):
            own = self._draft.begin(
                step.buffer, inputs, step.rows, [], wants_hidden=step.num_drafts > 0, taps=(1,), states=states
            )
            if (hidden := model.forward(own)) is None:
                return
            states = model.next_states(own, hidden)
            if not index:
                firsts = torch.arange(0, len(inputs), step.inputs.shape[1], device=inputs.device)
                last = firsts + (kept[:, 0] - 1).clamp(min=0)
                hidden, states = hidden[last], states[last]
            self._draw(step, index, hidden, model.vocabulary)
            inputs = step.inputs_at(index)


def choose_drafter(
    speculation: Speculation | None, draft: LoadedModel[Any], collectives: Collectives, sizes: Sizes
) -> Drafter | None:
    """The n-gram drafter has no model, and does not look at `draft`."""
    if not speculation:
        return None
    if speculation.method == "ngram":
        return NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    return (HeadDrafter if speculation.has_head else ModelDrafter)(draft, collectives, sizes)
