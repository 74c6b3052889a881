"""Runs the prompts that decoders ask for, and tells the sender what each batch will have computed."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from prometheus_client import CollectorRegistry

from kv_messenger import Announce, Cached, Progress, Refuse, Requested, Sender, Sent
from kvbaton.core import logs
from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import RequestError, outcome
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.core.sampling import Sampling
from kvbaton.daemon.runtime import MAX_WAITING, Node, Work
from kvbaton.engine.sample import Sample
from kvbaton.executor.executor import Executor
from kvbaton.lora.cache import LoraWeights
from kvbaton.models.checkpoint import Checkpoint
from prefiller.timeline import Timelines, Transfer

GATHER_SECONDS = 0.014
"""On the local fabric the decoder's GPU copies the pages. If that is this GPU too, each round of copies takes
a time slice from the prefill, whatever its size, so layers go in groups."""


@dataclass(eq=False, kw_only=True)
class Prompt(Sample):
    job: int
    details: PromptExtras
    arrived_at: float = field(default_factory=time.monotonic)
    started_at: float = 0.0
    enqueued: bool = False


class Prefiller(Node[Prompt]):
    """A prompt stays with the scheduler, holding its pages, until the sender has no more use for them."""

    def __init__(self, config: NodeConfig, checkpoint: Checkpoint, registry: CollectorRegistry) -> None:
        team = Executor(config, checkpoint, decodes=False)
        engine = team.engine
        copies_on_gpu = engine.device.type == "cuda" and engine.port.fabric.address.startswith("local:")
        sender = Sender(team.hello, config.transfer_timeout, config.secret, GATHER_SECONDS * copies_on_gpu)
        super().__init__(config, checkpoint, team, sender, registry)
        self._jobs: dict[int, Prompt] = {}
        self.timelines = Timelines()
        metrics = self.metrics
        self._sent_bytes = metrics.counter("kv_sent_bytes", "KV written into decoders.")
        self._prefill_time = metrics.seconds("request_prefill_time", "First launch to last layer computed.")
        self._tail = metrics.seconds("kv_transfer_tail", "Last layer computed to last write complete.")
        self.messenger.start()

    @property
    def idle(self) -> bool:
        return not self._jobs

    def notice(self, notice: object) -> None:
        match notice:
            case Requested(job, tokens, group, encoded):
                try:
                    self._check(tokens)
                    details = PromptExtras.decode(encoded)
                    hashes, pictures = self.prompts.read(tokens, details)
                except (RequestError, TypeError, ValueError) as error:
                    self.messenger.post(Refuse(job, str(error)))
                    return
                prompt = self._jobs[job] = Prompt(
                    tokens=tokens,
                    limit=len(tokens),
                    prompt_length=len(tokens),
                    sampling=Sampling(max_tokens=0),
                    group=group,
                    queued_at=time.monotonic(),
                    hashes=hashes,
                    pictures=pictures,
                    job=job,
                    details=details,
                )
                adapter = self.prompts.adapter(details)
                self.call_after([adapter], partial(self._enqueue, prompt, adapter))
            case Sent(job, size, computed_at, history) if job in self._jobs:
                prompt = self._jobs.pop(job)
                self._sent_bytes.inc(size)
                facts = {"tokens": len(prompt.tokens), "cached_tokens": prompt.hit, "bytes": size}
                logs.requests.info("sent KV", extra=logs.about(prompt.details.request_id, **facts))
                if computed_at is not None:
                    self._prefill_time.observe(computed_at - (prompt.started_at or computed_at))
                    self._tail.observe(time.monotonic() - computed_at)
                self.call(partial(self._finish, prompt))
                request_id = prompt.details.request_id
                self.timelines.add(Transfer(request_id, prompt.prompt_length, prompt.arrived_at, history))

    def admitted(self, sample: Prompt) -> None:
        if sample.hit:
            self.started(sample)
            self.messenger.post(Cached(sample.job, sample.pages[: sample.offered]))

    def reject(self, sample: Prompt, error: RequestError) -> None:
        self.messenger.post(Refuse(sample.job, str(error)))

    def launch(self, slot: int, works: list[Work[Prompt]]) -> None:
        for group, work in enumerate(works):
            chunks = work.batch.chunks
            for chunk in chunks:
                chunk.sequence.started_at = chunk.sequence.started_at or time.monotonic()
            progress = [Progress(chunk.sequence.job, chunk.end, chunk.sequence.pages) for chunk in chunks]
            self.messenger.post(Announce(progress, group))
        super().launch(slot, works)

    def committed(self, work: Work[Prompt], results: np.ndarray) -> None:
        work.scheduler.commit(work.batch, [])

    def _enqueue(self, prompt: Prompt, adapter: Future[LoraWeights] | None) -> None:
        try:
            prompt.adapter = outcome(adapter) if adapter else None
        except RequestError as error:
            self.reject(prompt, error)
            return
        if prompt.job in self._jobs:  # It may have been cancelled while it waited.
            prompt.enqueued = True
            self.schedulers[prompt.group].add(prompt)

    def _finish(self, prompt: Prompt) -> None:
        if prompt.enqueued:
            self.schedulers[prompt.group].finish(prompt)

    def _check(self, tokens: list[int]) -> None:
        sizes = self.engine.sizes
        if len(tokens) > sizes.max_model_len:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and this prefiller's limit is {sizes.max_model_len}"
            )
        if min(tokens) < 0 or max(tokens) >= sizes.vocab_size:
            raise ValueError("a token id is out of range")
        if self.draining:
            raise ValueError("this prefiller is shutting down")
        if len(self._jobs) >= MAX_WAITING:
            raise ValueError(f"{MAX_WAITING} prompts are queued on this prefiller")
