"""Tells the UI which streams a DAG has.

A task announces its stream in a Variable. People can edit Variables, so an announcement never says how to reach
the target. That comes from its declaration, which Airflow keeps in the serialized DAG and the rendered fields.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING

from airflow_incload.core import stored
from airflow_incload.core.cursor import now
from airflow_incload.core.run import log
from airflow_incload.core.watermark import Stream, digest

if TYPE_CHECKING:
    from airflow.sdk import Context

PREFIX = "_incload_ui."
MANY = ".tables"
"""Ends the name of a Variable that holds a ``Roster``."""
FAILED_TABLES = "failed_tables"
"""The XCom in which a failed task of many tables names those that failed."""


@dataclass(frozen=True)
class Listed:
    """A stream as one of a pipeline's tables."""

    name: str
    by: str
    """The task that listed it. Its XCom says which of the mapped loads has the table in each run."""
    field: str
    """That task's rendered field with the table's target."""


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
        return prefix_of(self.dag_id) + digest(self.task_id, self.stream.name)


@dataclass(frozen=True)
class Roster:
    """All the tables of a pipeline's latest run, so that announcing them takes one write."""

    announcements: list[Announcement]


def prefix_of(dag_id: str) -> str:
    return f"{PREFIX}{digest(dag_id, length=8)}."


def announce(context: Context, stream: Stream) -> None:
    """Called as each extract or load begins."""
    ti = context["ti"]
    map_index = -1 if ti.map_index is None else ti.map_index
    found = Announcement(_public(stream), ti.dag_id, ti.task_id, ti.run_id, map_index, now())
    _store(found.variable, found, f"a stream of {ti.dag_id}")


def announce_tables(context: Context, task_id: str, tables: Sequence[tuple[Stream, int, Listed]]) -> None:
    """Each stream comes with the index of the mapped task ``task_id`` that is to load it."""
    ti, at = context["ti"], now()
    found = [Announcement(_public(stream), ti.dag_id, task_id, ti.run_id, n, at, how) for stream, n, how in tables]
    _store(prefix_of(ti.dag_id) + digest(task_id) + MANY, Roster(found), f"the tables of {ti.dag_id}")


def _public(stream: Stream) -> Stream:
    """A query is not for every reader of Variables."""
    return replace(stream, source=replace(stream.source, scope=""))


def _store(key: str, record: Announcement | Roster, what: str) -> None:
    from airflow.sdk import Variable

    try:
        description = f"Lists {what} in the UI. If you delete it, the next run writes it again."
        Variable.set(key, stored.dump(record), description=description)
    except Exception as error:  # no load fails for the sake of a page
        log.warning("Could not list %s in the UI: %s", what, type(error).__name__)
