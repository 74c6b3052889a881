"""The threads that drive ports. A node's first rank runs the messenger, and each other rank a relay."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from kv_messenger.actions import Action, Cut, Report, Tick
from kv_messenger.peers import Side
from kv_messenger.port import Port

TICK_SECONDS = 0.25
log = logging.getLogger(__name__)


class _Driver(ABC):
    def __init__(self, port: Port, notify: Callable[[object], None]) -> None:
        self._port, self._notify = port, notify
        self._inbox: deque[object] = deque()
        self._closing = False
        self.turned_at = time.monotonic()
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

    @abstractmethod
    def _handle(self, item: object) -> None: ...

    def _run(self) -> None:
        try:
            while not self._closing:
                self._inbox.extend(self._port.poll(TICK_SECONDS))
                if (now := time.monotonic()) >= self.turned_at + TICK_SECONDS:
                    self.turned_at = now
                    self._inbox.append(Tick())
                while self._inbox:
                    self._handle(self._inbox.popleft())
        except Exception as error:
            self._notify(error)


class Messenger(_Driver):
    """Post commands to it (`Fetch` and `Abandon`, or `Announce` and `Refuse`), and the reports of relays.

    On its thread, `notify` gets the notices (`Fetched`, or `Requested` and `Sent`), or the exception if the
    thread fails, and `forward` gets the actions that other ranks must carry out.
    """

    def __init__(
        self,
        side: Side,
        port: Port,
        notify: Callable[[object], None],
        forward: Callable[[Action], None] | None = None,
    ) -> None:
        super().__init__(port, notify)
        self._side, self._forward = side, forward

    def _handle(self, item: object) -> None:
        if isinstance(item, Cut) and not item.link.rank:
            log.info("link %d closed: %r", item.link.number, item.reason)
        for outcome in self._side.handle(item, time.monotonic()):
            if not isinstance(outcome, Action):
                self._notify(outcome)
            elif outcome.rank:
                assert self._forward, "a node of several ranks needs `forward`"
                self._forward(outcome)
            elif report := self._port.execute(outcome):
                self._inbox.append(report)


class Relay(_Driver):
    """Post the messenger's actions to it. `notify` gets the reports for the messenger, or an exception."""

    def _handle(self, item: object) -> None:
        report = self._port.execute(item) if isinstance(item, Action) else item
        if isinstance(report, Report):
            self._notify(report)
