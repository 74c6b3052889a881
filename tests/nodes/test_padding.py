"""Batches are padded to the sizes that have graphs. This is that path, on the CPU, with nothing captured."""

import pytest

from kvbaton.core.sampling import Sampling
from kvbaton.engine import engine
from kvbaton.engine.graphs import Graphs
from kvbaton.engine.step import write_steps
from kvbaton.scheduler.batch import Batch, Chunk
from kvbaton.scheduler.sequence import Sequence
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle
from tests.support.workload import run_mixed_workload


@pytest.fixture
def nodes(tiny, monkeypatch):
    choose_sizes = engine.choose_sizes
    monkeypatch.setattr(
        engine, "choose_sizes", lambda *a, **options: choose_sizes(*a, **options | {"use_graphs": True})
    )
    monkeypatch.setattr(Graphs, "capture", lambda *_: None)
    with Nodes(tiny(), num_blocks=30, max_num_batched_tokens=24, max_num_seqs=20) as nodes:
        yield nodes


def test_padding_changes_no_answer(tiny, nodes):
    assert nodes.decoder.engine.sizes.batch_sizes == [0, 1, 2, 4, 8, 16, 20]
    oracle = Oracle(tiny())
    for reply in run_mixed_workload(nodes, seed=0):
        reply.check(oracle, greedy=False)


def test_dp_ranks_replay_graphs_of_one_size_or_none_does(nodes):
    sizes = nodes.decoder.engine.sizes
    sequence = Sequence(
        tokens=[1] * 9, prompt_length=9, sampling=Sampling(11), pages=[0], row=0, num_computed_tokens=9
    )
    busy, idle, prefilling = Batch(decodes=[sequence] * 3), Batch(), Batch(chunks=[Chunk(sequence, 0, 7)])

    def shapes(*batches):
        """For each step: its tokens, the most that any DP rank has, and whether it replays a graph."""
        steps = write_steps(batches, sizes, [])
        most = [step.prefill.dp_max_tokens if step.prefill else len(step.inputs) for step in steps]
        return [(len(step.inputs), each, not step.prefill) for step, each in zip(steps, most, strict=True)]

    assert shapes(busy, idle) == [(4, 4, True), (4, 4, True)]
    assert shapes(busy, idle, prefilling) == [(4, 7, False), (1, 7, False), (7, 7, False)]
