"""Speculation in a plan: the real choice of how many drafts to make, and chance in place of a draft model."""

from dataclasses import dataclass
from random import Random

from kvbaton.core.sizes import Sizes
from kvbaton.core.speculation import Speculation
from kvbaton.node.draft_planner import DraftPlanner
from kvbaton.node.metrics import NodeMetrics
from kvbaton.scheduler.batch import Batch, StepOutput


@dataclass(frozen=True)
class SimulatedDrafts:
    speculation: Speculation
    acceptance: float
    """The chance that a draft is right, if those before it were."""
    cost: float
    """Of making one draft for each stream, as a share of a lone stream's step."""

    def planner(self, max_num_seqs: int, metrics: NodeMetrics) -> DraftPlanner:
        sizes = Sizes(
            target_groups=[],
            max_model_len=0,
            vocab_size=0,
            max_num_batched_tokens=0,
            max_num_seqs=max_num_seqs,
            max_decode_tokens=self.speculation.max_decode_tokens(max_num_seqs),
            use_graphs=False,
            batch_sizes=list(range(max_num_seqs + 1)),
            draft_lengths=self.speculation.lengths,
            keeps_history=False,
        )
        return DraftPlanner(self.speculation, sizes, metrics)

    def verify(self, batch: Batch, output: StepOutput, rng: Random) -> None:
        """Fills in the tokens that each decode keeps, and its next drafts."""
        output.tokens = []
        for sequence in batch.decodes:
            num_drafts = (
                0 if sequence in batch.new_decodes else min(len(sequence.drafts), batch.query_len - 1)
            )
            num_kept = 1
            while num_kept <= num_drafts and rng.random() < self.acceptance:
                num_kept += 1
            output.tokens.append([0] * num_kept)
        output.drafts = [[0] * batch.num_drafts] * len(batch.decodes)
