"""Records which streams a DAG has, and why a task failed, for the UI.

Each task or pipeline lists its streams in one Variable, its roster. People can edit Variables, so a roster never says
how to reach a target. The UI takes that from the serialized DAG or from the task's rendered fields.
"""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING

from airflow_incload.core import stored
from airflow_incload.core.cursor import now
from airflow_incload.core.errors import IncloadError, described, may_quote_rows
from airflow_incload.core.run import log
from airflow_incload.core.stream import Stream, digest

if TYPE_CHECKING:
    from airflow.sdk import Context

PREFIX = "_incload_ui."
ROSTER = ".streams"
"""The suffix of a Variable that holds a ``Roster``. In format 1, each Variable held one ``Announcement``."""
_MAX_STREAMS = 3
"""How many streams a roster keeps for each map index: the current one, and those that it loaded before."""
FAILURE = "failure"
"""The key of the XCom that says why a task failed."""
FAILED_TABLES = "failed_tables"
"""The key of the XCom that lists the tables that failed in a pipeline's task."""


@dataclass(frozen=True)
class Listed:
    """Where the UI finds the details of a stream that is one of a pipeline's tables."""

    name: str
    by: str
    """The task that listed it. Its XCom says which of the mapped loads has the table in each run."""
    field: str
    """That task's rendered field with the table's target."""
    source_field: str | None = None
    """The rendered field with the table's source, if that follows a change log."""
    hold: str | None = None
    """Why the table is held, and what the author can do. A held table is in none of the loads."""
    gone: str | None = None
    """The notice that the source no longer has the table. Such a table has no rendered fields."""
    slot: str | None = None
    """The pipeline's default slot, if the table follows a change log."""


@dataclass(frozen=True)
class Announcement:
    """The last time that a task began work on a stream."""

    stream: Stream
    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    at: datetime
    listed: Listed | None = None

    @property
    def variable(self) -> str:
        return roster_of(self.dag_id, self.task_id)

    @property
    def variable_in_format_1(self) -> str:
        return prefix_of(self.dag_id) + digest(self.task_id, self.stream.name)


@dataclass(frozen=True)
class Roster:
    """The streams of a task and its mapped instances, or all the tables of a pipeline's latest run."""

    announcements: list[Announcement]


def prefix_of(dag_id: str) -> str:
    return f"{PREFIX}{digest(dag_id, length=8)}."


def roster_of(dag_id: str, task_id: str) -> str:
    return prefix_of(dag_id) + digest(task_id) + ROSTER


def announce(context: Context, stream: Stream) -> None:
    """Add the stream to its task's roster. Each extract or load calls this as it begins."""
    from airflow.sdk import Variable

    ti = context["ti"]
    map_index = -1 if ti.map_index is None else ti.map_index
    new = Announcement(_without_query(stream), ti.dag_id, ti.task_id, ti.run_id, map_index, now())
    is_mapped = map_index >= 0
    what = f"the streams of {ti.dag_id}"
    with _only_warning(what):
        if not any(old.stream.name == stream.name for old in _read_roster(new.variable)):
            with suppress(Exception):
                Variable.delete(new.variable_in_format_1)
        # Mapped instances can overwrite each other's entries, so each checks a moment later that its own is there.
        for _ in range(5 if is_mapped else 1):
            listed = _read_roster(new.variable)
            if new in listed:
                break
            own = [old for old in listed if old.map_index == map_index and old.stream.name != stream.name]
            others = [old for old in listed if old.map_index != map_index]
            _write_roster(new.variable, Roster([new, *own[: _MAX_STREAMS - 1], *others]), what)
            if is_mapped:
                time.sleep(random.uniform(0.1, 0.3))


def _read_roster(key: str) -> list[Announcement]:
    from airflow.sdk import Variable

    try:
        return stored.parse(Roster, Variable.get(key, default="")).announcements
    except (ValueError, IncloadError):
        return []


def announce_tables(context: Context, task_id: str, tables: Sequence[tuple[Stream, int, Listed]]) -> None:
    """Replace a pipeline's roster. Each stream comes with the map index of ``task_id`` that is to load it."""
    ti = context["ti"]
    at = now()
    announcements = [
        Announcement(_without_query(stream), ti.dag_id, task_id, ti.run_id, map_index, at, listed)
        for stream, map_index, listed in tables
    ]
    what = f"the tables of {ti.dag_id}"
    with _only_warning(what):
        _write_roster(roster_of(ti.dag_id, task_id), Roster(announcements), what)


def push_failure(context: Context, error: Exception, shows_rows: bool) -> None:
    """Push the error to XCom, since the ledger records neither a failed extract nor its own outage.

    A message that may quote row values is left out unless the target has ``show_rows``.
    """
    detail = described(error)
    with _only_warning("the failure"):
        is_shown = shows_rows or not may_quote_rows(detail["class"])
        context["ti"].xcom_push(FAILURE, detail if is_shown else {"class": detail["class"]})


def _without_query(stream: Stream) -> Stream:
    """The stream without its source's query or filter, which not every reader of Variables should see."""
    return replace(stream, source=replace(stream.source, scope=""))


def _write_roster(key: str, roster: Roster, what: str) -> None:
    from airflow.sdk import Variable

    description = f"Lists {what} in the UI. If you delete it, the next run writes it again."
    Variable.set(key, stored.dump(roster), description=description)


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    """Turn an error into a warning, since a failure to inform the UI must not fail the load."""
    try:
        yield
    except Exception as error:
        log.warning("Could not record %s for the UI: %s", what, type(error).__name__)
