"""A quick share of the schedules, and proof that they notice when a safeguard is taken out."""

import itertools
import re
from dataclasses import replace

import msgspec
import pytest

from kv_messenger import Receiver, Sender
from kv_messenger.peers import Side
from kvbaton.daemon.input_processor import InputProcessor
from kvbaton.scheduler.batch import PageCopy
from kvbaton.scheduler.host_tier import HostTier
from kvbaton.scheduler.lora_slots import LoraSlots
from kvbaton.scheduler.pages import PagePool
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.states import StatePages
from kvbaton.scheduler.windows import WindowPages
from prefiller.duty import Prefiller
from tests.simulation.schedule import Violation, simulate

QUICK_SHARE = range(1000)
HUNTING_GROUND = range(550, 6000)
"""The rarest races come once in about 400 schedules. Any start would do, and this one meets them early."""


def test_no_schedule_breaks_a_rule():
    tally = simulate(QUICK_SHARE)
    hazards = ["crashes", "freezes", "links cut", "links muted", "pages lost", "preemptions", "zombie tokens"]
    hazards += [f"cancels while {stage}" for stage in ("waiting", "receiving", "running")]
    hazards += [f"transfers {how} from a prefiller's cache" for how in ("wholly", "partly")]
    hazards += [f"partial transfers from a prefiller that has {how}" for how in ("less", "as much", "more")]
    hazards += [
        "local prefills after a hit",
        "drafts accepted",
        "drafts rejected",
        "draft models that caught up",
    ]
    hazards += ["tokens of an adapter", "adapters that replaced another", "requests that name their own node"]
    hazards += ["steps that decode and serve a peer", "peers served while waiting for KV"]
    hazards += ["refusals by a node that waits for KV", "steps on a prefill lane"]
    hazards += ["snapshots of state", "snapshots of streams", "steps after a window has moved on"]
    hazards += [
        each.format(kind)
        for each in ("copies of {} pages", "{} pages written")
        for kind in ("window", "state")
    ]
    hazards += ["loads from the host", "layers that ran as they came from the host", "prefetches"]
    hazards += ["pulls by a prefiller", "pulls by a decoder", "pulls cut short"]
    assert [hazard for hazard in hazards if tally[hazard] < 20] == [], "the schedules have grown tame"
    assert tally["transfers"] > len(QUICK_SHARE)


def test_a_seed_replays_event_for_event():
    def trace():
        lines = []
        simulate(range(30), trace=lines.append)
        return [line.partition(" (")[0] for line in lines]  # The arguments hold nonces and addresses.

    assert trace() == trace()


def without_the_drain_rule(patch):
    cancel = Receiver._cancel

    def end_at_once(self, transfer, reason):
        cancel(self, transfer, reason)
        if transfer.asked:
            self._end(transfer, reason)

    patch.setattr(Receiver, "_cancel", end_at_once)


def without_generations(patch):
    fetch = Receiver._fetch

    def take_the_lowest_free_tag(self, request):
        self._tags = itertools.count()
        fetch(self, request)

    patch.setattr(Receiver, "_fetch", take_the_lowest_free_tag)


def without_the_zombies_reference(patch):
    free = Scheduler._free

    def release_at_once(self, sequence):
        if sequence.row >= 0:  # Only decodes: a transfer's reference stays.
            self.pool.release(sequence.pages)
            sequence.pages, sequence.hashes = [], None
        free(self, sequence)

    patch.setattr(Scheduler, "_free", release_at_once)


def without_the_senders_wait_for_its_writes(patch):
    stop = Sender._stop

    def stop_at_once(self, job, reason, *_):
        job.num_reads = 0
        stop(self, job, reason)

    patch.setattr(Sender, "_stop", stop_at_once)


def without_waiting_for_every_counter(patch):
    arm = Receiver._arm

    def wait_for_the_first(self, transfer):
        arm(self, transfer)
        transfer.unarmed = {min(transfer.unarmed, key=lambda link: link.rank)}

    patch.setattr(Receiver, "_arm", wait_for_the_first)


def without_waiting_for_the_fence(patch):
    fence = Receiver._fence

    def end_at_once(self, peer, reason):
        fence(self, peer, reason)
        for transfer in self._of(peer):
            self._end(transfer, reason)

    patch.setattr(Receiver, "_fence", end_at_once)


def without_checksums(patch):
    patch.setattr(Receiver, "_arrive", lambda self, transfer: self._end(transfer, None))


def without_heartbeats(patch):
    patch.setattr(Side, "_check_pulses", lambda self: None)


def without_waiting_for_a_page_before_caching_it(patch):
    admit = Scheduler.admit

    def cache_at_once(self):
        admitted = admit(self)
        for sequence in admitted:
            self.cache.offer(sequence, len(sequence.tokens) - 1)
            sequence.num_offered_pages = sequence.num_cached_tokens // self.page_size
        return admitted

    patch.setattr(Scheduler, "admit", cache_at_once)


def without_skipping_the_pages_that_the_receiver_holds(patch):
    claim = Sender._claim

    def send_from_the_first(self, chunk):
        held = self._jobs[chunk.job].request.held
        return claim(self, replace(chunk, pages=chunk.pages[:held] + chunk.pages))

    patch.setattr(Sender, "_claim", send_from_the_first)


def without_waiting_for_an_adapters_last_holder(patch):
    release = LoraSlots.release

    def free_the_slot_at_once(self, lora):
        release(self, lora)
        if lora in self._slots:
            self._idle[lora] = None

    patch.setattr(LoraSlots, "release", free_the_slot_at_once)


