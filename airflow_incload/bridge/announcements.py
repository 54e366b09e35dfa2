"""Tells the UI which streams a DAG has.

A task announces its stream in a Variable. People can edit Variables, so an announcement never says how to reach
the target. That comes from its declaration, which Airflow keeps in the serialized DAG and the rendered fields.
"""

from __future__ import annotations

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


@dataclass(frozen=True)
class Announcement:
    """The last time that a task began work on a stream."""

    stream: Stream
    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    at: datetime

    @property
    def variable(self) -> str:
        return prefix_of(self.dag_id) + digest(self.task_id, self.stream.name)


def prefix_of(dag_id: str) -> str:
    return f"{PREFIX}{digest(dag_id, length=8)}."


def announce(context: Context, stream: Stream) -> None:
    """Called as each extract or load begins."""
    from airflow.sdk import Variable

    ti = context["ti"]
    map_index = -1 if ti.map_index is None else ti.map_index
    stream = replace(stream, source=replace(stream.source, scope=""))  # a query is not for every reader of Variables
    try:
        found = Announcement(stream, ti.dag_id, ti.task_id, ti.run_id, map_index, now())
        description = f"Lists a stream of {ti.dag_id} in the UI. If you delete it, the next run writes it again."
        Variable.set(found.variable, stored.dump(found), description=description)
    except Exception as error:  # no load fails for the sake of a page
        log.warning("Could not list %s in the UI: %s", stream.name, type(error).__name__)
