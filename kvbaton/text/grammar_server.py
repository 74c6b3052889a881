"""Gives each request's grammar a process of its own, which can be killed if it runs away.

The server builds llguidance's tokenizer once, and forks a worker for each socket that the node hands it. The
node and the worker then talk directly: the socket carries the job, its first masks and any error, and a
`Mailbox` all later masks. The server kills a worker that takes too much memory, or whose socket the node has
closed, and tells the node why a worker has ended. It imports little, so that forks are cheap.
"""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, NoReturn

import msgspec

from kvbaton.core.process import become_helper, die_with_parent, memory_of
from kvbaton.text.grammar_mailbox import NOTICE, Advance, Mailbox, MailboxShape
from kvbaton.text.matcher import Compiler, GrammarError, Matcher

WALL_SECONDS = 60
"""For a compilation. It ends runaways that are too many to get their CPU time."""
WORKER_BYTES = 384 << 20
SHARED_BYTES, SHARE_BYTES = 1 << 30, 16 << 20
"""All workers together may take the first, and the second once for each of them."""
STACK_BYTES = 512 << 20
"""llguidance recurses along chains of rules. A stack costs memory only as far as it is used."""
WATCH_SECONDS = 0.05
NICENESS = 10
"""So that runaways leave the node's own threads their share of the cores."""
_LENGTH = struct.Struct("!i")
_CAUSES = {
    signal.SIGPROF: "it took more than {cpu_seconds:g} s of CPU time",
    signal.SIGALRM: f"it took more than {WALL_SECONDS} s",
    signal.SIGSEGV: "it is nested too deeply",
}


class Descriptors(NamedTuple):
    """What the node hands the server for a worker."""

    channel: int
    mailbox: int
    bell: int
    """An eventfd that nobody reads. It and the pipe of `notices` are the same for all workers."""
    notices: int


class Job(msgspec.Struct):
    """The first message to a worker. Its answer holds for every sample."""

    number: int
    shape: MailboxShape
    kind: str
    text: str
    output: list[int]
    """What a resumed sample has already produced."""
    cpu_seconds: float
    """For the compilation, and again for each token's masks."""


class Answer(msgspec.Struct, array_like=True):
    masks: list[bytes] = []
    error: str | None = None


class Ended(msgspec.Struct):
    """From the server: a worker has ended that the node had not closed."""

    number: int
    cause: str | None
    """None if it was not the grammar's fault. The node fills in `{cpu_seconds}`."""


@dataclass
class _Worker:
    number: int
    pid: int
    channel: socket.socket
    """The worker's end. The server only watches it for a hang-up."""
    cause: str | None = None


class _Server:
    def __init__(self, control: socket.socket, compiler: Compiler | GrammarError) -> None:
        self._control = control
        self._compiler = compiler
        self._workers: dict[int, _Worker] = {}
        """By the descriptor of the channel."""
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)

    def run(self) -> None:
        """Until the node is gone."""
        watch_at = 0.0
        while True:
            for descriptor, _ in self._poll.poll(1000 * WATCH_SECONDS if self._workers else None):
                if descriptor != self._control.fileno():
                    self._poll.unregister(descriptor)
                    os.kill(self._workers[descriptor].pid, signal.SIGKILL)
                    continue
                message, received, _, _ = socket.recv_fds(self._control, 64, len(Descriptors._fields))
                if not message:
                    return
                self._fork(int(message), Descriptors(*received))
                for each in received[1:]:
                    os.close(each)
            if time.monotonic() >= watch_at:
                watch_at = time.monotonic() + WATCH_SECONDS
                self._reap()
                self._limit_memory()

    def _fork(self, number: int, descriptors: Descriptors) -> None:
        channel = socket.socket(fileno=descriptors.channel)
        try:
            pid = os.fork()
        except OSError:
            with channel:
                self._control.send(msgspec.msgpack.encode(Ended(number, None)))
            return
        if not pid:
            self._become_worker(descriptors)
        self._workers[channel.fileno()] = _Worker(number, pid, channel)
        self._poll.register(channel, select.POLLRDHUP)

    def _become_worker(self, descriptors: Descriptors) -> NoReturn:
        try:
            die_with_parent()
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            for kept, next_kept in pairwise([2, *sorted(descriptors), limit]):
                os.closerange(kept + 1, next_kept)
            os.nice(NICENESS)
            threading.stack_size(STACK_BYTES)
            thread = threading.Thread(target=_work, args=(descriptors, self._compiler))
            thread.start()
            thread.join()
        finally:
            os._exit(0)

    def _reap(self) -> None:
        while self._workers:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            descriptor, worker = next(each for each in self._workers.items() if each[1].pid == pid)
            del self._workers[descriptor]
            with contextlib.suppress(KeyError):  # The node has closed it, and needs no word.
                self._poll.unregister(descriptor)
                cause = worker.cause or _CAUSES.get(os.WTERMSIG(status))  # type: ignore[call-overload]
                self._control.send(msgspec.msgpack.encode(Ended(worker.number, cause)))
            worker.channel.close()

    def _limit_memory(self) -> None:
        """A worker that has ended can be asked too, until it is reaped."""
        inherited = memory_of(os.getpid()).resident
        living = [worker for worker in self._workers.values() if not worker.cause]
        gains = [max(0, memory_of(worker.pid).resident - inherited) for worker in living]
        total = sum(gains)
        for gain, worker in sorted(zip(gains, living, strict=True), key=lambda each: -each[0]):
            if gain > WORKER_BYTES:
                worker.cause = f"it took more than {WORKER_BYTES >> 20} MiB"
            elif total > SHARED_BYTES + SHARE_BYTES * len(living):
                worker.cause = "it was the largest when the grammars of this decoder ran out of memory"
            else:
                break
            os.kill(worker.pid, signal.SIGKILL)
            total -= gain


