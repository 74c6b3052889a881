"""The far end of a request. It works out by itself what it must receive."""

from dataclasses import replace

from decoder.request import Connection, Crowded, Prefetched, RequestFailure, RequestProgress
from kvbaton.wire.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED
from tests.simulation.device import next_token


class Client:
    """Wants exactly the right tokens of each sample, once and in order, and an end with the last."""

    def __init__(self, prompt, sampling, adapter, tally):
        self.prompt, self.sampling, self.adapter, self._tally = prompt, sampling, adapter, tally
        self.prefetches = False
        self.connection = Connection(self._receive)
        self.open = {sample: list(prompt) for sample in range(sampling.n)}
        """The prompt and the output of each sample that has neither ended nor been cancelled."""

    def reversed(self):
        """Another client, whose prompt needs as many pages and shares none."""
        return Client(self.prompt[::-1], replace(self.sampling, n=1), self.adapter, self._tally)

    def _receive(self, outputs):
        outputs = [output for output in outputs if not isinstance(output, RequestProgress | Crowded)]
        if self.prefetches and outputs:
            [output] = outputs
            assert isinstance(output, Prefetched) and self.open.pop(0), "a prefetch got a wrong answer"
            self._tally["prefetches"] += 1
            return
        for output in outputs:
            # A request fails when the device cannot draw a token, because the KV that it reads is garbled.
            assert not isinstance(output, RequestFailure), f"a wrong token: {output.error}"
            assert output.sample in self.open, "a token too many"
            tokens = self.open[output.sample]
            assert output.token_id == next_token(tokens, output.sample, self.adapter), "a wrong token"
            tokens.append(output.token_id)
            assert output.finish_reason == self._finish_reason(tokens), "a wrong end"
            if output.finish_reason:
                del self.open[output.sample]
        self._tally["tokens"] += len(outputs)
        if self.adapter:
            self._tally["tokens of an adapter"] += len(outputs)

    def _finish_reason(self, tokens):
        if tokens[-1] in self.sampling.stop_token_ids:
            return FINISH_REASON_STOP
        if len(tokens) == len(self.prompt) + self.sampling.max_tokens:
            return FINISH_REASON_LENGTH
        return FINISH_REASON_UNSPECIFIED
