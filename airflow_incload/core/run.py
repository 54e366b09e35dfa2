"""One attempt at one job: its caller, its services, its progress and its cancellation."""

from __future__ import annotations

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from airflow_incload.core.errors import CancelledError
from airflow_incload.core.progress import RangeProgress
from airflow_incload.core.services import Services
from airflow_incload.core.stopwatch import Stopwatch
from airflow_incload.core.sweep import Progress
from airflow_incload.core.words import counted

log = logging.getLogger("airflow_incload")
_SHORTEST_RANGE = 10


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class TaskKey:
    """Identifies a task in all of its DAG's runs."""

    dag_id: str | None = None
    task_id: str | None = None
    map_index: int = -1


@dataclass(frozen=True)
class Caller:
    """The task instance that a job runs in. Outside Airflow there is only a run id."""

    dag_id: str | None = None
    task_id: str | None = None
    run_id: str = field(default_factory=new_id)
    map_index: int = -1

    @property
    def task_key(self) -> TaskKey:
        return TaskKey(self.dag_id, self.task_id, self.map_index)


class Run:
    lock_wait = 600.0
    """The longest that a job waits for a lock, in seconds."""

    def __init__(self, services: Services, caller: Caller | None = None, started_at: datetime | None = None) -> None:
        self.services = services
        self.task = caller or Caller()
        self.caller = self.task
        """In a task that loads many tables, ``caller`` is set for each table as if it had a task of its own."""
        self.connections: Any = None
        """The shared connections, one for each database, while a job loads many tables."""
        self.urls: dict[object, Any] = {}
        """A cache of the target databases' URLs, by address. A cached password may have expired."""
        self.started_at = started_at or datetime.now(UTC)
        """When the DAG run started. It is the same for all of the run's tasks and tries."""
        self.activity = "starting"
        self.rows = 0
        self.subject = ".".join(filter(None, [self.caller.dag_id, self.caller.task_id]))
        """The name that its database sessions show to an administrator.

        It becomes the stream's name once that is known.
        """
        self.transactions: set[object] = set()
        """The connections that are in a transaction, and so may hold locks."""
        self.stopwatch: Stopwatch | None = None
        """When several tables commit together, the stopwatch of the table that is being worked on."""
        self.logs_sql = False
        self.stand_in_folder: Path | None = None
        """If set, an embedded database that does not exist is not created. An empty one is opened in this folder."""
        self.memory_factor = 1
        """An engine in this process may take this multiple of its default memory."""
        self.contested: set[object] = set()
        """The source tables that were being read when an attempt had to start over."""
        self.deadline = math.inf
        """When Airflow will stop the task, by ``time.monotonic``."""
        self.sibling_tasks = 1
        """How many tasks load this pipeline's tables, and so share the audit's time."""
        self.ranges: RangeProgress | None = None
        """Set while a table is loaded or compared in ranges."""
        self._range_rows: dict[str, int] = {}
        """By stream, the size of the range that is being read."""
        self._range_limits: dict[str, int] = {}
        """By stream, the largest size of range to try after a time-out."""
        self._may_split: dict[str, bool] = {}
        """For each stream that has tried to split its changes into several commits, whether it still may."""
        self._cancelled = threading.Event()
        self._interrupts: list[Callable[[], None]] = []

    def doing(self, activity: str) -> None:
        self.check()
        self.activity = activity
        self.rows = 0

    def advance(self, rows: int) -> None:
        self.check()
        self.rows += rows

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    @property
    def progress(self) -> str:
        if self.ranges:
            return str(self.ranges)
        return f"{self.activity}: {counted(self.rows, 'row')}" if self.rows else self.activity

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def show_ranges(self, table: str, progress: Progress) -> None:
        ranges = self.ranges
        if ranges and ranges.table == table:
            self.ranges = ranges.moved_to(progress)
        else:
            self.ranges = RangeProgress.starting(table, progress)

    def end_ranges(self) -> None:
        self.ranges = None

    def limit_range(self, rows: int) -> int:
        """The size for the current stream's next range: ``rows``, unless a larger one has timed out."""
        rows = min(rows, self._range_limits.get(self.subject, rows))
        self._range_rows[self.subject] = rows
        return rows

    def shorten_range(self) -> int | None:
        """Lower the limit after a time-out, and return it. None if no range was being read, or it was short already."""
        rows = self._range_rows.pop(self.subject, 0)
        if rows <= _SHORTEST_RANGE:
            return None
        came_in_time = self.rows if 0 < self.rows < rows else rows // 4
        limit = max(came_in_time // 2, _SHORTEST_RANGE)
        self._range_limits[self.subject] = limit
        return limit

    def try_to_split(self) -> bool:
        """Record that the current stream's changes take several commits. Returns False if that has failed before."""
        return self._may_split.setdefault(self.subject, True)

    def stop_splitting(self) -> bool:
        """Make the current stream's changes take one commit from now on. Returns False if they were not being split."""
        was_split = self._may_split.get(self.subject, False)
        if was_split:
            self._may_split[self.subject] = False
        return was_split

    def check(self) -> None:
        if self.cancelled:
            raise CancelledError(f"Stopped while {self.activity}; that work was not committed.")

    def sleep(self, seconds: float) -> None:
        self._cancelled.wait(seconds)
        self.check()

    def cancel(self) -> None:
        """Stop the job and the statements that it waits for. Call it from any thread, as often as needed."""
        self._cancelled.set()
        for interrupt in list(self._interrupts):
            try:
                interrupt()
            except Exception as error:  # a dead connection must not stop the others from being cancelled
                log.warning("Could not cancel a statement: %s", type(error).__name__)

    def _twin(self) -> Run:
        """A new run for the same task."""
        twin = Run(self.services, self.caller, self.started_at)
        twin.subject = self.subject
        twin.task = self.task
        twin.logs_sql = self.logs_sql
        twin.stand_in_folder = self.stand_in_folder
        return twin

    @contextmanager
    def briefly(self, seconds: float = 5) -> Iterator[Run]:
        """A separate run for minor work, which is cancelled after ``seconds``. Cancelling this run does not stop it."""
        brief = self._twin()
        timer = threading.Timer(seconds, brief.cancel)
        timer.start()
        try:
            yield brief
        finally:
            timer.cancel()

    @contextmanager
    def branch(self, seconds: float | None = None) -> Iterator[Run]:
        """A run with connections of its own, which is cancelled with this one, or after ``seconds``."""
        branch = self._twin()
        branch.memory_factor = self.memory_factor
        branch._range_limits = self._range_limits
        timer = threading.Timer(seconds or 0, branch.cancel)
        if seconds is not None:
            timer.start()
        try:
            with self.interruptible(branch.cancel):
                self.check()
                yield branch
        finally:
            timer.cancel()

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Inside this context, give up on a lock after the short wait that applies during a transaction."""
        mark = object()
        self.transactions.add(mark)
        try:
            yield
        finally:
            self.transactions.discard(mark)

    @contextmanager
    def interruptible(self, interrupt: Callable[[], None]) -> Iterator[None]:
        self._interrupts.append(interrupt)
        try:
            yield
        finally:
            self._interrupts.remove(interrupt)
