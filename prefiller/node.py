"""Runs the prompts that decoders ask for, and tells the sender what each batch will have computed."""

import time
from dataclasses import dataclass
from functools import partial

from prometheus_client import CollectorRegistry

from fabric_lib import Fabric
from kv_messenger import Announce, Hello, Messenger, Progress, Refuse, Requested, Sender, Sent
from kvbaton.config import NodeConfig
from kvbaton.engine.engine import Engine
from kvbaton.engine.sample import Sample
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.node import MAX_WAITING, Node
from kvbaton.sampling import Sampling
from kvbaton.scheduler.batch import Batch


@dataclass(eq=False, kw_only=True)
class Prompt(Sample):
    job: int
    started_at: float = 0.0


class Prefiller(Node[Prompt]):
    """A prompt stays with the scheduler, holding its pages, until the sender has no more use for them."""

    def __init__(
        self,
        config: NodeConfig,
        checkpoint: Checkpoint,
        engine: Engine,
        fabric: Fabric,
        registry: CollectorRegistry,
    ) -> None:
        super().__init__(config, engine, fabric, registry)
        self._vocab_size = checkpoint.config.vocab_size
        self._prompts: dict[int, Prompt] = {}
        self._sent_bytes = self.metrics.counter("kv_sent_bytes", "KV written into decoders.")
        self._prefill_time = self.metrics.seconds(
            "request_prefill_time", "First chunk launched to last layer computed."
        )
        self._tail = self.metrics.seconds("kv_transfer_tail", "Last layer computed to last write complete.")
        sender = Sender(Hello(engine.fingerprint, engine.sizes.layout, b""), config.transfer_timeout)
        self.messenger = Messenger(
            sender, fabric, fabric.register(engine.memory), self._notice, engine.counter
        )

    @property
    def idle(self) -> bool:
        return not self._prompts

    def launch(self, slot: int, batch: Batch[Prompt]) -> None:
        chunks = [Progress(chunk.sequence.job, chunk.end, chunk.sequence.pages) for chunk in batch.chunks]
        self.messenger.post(Announce(chunks))
        for chunk in batch.chunks:
            if not chunk.start:
                chunk.sequence.started_at = time.monotonic()
        super().launch(slot, batch)

    def _notice(self, notice: object) -> None:
        """On the messenger's thread."""
        match notice:
            case Requested(job, tokens):
                if problem := self._problem(tokens):
                    self.messenger.post(Refuse(job, problem))
                    return
                prompt = Prompt(
                    tokens=tokens,
                    limit=len(tokens),
                    prompt_length=len(tokens),
                    sampling=Sampling(0),
                    job=job,
                    queued_at=time.monotonic(),
                )
                self._prompts[job] = prompt
                self.call(partial(self.scheduler.add, prompt))
            case Sent(job, size, computed_at) if job in self._prompts:
                prompt = self._prompts.pop(job)
                self._sent_bytes.inc(size)
                if computed_at is not None:
                    self._prefill_time.observe(computed_at - prompt.started_at)
                    self._tail.observe(time.monotonic() - computed_at)
                self.call(partial(self.scheduler.finish, prompt))
            case Exception() as error:
                self.messenger_failed(error)

    def _problem(self, tokens: list[int]) -> str | None:
        if len(tokens) > (limit := self.engine.sizes.max_model_len):
            return f"the prompt has {len(tokens)} tokens, and this prefiller's limit is {limit}"
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            return "a token id is out of range"
        if self.draining:
            return "this prefiller is shutting down"
        if len(self._prompts) >= MAX_WAITING:
            return f"{MAX_WAITING} prompts are queued on this prefiller"
        return None
