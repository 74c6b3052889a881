"""Runs a real node as the daemon does, with channels for threads, and checks the rules that always hold."""

import math
from dataclasses import replace
from functools import partial
from random import Random

from prometheus_client import CollectorRegistry

from decoder.duty import Decoder
from decoder.request import Request
from kv_messenger import Duplex, Fetch, Fetched, Messenger, Refuse, Relay, Requested
from kv_messenger.receiver import Pending
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import Holder, PromptExtras
from kvbaton.core.sizes import Sizes
from kvbaton.daemon.input_processor import InputProcessor
from kvbaton.node.draft_planner import DraftPlanner
from kvbaton.node.metrics import NodeMetrics
from kvbaton.node.node import Node
from kvbaton.node.step_sizer import StepSizer
from kvbaton.node.tick import PipelinedLoop, StepLoop
from kvbaton.scheduler.host_tier import TierSize
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Status
from prefiller.duty import Prefiller
from tests.simulation.clock import PACES, Channel, Process
from tests.simulation.device import VOCABULARY, Device, Executor, bounded_pages
from tests.simulation.host_memory import HostMemory
from tests.simulation.lanes import RandomLanes
from tests.simulation.rank import Rank

MAX_NUM_SEQS = 3
CHANNEL_PACES = (0.0001, 0.005, 0.1)
"""Between the first rank and another. The slowest is outrun by a whole round trip to a peer."""
METRICS = NodeMetrics(CollectorRegistry())
"""For all nodes, since they take longer to make than a schedule takes to run."""
TOO_LONG = "the prompt can never fit"


class Adapters:
    """Stands in for the LoRA cache. An adapter is a number, and its digest is that number's digits."""

    def open(self, path, digest):
        return int(digest)


def _held(sequence, kind):
    pages = [*bounded_pages(sequence), sequence.state_source] if kind else sequence.pages
    return [page for page in pages if page >= 0]


