"""The gRPC stream to a router. Parsing, checking and serializing happen here, off the node's thread."""

import contextlib
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import grpc

from decoder.request import Client, Failure, Request, Token
from kvbaton.errors import RequestError
from kvbaton.wire.v1 import generation_pb2, node_pb2, node_pb2_grpc

if TYPE_CHECKING:
    from decoder.node import Decoder

MESSAGE_TOKENS = 4096
"""A router that has fallen behind gets several steps in a message, up to about this many logprob entries."""


class DecoderService(node_pb2_grpc.DecoderServicer):
    decoder: "Decoder | None" = None

    def Exchange(
        self, request_iterator: Iterator[node_pb2.Commands], context: grpc.ServicerContext
    ) -> Iterator[node_pb2.Outputs]:
        if self.decoder is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the decoder is still loading its model")
        client = Client()
        threading.Thread(target=_read, args=(self.decoder, client, request_iterator), daemon=True).start()
        message, size = node_pb2.Outputs(), 0
        while (outputs := client.outputs.get()) is not None:
            for output in outputs:
                size += _add(message, output)
                if size >= MESSAGE_TOKENS:
                    yield message
                    message, size = node_pb2.Outputs(), 0
            if size and client.outputs.empty():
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
    prompt = list(submit.prompt)
    try:
        sampling = decoder.admission.check(prompt, submit.sampling)
        decoder.submit(Request(client, submit.request, prompt, sampling, submit.prefiller, time.monotonic()))
    except RequestError as error:
        client.outputs.put([Failure(submit.request, error)])


def _add(message: node_pb2.Outputs, output: Token | Failure) -> int:
    if isinstance(output, Failure):
        message.failures.add(
            request=output.request, code=output.error.code.value[0], message=str(output.error)
        )
        return 1
    token = message.tokens.add(request=output.request, sample=output.sample, token_id=output.token_id)
    if output.finish_reason:
        token.finish_reason, token.is_stop_token = output.finish_reason, output.is_stop_token
    if output.logprobs:
        token.logprobs.CopyFrom(generation_pb2.Logprobs(**output.logprobs._asdict()))
    for logprobs in output.prompt_logprobs or ():
        token.prompt_logprobs.add(**logprobs._asdict())
    return 1 + len(output.prompt_logprobs or ())
