"""Runs a sender or a receiver on a fabric, in a thread of its own."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from fabric_lib import Closed, Fabric, LayerCounter, Region, Written
from kv_messenger.actions import Connect, Connected, Expect, Fence, Forget, Landed, Send, Tick, Watch, Write
from kv_messenger.messages import encode
from kv_messenger.receiver import Abandon, Fetch, Receiver
from kv_messenger.sender import Announce, Refuse, Sender

TICK_SECONDS = 0.25
log = logging.getLogger(__name__)


class Messenger:
    """`notify` is called on the messenger's thread: with `Fetched` by a receiver, with `Requested` and
    `Sent` by a sender, and with the exception if the thread fails. A sender needs the layer `counter`."""

    def __init__(
        self,
        side: Sender | Receiver,
        fabric: Fabric,
        pool: Region,
        notify: Callable[[object], None],
        counter: LayerCounter | None = None,
    ) -> None:
        self._side, self._fabric, self._pool, self._notify, self._counter = (
            side,
            fabric,
            pool,
            notify,
            counter,
        )
        self._inbox: deque[object] = deque()
        self._writes: dict[int, dict[int, int]] = {}
        self._closing = False
        self.turned_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="messenger", daemon=True)
        self._thread.start()

    def post(self, command: Fetch | Abandon | Announce | Refuse) -> None:
        self._inbox.append(command)
        self._fabric.wake()

    def close(self) -> None:
        self._closing = True
        self._fabric.wake()
        self._thread.join()
        self._fabric.close()

    def _run(self) -> None:
        next_tick = 0.0
        try:
            while not self._closing:
                for event in self._fabric.poll(TICK_SECONDS):
                    if isinstance(event, Closed):
                        log.info("link %d closed: %r", event.link, event.reason)
                        self._writes.pop(event.link, None)
                    if isinstance(event, Written):
                        self._handle(Landed(self._writes[event.link].pop(event.write)))
                    else:
                        self._handle(event)
                while self._inbox:
                    self._handle(self._inbox.popleft())
                if (now := time.monotonic()) >= next_tick:
                    self.turned_at, next_tick = now, now + TICK_SECONDS
                    self._handle(Tick())
        except Exception as error:
            self._notify(error)

    def _handle(self, event: object) -> None:
        fabric = self._fabric
        for action in self._side.handle(event, time.monotonic()):
            match action:
                case Write(link, job, plan, region, tag):
                    write = fabric.write_pages(
                        link, plan.length, self._pool, plan.source, region, plan.target, tag
                    )
                    self._writes.setdefault(link, {})[write] = job
                case Send(link, message):
                    fabric.send(link, encode(message))
                case Expect(link, tag, count):
                    fabric.expect(link, tag, count)
                case Forget(link, tag):
                    fabric.forget(link, tag)
                case Fence(link, reason):
                    fabric.fence(link, reason)
                case Watch(until):
                    assert self._counter, "a sender needs a layer counter"
                    fabric.watch(self._counter, until)
                case Connect(address):
                    self._handle(Connected(address, fabric.connect(address)))
                case notice:
                    self._notify(notice)