class Host(Process):
    """It is the node's `Driver`. `on_requested` hears of each request from a peer."""

    def __init__(self, name, network, weather, kv_groups, speculative_config, on_requested):
        self.name, self.network, self._weather = name, network, weather
        self.kv_groups, self.layout, self._on_requested = kv_groups, kv_groups[0], on_requested
        self.clock, self.tally = network.clock, network.tally
        rng, tp = self.clock.rng, self.layout.tp
        self.ranks = [Rank(self, number) for number in range(tp * self.layout.dp)]
        config = NodeConfig(
            model="model",
            block_size=self.layout.page_size,
            enable_prefix_caching=rng.random() < 0.8,
            speculative_config=speculative_config,
            scheduling_policy=rng.choice(("fcfs", "fcfs", "priority")),
        )
        speculation = self._speculation = config.speculation
        self._inputs = InputProcessor(config, vision=None, loras=Adapters())
        self.sizes = self._draw_sizes(rng)
        self.node = Node(self._draw_schedulers(rng), METRICS, driver=self, address=f"{name}/0")
        self.decoder, self.prefiller = Decoder(self.node), Prefiller(self.node)
        self._devices = [self.make_device(dp_rank) for dp_rank in range(self.layout.dp)]
        self._add_host_tier(Random(f"tier {self.clock.seed} {name}"))
        self._executor = Executor(self._devices, self.clock, self)
        drafts = DraftPlanner(speculation, self.sizes, METRICS) if speculation else None
        sizer = StepSizer(
            target=rng.choice((None, 0.001, 0.05, math.inf)),
            max_tokens=self.sizes.max_num_batched_tokens,
            batch_sizes=self.sizes.batch_sizes,
            chunk_lengths=[],
            metrics=METRICS,
        )
        lanes = RandomLanes.maybe(self, sizer) if len(self.ranks) == 1 and not speculation else None
        self._lane_steps = lanes.steps if lanes else list
        steps = StepLoop(self.node, self.decoder, self.prefiller, drafts, sizer, lanes)
        self._loop = PipelinedLoop(steps, self._executor, depth=rng.choice((1, 2, 2)))
        self._start_messenger(rng)
        self._inbox, self._awake = [], False
        self._tick_pace = PACES[-1] if weather.slow_steps else self.clock.pace()
        self._prepare_pace = rng.choice((0, self.clock.pace()))
        self._clients, self._sequences, self._admitted = [], [], set()
        self._receiving, self._serving = {}, {}
        """The sequences by transfer and by job, until the messenger has done with their pages."""
        self._prefillers = {}
        """The address of each transfer."""
        self.transfers, self._held_pages = {}, {}
        """By job: the receiver's number for it, and how many pages the receiver has."""
        self.clock.at(self.clock.now + rng.random(), self, self._pulse)

    def __repr__(self):
        return self.name

    def make_device(self, dp_rank):
        ranks = self.ranks[dp_rank * self.layout.tp :][: self.layout.tp]
        return Device(
            self.kv_groups,
            self._speculation,
            pools=[rank.pool for rank in ranks],
            layer_done=ranks[0].fabric.bump,
            page_pools=self.node.schedulers[dp_rank].pools,
            tally=self.tally,
        )

    def _draw_sizes(self, rng):
        lengths = self._speculation.lengths if self._speculation else [0]
        num_groups = 1 + any(layout.kind for layout in self.kv_groups)
        return Sizes(
            target_groups=self.kv_groups[:num_groups],
            draft_groups=self.kv_groups[num_groups:],
            max_model_len=(self.layout.pages - 1) * self.layout.page_size,
            vocab_size=VOCABULARY,
            max_num_batched_tokens=rng.randint(MAX_NUM_SEQS, 9),
            max_num_seqs=MAX_NUM_SEQS,
            max_decode_tokens=rng.randint(MAX_NUM_SEQS, MAX_NUM_SEQS * (1 + lengths[-1])),
            use_graphs=False,
            batch_sizes=list(range(MAX_NUM_SEQS + 1)),
            draft_lengths=lengths,
            keeps_history=False,
        )

    def _draw_schedulers(self, rng):
        scheduler = partial(
            Scheduler,
            num_pages=self.sizes.num_pages,
            page_size=self.layout.page_size,
            max_num_seqs=MAX_NUM_SEQS,
            max_num_batched_tokens=self.sizes.max_num_batched_tokens,
            min_remote_prefill=rng.choice((0, 0, 0, 4)),
            max_drafts=self.sizes.max_drafts,
            draft_rests=bool(self._speculation and self._speculation.method == "draft_model"),
            max_loras=rng.choice((1, 2)),
            bounded_groups=self.sizes.bounded_groups,
        )
        return [scheduler() for _ in range(self.layout.dp)]

    def _add_host_tier(self, rng):
        if rng.random() < 0.5:
            return
        for dp_rank, (scheduler, device) in enumerate(zip(self.node.schedulers, self._devices, strict=True)):
            # Pages so large that each is stored at once, or so small that a busy node gathers them.
            sizes = {kind: TierSize(rng.randint(2, 12), rng.choice((1, 1 << 27))) for kind in scheduler.pools}
            scheduler.add_host_tier(sizes, byte_seconds=0, token_seconds=float)
            pools = [rank.pool for rank in self.ranks if rank.dp_rank == dp_rank]
            device.host_memory = HostMemory(self, pools, scheduler.copied)

    def _start_messenger(self, rng):
        clock, first = self.clock, self.ranks[0]
        self.duplex = Duplex(
            fingerprint="model",
            kv_groups=self.kv_groups,
            addresses=[rank.fabric.address for rank in self.ranks],
            descriptors=[rank.region.descriptor for rank in self.ranks],
            timeout=self._weather.timeout,
            secret=b"secret",
            verify=self._weather.verify,
        )
        first.driver = Messenger(self.duplex, first, self._notify, self._forward, clock.read)
        self._channels = [Channel(clock, clock.pace(), self)]
        """To each rank's messenger or relay."""
        for rank in self.ranks[1:]:
            down = Channel(clock, rng.choice(CHANNEL_PACES), self)
            up = Channel(
                clock, CHANNEL_PACES[-1] if self._weather.late_cancels else rng.choice(CHANNEL_PACES), self
            )
            rank.driver = Relay(rank, partial(up.put, first.driver.post), clock.read)
            self._channels.append(down)

    # What the daemon's threads do.

    def call(self, work, *arguments):
        """On the node's thread, between steps."""
        self._inbox.append((work, arguments))
        if not self._awake:
            self._awake = True
            self.clock.soon(self._tick_pace, self, self._tick)

    def post(self, command):
        self._observe(command)
        self._channels[0].put(self.ranks[0].driver.post, command)

    def copy(self, dp_rank, copy):
        self._devices[dp_rank].host_memory.start(copy)

    def submit(self, client, prefiller, holder=""):
        guess = Holder(holder, self.clock.rng.randint(1, len(client.prompt))) if holder else None
        request = Request(
            connection=client.connection,
            number=0,
            prompt=client.prompt,
            sampling=client.sampling,
            arrived_at=self.clock.now,
            prefiller=prefiller,
            head=self.clock.rng.choice((0, 0, 0, 0, 3, 6)),
            extras=PromptExtras(
                lora_digest=str(client.adapter or ""),
                priority=self.clock.rng.randrange(3),
                holder=guess,
                cache_scope=b"",
            ),
            prefetches=client.prefetches,
        )
        self._clients.append(client)
        client.connection.requests[request.number] = request
        self._prepare(request.prompt, request.extras, self._add_request, request)
        self._maybe_cancel(client, self._weather.cancel_rate / 3)

    def _forward(self, action):
        self._channels[action.rank].put(self.ranks[action.rank].driver.post, action)

    def _notify(self, notice):
        if type(notice) is Fetched:
            self._fetched(notice)
            self.call(self.node.fetches.fetched, notice, self.clock.now)
        elif type(notice) is Pending:
            self.tally["reports of a prefiller's progress"] += 1
            self.call(self.decoder.pending, notice)
        elif type(notice) is Requested:
            request = self.duplex.sender._jobs[notice.job].request
            self.transfers[notice.job], self._held_pages[notice.job] = request.transfer, request.held
            self._serving[notice.job] = None
            self.call(self.prefiller.requested, notice, self.clock.now)
            self._prepare_job(notice)
            self._on_requested(self)
        else:
            del self._serving[notice.job]
            self.call(self.prefiller.sent, notice, self.clock.now)

    def _prepare_job(self, notice):
        if len(notice.tokens) > self.sizes.max_model_len:
            self.prefiller.refuse(notice.job, RequestError(TOO_LONG))
        elif self.clock.rng.random() < self._weather.refusal_rate:
            self.prefiller.refuse(notice.job, RequestError("refused"))
        else:
            self._prepare(notice.tokens, PromptExtras.decode(notice.details), self._add_job, notice.job)

    def _prepare(self, tokens, extras, then, subject):
        inputs, lora = self._inputs.prepare(tokens, extras)
        inputs = replace(inputs, lora=lora)
        if self._prepare_pace:
            self.clock.soon(self._prepare_pace, self, self.call, then, subject, inputs)
        else:
            self.call(then, subject, inputs)

    def _add_request(self, request, inputs):
        self.decoder.add(request, inputs)
        self._sequences += request.sequences

    def _add_job(self, number, inputs):
        self.prefiller.add(number, inputs)
        if (job := self.prefiller._jobs.get(number)) and job.sequence:
            self._sequences.append(job.sequence)
            if number in self._serving:
                self._serving[number] = job.sequence

    def _pulse(self):
        """The messenger's wait for the fabric has run out."""
        self.ranks[0].driver.turn(0)
        self.clock.at(self.clock.now + 0.25 + self.clock.rng.random(), self, self._pulse)

    def _tick(self):
        inbox, self._inbox = self._inbox, []
        for work, arguments in inbox:
            work(*arguments)
        self._awake = self._loop.tick(self.clock.now) or bool(self._inbox)
        if self._awake:
            self.clock.soon(self._tick_pace, self, self._tick)
        self._check_references()
        self._count_admissions()
        for scheduler in self.node.schedulers:
            if scheduler.running and not scheduler.running[0].serves_peer:
                self._maybe_cancel(self._client_of(scheduler.running[0]), self._weather.cancel_rate / 20)

    # What a schedule does to it.

    def remember(self, tokens):
        """As if it had served them before. Schedules are too short for caches to grow far apart."""
        inputs, _ = self._inputs.prepare(tokens, PromptExtras())
        if not (tokens and inputs.hashes):
            return
        hashes = inputs.hashes.of_prompt(tokens)
        for scheduler, device in zip(self.node.schedulers, self._devices, strict=True):
            pages = scheduler.pool.allocate(len(hashes))
            device.store(pages, tokens[: len(pages) * self.layout.page_size + 1])
            for page, name in zip(pages, hashes, strict=True):
                scheduler.pool.cache(page, name)
            scheduler.pool.release(pages)
            for index, name in enumerate(hashes if device.bounded else ()):
                if self.clock.rng.random() < 0.7:
                    pool = scheduler.pools[device.kind]
                    [page] = pool.allocate(1)
                    device.bounded.store(page, tokens[: (index + 1) * self.layout.page_size])
                    pool.cache(page, name)
                    pool.release([page])
            if device.host_memory and self.clock.rng.random() < 0.7:
                self._leave_only_on_the_host(scheduler, device, hashes)

    def _leave_only_on_the_host(self, scheduler, device, hashes):
        for kind in scheduler.pools:
            scheduler.cache.keep(kind, hashes)
        while copies := scheduler.take_copies():
            for copy in copies:
                device.host_memory.store_at_once(copy)
                scheduler.copied(copy.number)
        for pool in scheduler.pools.values():
            pool.clear_cache()

    def race_with_arrival(self, rank, transfer):
        """A count is reached. If the news is slow to reach the first rank, a cancel can overtake it."""
        if rank.rank and self._weather.late_cancels and self.clock.rng.random() < 0.5:
            self.call(self._cancel, self._client_of(self._receiving[transfer]))

    def _maybe_cancel(self, client, rate):
        if rate and self.clock.rng.random() < rate:
            self.clock.soon(4 * self.clock.pace(), self, self.call, self._cancel, client)

    def _cancel(self, client):
        if not (request := client and client.connection.requests.get(0)):
            return
        rng, sequences = self.clock.rng, request.sequences
        is_receiving = sequences and sequences[0].status is Status.RECEIVING
        if is_receiving and not self._weather.late_cancels and rng.random() < 0.6:
            self.submit(client.reversed(), request.prefiller)  # It inherits whatever is stale.
        # One sample can go alone once it has a token.
        started = [sample for sample, tokens in client.open.items() if tokens != client.prompt]
        sample = started[0] if started and rng.random() < 0.5 else None
        for each in sequences:
            if each.status is not Status.FINISHED and sample in (None, each.index):
                self.tally[f"cancels while {each.status.name.lower()}"] += 1
        self.decoder.cancel(request, sample)
        client.open = {each: tokens for each, tokens in client.open.items() if sample not in (None, each)}

    def _client_of(self, sequence):
        """None for a peer's."""
        return next((each for each in self._clients if each.sampling is sequence.sampling), None)

    # The rules, and the count of hazards.

    def _observe(self, command):
        if type(command) is Fetch:
            sequence = self.node.fetches.transfers[command.transfer].sequence
            self._receiving[command.transfer] = sequence
            self._prefillers[command.transfer] = None if sequence.pull else command.address
            self.tally["pulls that were asked for again"] += bool(sequence.pull and sequence.pull.is_retry)
            self.tally["fetches of a head alone"] += command.end < len(command.tokens) - 1
            self._maybe_cancel(self._client_of(sequence), self._weather.cancel_rate / 2)
        elif type(command) is Refuse and command.reason not in (TOO_LONG, "refused"):
            if not (sequence := self.prefiller._jobs[command.job].sequence):  # It was a pull.
                self.network.fair_refusals.add(command.reason)
                return
            waits = any(
                each.sequence.dp_rank == sequence.dp_rank for each in self.node.fetches.transfers.values()
            )
            assert waits and sequence not in self._admitted, f"a peer was refused for no cause: {command}"
            self.tally["refusals by a node that waits for KV"] += 1
            self.network.fair_refusals.add(command.reason)

    def _fetched(self, fetched):
        sequence = self._receiving.pop(fetched.transfer)
        has_cause = fetched.error in (None, TOO_LONG, *self.network.fair_refusals) or not self._weather.calm
        has_cause |= not self._prefillers[fetched.transfer] and "within 2" in str(
            fetched.error
        )  # A slow pull.
        assert has_cause, f"a transfer failed for no cause: {fetched}"
        self.tally["transfers" if fetched.error is None else "transfers cut short"] += 1
        if not self._prefillers[fetched.transfer]:
            who = "a prefiller" if sequence.serves_peer else "a decoder"
            self.tally[f"pulls by {who}" if fetched.error is None else "pulls cut short"] += 1
        elif fetched.error == "cancelled" and self._weather.late_cancels:  # The next one meets what is stale.
            self.submit(self._client_of(sequence).reversed(), self._prefillers[fetched.transfer])

    def _count_admissions(self):
        for sequence in self._sequences:
            if sequence.pages and sequence not in self._admitted:
                self._admitted.add(sequence)
                if sequence.serves_peer:
                    self._count_job(sequence)
                elif sequence.num_cached_tokens and sequence.status is Status.RUNNING:
                    self.tally["local prefills after a hit"] += 1

    def _count_job(self, sequence):
        num_cached = sequence.num_cached_tokens // self.layout.page_size
        num_held = self._held_pages[self.prefiller._by_sequence[sequence].request.job]
        if num_cached > num_held:
            whole = sequence.num_cached_tokens == len(sequence.tokens) - 1
            self.tally[f"transfers {'wholly' if whole else 'partly'} from a prefiller's cache"] += 1
        if num_held:
            more = "more" if num_cached > num_held else "less" if num_cached < num_held else "as much"
            self.tally[f"partial transfers from a prefiller that has {more}"] += 1
        if self._receiving:
            self.tally["peers served while waiting for KV"] += 1

    def check_read(self, rank, job, offset):
        sequence, (kind, page) = self._serving.get(job), self._page_at(offset)
        held = sequence and sequence.dp_rank == rank.dp_rank and page in _held(sequence, kind)
        if pull := self.prefiller.pulls.pulls.get(job):
            held = pull.sequence.dp_rank == rank.dp_rank and page in pull.held[kind]
        assert held, "a write read a source page that its job does not hold"

    def check_write(self, rank, transfer, offset):
        sequence, (kind, page) = self._receiving.get(transfer), self._page_at(offset)
        held = sequence and sequence.dp_rank == rank.dp_rank and page in _held(sequence, kind)
        assert held, "a write landed in a page that its transfer does not hold"
        assert page not in self.node.schedulers[rank.dp_rank].pools[kind]._hashes, (
            "a write landed in a cached page"
        )
        self.tally[f"{kind.name.lower()} pages written"] += 1
        if self.clock.rng.random() < self._weather.cancel_rate / 6:
            self.call(self._cancel, self._client_of(sequence))

    def _page_at(self, offset):
        for layout in self.kv_groups:
            if offset < layout.bytes:
                return layout.kind, offset // layout.page_bytes % layout.pages
            offset -= layout.bytes
        raise AssertionError("a write went beyond the pool")

    def _check_references(self):
        """After each tick, since no other event reaches a scheduler."""
        for dp_rank, scheduler in enumerate(self.node.schedulers):
            steps = [each[dp_rank] for each in self._executor.buffers.values()] + self._lane_steps()
            for kind, pool in scheduler.pools.items():
                pages = [
                    page for each in self._sequences if each.dp_rank == dp_rank for page in _held(each, kind)
                ]
                pages += [copy.source for step in steps for copy in step.copies if copy.kind is kind]
                if kind:
                    pages += [page for step in steps for span in step.chunks for _, page in span.snapshots]
                    pages += [each.target for step in steps for each in step.row_snapshots]
                pins = [
                    each.held
                    for each in self.prefiller.pulls.pulls.values()
                    if each.sequence.dp_rank == dp_rank
                ]
                loads = (
                    [each.held for each in scheduler.cache.host._running.values()]
                    if scheduler.cache.host
                    else []
                )
                pages += [page for each in (*pins, *loads) if each for page in each[kind]]
                held = [0] * pool.total
                for page in pages:
                    held[page] += 1
                assert held == pool._refs, "the reference counts do not add up"
                assert held.count(0) == pool.free, "the free list and the reference counts disagree"

    def unsettled(self):
        """What it still holds or waits for, if anything."""
        if self.held is not None or self._awake:
            return "it is frozen or busy"
        if self._receiving:
            return "a fetch was never answered"
        if self._serving or not self.prefiller.idle:
            return "a job was never reported as sent"
        if any(client.open or client.connection.requests for client in self._clients):
            return "a client has had no end"
        if not self.decoder.idle or any(each.status is not Status.FINISHED for each in self._sequences):
            return "a sequence has not ended"
        if any(each.kv_usage or each.load or each._lora_slots._holders for each in self.node.schedulers):
            return "pages, places in the batch or LoRA slots have not come back"
        tiers = [each.cache.host for each in self.node.schedulers if each.cache.host]
        if not all(tier.is_idle and not any(pool.in_use for pool in tier.pools.values()) for tier in tiers):
            return "a copy between the tiers has not ended"
        if any(end.counters for rank in self.ranks for end in rank.fabric.ends.values() if end.open):
            return "a counter is still armed"
        peers = [*self.duplex.sender._by_link.values(), *self.duplex.receiver._by_link.values()]
        if not all(peer.ready and peer.fenced is None for peer in peers):
            return "a peer is neither ready nor gone"
        return None
