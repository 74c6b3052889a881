"""How tokens reach the experts on other ranks, and how the experts' results come back.

All ranks of a TP group have the same tokens. So each sends them within its DP group only, and the all-reduce
that ends the layer adds up what the TP ranks got back.
"""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.interface import Activations, Choices, Experts, Quantized
from kvbaton.models.collectives import Collectives
from kvbaton.models.model import ForwardBatch

SMALLEST_SLAB = 2048
"""Tokens. The experts' weights are read again for each slab, so a decode step should be one."""

Slab = tuple[Activations, Choices | None]
"""Tokens for the experts here. If their choices did not come with them, they are still to be made."""


class Dispatch(Protocol):
    """One layer's exchange. Making it starts the sending, which goes on beside the work queued next.

    The two methods follow DeepEP's `dispatch` and `combine`: a token arrives once however many of its experts
    are here, with all of its choices, and one weighted sum goes back for it.
    """

    def receive(self) -> Iterator[Slab]:
        """In slabs, so that the experts' scratch memory does not grow with the number of DP ranks."""

    def combine(self, y: Tensor) -> Tensor:
        """From a result for each token received, the DP group's sum for each of this rank's own."""


def start_dispatch(
    batch: ForwardBatch, collectives: Collectives, x: Tensor, experts: Experts, choices: Choices | None = None
) -> Dispatch:
    if batch.is_real is not None:  # Padding would crowd a few experts, but zeros reach none.
        is_real = batch.is_real[: len(x), None]
        x = x.where(is_real, 0)
        choices = choices and Choices(choices.ids, choices.weights.where(is_real, 0))
    if collectives.shard.expert_parallel and batch.dp_has_chunks:
        choices = choices or batch.kernels.choose_experts(x, experts)
        return AllToAll(collectives, _Packing(batch, x, experts, choices), len(experts.down.values))
    return AllGather(collectives, _Packing(batch, x, experts, choices), len(x), batch.dp_max_tokens)


class AllToAll:
    """A token goes only to the ranks that hold its experts. The host waits for the counts, so no graph can
    capture this."""

    def __init__(self, collectives: Collectives, packing: "_Packing", experts_per_rank: int) -> None:
        shard = collectives.shard
        self._collectives = collectives
        self._packing = packing
        assert packing.choices
        holders = packing.choices.ids // experts_per_rank
        peers = torch.arange(shard.tp_rank, shard.world, shard.tp, device=holders.device)
        self._goes = (holders == peers[:, None, None]).any(2)
        """[peer, token]"""
        ones = [1] * shard.dp
        sent = self._goes.sum(1)
        received = collectives.dp_all_to_all(sent, ones, ones)
        rows = self._packing.pack()
        self._sent, self._received = torch.stack([sent, received()]).tolist()
        tokens = torch.nonzero_static(self._goes, size=sum(self._sent))[:, 1]
        self._arriving = [collectives.dp_all_to_all(rows[tokens], self._sent, self._received)]

    def receive(self) -> Iterator[Slab]:
        return self._packing.unpack(self._arriving.pop()())

    def combine(self, y: Tensor) -> Tensor:
        returning = self._collectives.dp_all_to_all(y, self._received, self._sent, spare=1)
        # Results come back in the order of sending. The spare row stands for a peer that got no token.
        spare = sum(self._sent)
        rows = (self._goes.flatten().cumsum(0).view_as(self._goes) - 1).where(self._goes, spare)
        return functional.embedding_bag(rows.T, returning(), mode="sum", padding_idx=spare)


class AllGather:
    """Every rank gets every token, padded to the longest DP rank's, so the sizes are fixed for a graph.

    An all-to-all of fixed sizes that drops no token would need room for all of them at every rank. It would
    move these bytes too, and the choices besides.
    """

    def __init__(
        self, collectives: Collectives, packing: "_Packing", num_tokens: int, dp_max_tokens: int
    ) -> None:
        self._collectives = collectives
        self._num_tokens = num_tokens
        self._packing = packing
        rows = packing.pack()
        if missing := dp_max_tokens - num_tokens:
            rows = functional.pad(rows, (0, 0, 0, missing))
        self._arriving = [collectives.dp_all_gather(rows)]

    def receive(self) -> Iterator[Slab]:
        return self._packing.unpack(self._arriving.pop()())

    def combine(self, y: Tensor) -> Tensor:
        return self._collectives.dp_reduce_scatter(y)[: self._num_tokens]


class _Packing:
    """Tokens as rows of 32-bit words, so that one collective carries their values, scales and choices."""

    def __init__(self, batch: ForwardBatch, x: Tensor, experts: Experts, choices: Choices | None) -> None:
        self._slab = max(batch.dp_max_tokens, SMALLEST_SLAB)
        self._dtype = x.dtype
        self._fp8 = experts.gate_up.is_fp8
        # The router needs a token in 16 bits, so the choices of one in FP8 must go with it.
        self.choices = choices or (batch.kernels.choose_experts(x, experts) if self._fp8 else None)
        self._parts = [x]
        if self._fp8:
            quantized = batch.kernels.quantize(x)
            self._parts = [quantized.values, quantized.scales]
        self._parts += self.choices or ()

    def pack(self) -> Tensor:
        words = [part.view(torch.int32) for part in self._parts]
        return torch.cat(words, 1) if self.choices else words[0]

    def unpack(self, rows: Tensor) -> Iterator[Slab]:
        widths = [part[0].nbytes // 4 for part in self._parts]
        for start in range(0, len(rows), self._slab):
            slab = rows[start : start + self._slab]
            if not self.choices:
                yield slab.view(self._dtype), None
                continue
            parts = [
                words.clone(memory_format=torch.contiguous_format).view(own.dtype)
                for words, own in zip(slab.split(widths, 1), self._parts, strict=True)
            ]
            x = Quantized(parts[0], parts[1], len(slab), self._dtype) if self._fp8 else parts[0]
            yield x, Choices(*parts[-2:])
