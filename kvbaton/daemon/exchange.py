"""The gRPC stream to a router. Parsing, checking and serializing happen here, off the node's thread."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

import grpc

from decoder.request import Client, Failure, Request, Token
from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import Image, PromptExtras
from kvbaton.core.sampling import MAX_SAMPLES, Sampling
from kvbaton.wire.v1 import generation_pb2, node_pb2, node_pb2_grpc

if TYPE_CHECKING:
    from decoder.node import Decoder

MESSAGE_TOKENS = 4096
"""A router that has fallen behind gets several steps in a message, up to about this many logprob entries."""
MAX_BACKLOG = 1 << 18
"""A router that leaves this many tokens unread is frozen, and is cut off."""
log = logging.getLogger(__name__)


class _Backlog(SimpleQueue[list[Token | Failure] | None]):
    """Counts on the node's thread, because the stream's own is blocked when the router does not read."""

    def __init__(self, cut_off: Callable[[], object]) -> None:
        self.taken = self._given = 0
        self._cut_off: Callable[[], object] | None = cut_off

    def put(
        self, item: list[Token | Failure] | None, block: bool = True, timeout: float | None = None
    ) -> None:
        self._given += len(item or ())
        if self._given - self.taken > MAX_BACKLOG and (cut_off := self._cut_off):
            self._cut_off = None
            log.warning("a router has left %d tokens unread, so its requests are cancelled", MAX_BACKLOG)
            cut_off()
        super().put(item)


class DecoderService(node_pb2_grpc.DecoderServicer):
    decoder: "Decoder | None" = None

    def Exchange(
        self, request_iterator: Iterator[node_pb2.Commands], context: grpc.ServicerContext
    ) -> Iterator[node_pb2.Outputs]:
        if self.decoder is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the decoder is still loading its model")
        client = Client(backlog := _Backlog(context.cancel))
        threading.Thread(target=_read, args=(self.decoder, client, request_iterator), daemon=True).start()
        message, size = node_pb2.Outputs(), 0
        while (outputs := backlog.get()) is not None:
            backlog.taken += len(outputs)
            for output in outputs:
                size += _add(message, output)
                if size >= MESSAGE_TOKENS:
                    yield message
                    message, size = node_pb2.Outputs(), 0
            if size and backlog.empty():
                yield message
                message, size = node_pb2.Outputs(), 0


def _read(decoder: "Decoder", client: Client, stream: Iterator[node_pb2.Commands]) -> None:
    try:
        with contextlib.suppress(grpc.RpcError):
            for commands in stream:
                for submit in commands.submits:
                    _submit(decoder, client, submit)
                for cancel in commands.cancels:
                    if request := client.requests.get(cancel.request):
                        sample = cancel.sample if cancel.HasField("sample") else None
                        decoder.call(partial(decoder.cancel, request, sample))
    finally:
        for request in list(client.requests.values()):
            decoder.call(partial(decoder.cancel, request))
        client.outputs.put(None)


def _submit(decoder: "Decoder", client: Client, submit: node_pb2.Submit) -> None:
    prompt, output = list(submit.prompt), list(submit.output)
    try:
        sampling = decoder.admission.check(prompt, submit.sampling)
        if output or submit.first_sample:
            _check_resume(submit, sampling, decoder.admission.vocab_size)
        request = Request(client, submit.request, prompt, sampling, submit.prefiller, time.monotonic())
        request.first_sample, request.output = submit.first_sample, output
        images, adapter = [Image(each.data, each.edge, each.tiles) for each in submit.images], submit.adapter
        request.details = PromptExtras(
            submit.request_id, sampling.cache_salt, adapter.path, adapter.digest, images
        )
        decoder.submit(request)
    except RequestError as error:
        client.outputs.put([Failure(submit.request, error)])


def _check_resume(submit: node_pb2.Submit, sampling: Sampling, vocab_size: int) -> None:
    if sampling.n != 1 or not submit.sampling.HasField("seed") or submit.first_sample >= MAX_SAMPLES:
        raise RequestError(f"a resumed sample needs n = 1, its seed, and an index below {MAX_SAMPLES}")
    if len(submit.output) >= sampling.max_tokens:
        raise RequestError("a resumed sample has no token left to make; its output has reached max_tokens")
    if not all(0 <= token < vocab_size for token in submit.output):
        raise RequestError(
            f"a token id in a resumed sample's output is out of range; use 0 to {vocab_size - 1}"
        )


def _add(message: node_pb2.Outputs, output: Token | Failure) -> int:
    if isinstance(output, Failure):
        message.failures.add(
            request=output.request, code=output.error.code.value[0], message=str(output.error)
        )
        return 1
    token = message.tokens.add(request=output.request, sample=output.sample, token_id=output.token_id)
    if output.finish_reason:
        token.finish_reason, token.is_stop_token = output.finish_reason, output.is_stop_token
    if output.cached_tokens:
        token.cached_tokens = output.cached_tokens
    if output.logprobs:
        token.logprobs.CopyFrom(generation_pb2.Logprobs(**output.logprobs._asdict()))
    for logprobs in output.prompt_logprobs or ():
        token.prompt_logprobs.add(**logprobs._asdict())
    return 1 + len(output.prompt_logprobs or ())
