"""Serves peers that want only what this node holds. They take no place in its batch and wait in no queue, so
a node that is full, or that waits for KV itself, can still serve them."""

from dataclasses import dataclass

from kv_messenger import Cached, KvKind, Refuse, Requested
from kvbaton.core.sampling import Sampling
from kvbaton.node.node import Node, PromptInputs
from kvbaton.scheduler.sequence import Sequence

MISS = "this node does not hold all of that"


@dataclass
class _Pull:
    sequence: Sequence
    held: dict[KvKind, list[int]] | None = None
    """None while its pages come from the host."""


class PullServer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.pulls: dict[int, _Pull] = {}
        """By job."""

    def add(self, request: Requested, inputs: PromptInputs) -> None:
        sequence = Sequence(
            tokens=request.tokens,
            prompt_length=len(request.tokens),
            sampling=Sampling(max_tokens=0),
            dp_rank=request.group,
            hashes=inputs.hashes,
        )
        self.pulls[request.job] = _Pull(sequence)
        self._serve(request.job)

    def resume(self, dp_rank: int) -> None:
        """Pages may have come from the host."""
        for job in [
            job for job, each in self.pulls.items() if each.held is None and each.sequence.dp_rank == dp_rank
        ]:
            self._serve(job)

    def end(self, job: int) -> None:
        if (pull := self.pulls.pop(job, None)) and pull.held:
            self._node.schedulers[pull.sequence.dp_rank].unpin(pull.held)

    def _serve(self, job: int) -> None:
        pull, schedulers = self.pulls[job], self._node.schedulers
        sequence = pull.sequence
        own, end = schedulers[sequence.dp_rank], len(sequence.tokens) - 1
        num_cached = len(own.cache.match(sequence))
        if num_cached * own.page_size < end and not sequence.has_loaded:
            counts = [each.cache.count_held(sequence) * own.page_size for each in schedulers]
            if counts[sequence.dp_rank] < end:
                self._refuse(Refuse(job, MISS, held=max(counts), group=counts.index(max(counts))))
                return
            own.load_from_host(sequence, num_cached)
            num_cached = len(own.cache.match(sequence))
        if num_cached * own.page_size < end:
            self._refuse(Refuse(job, MISS, held=num_cached * own.page_size, group=sequence.dp_rank))
        elif own.cache.awaited(sequence, num_cached):
            return
        elif held := own.pin(sequence, num_cached):
            pull.held = held
            window = held.get(KvKind.WINDOW, [])
            window_pages = [-1] * (num_cached - len(window)) + window
            self._node.driver.post(Cached(job, held[KvKind.FULL], window_pages, held.get(KvKind.STATE, [])))
        else:
            self._refuse(Refuse(job, "this node has no room to hold those pages"))

    def _refuse(self, refusal: Refuse) -> None:
        del self.pulls[refusal.job]
        self._node.driver.post(refusal)
