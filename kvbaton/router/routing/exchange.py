"""The one stream that carries all of a router's requests to a decoder, and their tokens back."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import grpc

from kvbaton.core.errors import RequestError
from kvbaton.core.node_auth import Metadata
from kvbaton.wire.v1 import generation_pb2, node_pb2, node_pb2_grpc

log = logging.getLogger(__name__)

MESSAGE_BYTES = 1 << 20
"""A message takes no more commands from this size on. One above the decoder's limit would end the stream."""
_CODES = {code.value[0]: code for code in grpc.StatusCode if code != grpc.StatusCode.OK}


class OutputHandler(Protocol):
    def on_token(self, token: node_pb2.Token, now: float) -> None: ...

    def on_progress(self, now: float) -> None: ...

    def on_prompt_logprobs(self, start: int, rows: Sequence[generation_pb2.Logprobs]) -> None: ...

    def on_prefetched(self, is_whole: bool) -> None: ...

    def on_crowded(self) -> None: ...

    def on_failure(self, error: RequestError) -> None: ...

    def on_loss(self, why: str) -> None: ...


class Exchange:
    """Lives as long as its stream does. A decoder that comes back gets a new one."""

    def __init__(self, channel: grpc.aio.Channel, proof: Metadata, on_close: Callable[[], None]) -> None:
        self.handlers: dict[int, OutputHandler] = {}
        self.heard = False
        """Set by every message, as a sign of life."""
        self._on_close = on_close
        self._call = node_pb2_grpc.DecoderStub(channel).Exchange(metadata=proof)
        self._ids = itertools.count(1)
        self._commands: asyncio.Queue[tuple[int, list[bytes]] | node_pb2.Cancel] = asyncio.Queue()
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        self._closed = False

    def submit(self, handler: OutputHandler, submit: node_pb2.Submit, encoded: Sequence[bytes]) -> int:
        """`encoded` has its long fields, which `submit` overrides. They are copied only as they are sent."""
        submit.request = next(self._ids)
        self.handlers[submit.request] = handler
        self._commands.put_nowait((submit.request, [*encoded, submit.SerializeToString()]))
        return submit.request

    def cancel(self, request: int, sequence: int | None = None) -> None:
        self._commands.put_nowait(node_pb2.Cancel(request=request, sample=sequence))

    def forget(self, request: int) -> None:
        """Whatever still comes for the request is dropped."""
        self.handlers.pop(request, None)

    def close(self, why: str) -> None:
        if self._closed:
            return
        self._closed = True
        self._call.cancel()
        for task in self._tasks:
            task.cancel()
        self._on_close()
        for request in list(self.handlers):
            if handler := self.handlers.get(request):  # One loss can make several be forgotten.
                handler.on_loss(why)

    async def _write(self) -> None:
        while True:
            message = node_pb2.Commands()
            size = 0
            while size < MESSAGE_BYTES:
                command = await self._commands.get()
                if isinstance(command, node_pb2.Cancel):
                    size += command.ByteSize()
                    message.cancels.append(command)
                elif command[0] in self.handlers:  # Or its client has left already.
                    size += message.submits.add().MergeFromString(b"".join(command[1]))
                if self._commands.empty():
                    break
            try:
                await self._call.write(message)
            except (grpc.RpcError, asyncio.InvalidStateError):
                return  # The reader sees the same end, and reports it.

    async def _read(self) -> None:
        handlers = self.handlers
        why = "stopped"
        try:
            async for outputs in self._call:
                now = time.monotonic()
                self.heard = True
                for part in outputs.prompt_logprobs:
                    if handler := handlers.get(part.request):
                        handler.on_prompt_logprobs(part.start, part.rows)
                for token in outputs.tokens:
                    if handler := handlers.get(token.request):
                        handler.on_token(token, now)
                for request in outputs.progressing:
                    if handler := handlers.get(request):
                        handler.on_progress(now)
                for prefetched in outputs.prefetched:
                    if handler := handlers.get(prefetched.request):
                        handler.on_prefetched(prefetched.is_whole)
                for request in outputs.crowded:
                    if handler := handlers.get(request):
                        handler.on_crowded()
                for failure in outputs.failures:
                    if handler := handlers.get(failure.request):
                        code = _CODES.get(failure.code, grpc.StatusCode.INTERNAL)
                        handler.on_failure(RequestError(failure.message, code))
        except grpc.aio.AioRpcError as error:
            why = f"was lost ({error.details()})"
        except Exception:
            log.exception("cannot follow a decoder")
            why = "sent what the router cannot follow"
        finally:
            self.close(why)
