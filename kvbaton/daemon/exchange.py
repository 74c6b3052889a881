"""The gRPC stream to a router. Parsing, checking and serializing happen here, off the node's thread."""

import contextlib
import logging
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

import grpc
import numpy as np

from decoder.request import (
    Connection,
    Crowded,
    Output,
    Prefetched,
    PromptLogprobs,
    Request,
    RequestFailure,
    RequestProgress,
)
from kvbaton.core import tracing
from kvbaton.core.errors import RequestError
from kvbaton.core.prompt_extras import Holder, ImageFile, PromptExtras
from kvbaton.core.sampling import MAX_SAMPLES, Admission, Sampling
from kvbaton.wire.v1 import generation_pb2, node_pb2, node_pb2_grpc

if TYPE_CHECKING:
    from kvbaton.daemon.runtime import NodeRuntime

MESSAGE_TOKENS = 4096
"""A router that has fallen behind gets several steps in a message, up to about this many logprob entries."""
MAX_BACKLOG = 1 << 18
"""A router that leaves this many tokens unread is frozen, and is cut off."""
log = logging.getLogger(__name__)


class _Backlog:
    """Counts on the node's thread, because the stream's own is blocked when the router does not read."""

    def __init__(self, cut_off: Callable[[], object]) -> None:
        self.queue: SimpleQueue[list[Output] | None] = SimpleQueue()
        """A list for each step, and None at the end."""
        self.num_taken = self._num_given = 0
        self._cut_off: Callable[[], object] | None = cut_off

    def send(self, outputs: list[Output]) -> None:
        self._num_given += len(outputs)
        if self._num_given - self.num_taken > MAX_BACKLOG and (cut_off := self._cut_off):
            self._cut_off = None
            log.warning("a router has left %d tokens unread, so its requests are cancelled", MAX_BACKLOG)
            cut_off()
        self.queue.put(outputs)


@dataclass
class DecoderService(node_pb2_grpc.DecoderServicer):
    loaded_runtime: Callable[[], "NodeRuntime | None"]

    def Exchange(
        self, request_iterator: Iterator[node_pb2.Commands], context: grpc.ServicerContext
    ) -> Iterator[node_pb2.Outputs]:
        if not (runtime := self.loaded_runtime()):
            context.abort(grpc.StatusCode.UNAVAILABLE, "the decoder is still loading its model")
        backlog = _Backlog(context.cancel)
        threading.Thread(target=_read, args=(runtime, backlog, request_iterator), daemon=True).start()
        message, size = node_pb2.Outputs(), 0
        while (outputs := backlog.queue.get()) is not None:
            backlog.num_taken += len(outputs)
            for output in outputs:
                size += _add(message, output)
                if size >= MESSAGE_TOKENS:
                    yield message
                    message, size = node_pb2.Outputs(), 0
            if size and backlog.queue.empty():
                yield message
                message, size = node_pb2.Outputs(), 0


def _read(runtime: "NodeRuntime", backlog: _Backlog, stream: Iterator[node_pb2.Commands]) -> None:
    connection = Connection(backlog.send)
    try:
        with contextlib.suppress(grpc.RpcError):
            for commands in stream:
                for submit in commands.submits:
                    trace = tracing.join("decoder", submit.traceparent)
                    try:
                        with runtime.gate.admitting(submit.weights, submit.continues_call):
                            runtime.submit(_read_request(submit, connection, runtime.admission, trace))
                    except RequestError as error:
                        if trace:
                            trace.end(error.code.name)
                        connection.send([RequestFailure(submit.request, error)])
                for cancel in commands.cancels:
                    if request := connection.requests.get(cancel.request):
                        sample = cancel.sample if cancel.HasField("sample") else None
                        runtime.call(partial(runtime.decoder.cancel, request, sample))
    finally:
        for request in list(connection.requests.values()):
            runtime.call(partial(runtime.decoder.cancel, request))
        backlog.queue.put(None)


def _read_request(
    submit: node_pb2.Submit, connection: Connection, admission: Admission, trace: tracing.Trace | None
) -> Request:
    prompt = array("i", np.asarray(submit.prompt, np.int32).tobytes())  # NumPy can copy the field whole.
    sampling = admission.check(prompt, submit.sampling)
    if submit.output or submit.first_sample:
        _check_resume(submit, sampling, admission)
    extras = PromptExtras(
        request_id=submit.request_id,
        cache_salt=sampling.cache_salt,
        lora_path=submit.adapter.path,
        lora_digest=submit.adapter.digest,
        images=tuple(ImageFile(each.data, each.edge, each.tiles) for each in submit.images),
        priority=submit.sampling.priority,
        cache_scope=submit.cache_scope if submit.HasField("cache_scope") else None,
        holder=Holder(submit.holder.address, submit.holder.tokens) if submit.holder.address else None,
    )
    return Request(
        connection=connection,
        number=submit.request,
        prompt=prompt.tolist(),
        sampling=sampling,
        arrived_at=time.monotonic(),
        prefiller=submit.prefiller,
        head=submit.head,
        extras=extras,
        streams_prompt_logprobs=submit.streams_prompt_logprobs,
        prefetches=submit.prefetch,
        first_sample=submit.first_sample,
        output=list(submit.output),
        trace=trace,
        traceparent=trace.traceparent if trace else submit.traceparent,
    )


def _check_resume(submit: node_pb2.Submit, sampling: Sampling, admission: Admission) -> None:
    if sampling.n != 1 or not submit.sampling.HasField("seed") or submit.first_sample >= MAX_SAMPLES:
        raise RequestError(f"a resumed sample needs n = 1, its seed, and an index below {MAX_SAMPLES}")
    if len(submit.output) >= sampling.max_tokens:
        raise RequestError("a resumed sample has no token left to make; its output has reached max_tokens")
    admission.check_ids("a resumed sample's output", submit.output)


def _add(message: node_pb2.Outputs, output: Output) -> int:
    if isinstance(output, RequestFailure):
        message.failures.add(
            request=output.request, code=output.error.code.value[0], message=str(output.error)
        )
        return 1
    if isinstance(output, RequestProgress):
        message.progressing.append(output.request)
        return 1
    if isinstance(output, Prefetched):
        message.prefetched.add(**output._asdict())
        return 1
    if isinstance(output, Crowded):
        message.crowded.append(output.request)
        return 1
    if isinstance(output, PromptLogprobs):
        part = message.prompt_logprobs.add(request=output.request, start=output.start)
        for row in output.rows:
            part.rows.add(**row._asdict())
        return len(output.rows)
    token = message.tokens.add(request=output.request, sample=output.sample, token_id=output.token_id)
    if output.finish_reason:
        token.finish_reason = output.finish_reason
        token.is_stop_token = output.is_stop_token
    if output.cached_tokens:
        token.cached_tokens = output.cached_tokens
    if output.logprobs:
        token.logprobs.CopyFrom(generation_pb2.Logprobs(**output.logprobs._asdict()))
    for logprobs in output.prompt_logprobs or ():
        token.prompt_logprobs.add(**logprobs._asdict())
    return 1 + len(output.prompt_logprobs or ())
