"""The threads that drive ports. A node's first rank runs the messenger, and each other rank a relay."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from fabric_lib import Closed
from kv_messenger.actions import Action, Polled, Report, Tick
from kv_messenger.duplex import Duplex
from kv_messenger.peers import Side
from kv_messenger.port import Port

TICK_SECONDS = 0.25
log = logging.getLogger(__name__)


class _PortThread(ABC):
    def __init__(
        self, port: Port, notify: Callable[[object], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._port = port
        self._notify = notify
        self._clock = clock
        self._inbox: deque[object] = deque()
        self._closing = False
        self.turned_at = clock()
        self._thread = threading.Thread(target=self._run, name="messenger", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def post(self, item: object) -> None:
        """From any thread."""
        self._inbox.append(item)
        self._port.fabric.wake()

    def close(self) -> None:
        self._closing = True
        self._port.fabric.wake()
        self._thread.join()
        self._port.fabric.close()

    def turn(self, timeout: float) -> None:
        """Waits for the fabric, and handles all that has come. The thread does nothing else."""
        self._inbox.extend(self._port.poll(timeout))
        now = self._clock()
        if now >= self.turned_at + TICK_SECONDS:
            self.turned_at = now
            self._inbox.append(Tick())
        while self._inbox:
            self._handle(self._inbox.popleft())

    @abstractmethod
    def _handle(self, item: object) -> None: ...

    def _run(self) -> None:
        try:
            while not self._closing:
                self.turn(TICK_SECONDS)
        except Exception as error:
            self._notify(error)


class Messenger(_PortThread):
    """Post commands to it (`Fetch`, `Abandon`, `Announce`, `Cached`, `Refuse`), and relays' reports.

    On its thread, `notify` gets the notices (`Fetched`, `Requested` and `Sent`), or the exception if the
    thread fails, and `forward` gets the actions that other ranks must carry out.
    """

    def __init__(
        self,
        side: Duplex | Side,
        port: Port,
        notify: Callable[[object], None],
        forward: Callable[[Action], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(port, notify, clock)
        self._side = side
        self._forward = forward

    def _handle(self, item: object) -> None:
        if isinstance(item, Polled) and isinstance(item.event, Closed) and not item.rank:
            log.info("link %d closed: %r", item.event.link, item.event.reason)
        for outcome in self._side.handle(item, self._clock()):
            if not isinstance(outcome, Action):
                self._notify(outcome)
            elif outcome.rank:
                assert self._forward, "a node of several ranks needs `forward`"
                self._forward(outcome)
            elif report := self._port.execute(outcome):
                self._inbox.append(report)


class Relay(_PortThread):
    """Post the messenger's actions to it. `notify` gets the reports for the messenger, or an exception."""

    def _handle(self, item: object) -> None:
        report = self._port.execute(item) if isinstance(item, Action) else item
        if isinstance(report, Report):
            self._notify(report)