def without_the_adapter_in_the_page_hashes(patch):
    prepare = InputProcessor.prepare

    def hash_as_for_the_base_model(self, tokens, extras):
        inputs, _ = prepare(self, tokens, msgspec.structs.replace(extras, lora_digest=""))
        return inputs, prepare(self, tokens, extras)[1]

    patch.setattr(InputProcessor, "prepare", hash_as_for_the_base_model)


def without_sparing_a_sequence_that_serves_a_peer(patch):
    give_pages = Scheduler._give_pages

    def preempt_it_too(self, sequence, count, batch):
        if count > self.pool.free and not self._zombies and self.running[-1].serves_peer:
            self._preempt(self.running[-1])
        return give_pages(self, sequence, count, batch)

    patch.setattr(Scheduler, "_give_pages", preempt_it_too)


def without_the_refusal_that_prevents_a_mutual_wait(patch):
    patch.setattr(Prefiller, "_refuse_waiting", lambda self, dp_rank: None)


def without_keeping_a_rejected_draft_from_the_cache(patch):
    commit = Scheduler.commit

    def cache_all_that_the_step_computed(self, batch, tokens):
        counts = commit(self, batch, tokens)
        for sequence, count in zip(batch.decodes, counts, strict=True):
            rejected = 0 < count < batch.query_len
            # With a head, the hash of that page would need a token which is not known yet.
            if rejected and sequence.pages and sequence.hashes and not sequence.hashes.lookahead:
                self.cache.offer(sequence, len(sequence.tokens))
        return counts

    patch.setattr(Scheduler, "commit", cache_all_that_the_step_computed)


def without_waiting_for_the_prefill_lane(patch):
    decode = Scheduler._decode

    def decode_at_once(self, sequence, batch):
        lane_refs, sequence.lane_refs = sequence.lane_refs, 0
        is_in = decode(self, sequence, batch)
        sequence.lane_refs = lane_refs
        return is_in

    patch.setattr(Scheduler, "_decode", decode_at_once)


def without_copying_a_snapshot(patch):
    patch.setattr("kvbaton.scheduler.states.PageCopy", lambda kind, source, _: PageCopy(kind, source, source))


def without_going_back_to_the_snapshot_after_a_failed_transfer(patch):
    patch.setattr(StatePages, "received", lambda self, sequence, complete: self._drop_source(sequence))


def without_allowing_for_the_lag_of_a_rows_state(patch):
    add_decode = StatePages.add_decode

    def take_it_for_current(self, sequence, batch):
        sequence.last_decode_start = len(sequence.tokens) - 1
        add_decode(self, sequence, batch)

    patch.setattr(StatePages, "add_decode", take_it_for_current)


def without_keeping_a_window_until_the_commit(patch):
    add_chunk = WindowPages.add_chunk

    def free_at_once(self, chunk, batch):
        add_chunk(self, chunk, batch)
        end = chunk.end // self._page_size
        self.offer(chunk.sequence, end, end)

    patch.setattr(WindowPages, "add_chunk", free_at_once)


def without_dropping_a_store_whose_page_was_evicted(patch):
    forget = PagePool._forget

    def forget_unnoticed(self, page):
        forget(self, page)
        self.versions[page] = 0

    patch.setattr(PagePool, "_forget", forget_unnoticed)


def without_waiting_for_a_load(patch):
    patch.setattr(HostTier, "awaited", lambda self, names: 0)


MUTATIONS = {
    without_dropping_a_store_whose_page_was_evicted: "a wrong token|a draft head read wrong KV",
    without_waiting_for_a_load: "a wrong token|a draft head read wrong KV",
    without_copying_a_snapshot: "what a state holds",
    without_allowing_for_the_lag_of_a_rows_state: "a snapshot is misnamed",
    without_going_back_to_the_snapshot_after_a_failed_transfer: "what a state holds",
    without_keeping_a_window_until_the_commit: "a step touched a page that its sequence does not hold",
    without_the_drain_rule: "a write landed in a page that its transfer does not hold",
    without_generations: "a wrong token|a write found no counter|a write landed in a page|armed twice",
    without_the_zombies_reference: "a step touched a page that its sequence does not hold",
    without_the_senders_wait_for_its_writes: "a write (read|landed in) a.* page that its",
    without_waiting_for_every_counter: "a write found no counter",
    without_waiting_for_the_fence: "a write landed in a page that its transfer does not hold",
    without_checksums: "a wrong token",
    without_heartbeats: "a wait did not end",
    without_waiting_for_a_page_before_caching_it: "a cached page",
    without_skipping_the_pages_that_the_receiver_holds: "a wrong token",
    without_waiting_for_an_adapters_last_holder: "a wrong token",
    without_the_adapter_in_the_page_hashes: "a wrong token",
    without_sparing_a_sequence_that_serves_a_peer: "a write read a source page that its job does not hold",
    without_the_refusal_that_prevents_a_mutual_wait: "a transfer failed for no cause: .*no progress",
    without_keeping_a_rejected_draft_from_the_cache: "a step wrote to a cached page|a wrong token",
    without_waiting_for_the_prefill_lane: "a wrong token|a step wrote to a cached page",
}


@pytest.mark.parametrize("mutate", MUTATIONS)
def test_the_simulation_fails_and_its_seed_replays(monkeypatch, mutate):
    mutate(monkeypatch)
    with pytest.raises(Violation, match=MUTATIONS[mutate]) as caught:
        simulate(HUNTING_GROUND)
    seed = int(re.search(r"--first (\d+)", str(caught.value))[1])
    with pytest.raises(Violation) as again:
        simulate([seed])
    assert str(again.value) == str(caught.value)
