"""Runs work on a target in a background thread, since a driver may hang and no request may wait for long."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Generic, TypeVar

from airflow.models import Variable

from airflow_incload.bridge.services import DESCRIPTION, AirflowServices
from airflow_incload.core.errors import CancelledError, IncloadError, TransientError
from airflow_incload.core.ports import Connector, Source
from airflow_incload.core.run import Run, log
from airflow_incload.engines.address import SqlConnector

T = TypeVar("T")
READ_SECONDS = 10
WRITE_SECONDS = 60
_MAX_CALLS = 8
"""The most concurrent calls per database. A call that hangs while connecting cannot be stopped."""

_calls: defaultdict[Hashable, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(_MAX_CALLS))
_files: defaultdict[str, threading.Semaphore] = defaultdict(threading.Semaphore)


class ServerVariables:
    """Variables as the API server sees them."""

    def __init__(self, team: str | None) -> None:
        self.team = team

    def get(self, key: str) -> str | None:
        value: str | None = Variable.get(key, default_var=None, team_name=self.team)
        return value

    def set(self, key: str, value: str) -> None:
        Variable.set(key, value, description=DESCRIPTION, team_name=self.team)

    def delete(self, key: str) -> None:
        Variable.delete(key, team_name=self.team)


def run_for(team: str | None) -> Run:
    return Run(AirflowServices(ServerVariables(team), team=team))


def database_of(target: Connector, team: str | None) -> Hashable:
    """Equal for targets that one connection serves. Two teams may each have a connection of one name."""
    return team, target.address if isinstance(target, SqlConnector) else repr(target)


class BackgroundCall(Generic[T]):
    """Work on a thread of its own, which is cancelled after ``seconds``."""

    def __init__(
        self, target: Connector, team: str | None, work: Callable[[Run], T], seconds: float = READ_SECONDS
    ) -> None:
        self.team = team
        self.outcome: Future[T] = Future()
        self.began = time.monotonic()
        self.deadline = self.began + seconds
        role = "source" if isinstance(target, Source) else "target"
        self._timeout_message = (
            f"The {role} gave no answer within {seconds:g} s. It may be down, busy or locked by a load."
        )
        threading.Thread(target=self._work, args=[target, work, seconds], name="incload-ui", daemon=True).start()

    def _work(self, target: Connector, work: Callable[[Run], T], seconds: float) -> None:
        try:
            with run_for(self.team).briefly(seconds) as run, _turn(run, target, self.team):
                result = work(run)
            self.outcome.set_result(result)
        except IncloadError as error:
            self.outcome.set_exception(
                TransientError(self._timeout_message) if isinstance(error, CancelledError) else error
            )
        except BaseException as error:  # only our own messages are known to hold no credential
            log.exception("Could not use %s", target.identity().label)
            self.outcome.set_exception(TransientError(f"{type(error).__name__}. The API server's log has the details."))

    @property
    def pending(self) -> bool:
        return not self.outcome.done() and time.monotonic() < self.deadline

    def result(self) -> T:
        if not wait([self.outcome], max(0, self.deadline - time.monotonic())).done:
            raise TransientError(self._timeout_message)
        return self.outcome.result()


@contextmanager
def _turn(run: Run, target: Connector, team: str | None) -> Iterator[None]:
    # Lake tables share one limit, since each opens a database in this process's memory.
    database = database_of(target, team) if isinstance(target, SqlConnector) else None
    with _holding(run, _calls[database]):
        dataset = target.dataset(run.services)
        # One process cannot have a DuckDB file open for reading and for writing at once.
        if dataset and dataset.namespace.startswith("duckdb:"):
            with _holding(run, _files[dataset.namespace]):
                yield
        else:
            yield


@contextmanager
def _holding(run: Run, semaphore: threading.Semaphore) -> Iterator[None]:
    while not semaphore.acquire(timeout=0.25):
        run.check()
    try:
        yield
    finally:
        semaphore.release()
