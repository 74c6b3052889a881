"""Masks reach the node through shared memory, with one bell for all workers."""

import os
import random

import numpy as np
import psutil
import pytest

from kvbaton.core.sampling import Constraint
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text.grammar import SMALLEST_ROUND, Grammars, compiler_settings
from kvbaton.text.grammar_mailbox import Mailbox, MailboxShape
from kvbaton.text.matcher import Compiler
from tests.support.cluster import wait_until

MAX_DRAFTS = 2


@pytest.fixture
def grammars(tiny):
    grammars = Grammars(Checkpoint(str(tiny())), max_workers=8, max_drafts=MAX_DRAFTS, wake=lambda: None)
    yield grammars
    grammars.stop()


def start(grammars, regex, num_samples=1):
    grammar = grammars.compile(Constraint("regex", regex), [], num_samples)
    wait_until(lambda: take_all(grammars) or grammar.first_masks.done(), seconds=30)
    return grammar


def take_all(grammars, spare_seconds=None):
    return [answer for answers in grammars.take(spare_seconds) for answer in answers]


def take(grammars, count):
    answers = take_all(grammars, 1)
    wait_until(lambda: answers.extend(take_all(grammars)) or len(answers) >= count, seconds=30)
    assert len(answers) == count
    return answers


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def test_each_sample_gets_its_own_masks_while_other_requests_come_and_go(grammars, tiny):
    compiler, rng = Compiler(**compiler_settings(Checkpoint(str(tiny())))), random.Random(0)
    matchers = {}
    for regex in ["([a-c][0-9]){999}", "(x[yz]|y[0-4]{2}){999}", "q{999}"]:
        grammar = start(grammars, regex, num_samples=3)
        matchers |= {(grammar, sample): compiler.compile("regex", regex) for sample in range(3)}
    for _ in range(20):
        leaver = start(grammars, "a{9}")
        grammars.advance(leaver, 0, allowed(leaver.first_masks.result()[0])[:1], [])
        expected = {}
        for grammar, sample in rng.sample(list(matchers), 6):
            matcher = matchers[grammar, sample]
            walker, path = matcher.copy(), []
            for _ in range(1 + 2 * MAX_DRAFTS):
                path.append(rng.choice(allowed(walker.masks()[0])))
                walker.advance(path[-1])
            cut = rng.randint(1, 1 + MAX_DRAFTS)
            tokens, drafts = path[:cut], path[cut : cut + rng.randint(0, MAX_DRAFTS)]
            for token in tokens:
                matcher.advance(token)
            expected[grammar, sample] = matcher.masks(drafts)
            grammars.advance(grammar, sample, tokens, drafts)
        os.eventfd_write(grammars._bell, 1)
        grammars.close(leaver)  # Its notice may be on the way.
        answers = take(grammars, len(expected))
        assert {(each.grammar, each.sample): list(map(bytes, each.masks)) for each in answers} == expected


def test_a_grammar_whose_request_does_not_run_yet_sleeps_through_other_steps(grammars):
    start(grammars, "a+")
    [waiting] = psutil.Process(grammars._server.process.pid).children()
    running = start(grammars, "b+")
    token = allowed(running.first_masks.result()[0])[0]

    def count_wakings():
        return sum(psutil.Process(each.id).num_ctx_switches().voluntary for each in waiting.threads())

    before = count_wakings()
    for _ in range(100):
        grammars.advance(running, 0, [token], [])
        take(grammars, 1)
    assert count_wakings() - before < 5


def test_the_steps_that_a_paused_request_hears_do_not_count_against_its_cpu_time(grammars, monkeypatch):
    monkeypatch.setattr("kvbaton.text.grammar.CPU_SECONDS", 0.2)
    paused = start(grammars, "a+", num_samples=128)
    [worker] = psutil.Process(grammars._server.process.pid).children()
    token = allowed(paused.first_masks.result()[0])[0]
    grammars.advance(paused, 0, [token], [])
    take(grammars, 1)
    while sum(worker.cpu_times()) < 0.4:
        os.eventfd_write(grammars._bell, 1)
    grammars.advance(paused, 0, [token], [])
    assert token in allowed(take(grammars, 1)[0].masks[0])


def test_a_closed_grammar_leaves_no_descriptor_in_the_node_or_the_server(grammars):
    grammars.close(start(grammars, "a"))
    node, server = psutil.Process(), psutil.Process(grammars._server.process.pid)
    in_node, in_server = node.num_fds(), server.num_fds()
    closed = [start(grammars, "a") for _ in range(5)]
    for grammar in closed:
        grammars.close(grammar)
    wait_until(lambda: node.num_fds() <= in_node and server.num_fds() <= in_server, seconds=10)


def test_a_question_is_read_once_and_only_when_all_its_bytes_are_there():
    shape = MailboxShape(num_samples=1, max_masks=1 + MAX_DRAFTS, num_words=1)
    with open(os.memfd_create("masks"), "r+b", buffering=0) as file:
        node, worker = Mailbox(file.fileno(), shape), Mailbox(file.fileno(), shape)
        assert not list(worker.questions())
        for tokens, drafts in [([7], []), ([7], []), ([1 << 20] * 3, [1 << 19] * 2), ([8], [9])]:
            old = os.pread(file.fileno(), 4096, 0)
            node.ask(0, tokens, drafts)
            new = os.pread(file.fileno(), 4096, 0)
            length = len(new.rstrip(b"\0"))
            for index in (index for index in range(length) if old[index] != new[index]):
                os.pwrite(file.fileno(), new[:index] + old[index : index + 1] + new[index + 1 :], 0)
                assert not list(worker.questions())
            os.pwrite(file.fileno(), new, 0)
            assert [(each.tokens, each.drafts) for each in worker.questions()] == [(tokens, drafts)]
            assert not list(worker.questions())


def test_many_masks_are_handed_over_while_a_slower_one_is_still_awaited(grammars):
    slow = start(grammars, "a{9}")
    [worker] = psutil.Process(slow.server.process.pid).children()
    quick = start(grammars, "a{9}", num_samples=SMALLEST_ROUND)
    token = allowed(slow.first_masks.result()[0])[:1]
    worker.suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, seconds=10)
    grammars.advance(slow, 0, token, [])
    for sample in range(SMALLEST_ROUND):
        grammars.advance(quick, sample, token, [])
    rounds = grammars.take(30)
    assert [each.grammar for each in next(rounds)] == [quick] * SMALLEST_ROUND
    worker.resume()
    assert [each.grammar for answers in rounds for each in answers] == [slow]
