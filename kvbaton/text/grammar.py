"""A node's side of structured output. Each request's grammar runs in a worker of `grammar_server`, so that
no grammar can take the node's memory, or hold up a step for long."""

import contextlib
import itertools
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import grpc
import msgspec
import numpy as np
from msgspec.structs import astuple

from kvbaton.core.errors import RequestError
from kvbaton.core.process import python_path
from kvbaton.core.sampling import Constraint, count_mask_words
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text import grammar_server
from kvbaton.text.grammar_mailbox import NOTICE, Mailbox, MailboxShape
from kvbaton.text.grammar_server import Answer, Descriptors, Ended, Job, frame, take_frames
from kvbaton.text.output_grammar import JSON_STYLE

MASK_SECONDS = 0.01
"""How long a short step waits for masks. It never waits for a grammar whose last masks took longer."""
STRAGGLERS = 1 / 16
"""Once the device would be idle, a step waits no longer for this share of its grammars."""
SMALLEST_ROUND = 16
"""Of answers that are handed over early. Each round's tokens become a message to the router."""
CPU_SECONDS = 10.0
RECEIVE_BYTES = 1 << 16
"""A whole number of notices."""
_ANSWERS = msgspec.msgpack.Decoder(Answer)


@dataclass(eq=False)
class Grammar:
    """One request's."""

    number: int
    kind: str
    first_masks: Future[list[np.ndarray]] = field(default_factory=Future)
    """Raises `RequestError` for a bad grammar."""
    error: RequestError | None = None
    """Why it failed, if it did after its first masks."""
    server: "_ServerProcess | None" = None
    channel: socket.socket | None = None
    mailbox: Mailbox | None = None
    masks: np.ndarray | None = None
    """Those in the mailbox, by sample."""
    unread: bytearray = field(default_factory=bytearray)
    asked_at: dict[int, float] = field(default_factory=dict)
    """By sample, while it waits for masks."""
    hears_bell: bool = False
    is_slow: bool = False
    is_closed: bool = False


class Masks(NamedTuple):
    grammar: Grammar
    sample: int
    masks: list[np.ndarray] | RequestError
    """As `Matcher.masks`; none if the output is complete. They are overwritten after the sample's next
    `advance`. An error is for every sample."""


