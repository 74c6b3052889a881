"""A grammar that runs away, or that is merely slow, costs its own request and no other."""

import re
import shutil

import psutil
import pytest
from tokenizers import Tokenizer

from kvbaton.daemon import runtime
from kvbaton.text import grammar
from tests.nodes.test_generation import PROMPT, text
from tests.support.cluster import wait_until
from tests.support.nodes import Nodes
from tests.support.oracle import Oracle

BOMB = "a?" * 130_000 + "b"
"""Its lexer takes gigabytes, as soon as a mask reaches it."""
LETTERS = {"constraint": {"regex": "[a-z]{40}"}, "max_tokens": 50, "temperature": 1, "seed": 1}


@pytest.fixture(scope="module")
def shared_nodes(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "QUEUED_GRAMMARS", 1)
        nodes = Nodes(tiny(), prefiller=None, max_num_seqs=4)
    with nodes:
        yield nodes


@pytest.fixture
def nodes(shared_nodes):
    shared_nodes.generate(PROMPT, constraint={"regex": "a"})
    wait_until(lambda: not workers(shared_nodes), seconds=10)
    yield shared_nodes
    shared_nodes.wait_until_clean()


def server(nodes):
    return psutil.Process(nodes.decoder.grammars._server.process.pid)


def workers(nodes):
    return server(nodes).children()


@pytest.mark.parametrize("num_harmless_tokens", [0, 5])
def test_a_grammar_that_takes_too_much_memory_is_killed_whenever_it_does(nodes, num_harmless_tokens):
    before = psutil.Process().memory_info().rss
    bomb = nodes.submit(PROMPT, constraint={"regex": f"[xy]{{{1 + num_harmless_tokens}}}{BOMB}"})
    _, bystander = nodes.finish(bomb, nodes.submit(PROMPT, **LETTERS))
    assert str(bomb.error) == "the regex is too costly: it took more than 384 MiB; simplify it"
    assert bool(bomb.tokens()) == bool(num_harmless_tokens)
    assert re.fullmatch("[a-z]{40}", text(bystander))
    assert psutil.Process().memory_info().rss - before < 100 << 20


def test_a_grammar_that_takes_too_long_is_killed(nodes, monkeypatch):
    monkeypatch.setattr(grammar, "CPU_SECONDS", 0.02)
    error = nodes.generate(PROMPT, constraint={"regex": BOMB}).error
    assert "the regex is too costly: it took more than 0.02 s of CPU time" in str(error)


def test_a_cancel_kills_a_grammar_that_is_still_compiling(nodes):
    reply = nodes.submit(PROMPT, constraint={"regex": BOMB})
    wait_until(lambda: reply.request.grammar.channel and workers(nodes), seconds=10)
    [worker] = workers(nodes)
    worker.suspend()  # It can neither end by itself nor reach a limit.
    nodes.cancel(reply)
    wait_until(lambda: not worker.is_running(), seconds=10)
    nodes.run_until(lambda: nodes.decoder.idle)


def test_others_go_on_while_a_mask_is_late_and_then_so_does_its_sequence(nodes, tiny):
    undisturbed = nodes.generate(PROMPT, n=2, **LETTERS)
    wait_until(lambda: not workers(nodes), seconds=10)
    slow = nodes.submit(PROMPT, n=2, **LETTERS)
    nodes.run_until(lambda: len(slow.tokens()) >= 3)
    [worker] = workers(nodes)
    worker.suspend()
    before = nodes.metric(nodes.decoder, "late_masks_total")
    nodes.generate(PROMPT, max_tokens=60).check(Oracle(tiny()))
    assert not slow.done and 1 <= nodes.metric(nodes.decoder, "late_masks_total") - before <= 12
    worker.resume()
    nodes.finish(slow)
    for sample in range(2):
        assert slow.tokens(sample) == undisturbed.tokens(sample)
        assert slow.logprobs(sample) == pytest.approx(undisturbed.logprobs(sample), abs=2e-4)


def test_workers_are_few_however_many_requests_wait(nodes):
    replies = [nodes.submit(PROMPT, constraint={"regex": f"x{index}"}) for index in range(12)]
    wait_until(
        lambda: nodes.decoder.decoder.take_masks() or replies[4].request.grammar.first_masks.done(),
        seconds=20,
    )
    assert len(workers(nodes)) == 5
    assert [text(reply) for reply in nodes.finish(*replies)] == [f"x{index}" for index in range(12)]


@pytest.mark.parametrize("victim", [server, lambda nodes: workers(nodes)[0]], ids=["server", "worker"])
def test_a_lost_process_fails_its_requests_clearly_and_the_next_one_works(nodes, victim):
    reply = nodes.submit(PROMPT, **LETTERS)
    nodes.run_until(reply.tokens)
    victim(nodes).kill()
    assert "the process that ran the grammar was lost" in str(nodes.finish(reply)[0].error)
    assert re.fullmatch("[a-z]{40}", text(nodes.generate(PROMPT, **LETTERS)))


def test_a_worker_that_is_lost_before_its_request_is_queued_fails_it_too(nodes):
    reply = nodes.submit(PROMPT, **LETTERS)
    own, take_masks = reply.request.grammar, nodes.decoder.decoder.take_masks
    wait_until(lambda: take_masks() or own.first_masks.done(), seconds=20)
    workers(nodes)[0].kill()
    wait_until(lambda: take_masks() or own.error, seconds=10)  # As steps do, while it waits for an adapter.
    nodes.run_until(lambda: reply.done, seconds=10)
    assert "the process that ran the grammar was lost" in str(reply.error)


@pytest.mark.parametrize("num_extra", [1, 70])
def test_a_tokenizer_may_have_more_tokens_than_the_model(tiny, tmp_path, num_extra):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    with Nodes(folder, prefiller=None) as nodes:
        expected = nodes.generate(PROMPT, **LETTERS).tokens()
        vocab_size = nodes.decoder.admission.vocab_size
    tokenizer.add_special_tokens(
        [f"<{i}>" for i in range(tokenizer.get_vocab_size(), vocab_size + num_extra)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    with Nodes(folder, prefiller=None) as nodes:
        assert nodes.generate(PROMPT, **LETTERS).tokens() == expected
        error = nodes.generate(PROMPT, constraint={"grammar": f"start: <[{vocab_size}]>"}).error
    assert "it needs a token that the model lacks" in str(error)


def test_grammars_beyond_the_descriptor_limit_wait_their_turn(tiny, monkeypatch):
    monkeypatch.setattr(runtime, "count_descriptors", lambda: 6)
    counts, fork = [], grammar._ServerProcess.fork
    with Nodes(tiny(), prefiller=None) as nodes:

        def counting_fork(*arguments):
            counts.append(len(nodes.decoder.grammars._workers))
            return fork(*arguments)

        monkeypatch.setattr(grammar._ServerProcess, "fork", counting_fork)
        replies = nodes.finish(*(nodes.submit(PROMPT, **LETTERS) for _ in range(5)))
    assert all(re.fullmatch("[a-z]{40}", text(each)) for each in replies)
    assert max(counts) == 2
