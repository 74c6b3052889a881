"""The real scheduler and pipeline, against a device made of dictionaries that runs as late as it may."""

from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.core.sampling import Sampling
from kvbaton.scheduler.pipeline import Pipeline
from kvbaton.scheduler.prefix import PageHashes
from kvbaton.scheduler.scheduler import PATIENCE, Scheduler
from kvbaton.scheduler.sequence import Sequence, Status

PAGE = 4
STOP = 0


@dataclass(eq=False, kw_only=True)
class Named(Sequence):
    cancelled: bool = False
    prompt: list = field(default_factory=list)


def next_token(context, index):
    return hash((*context, index)) % 23


def reference(sequence):
    tokens = list(sequence.prompt)
    while len(tokens) < sequence.max_length and (len(tokens) == len(sequence.prompt) or tokens[-1] != STOP):
        tokens.append(next_token(tokens, sequence.index))
    return tokens


class Node:
    """A page holds the tokens themselves, so a wrong or clobbered page gives a wrong next token."""

    def __init__(self, pages, rows, step_tokens, depth, drafts=0, caches=False, rng=None):
        self.scheduler = Scheduler(
            num_pages=pages,
            page_size=PAGE,
            max_num_seqs=rows,
            max_num_batched_tokens=step_tokens,
            max_drafts=drafts,
            max_loras=1,
        )
        self.drafts, self.caches, self.rng = drafts, caches, rng
        self.pipeline = Pipeline(self, depth)
        self.depth, self.step_tokens = depth, step_tokens
        self.kv, self.rows, self.slots = {}, {}, {}
        self.calls, self.transfers, self.zombies = [], [], 0

    def tick(self):
        for sequence in self.scheduler.admit():
            if sequence.status is Status.RECEIVING:
                self.transfers.append(
                    (sequence, sequence.tokens[sequence.num_cached_tokens : -1], list(sequence.pages))
                )
        width = self.rng.randint(1, 1 + self.drafts) if self.drafts else 1
        return self.pipeline.tick(self.scheduler.schedule(width) or None)

    def end_transfer(self, complete):
        sequence, tokens, pages = self.transfers.pop(0)
        self.write(pages, sequence.num_cached_tokens, tokens if complete else [-1] * len(tokens))
        self.scheduler.received(sequence, complete=complete)

    def write(self, pages, start, tokens):
        for position, token in enumerate(tokens, start):
            self.kv[pages[position // PAGE], position % PAGE] = token

    def launch(self, slot, batch):
        assert slot not in self.slots, "the slot's last step has not been read"
        assert len(self.slots) < self.depth
        assert len(batch.decodes) + sum(chunk.end - chunk.start for chunk in batch.chunks) <= self.step_tokens
        assert all(1 <= sequence.inflight_refs <= 2 for sequence in batch.decodes)
        self.calls.append("launch")
        self.slots[slot] = {
            "joins": {each.row: (len(each.tokens) - 1, each.tokens[-1]) for each in batch.new_decodes},
            "chunks": [
                (list(c.sequence.pages), c.start, c.sequence.tokens[c.start : c.end]) for c in batch.chunks
            ],
            "decodes": [
                (each.row, list(each.pages), each.index, each.max_length - 1) for each in batch.decodes
            ],
        }

    def finalize(self, slot, batch):
        assert list(self.slots) == [slot], "masks would miss the token of the step before"
        self.calls.append("finalize")

    def commit(self, slot, batch):
        self.calls.append("commit")
        step, tokens = self.slots.pop(slot), []
        for _, source, target in batch.copies:
            self.kv |= {(target, offset): self.kv.get((source, offset)) for offset in range(PAGE)}
        self.rows |= step["joins"]
        for chunk in step["chunks"]:
            self.write(*chunk)
        for row, pages, _, last in step["decodes"]:
            position, token = self.rows[row]
            for ahead in range(batch.query_len):  # Every draft leaves its KV, and most drafts are wrong.
                self.write(pages, min(position + ahead, last), [-2 if ahead else token])
        kept = []
        for row, pages, index, last in step["decodes"]:
            kept.append(
                min(self.rng.randint(1, batch.query_len) if self.drafts else 1, last - self.rows[row][0])
            )
            tokens.append([])
            for _ in range(kept[-1]):
                length = self.rows[row][0] + 1
                self.write(pages, length - 1, [self.rows[row][1]])
                context = [self.kv[pages[at // PAGE], at % PAGE] for at in range(length)]
                tokens[-1].append(next_token(context, index))
                self.rows[row] = (length, tokens[-1][-1])
        self.zombies += sum(kept) - sum(self.scheduler.commit(batch, tokens))

    def add(self, prompt, max_tokens, n=1, remote=False, lora=None, priority=0):
        common = {
            "tokens": list(prompt),
            "prompt_length": len(prompt),
            "sampling": Sampling(max_tokens=max_tokens, stop_token_ids={STOP}),
            "has_prefiller": remote,
            "prompt": prompt,
            "lora": lora,
            "priority": priority,
        }
        samples = [Named(index=index, **common) for index in range(n)]
        samples[0].siblings, samples[0].hashes = samples[1:], PageHashes(PAGE) if self.caches else None
        self.scheduler.add(samples[0])
        return samples

    def drain(self):
        for _ in range(10_000):
            if not self.tick():
                if not self.transfers:
                    return
                self.end_transfer(True)
        raise AssertionError("no progress")


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True), st.integers(6, 20), st.integers(3, 8), st.sampled_from([1, 2]))
def test_every_sequence_gets_its_own_tokens_and_every_page_comes_back(rng, pages, rows, depth):
    drafts, caches = rng.choice([0, 3]), rng.random() < 0.7
    node, requests = Node(pages, rows, rng.randint(rows, 12), depth, drafts, caches, rng), []
    for _ in range(120):
        dice = rng.random()
        if dice < 0.15:
            prompt = rng.choices(range(1, 23), k=rng.randint(1, 15))
            if requests and rng.random() < 0.6:
                prompt = (rng.choice(rng.choice(requests)).tokens[: rng.randint(1, 18)] + prompt)[:20]
            room = pages * PAGE - len(prompt)
            settings = {
                "n": rng.choice([1, 1, 3]),
                "remote": rng.random() < 0.5,
                "priority": rng.choice([0, 0, 1]),
            }
            requests.append(node.add(prompt, rng.randint(1, room), **settings))
        elif dice < 0.2 and requests:
            for sample in rng.choice(requests):
                sample.cancelled = True
                if sample.status is not Status.FINISHED:
                    node.scheduler.finish(sample)
        elif dice < 0.4 and node.transfers:
            node.end_transfer(complete=rng.random() < 0.8)
        else:
            node.tick()
    node.drain()
    for sample in (sample for request in requests for sample in request):
        assert sample.status is Status.FINISHED
        assert sample.tokens == reference(sample)[: len(sample.tokens) if sample.cancelled else None]
    assert node.scheduler.pool.in_use == 0
    assert not node.scheduler.num_reserved_seqs and len(node.scheduler._free_rows) == rows
    refill = node.add([1], 1, n=rows)
    node.drain()
    assert all(len(sample.tokens) == 2 for sample in refill), "a row or a share of max_num_seqs leaked"


def test_the_next_step_is_launched_before_the_last_is_committed():
    orders = {}
    for depth in (1, 2):
        node = Node(8, 2, 8, depth)
        node.add([5, 6], 2)
        node.drain()
        orders[depth] = " ".join(node.calls)
    assert orders[1] == "launch finalize commit launch finalize commit"
    assert orders[2] == "launch finalize launch commit finalize commit"


def test_a_zombie_keeps_its_pages_until_its_last_step_is_committed():
    prompt = next(
        [token, other]
        for token in range(1, 23)
        for other in range(1, 23)
        if not next_token([token, other], 0)
    )
    node = Node(2, 2, 8, depth=2)
    [zombie] = node.add(prompt, 5)
    node.tick()
    [newcomer] = node.add([1] * 7, 1, remote=True)
    node.tick()
    assert (zombie.status, zombie.inflight_refs, zombie.tokens) == (Status.FINISHED, 1, [*prompt, STOP])
    assert not node.scheduler.admit()
    node.drain()
    assert (node.zombies, zombie.tokens, newcomer.tokens) == (1, [*prompt, STOP], reference(newcomer))


def test_a_request_starts_with_the_samples_that_fit_and_the_rest_follow():
    node = Node(64, 4, 8, depth=2, caches=True)
    node.add([5] * 2, 9)
    samples = node.add([6] * (PAGE + 1), 3, n=4)
    for _ in range(3):
        node.tick()
    assert [sample.status for sample in samples] == [Status.RUNNING] * 3 + [Status.WAITING]
    node.drain()
    assert [sample.tokens for sample in samples] == list(map(reference, samples))
    assert samples[-1].num_cached_tokens == PAGE


def test_only_requests_with_adapters_wait_behind_one_that_has_no_lora_slot():
    node = Node(64, 8, 8, depth=2)
    sequences = [node.add([5, 6], 3, lora=lora)[0] for lora in ("a", "b", "a", None)]
    assert node.scheduler.admit() == [sequences[0], sequences[3]]
    node.drain()
    assert [each.tokens for each in sequences] == list(map(reference, sequences))


@pytest.mark.parametrize("rows", [1, 8], ids=["in the queue", "in the batch"])
def test_short_prompts_overtake_a_long_one_but_only_for_a_while(rows):
    node, shorts = Node(256, rows, 8, depth=1), []
    [long] = node.add([5] * 60, 1)
    while long.status is not Status.FINISHED:  # They come faster than they can be computed.
        shorts += [node.add([6] * 6, 1)[0] for _ in range(2)]
        node.tick()
    assert 20 <= sum(each.status is Status.FINISHED for each in shorts) <= PATIENCE * 60 / 6


@pytest.mark.parametrize(("pages", "rows"), [(64, 2), (8, 8)], ids=["for a row", "for pages"])
def test_an_urgent_request_preempts_the_least_urgent_one_and_no_equal(pages, rows):
    node = Node(pages, rows, 32, depth=2)
    low, middle = (node.add([priority] * 9, 7, priority=priority)[0] for priority in (2, 1))
    node.tick()
    [equal] = node.add([3] * 9, 2, priority=2)
    node.tick()
    assert not node.scheduler.num_preemptions
    [urgent] = node.add([4] * 9, 2, priority=0)
    while urgent.status is Status.WAITING:
        node.tick()
    assert (low.status, middle.status, equal.status) == (Status.WAITING, Status.RUNNING, Status.WAITING)
    node.drain()
    assert all(each.tokens == reference(each) for each in (low, middle, equal, urgent))


def test_the_cache_evicts_the_least_recently_used_and_a_prefix_after_its_ending():
    node = Node(8, 2, 16, depth=2, caches=True)
    old, used, new = ([first] * (2 * PAGE + 1) for first in (1, 2, 3))

    def hit(prompt):
        [sequence] = node.add(prompt, 1)
        node.scheduler.admit()
        found = sequence.num_cached_tokens
        node.drain()
        return found

    assert [hit(prompt) for prompt in (used, old, used, new)] == [0, 0, 2 * PAGE, 0]
    assert (node.scheduler.pool.in_use, len(node.scheduler.pool._hashes)) == (0, 6)
    assert hit([4] * (2 * PAGE + 1)) == 0  # Takes the two empty pages, and one more.
    assert [len(node.scheduler.match(node.add(each, 1)[0])) for each in (old, used, new)] == [1, 2, 2]