class Grammars:
    """`compile` and `warm_up` are for any thread. The node's thread does the rest, and reads the workers'
    answers itself: a second thread would take the GIL from it after every message."""

    def __init__(
        self, checkpoint: Checkpoint, max_workers: int, max_drafts: int, wake: Callable[[], None]
    ) -> None:
        """`wake` is called, on another thread, when `has_workers` may have become true."""
        self._checkpoint = checkpoint
        self._max_workers = max_workers
        self._max_drafts = max_drafts
        self._wake = wake
        self._numbers = itertools.count()
        self._starter = ThreadPoolExecutor(1, "grammar-start")
        self._server: _ServerProcess | None = None
        self._selector = selectors.DefaultSelector()
        self._bell = os.eventfd(0)
        self._must_ring = False
        self._notices, self._notices_inlet = os.pipe()
        self._selector.register(self._notices, selectors.EVENT_READ, self._read_notices)
        for descriptor in (self._bell, self._notices, self._notices_inlet):
            weakref.finalize(self, os.close, descriptor)  # The starter may still need them after `stop`.
        self._awaited: set[Grammar] = set()
        self._patience = MASK_SECONDS
        self._answers: list[Masks] = []
        self._changed = threading.Condition()
        """It guards the next two, and each grammar's `channel` and `is_closed`, against the starter."""
        self._workers: dict[int, Grammar] = {}
        self._is_closed = False

    @property
    def has_workers(self) -> bool:
        """While it has, `take` must be called often."""
        return bool(self._workers)

    def warm_up(self) -> None:
        """Starts the server, which takes seconds for a large vocabulary, before a request needs it."""
        self._starter.submit(self._running_server)

    def compile(self, constraint: Constraint, output: list[int], num_samples: int) -> Grammar:
        """The grammar will have seen `output`. Whatever comes of it, `close` it."""
        grammar = Grammar(next(self._numbers), constraint.kind)
        num_words = count_mask_words(self._checkpoint.config.vocab_size)
        job = Job(
            number=grammar.number,
            shape=MailboxShape(num_samples, max_masks=1 + self._max_drafts, num_words=num_words),
            kind=constraint.kind,
            text=constraint.text,
            output=output,
            cpu_seconds=CPU_SECONDS,
        )
        self._starter.submit(self._start, grammar, job)
        return grammar

    def advance(self, grammar: Grammar, sample: int, tokens: list[int], drafts: list[int]) -> None:
        """Asks for the masks after these tokens. A sample may have one such question open.
        Samples count from 0. The workers begin at the next `take`."""
        grammar.asked_at[sample] = time.monotonic()
        if not grammar.is_slow:
            self._awaited.add(grammar)
        assert grammar.channel and grammar.mailbox
        grammar.mailbox.ask(sample, tokens, drafts)
        self._must_ring = True
        if not grammar.hears_bell:
            grammar.hears_bell = True
            with contextlib.suppress(OSError):  # The server says why the worker has ended.
                grammar.channel.send(b"!")

    def take(self, spare_seconds: float | None) -> Iterator[list[Masks]]:
        """With None it does not wait. `spare_seconds`: for how long the device has other work.

        Many answers come in a few rounds, so that the caller deals with most while the rest are made."""
        wait, began_at = spare_seconds is not None, time.monotonic()
        if self._must_ring:
            self._must_ring = False
            os.eventfd_write(self._bell, 1)
        num_stragglers = int(STRAGGLERS * len(self._awaited))
        if spare_seconds is not None:
            self._patience = max(MASK_SECONDS, spare_seconds)
        while self._workers:
            are_few = len(self._awaited) <= num_stragglers
            deadline = began_at + (spare_seconds or 0 if are_few else self._patience)
            seconds = max(0, deadline - time.monotonic()) if wait and self._awaited else 0
            for key, _ in self._selector.select(seconds):
                key.data()
            if not (seconds and self._awaited):
                break
            if len(self._answers) >= max(len(self._awaited), SMALLEST_ROUND):
                yield self._take_answers()
        if wait:
            self._awaited.clear()
        yield self._take_answers()

    def close(self, grammar: Grammar) -> None:
        """Its worker is killed, whatever it is doing."""
        self._awaited.discard(grammar)
        with self._changed:
            grammar.is_closed = True
            if self._workers.pop(grammar.number, None) and grammar.channel:
                with contextlib.suppress(KeyError):
                    self._selector.unregister(grammar.channel)
                grammar.channel.close()
                grammar.mailbox = grammar.masks = None
            self._changed.notify_all()
        grammar.first_masks.cancel()

    def stop(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._starter.shutdown(wait=False, cancel_futures=True)
        if self._server:
            self._server.close()
        self._selector.close()

    def _running_server(self) -> "_ServerProcess":
        if not self._server or self._server.process.poll() is not None:
            server = self._server = _ServerProcess(compiler_settings(self._checkpoint))
            self._selector.register(server.control, selectors.EVENT_READ, partial(self._read_server, server))
        return self._server

    def _start(self, grammar: Grammar, job: Job) -> None:
        """On the starter's thread, since it can wait: for the server, for room and for the worker to read."""
        with self._changed:
            self._changed.wait_for(
                lambda: grammar.is_closed or self._is_closed or len(self._workers) < self._max_workers
            )
            if grammar.is_closed or self._is_closed:
                return
        channel = None
        try:
            grammar.server = self._running_server()
            with self._changed:
                self._workers[grammar.number] = grammar
            with open(os.memfd_create("masks"), "rb", buffering=0) as file:
                mailbox = Mailbox(file.fileno(), job.shape)
                channel = grammar.server.fork(job, file.fileno(), self._bell, self._notices_inlet)
        except (RequestError, OSError) as error:
            with contextlib.suppress(InvalidStateError):
                grammar.first_masks.set_exception(error if isinstance(error, RequestError) else _lost())
        with self._changed:
            if channel and not grammar.is_closed:
                grammar.channel = channel
                grammar.mailbox = mailbox
                grammar.masks = np.frombuffer(mailbox.masks, np.int32).reshape(astuple(job.shape))
                self._selector.register(channel, selectors.EVENT_READ, partial(self._read, grammar))
            else:
                self._workers.pop(grammar.number, None)
                if channel:
                    channel.close()
        self._wake()

    def _read(self, grammar: Grammar) -> None:
        assert grammar.channel
        data = b""
        with contextlib.suppress(ConnectionError):
            data = grammar.channel.recv(RECEIVE_BYTES)
        if not data:
            self._selector.unregister(grammar.channel)
        grammar.unread += data
        for answer in map(_ANSWERS.decode, take_frames(grammar.unread)):
            masks = [np.frombuffer(mask, np.int32) for mask in answer.masks]
            self._deliver(grammar, 0, masks if answer.error is None else RequestError(answer.error))

    def _take_answers(self) -> list[Masks]:
        answers, self._answers = self._answers, []
        return answers

    def _read_notices(self) -> None:
        for number, sample, num_masks in NOTICE.iter_unpack(os.read(self._notices, RECEIVE_BYTES)):
            if grammar := self._workers.get(number):
                assert grammar.masks is not None
                self._deliver(grammar, sample, [grammar.masks[sample, index] for index in range(num_masks)])

    def _read_server(self, server: "_ServerProcess") -> None:
        message = b""
        with contextlib.suppress(ConnectionError):
            message = server.control.recv(1024)
        if not message:  # It has ended, and with it all of its workers.
            self._selector.unregister(server.control)
            server.close()
            for grammar in [each for each in self._workers.copy().values() if each.server is server]:
                self._deliver(grammar, 0, _lost())
            return
        ended = msgspec.msgpack.decode(message, type=Ended)
        if ended.number in self._workers:
            grammar = self._workers[ended.number]
            cause = ended.cause and ended.cause.format(cpu_seconds=CPU_SECONDS)
            error = (
                RequestError(f"the {grammar.kind} is too costly: {cause}; simplify it") if cause else _lost()
            )
            self._deliver(grammar, 0, error)

    def _deliver(self, grammar: Grammar, sample: int, masks: list[np.ndarray] | RequestError) -> None:
        if not grammar.first_masks.done():
            with contextlib.suppress(InvalidStateError):  # The starter has failed it just now.
                if isinstance(masks, RequestError):
                    grammar.first_masks.set_exception(masks)
                else:
                    grammar.first_masks.set_result(masks)
            return
        if isinstance(masks, RequestError):
            grammar.error = masks
            grammar.asked_at.clear()
        elif (asked_at := grammar.asked_at.pop(sample, None)) is not None:
            grammar.is_slow = time.monotonic() - asked_at > self._patience and grammar not in self._awaited
        if not grammar.asked_at:
            self._awaited.discard(grammar)
        self._answers.append(Masks(grammar, sample, masks))


class _ServerProcess:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", grammar_server.__name__, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": python_path()},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(msgspec.msgpack.encode(settings))

    def fork(self, job: Job, mailbox: int, bell: int, notices: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = Descriptors(theirs.fileno(), mailbox, bell, notices)
            socket.send_fds(self.control, [b"%d" % job.number], descriptors)
        with contextlib.suppress(ConnectionError):  # The server says why the worker has ended.
            ours.sendall(frame(job))
        return ours

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.control.close()


def compiler_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.tokenizer is None or not checkpoint.eos_token_ids:
        cause = "it needs a tokenizer.json and an end-of-sequence token"
        raise RequestError(f"this model cannot give structured output: {cause}")
    added = checkpoint.tokenizer.get_added_tokens_decoder()
    return {
        "tokenizer_json": checkpoint.tokenizer.to_str(),
        "tokenizer_size": max(checkpoint.tokenizer.get_vocab_size(), 1 + max(added, default=0)),
        "vocab_size": checkpoint.config.vocab_size,
        "eos_token_ids": sorted(checkpoint.eos_token_ids),
        "json_style": JSON_STYLE,
    }


def _lost() -> RequestError:
    return RequestError("the process that ran the grammar was lost; try again", grpc.StatusCode.INTERNAL)
