"""Gated DeltaNet in plain torch.

A head's state S maps keys to values. Each token decays it, and corrects what it says for the token's key:
S <- decay S, then S <- S + k (beta (v - S'k))'. The output is S'q.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels import columns
from kvbaton.kernels.kv_interface import DeltaInputs, DeltaWeights, Recur, Rows, Span
from kvbaton.kernels.shapes import DeltaNetConfig

BLOCK = 64
"""Tokens whose corrections are solved for together."""


@dataclass(frozen=True)
class _Decode:
    """One sequence's decodes."""

    tokens: slice
    row: int
    page: int
    length: int
    num_pending: int
    start: int


class CpuDeltaNet:
    def __init__(self, config: DeltaNetConfig) -> None:
        self._config = config

    def can_replay(self, spans: list[Span]) -> bool:
        return False

    def begin(
        self, buffer: int, decodes: Tensor, rows: Rows, spans: list[Span], replayed: bool = False
    ) -> Recur:
        firsts = (decodes[:, columns.OFFSET] == 0).nonzero().flatten().tolist()
        own = []
        for first, end in zip(firsts, [*firsts[1:], len(decodes)], strict=False):
            row = int(decodes[first, columns.ROW])
            page, length, num_pending, start = rows.table[
                row, [columns.STATE, columns.LENGTH, columns.PENDING, columns.START]
            ].tolist()
            own.append(_Decode(slice(first, end), row, page, length, num_pending, start))

        def recur(inputs: DeltaInputs, weights: DeltaWeights, pages: Tensor, recent: Tensor) -> Tensor:
            x = torch.cat([inputs.q, inputs.k, inputs.v, inputs.beta, inputs.dt], 2).float()
            y = x.new_empty(inputs.v.shape)
            token = len(decodes)
            for span in spans:  # First, since a prompt's last token may be a decode of the same step.
                tokens = slice(token, token + span.end - span.start)
                y[tokens] = self._run_span(span, x[tokens], weights, pages)
                token = tokens.stop
            for decode in own:
                y[decode.tokens] = self._run_decode(decode, x[decode.tokens], weights, pages, recent)
            y = y.unflatten(2, (-1, self._config.value_dim))
            y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + weights.eps) * weights.norm
            return (y.flatten(2) * functional.silu(inputs.gate.float())).flatten(1).to(inputs.v.dtype)

        return recur

    def _run_span(self, span: Span, x: Tensor, weights: DeltaWeights, pages: Tensor) -> Tensor:
        state, history = self._read(pages[span.state], span.start)
        outputs, position = [], span.start
        for end, page in [*span.snapshots, (span.end, span.state)]:
            if end > position:
                part = x[position - span.start : end - span.start]
                y, state, history = self._advance(part, weights, state, history)
                outputs.append(y)
            pages[page] = torch.cat([state.flatten(1), history.transpose(0, 1).flatten(1)], 1)
            position = end
        return torch.cat(outputs)

    def _run_decode(
        self, decode: _Decode, x: Tensor, weights: DeltaWeights, pages: Tensor, recent: Tensor
    ) -> Tensor:
        ring, page = recent[decode.row], pages[decode.page]
        position = decode.length - decode.num_pending
        state, _ = self._read(page, position)
        # The page keeps the convolution's inputs from before the first decode, and the ring has the rest.
        _, history = self._read(page, decode.start)
        since = ring[
            torch.arange(max(decode.start, position - len(history)), decode.length) % len(ring)
        ].float()
        num_earlier = len(since) - decode.num_pending
        history = torch.cat([history, since[:num_earlier, :, : history.shape[2]]])[num_earlier:]
        if decode.num_pending:
            _, state, history = self._advance(since[num_earlier:], weights, state, history)
            page[:, : state[0].numel()] = state.flatten(1)
        ring[torch.arange(decode.length, decode.length + len(x)) % len(ring)] = x.to(ring.dtype)
        return self._advance(x, weights, state, history)[0]

    def _read(self, page: Tensor, position: int) -> tuple[Tensor, Tensor]:
        """[key head, value head, key dim, value dim], and the convolution's [token, key head, input]."""
        config = self._config
        page = page if position else torch.zeros_like(page)
        state, history = page.tensor_split([config.matrix_size], 1)
        state = state.unflatten(1, (-1, config.key_dim, config.value_dim))
        return state, history.unflatten(1, (-1, config.conv_size)).transpose(0, 1)

    def _advance(
        self, x: Tensor, weights: DeltaWeights, state: Tensor, history: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, and the state and the history after them."""
        config = self._config
        qkv, beta, dt = x.split([config.conv_size, config.group, config.group], 2)
        history = torch.cat([history, qkv])
        qkv = sum(
            (history[tap:][: len(x)] * weights.conv[:, tap] for tap in range(config.conv_width)), 0 * qkv
        )
        q, k, v = functional.silu(qkv).tensor_split([config.key_dim, 2 * config.key_dim], 2)
        q, k = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6) for each in (q, k))
        by_head = (-1, config.group)
        log_decay = -weights.log_rate.exp().view(by_head) * functional.softplus(
            dt + weights.dt_bias.view(by_head)
        )
        parts = (
            q[:, :, None] * config.key_dim**-0.5,
            k[:, :, None],
            v.unflatten(2, (config.group, -1)),
            beta.sigmoid()[..., None],
            log_decay[..., None],
        )
        outputs = []
        for block in zip(*(each.permute(1, 2, 0, 3).split(BLOCK, 2) for each in parts), strict=True):
            y, state = _delta_rule(state, *block)
            outputs.append(y)
        return torch.cat(outputs, 2).permute(2, 0, 1, 3).flatten(2), state, history[len(x) :]


def _delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Each is [key head, value head, token, dim]. A token's correction depends on the earlier ones through
    the products of their keys, which makes a triangular system."""
    total = log_decay.cumsum(2)
    decays = (total - total.mT).tril().exp().tril()
    errors = beta * (v - total.exp() * (k @ state))
    corrections = torch.linalg.solve_triangular(
        beta * decays * (k @ k.mT), errors, upper=False, unitriangular=True
    )
    y = total.exp() * (q @ state) + (decays * (q @ k.mT)) @ corrections
    last = total[:, :, -1:]
    return y, last.exp() * state + ((last - total).exp() * k).mT @ corrections
