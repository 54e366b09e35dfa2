"""A connection over a network, which can stall, go half open, or wait for another session's lock."""

from __future__ import annotations

import os
import re
import socket
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from airflow_incload.core.run import Run
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.connection import Connection

KEEPALIVE = {"idle": 60, "interval": 10, "count": 6}
"""TCP keepalives, which close a connection after two minutes without a reply."""
UNANSWERED_SECONDS = 300
"""A connection also closes when sent data stays unacknowledged for this long."""
STOP_SECONDS = 2
"""How long the server has to honour a cancel."""
_FIRST_LOOK_SECONDS = 1
_NEXT_LOOK_SECONDS = 15
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": KEEPALIVE["idle"],
    "TCP_KEEPINTVL": KEEPALIVE["interval"],
    "TCP_KEEPCNT": KEEPALIVE["count"],
    "TCP_USER_TIMEOUT": UNANSWERED_SECONDS * 1000,
}


class ServerConnection(Connection):
    """The server times out each lock wait. A watcher thread asks, on a second connection, who holds the lock."""

    def __init__(self, endpoint: Endpoint, run: Run, writable: bool) -> None:
        self._statement_began: float | None = None
        """When the running statement began. The watcher only reads it."""
        self._closed = threading.Event()
        super().__init__(endpoint, run, writable)
        self._socket = _with_keepalives(self._fileno())
        threading.Thread(target=self._watch, name="incload-watch", daemon=True).start()

    @property
    def application(self) -> str:
        return re.sub(r"[^\w. -]", "_", f"incload {self.run.subject}".strip(), flags=re.ASCII)[:63]

    @abstractmethod
    def _fileno(self) -> int: ...

    @abstractmethod
    def _cancel_statement(self) -> None: ...

    @abstractmethod
    def _find_holder(self) -> str | None:
        """The session whose lock the running statement waits for, if it waits."""

    def _while_idle(self) -> None:
        """Called from the watching thread, a few times a second."""

    @contextmanager
    def statement(self, sql: str) -> Iterator[None]:
        self._statement_began = time.monotonic()
        try:
            with super().statement(sql):
                yield
        finally:
            self._statement_began = None

    def _watch(self) -> None:
        watched = None
        next_look = 0.0
        while not self._closed.wait(0.25):
            began = self._statement_began
            if began is not None and began != watched:
                watched = began
                next_look = began + _FIRST_LOOK_SECONDS
            with suppress(Exception):  # if the server is full or gone, the statement itself reports that
                if began is None:
                    self._while_idle()
                elif next_look <= time.monotonic():
                    next_look = time.monotonic() + _NEXT_LOOK_SECONDS
                    self._look_for_holder(began)

    def _look_for_holder(self, began: float) -> None:
        holder = self._find_holder()
        is_same_statement = self._statement_began == began
        if holder and is_same_statement:
            self.waits_for(holder)

    def is_same(self, other: Connection) -> bool:
        return False  # the write's transaction would hold the source's table until it commits, long after the read

    def cancel(self) -> None:
        """Cancel in the background. If the server cannot be reached, closing the socket frees whoever waits on it."""
        threading.Thread(target=self._stop, name="incload-cancel", daemon=True).start()

    def _stop(self) -> None:
        hang_up = threading.Timer(STOP_SECONDS, self._hang_up)
        hang_up.start()
        with suppress(Exception):
            self._cancel_statement()

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        try:
            super().close()
        finally:
            self._socket.close()


def _with_keepalives(fileno: int) -> socket.socket:
    """Duplicate the driver's socket, and set its keepalive timers. Stricter existing settings are kept."""
    blocking = os.get_blocking(fileno)
    handle = socket.socket(fileno=os.dup(fileno))
    os.set_blocking(fileno, blocking)  # a default timeout in this process would have changed it for both
    if handle.family != socket.AF_UNIX:
        for name, limit in _TCP_OPTIONS.items():
            if option := getattr(socket, name, None):
                current = handle.getsockopt(socket.IPPROTO_TCP, option)
                handle.setsockopt(socket.IPPROTO_TCP, option, min(current or limit, limit))
    return handle