def _work(descriptors: Descriptors, compiler: Compiler | GrammarError) -> None:
    """Neither timer's signal has a handler, so each ends the process wherever it is."""
    node = socket.socket(fileno=descriptors.channel)
    with contextlib.suppress(OSError):
        job = msgspec.msgpack.decode(_receive(node), type=Job)
        allow_time = partial(signal.setitimer, signal.ITIMER_PROF, job.cpu_seconds)
        try:
            if isinstance(compiler, GrammarError):
                raise compiler
            allow_time()
            signal.alarm(WALL_SECONDS)
            first = compiler.compile(job.kind, job.text)
            signal.alarm(0)
            for token in job.output:
                allow_time()
                first.advance(token)
            node.sendall(frame(Answer(masks=first.masks())))
            matchers = defaultdict[int, Matcher](first.copy)
            mailbox = Mailbox(descriptors.mailbox, job.shape)
            node.recv(1)  # Until its request runs, other requests' steps must not wake it.
            for advance in _listen(mailbox, descriptors.bell):
                allow_time()
                matcher = matchers[advance.sample]
                is_complete = any(map(matcher.advance, advance.tokens))
                masks = [] if is_complete else matcher.masks(advance.drafts)
                mailbox.answer(advance.sample, masks)
                os.write(descriptors.notices, NOTICE.pack(job.number, advance.sample, len(masks)))
        except GrammarError as error:
            node.sendall(frame(Answer(error=str(error))))
            while node.recv(1):  # Until the node has read that, and closes.
                pass


def _listen(mailbox: Mailbox, bell: int) -> Iterator[Advance]:
    """Each write to the bell is an edge, which is kept for a worker that is busy just then."""
    rings = select.epoll()
    rings.register(bell, select.EPOLLIN | select.EPOLLET)
    while True:
        yield from mailbox.questions()
        signal.setitimer(signal.ITIMER_PROF, 0)  # A preempted request is woken by every step of the others.
        rings.poll(maxevents=1)


def _receive(node: socket.socket) -> bytearray:
    unread = bytearray()
    while data := node.recv(1 << 14):
        unread += data
        if message := next(take_frames(unread), None):
            return message
    raise ConnectionError


def frame(message: Job | Answer) -> bytes:
    data = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(data)) + data


def take_frames(unread: bytearray) -> Iterator[bytearray]:
    """Takes the messages that are whole out of it."""
    while len(unread) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
        if len(unread) < end:
            return
        yield unread[_LENGTH.size : end]
        del unread[:end]


def main(control: socket.socket) -> None:
    """Standard input has the fields of `Compiler`."""
    become_helper()
    compiler: Compiler | GrammarError
    try:
        compiler = Compiler(**msgspec.msgpack.decode(sys.stdin.buffer.read()))
    except GrammarError as error:
        compiler = error
    gc.freeze()  # A collection in a worker would copy every page that it looks at.
    with contextlib.suppress(ConnectionError):
        _Server(control, compiler).run()


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
