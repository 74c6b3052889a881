"""The prefiller and the decoder, joined to their schedulers and messengers as the daemons are."""

import itertools
from dataclasses import dataclass

from kv_messenger import Abandon, Announce, Cached, Fetch, Progress, Receiver, Refuse, Requested, Sender
from kvbaton.scheduler.batch import Sequence, Stage
from tests.simulation.device import next_token
from tests.simulation.node import Node

SECRET = b"secret"
TOO_LONG = "the prompt can never fit"


@dataclass(eq=False, kw_only=True)
class Prompt(Sequence):
    group: int
    job: int


@dataclass(eq=False, kw_only=True)
class Answer(Sequence):
    group: int
    index: int
    prefiller: str
    samples: list
    """All of its request's."""
    transfer: int = -1


class Prefiller(Node):
    def __init__(self, name, network, layout, weather):
        super().__init__(name, network, layout)
        addresses = [rank.fabric.address.encode() for rank in self.ranks]
        self.side, self._weather = Sender(self.hello(addresses), weather.timeout, SECRET), weather
        self._jobs, self._held, self.transfers = {}, {}, {}

    def notice(self, notice):
        job = notice.job
        if type(notice) is not Requested:
            if prompt := self._jobs.pop(job):
                self.call(self.schedulers[prompt.group].finish, prompt)
            return
        request = self.side._jobs[job].request
        self._jobs[job], self._held[job], self.transfers[job] = None, request.held, request.transfer
        if self.layout.pages_for(len(notice.tokens)) > self.layout.pages:
            self.post(Refuse(job, TOO_LONG))
        elif self.clock.rng.random() < self._weather.refusal_rate:
            self.post(Refuse(job, "refused"))
        else:
            tokens = notice.tokens
            self._jobs[job] = Prompt(tokens=tokens, limit=len(tokens), group=notice.group, job=job)
            self.call(self.add, self._jobs[job])

    def admitted(self, prompt):
        if prompt.hit:
            self.post(Cached(prompt.job, prompt.pages[: prompt.offered]))
        held = self._held.pop(prompt.job)
        if prompt.offered > held:
            whole = prompt.hit == len(prompt.tokens) - 1
            self.tally[f"transfers {'wholly' if whole else 'partly'} from a prefiller's cache"] += 1
        if held:
            more = "more" if prompt.offered > held else "less" if prompt.offered < held else "as much"
            self.tally[f"partial transfers from a prefiller that has {more}"] += 1

    def launch(self, slot, batches):
        for group, batch in enumerate(batches):
            chunks = [Progress(each.sequence.job, each.end, each.sequence.pages) for each in batch.chunks]
            self.post(Announce(chunks, group))
        super().launch(slot, batches)

    def committed(self, scheduler, batch, tokens):
        scheduler.commit(batch, [])

    def check_read(self, rank, job, offset):
        prompt = self._jobs.get(job)
        held = prompt and prompt.group == rank.group and self.page_at(offset) in prompt.pages
        assert held, "a write read a source page that its job does not hold"

    def unsettled(self):
        return "a job was never reported as sent" if self._jobs else super().unsettled()


class Decoder(Node):
    def __init__(self, name, network, layout, weather):
        super().__init__(name, network, layout)
        hello = self.hello([rank.port.region.descriptor for rank in self.ranks])
        self.side, self._weather = Receiver(hello, weather.timeout, SECRET, weather.verify), weather
        self._receiving, self._transfers = {}, itertools.count()

    def submit(self, prompt, limit, stop_tokens, n, prefiller):
        group = min(range(self.layout.dp), key=lambda group: self.schedulers[group].load)
        samples = []
        common = {
            "limit": limit,
            "stop_tokens": stop_tokens,
            "remote": bool(prefiller),
            "prefiller": prefiller,
        }
        samples += [
            Answer(tokens=prompt[:], group=group, index=i, samples=samples, **common) for i in range(n)
        ]
        samples[0].siblings = samples[1:]
        self.add(samples[0])
        self._maybe_cancel(samples, self._weather.cancel_rate / 3)

    def admitted(self, answer):
        if answer.stage is Stage.RECEIVING:
            answer.transfer = next(self._transfers)
            self._receiving[answer.transfer] = answer
            place = (answer.pages[:], answer.group, answer.offered)
            self.post(Fetch(answer.transfer, answer.prefiller, answer.tokens[:], *place))
            self._maybe_cancel(answer.samples, self._weather.cancel_rate / 2)
        elif answer.hit:
            self.tally["local prefills after a hit"] += 1

    def notice(self, fetched):
        assert fetched.error in (None, TOO_LONG) or not self._weather.calm, (
            f"a transfer failed for no cause: {fetched}"
        )
        self.tally["transfers" if fetched.error is None else "transfers cut short"] += 1
        self.call(self._fetched, self._receiving.pop(fetched.transfer), fetched.error is None)

    def committed(self, scheduler, batch, tokens):
        live = scheduler.commit(batch, tokens)
        for line in live:
            answer = batch.decodes[line]
            assert tokens[line] == next_token(answer.tokens[:-1], answer.index), "a wrong token"
            assert len(answer.tokens) <= answer.limit, "a token too many"
        self.tally["tokens"] += len(live)
        self.tally["zombie tokens"] += len(tokens) - len(live)

    def check_write(self, rank, transfer, offset):
        answer = self._receiving.get(transfer)
        held = answer and answer.group == rank.group and self.page_at(offset) in answer.pages
        assert held, "a write landed in a page that its transfer does not hold"
        assert self.page_at(offset) not in self.schedulers[rank.group].pool._hashes, (
            "a write landed in a cached page"
        )
        if self.clock.rng.random() < self._weather.cancel_rate / 6:
            self.call(self._cancel, answer.samples)

    def unsettled(self):
        return "a fetch was never answered" if self._receiving else super().unsettled()

    def _fetched(self, answer, complete):
        answer.remote = complete
        self.schedulers[answer.group].received(answer, complete=complete)

    def _maybe_cancel(self, samples, rate):
        if rate and self.clock.rng.random() < rate:
            self.clock.soon(4 * self.clock.pace(), self, self.call, self._cancel, samples)

    def _cancel(self, samples):
        lead = samples[0]
        if lead.stage is Stage.RECEIVING and self.clock.rng.random() < 0.6:  # It inherits whatever is stale.
            self.submit(lead.tokens[::-1], lead.limit, lead.stop_tokens, 1, lead.prefiller)
        for answer in samples:
            if answer.stage is Stage.RECEIVING:
                self.post(Abandon(answer.transfer))
            if answer.stage is not Stage.FINALIZED:
                self.tally[f"cancels while {answer.stage.name.lower()}"] += 1
                self.schedulers[answer.group].finish(answer)
